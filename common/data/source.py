"""From rows of data to a client's shard and holdout."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from .. import seeds
from ..settings import Experiment
from .catalog import Dataset, Labels, OnProgress
from .folders import describe_classes, whole_copy
from .images import ImageSource
from .pairs import PairSource
from .shard import Shard
from .store import decode

Source = ImageSource | PairSource


def read_folder(dataset: Dataset, folder: Path, on_progress: OnProgress) -> ImageSource:
    """Into memory, and past the cache: private images leave no second copy on the disk."""
    return ImageSource(dataset, decode(dataset, "train", whole_copy(dataset, folder), on_progress))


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
    return source.shard(np.arange(len(source)), experiment)


def held_out(samples: int, share: float) -> int:
    return min(round(samples * share), max(samples - 1, 0))


def cut(source: Source, rows: Labels, experiment: Experiment) -> tuple[Shard, Shard | None]:
    """A client's rows as the part that it trains on, and the part that it only scores on."""
    if not (held := held_out(len(rows), experiment.data.holdout)):
        return source.shard(rows, experiment), None
    rows = seeds.generator(experiment.schedule.seed, "holdout").permutation(rows)
    return source.shard(np.sort(rows[held:]), experiment), source.shard(rows[:held], experiment)
