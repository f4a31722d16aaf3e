"""Give each client its share of a user's own PyTorch data: one data set, or one for each site."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from ..device import seeded
from ..errors import BadReplyError, InputError
from ..settings import Experiment, TrainingSettings
from . import dataset_access
from .catalog import Indices
from .holdout import Keys
from .item_keys import ItemHashes, hash_items
from .item_stats import ItemStats, class_names, class_numbering, scan_items, to_flat_tensor
from .shard import Batch, Shard

MAX_SCORING_VALUES = 1 << 20  # A scoring batch may outgrow a training batch up to this many values.

Collate = Callable[[list[Any]], Any]


class UserDataset:
    """Wraps one data set, DataLoader or stream from the user, and gives its items row numbers.

    Args:
        original: The user's object.
        name: What to call it in error messages.
        collate: The user's function from a list of items to a batch. A DataLoader's own
            `collate_fn` takes precedence.
        keep_stream: Whether to keep a stream after reading it, to pass it to the user's code.
    """

    def __init__(
        self, original: Any, name: str, collate: Collate | None, *, keep_stream: bool
    ) -> None:
        self.name = name
        self.numbering = class_numbering(original)
        self.loader = original if isinstance(original, DataLoader) else None
        self.data = original.dataset if self.loader is not None else original
        self._is_stream = isinstance(self.data, IterableDataset | Iterator)
        self._original = original if keep_stream or not self._is_stream else None
        if self._is_stream:
            self.data = dataset_access.read_stream(self.data, name)
        # The rows of `data` that are in use. A loader's sampler may draw from only some of them.
        self.rows: Sequence[int] = range(dataset_access.count_items(self.data, name))
        if self.loader is not None and self.rows:
            if self._is_stream:
                self.loader = dataset_access.loader_with_data(self.loader, self.data)
            self.rows = dataset_access.sampled_rows(self.loader, len(self.rows))
            if self.loader.collate_fn is not default_collate:
                collate = original.collate_fn
        if not self.rows:
            raise InputError(f"{name} should be a Dataset with a length, and not be empty.")
        self.collate = collate

    @property
    def has_custom_batch_sampler(self) -> bool:
        """Whether the data is a DataLoader that was given a batch_sampler."""
        return self.loader is not None and dataset_access.has_custom_batch_sampler(self.loader)

    def load_batch(self, rows: Sequence[int], device: torch.device) -> Batch:
        """Return a batch of these rows, which are numbered as in the user's data set."""
        return self.make_batch([dataset_access.get_item(self.data, row) for row in rows], device)

    def make_batch(self, items: list[Any], device: torch.device) -> Batch:
        """Collate items into a batch, and move it to `device`."""
        if self.collate:
            # A DataLoader with batch_size=None passes single items to its collate_fn.
            is_unbatched = self.loader is not None and self.loader.batch_sampler is None
            content = self.collate(items[0] if is_unbatched else items)
        else:
            try:
                content = default_collate(items)
            except (RuntimeError, TypeError, KeyError) as error:
                raise BadReplyError(
                    "its items cannot be stacked into a batch, as they differ in shape or are no "
                    "tensors: give collate, a function from a list of items to a batch"
                ) from error
        return Batch(dataset_access.to_device(content, device), len(items))

    def loader_for_rows(self, rows: list[int]) -> dataset_access.Loader:
        """Return the user's DataLoader, with its sampler restricted to these rows."""
        assert self.loader is not None
        return dataset_access.loader_without_rows(
            self.loader, set(range(len(self.data))) - set(rows)
        )

    def select(self, rows: list[int], *, to_score: bool) -> Any:
        """Return some rows of the data, to pass to the user's own `fit` or `evaluate` function.

        The result has the type that the user gave, such as a Dataset or a DataLoader. Set
        `to_score` if the rows are for evaluation.
        """
        loader = self.loader
        if loader is not None:
            dataset_access.reseed_loader(loader)
        if len(rows) == len(self.rows) and self._original is not None:
            return self._original
        # Scoring must see every row once, so it ignores a sampler, but not a batch sampler.
        keeps_sampler = not to_score or self.has_custom_batch_sampler
        if loader is not None and keeps_sampler and not dataset_access.visits_each_row_once(loader):
            return self.loader_for_rows(rows)
        data = dataset_access.select_rows(self.data, rows)
        if self._is_stream:
            data = dataset_access.IterableList(data)
        if loader is None:
            return data
        shuffle = not (to_score or isinstance(loader.sampler, SequentialSampler))
        return dataset_access.loader_with_data(loader, data, shuffle=shuffle, keep_last=to_score)


