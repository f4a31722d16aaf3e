"""A user's own data as shards: one data set to split, or one for each site."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, default_collate

from ..device import seeded
from ..errors import InputError, Refused
from ..settings import Experiment, TrainingSettings
from . import containers, loaders
from .catalog import Labels
from .labels import class_names, numbering_of
from .shard import Batch, Shard
from .survey import Survey, as_numbers, survey

MOST_SCORED_VALUES = 1 << 20  # in a batch for scoring that is larger than those for training

Collate = Callable[[list[Any]], Any]


class Site:
    """One object that holds data, as numbered items."""

    def __init__(self, given: Any, name: str, collate: Collate | None, keep: bool) -> None:
        """With `keep`, a stream is kept beside its items, to be handed back."""
        self.name, self.numbering = name, numbering_of(given)
        self.loader = given if isinstance(given, DataLoader) else None
        self.data = given.dataset if self.loader is not None else given
        self.streamed = isinstance(self.data, IterableDataset | Iterator)
        self.given = given if keep or not self.streamed else None
        if self.streamed:
            self.data = containers.drained(self.data, name)
        self.rows: Sequence[int] = range(containers.length(self.data, name))
        if self.loader is not None and self.rows:
            self.loader = loaders.over(self.loader, self.data) if self.streamed else self.loader
            self.rows = loaders.rows_of(self.loader, len(self.rows))
            collate = collate if self.loader.collate_fn is default_collate else given.collate_fn
        if not self.rows:
            raise InputError(f"{name} should be a Dataset with a length, and not be empty.")
        self.collate = collate

    def batch(self, rows: Sequence[int], device: torch.device) -> Batch:
        """`rows` count in the data set, as a loader's sampler does."""
        return self.collated([containers.item(self.data, row) for row in rows], device)

    def collated(self, items: list[Any], device: torch.device) -> Batch:
        if self.collate:
            unbatched = self.loader is not None and self.loader.batch_sampler is None
            content = self.collate(items[0] if unbatched else items)
        else:
            try:
                content = default_collate(items)
            except (RuntimeError, TypeError, KeyError) as error:
                raise Refused(
                    "its items cannot be stacked into a batch, as they differ in shape or are no "
                    "tensors: give collate, a function from a list of items to a batch"
                ) from error
        return Batch(containers.moved(content, device), len(items))

    def part(self, rows: list[int], *, to_score: bool) -> Any:
        """These of its rows, in an object of the kind that the user gave."""
        loader, is_whole = self.loader, len(rows) == len(self.rows)
        if loader is not None:
            loaders.reseed(loader)
        if is_whole and self.given is not None:
            return self.given
        if loader is not None and not loaders.is_plain(loader):
            others = set(range(len(self.data))) - set(rows)
            if not to_score or loaders.has_own_batches(loader):
                return loaders.without(loader, others)
        data = containers.part(self.data, rows)
        data = containers.Stream(data) if self.streamed else data
        if loader is None:
            return data
        shuffle = not (to_score or isinstance(loader.sampler, SequentialSampler))
        return loaders.over(loader, data, shuffle=shuffle, complete=to_score)


class ItemSource:
    """The items of one or more sites, numbered through."""

    def __init__(
        self, data: Any, name: str, collate: Collate | None = None, *, keep: bool = False
    ) -> None:
        """`name` is the argument that the user gave it as. Only `train` may be several sites."""
        several = containers.sites_in(data, name) if name == "train" else None
        self.sites = [Site(each, n, collate, keep) for n, each in (several or {name: data}).items()]
        self.is_split = several is not None  # by the user, into one shard for each site
        self.starts = [0, *accumulate(len(site.rows) for site in self.sites)]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, row: int) -> tuple[Site, int]:
        """The site that has this row, and its number in the user's own data set."""
        place = bisect_right(self.starts, row) - 1
        return self.sites[place], self.sites[place].rows[row - self.starts[place]]

    def item(self, row: int) -> Any:
        site, own = self.locate(row)
        return containers.item(site.data, own)

    @cached_property
    def _surveyed(self) -> tuple[Survey, str]:
        # Not by torchvision's `.targets`, which ignores a target_transform.
        digest = hashlib.sha256()
        return survey(self.item, len(self), digest), digest.hexdigest()

    @property
    def survey(self) -> Survey:
        return self._surveyed[0]

    @property
    def fingerprint(self) -> str:
        """Of the targets only, since a transform may draw each input anew."""
        return self._surveyed[1]

    @cached_property
    def classes(self) -> Sequence[str]:
        return class_names(self.survey.labels)

    def shard(self, rows: Labels, experiment: Experiment, to_score: bool = False) -> "ItemShard":
        return ItemShard(self, rows, experiment.training, to_score)


