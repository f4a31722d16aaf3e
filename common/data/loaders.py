"""A DataLoader as a site's data: which rows it draws from, and the same loader over fewer rows."""

from collections.abc import Iterable, Iterator, Set
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ..device import seeded

Loader = DataLoader[Any]


def groups_of(loader: Loader) -> Iterator[list[int]]:
    """The rows of each batch of one pass."""
    reseed(loader)
    groups = loader.batch_sampler or ([row] for row in loader.sampler)
    return ([int(row) for row in group] for group in groups)


def rows_of(loader: Loader, size: int) -> list[int]:
    """A sampler is how many people cut a site's share out of one data set."""
    of_all = type(loader.sampler) in (SequentialSampler, RandomSampler, WeightedRandomSampler)
    if of_all and not has_own_batches(loader):
        return list(range(size))
    with seeded(0):
        reseed(loader)
        groups = groups_of(loader) if has_own_batches(loader) else [loader.sampler]
        rows = [int(row) for group in groups for row in group]
    return list(range(size)) if len(rows) >= size else sorted(set(rows))


def has_own_batches(loader: Loader) -> bool:
    """Whether it was given a batch_sampler, which may group rows by their length."""
    return loader.batch_size is None and loader.batch_sampler is not None


def is_plain(loader: Loader) -> bool:
    """Whether a pass is each of its rows once, in order or shuffled."""
    sampler: Any = loader.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) in (SequentialSampler, SubsetRandomSampler) and not has_own_batches(loader)


def reseed(loader: Loader) -> None:
    """A generator of its own would go on from whichever client or round had used it last."""
    for holder in loader, loader.sampler, getattr(loader.batch_sampler, "sampler", None):
        if isinstance(generator := getattr(holder, "generator", None), torch.Generator):
            generator.manual_seed(int(torch.randint(2**62, ())))


def over(loader: Loader, data: Any, *, shuffle: bool = False, complete: bool = False) -> Loader:
    """The same loader over other data. If `complete`, it drops no last batch."""
    drop_last = loader.drop_last and not complete
    return DataLoader(data, loader.batch_size, shuffle, drop_last=drop_last, **_options(loader))


def without(loader: Loader, rows: Set[int]) -> Loader:
    """The same loader, whose sampler passes over these rows."""
    batches: Any = _Passing(loader.batch_sampler or (), rows)
    if not has_own_batches(loader):
        sampler = _Passing(loader.sampler, rows)
        if loader.batch_size is None:
            return DataLoader(loader.dataset, None, sampler=sampler, **_options(loader))
        batches = BatchSampler(sampler, loader.batch_size, loader.drop_last)
    return DataLoader(loader.dataset, batch_sampler=batches, **_options(loader))


def _options(loader: Loader) -> dict[str, Any]:
    names = "collate_fn", "num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context"
    return {name: getattr(loader, name) for name in names}


class _Passing:
    """A sampler of rows, or of lists of them, less some rows."""

    def __init__(self, sampler: Iterable[Any], rows: Set[int]) -> None:
        self._sampler, self._rows = sampler, rows

    def __iter__(self) -> Iterator[Any]:
        for drawn in self._sampler:
            if not getattr(drawn, "ndim", isinstance(drawn, Iterable)):
                if int(drawn) not in self._rows:
                    yield drawn
            elif kept := [row for row in drawn if int(row) not in self._rows]:
                yield kept

    def __len__(self) -> int:
        return sum(1 for _ in self)