class UserDataSource:
    """A user's data set, or one for each site, with a single row numbering across all of them.

    Args:
        data: The user's object.
        name: The argument that the user passed it as. Only "train" may hold several sites.
        collate: The user's function from a list of items to a batch.
        keep: Whether to keep a stream after reading it, to pass it to the user's code.
    """

    def __init__(
        self, data: Any, name: str, collate: Collate | None = None, *, keep_streams: bool = False
    ) -> None:
        by_site = dataset_access.datasets_by_site(data, name) if name == "train" else None
        self.has_sites = by_site is not None  # Whether the user gave one shard for each site.
        self.sites = [
            UserDataset(dataset, site_name, collate, keep_stream=keep_streams)
            for site_name, dataset in (by_site or {name: data}).items()
        ]
        # The first row of each site, followed by the total number of rows.
        self.site_starts = [0, *accumulate(len(site.rows) for site in self.sites)]

    def __len__(self) -> int:
        return self.site_starts[-1]

    def locate(self, row: int) -> tuple[UserDataset, int]:
        """Return the site that holds a row, and the row's number in that site's own data set."""
        index = bisect_right(self.site_starts, row) - 1
        site = self.sites[index]
        return site, site.rows[row - self.site_starts[index]]

    def item(self, row: int) -> Any:
        """Return one item, as the user's data set gives it."""
        site, site_row = self.locate(row)
        return dataset_access.get_item(site.data, site_row)

    @cached_property
    def stats(self) -> ItemStats:
        """The label and shape of every item. The first access reads all the items."""
        # torchvision's `.targets` would be quicker, but it ignores a target_transform.
        return scan_items(self.item, len(self))

    @property
    def fingerprint(self) -> str:
        """A hash of the targets. It omits the inputs, because a transform may be random."""
        return self.stats.fingerprint

    @cached_property
    def record_keys(self) -> Keys | None:
        """A hash of each item's inputs, which decides whether the item is held out.

        There are none if reading an item twice gives different inputs. The first access reads all
        the items.
        """
        known = [site.keys for site in self._hashes_by_site if site.keys is not None]
        return np.concatenate(known) if len(known) == len(self.sites) else None

    @property
    def content_hashes(self) -> Keys:
        """A hash of each item's inputs and target. The first access reads them all."""
        return np.concatenate([site.contents for site in self._hashes_by_site])

    @cached_property
    def _hashes_by_site(self) -> list[ItemHashes]:
        return [
            hash_items(partial(self._item_from, start), len(site.rows))
            for site, start in zip(self.sites, self.site_starts, strict=False)
        ]

    def _item_from(self, start: int, offset: int) -> Any:
        return self.item(start + offset)

    @cached_property
    def classes(self) -> Sequence[str]:
        """The class names "0", "1" and so on, or none if the labels are not class numbers."""
        return class_names(self.stats.labels)

    def shard(
        self, rows: Indices, experiment: Experiment, to_score: bool = False
    ) -> "UserDataShard":
        """Return a shard of these rows. Set `to_score` if it is only for evaluation."""
        return UserDataShard(self, rows, experiment.training, to_score=to_score)