@dataclass(frozen=True, eq=False)
class ItemShard(Shard):
    source: ItemSource
    rows: Labels
    settings: TrainingSettings
    to_score: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def site(self) -> Site:
        return self.source.locate(self.rows[0])[0]

    def part(self, places: Labels) -> "ItemShard":
        return replace(self, rows=self.rows[places])

    def as_given(self) -> Any:
        return self.site.part(self._own_rows(), to_score=self.to_score)

    def steps(self, size: int) -> int:
        if self.site.loader is None:
            return super().steps(size)
        with seeded(0):
            return sum(1 for _ in self._loaders_groups())

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        site = self.site
        if site.loader is not None and (rng or loaders.has_own_batches(site.loader)):
            return (site.batch(group, device) for group in self._loaders_groups())
        shuffled = rng and self.settings.shuffle
        order = rng.permutation(len(self)) if rng and shuffled else np.arange(len(self))
        return self.batches_in(order, size if rng else self._size_to_score(size), device, rng)

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        for start in range(0, len(order), size):
            yield self._batch(self.rows[order[start : start + size]].tolist(), device)

    def batch_with(self, row: int, device: torch.device) -> Batch:
        """A batch of this row of the source and the shard's first ones, as training might draw."""
        site, own = self.source.locate(row)
        if site.loader is not None and loaders.has_own_batches(site.loader):
            groups = (group for group in self._loaders_groups() if own in group)
            return site.batch(next(groups, [own]), device)
        others = [each for each in self.rows[: self._size].tolist() if each != row]
        return self._batch([*others[: self._size - 1], row], device)

    def content(self) -> bytes:
        with seeded(0):  # for a data set that transforms at random
            items = [self.source.item(row) for row in self.rows[:8].tolist()]
        parts: Iterator[Any] = containers.leaves(items)
        # Stored runs rest on this form for (input, target) pairs.
        with suppress(Exception):
            inputs, targets = default_collate(items)
            if isinstance(targets, Tensor) and not isinstance(items[0], Mapping):
                parts = (part for part in (inputs, targets) if isinstance(part, Tensor))
        return b"".join(map(_bytes, parts))

    @property
    def _size(self) -> int:
        loader = self.site.loader
        return self.settings.batch_size if loader is None else loader.batch_size or 1

    def _size_to_score(self, wanted: int) -> int:
        """Larger batches are quicker, but only small items of one shape are sure to allow them."""
        found, site = self.source.survey, self.site
        shapes = found.shapes[self.rows]
        if site.collate or (shapes != shapes[0]).any():
            return self._size
        most = MOST_SCORED_VALUES // max(int(found.values[self.rows[0]]), 1)
        return min(wanted, max(self._size, most))

    def _batch(self, rows: list[int], device: torch.device) -> Batch:
        return self.site.collated([self.source.item(row) for row in rows], device)

    def _own_rows(self) -> list[int]:
        return [self.source.locate(row)[1] for row in self.rows.tolist()]

    def _loaders_groups(self) -> Iterator[list[int]]:
        site = self.site
        assert site.loader is not None
        if len(self) == len(site.rows):
            return loaders.groups_of(site.loader)
        loaders.reseed(site.loader)
        others = set(range(len(site.data))) - set(self._own_rows())
        return loaders.groups_of(loaders.without(site.loader, others))


def _bytes(part: object) -> bytes:
    if isinstance(part, str):
        return part.encode(errors="replace")
    with suppress(Exception):  # A picture becomes an array, and an unknown object nothing.
        part = part if isinstance(part, Tensor) else np.asarray(part)
    numbers = as_numbers(part)
    return numbers.view(torch.uint8).numpy().tobytes() if numbers is not None else b""
