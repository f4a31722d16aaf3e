"""From rows of data to a client's shard and holdout."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from ..settings import Experiment, Storage
from .catalog import Dataset, Labels, OnProgress
from .folders import describe_classes, whole_copy
from .images import ImageSource
from .items import ItemSource
from .labels import strata
from .partition import Partition, hold_apart, partition
from .shard import Shard
from .store import decode

ALL = ["samples"]  # the one group of data that has no classes


class Source(Protocol):
    """Images, a user's items or a table's rows."""

    @property
    def classes(self) -> Sequence[str]: ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def shard(self, rows: Labels, experiment: Experiment, to_score: bool = False) -> Shard: ...


def read_folder(
    dataset: Dataset, folder: Path, on_progress: OnProgress, machine: Storage | None = None
) -> ImageSource:
    """Past the cache: private images leave no second copy on the disk."""
    spill = machine.cache_dir if machine and dataset.may_be_huge else None
    copy = whole_copy(dataset, folder, spill)
    return ImageSource(dataset, decode(dataset, "train", copy, on_progress, spill))


def findings(sources: Mapping[str, Source | None]) -> list[str]:
    """What was found in a user's folders. It is for their terminal, and is never sent or stored."""
    counts: list[str] = []
    notes: list[str] = []
    for what, source in sources.items():
        if isinstance(source, ImageSource):
            counts.append(describe_classes(what, source.classes, source.labels))
            notes += source.images.notes
    return [*counts, *dict.fromkeys(notes)]


def whole(source: Source, experiment: Experiment) -> Shard:
    """All of it, to score on."""
    return source.shard(np.arange(len(source)), experiment, to_score=True)


def deal(source: Source, experiment: Experiment, known: str) -> tuple[Sequence[str], Partition]:
    """The split into shards, and the names of the groups that it counts: as a rule, the classes.

    `known` is the split's fingerprint, if the run has begun. Such a run keeps its shards, even if
    they were dealt as though there were no classes.
    """
    data, seed = experiment.data, experiment.schedule.seed
    if isinstance(source, ImageSource):
        return source.classes, partition(source.labels, len(source.classes), data, seed)
    assert isinstance(source, ItemSource)

    def split(names: Sequence[str], labels: Labels) -> tuple[Sequence[str], Partition]:
        if not source.is_split:
            evenly = data.model_copy(update={"partition": "iid", "min_classes": 1})
            return names, partition(labels, len(names), data if names != ALL else evenly, seed)
        owner = np.repeat(np.arange(len(source.sites)), np.diff(source.starts))
        counts = np.zeros((len(names), len(source.sites)), np.int64)
        np.add.at(counts, (labels, owner), 1)
        return names, Partition(owner, counts)

    ungrouped = ALL, np.zeros(len(source), np.int64)
    if known and not source.is_split:
        found = split(*ungrouped)
        if found[1].fingerprint(source.fingerprint) == known:
            return found
    asked = bool(known or experiment.files.task or {"alpha", "partition"} & data.model_fields_set)
    return split(*(strata(source.survey.labels, of_any_kind=asked) or ungrouped))


def cut(source: Source, rows: Labels, experiment: Experiment) -> tuple[Shard, Shard | None]:
    """A client's rows as the part that it trains on, and the part that it only scores on."""
    trained, held = hold_apart(rows, experiment.data.holdout, experiment.schedule.seed)
    holdout = source.shard(held, experiment, to_score=True) if len(held) else None
    return source.shard(trained, experiment), holdout