class UserDataShard(Shard):
    """A shard of a user's own data. If that data is a DataLoader, the loader picks the batches."""

    def __init__(
        self, source: UserDataSource, rows: Indices, settings: TrainingSettings, *, to_score: bool
    ) -> None:
        super().__init__(
            rows,
            partial(_fetch_items, source, rows),
            shuffle=settings.shuffle,
            rows_to_bytes=partial(_items_to_bytes, source),
        )
        self.source = source
        self._settings = settings
        self._to_score = to_score

    @property
    def site(self) -> UserDataset:
        """The user's data set that this shard's first row is from. Each site may have one."""
        return self.source.locate(self.rows[0])[0]

    @property
    def has_custom_sampler(self) -> bool:
        """Whether the data is a DataLoader that may not draw each row once in an epoch."""
        loader = self.site.loader
        return loader is not None and not dataset_access.visits_each_row_once(loader)

    @property
    def is_shuffled(self) -> bool:
        """Whether each training epoch is known to take the samples in a new random order."""
        loader = self.site.loader
        return super().is_shuffled if loader is None else isinstance(loader.sampler, RandomSampler)

    def as_user_dataset(self) -> Any:
        """Return the samples in an object of the type that the user gave."""
        return self.site.select(self._site_rows(), to_score=self._to_score)

    def num_batches(self, size: int) -> int:
        """Return the number of batches in one training epoch. A DataLoader ignores `size`."""
        if self.site.loader is None:
            return super().num_batches(size)
        with seeded(0):
            return sum(1 for _ in self._draw_loader_batches())

    def batches(
        self, size: int, device: torch.device, rng: RandomState | None = None
    ) -> Iterator[Batch]:
        """Return the batches of one epoch: for training if `rng` is given, else for scoring."""
        site = self.site
        if site.loader is not None and (rng or site.has_custom_batch_sampler):
            batches = (site.load_batch(rows, device) for rows in self._draw_loader_batches())
            return self._transformed(batches)
        return super().batches(size if rng else self._scoring_batch_size(size), device, rng)

    def batch_containing(self, row: int, device: torch.device) -> Batch:
        """Return a realistic training batch that includes one given row of the user's data."""
        site, site_row = self.source.locate(row)
        if site.has_custom_batch_sampler:
            matching = (rows for rows in self._draw_loader_batches() if site_row in rows)
            return site.load_batch(next(matching, [site_row]), device)
        size = self._training_batch_size
        others = [other for other in self.rows[:size].tolist() if other != row]
        return next(self._fetch(np.array([*others[: size - 1], row]), size, device, None))

    @property
    def _training_batch_size(self) -> int:
        loader = self.site.loader
        return self._settings.batch_size if loader is None else loader.batch_size or 1

    def _scoring_batch_size(self, wanted: int) -> int:
        """Return an evaluation batch size, which is larger if items are small and of one shape."""
        stats = self.source.stats
        shapes = stats.shape_hashes[self.rows]
        if self.site.collate or (shapes != shapes[0]).any():
            return self._training_batch_size
        max_size = MAX_SCORING_VALUES // max(int(stats.sizes[self.rows[0]]), 1)
        return min(wanted, max(self._training_batch_size, max_size))

    def _site_rows(self) -> list[int]:
        """Return the shard's rows as they are numbered in the user's own data set."""
        return [self.source.locate(row)[1] for row in self.rows.tolist()]

    def _draw_loader_batches(self) -> Iterator[list[int]]:
        """Return the rows of each batch that the user's DataLoader draws from this shard."""
        site = self.site
        assert site.loader is not None
        if len(self) == len(site.rows):
            return dataset_access.draw_batch_rows(site.loader)
        dataset_access.reseed_loader(site.loader)
        return dataset_access.draw_batch_rows(site.loader_for_rows(self._site_rows()))


def _fetch_items(
    source: UserDataSource,
    shard_rows: Indices,
    rows: Indices,
    size: int,
    device: torch.device,
    rng: RandomState | None,
) -> Iterator[Batch]:
    """Yield batches of the given rows of a user's data.

    If the rows come from several sites' data sets, the first site's collate function is used for
    all of them.
    """
    site, _ = source.locate(shard_rows[0])
    for start in range(0, len(rows), size):
        items = [source.item(row) for row in rows[start : start + size].tolist()]
        yield site.make_batch(items, device)


def _items_to_bytes(source: UserDataSource, rows: Indices) -> bytes:
    """Return the content of some items as bytes, which are the same on every call."""
    with seeded(0):  # The data set may transform its items at random.
        items = [source.item(row) for row in rows.tolist()]
    values = list(dataset_access.leaves(items))
    # Stored runs depend on these bytes, so (input, target) pairs must be collated first.
    with suppress(Exception):
        inputs, targets = default_collate(items)
        if isinstance(targets, Tensor) and not isinstance(items[0], Mapping):
            values = [value for value in (inputs, targets) if isinstance(value, Tensor)]
    return b"".join(map(_value_to_bytes, values))


def _value_to_bytes(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode(errors="replace")
    if not isinstance(value, Tensor):
        with suppress(Exception):  # A PIL image becomes an array. An unknown object gives no bytes.
            value = np.asarray(value)
    tensor = to_flat_tensor(value)
    return b"" if tensor is None else tensor.view(torch.uint8).numpy().tobytes()
