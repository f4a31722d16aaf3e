"""A shard: the samples of one client, behind the interface that training and scoring use.

Every kind of data uses the same class. A shard holds row numbers and decides their order. The kind
of data supplies `fetch`, a function that turns row numbers into batches.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor
from torch.utils.data import TensorDataset

from ..device import CPU
from ..settings import TrainingSettings
from .catalog import Indices

IDENTIFYING_SAMPLES = 8  # The number of samples whose bytes tell one shard from another.


class Batch(NamedTuple):
    """One batch, together with its number of samples."""

    content: Any  # As a DataLoader would yield it, which is usually (inputs, targets).
    size: int  # The number of samples, which the content need not show.


# fetch(rows, batch_size, device, rng) yields the rows in batches, in the given order. `rng` is for
# random augmentation, and is None when the batches are for scoring.
Fetch = Callable[[Indices, int, torch.device, RandomState | None], Iterator[Batch]]
OnStep = Callable[[float], None]  # Receives the fraction of the work that is done.


def _fetch_nothing(*_: object) -> Iterator[Batch]:
    return iter(())


def _fetch_rows(rows: Indices, size: int, *_: object) -> Iterator[Batch]:
    parts = (rows[start : start + size] for start in range(0, len(rows), size))
    return (Batch(part, len(part)) for part in parts)


class Shard:
    """Some rows of a data set, and a function that fetches them. `Shard()` is empty.

    Args:
        rows: The row numbers, in whatever numbering `fetch` uses.
        fetch: A function that yields batches of the rows that it is given. See `Fetch`.
        shuffle: Whether each training epoch takes the rows in a new random order.
        even_batches: Whether the batches of a training epoch differ in size by at most one.
        logit_offsets: A value for each class, which training adds to the model's logits.
        prepare: A function that does any slow work that `fetch` needs, and reports its progress.
        rows_to_bytes: A function that returns the content of some rows as bytes. It is needed only
            if a batch is not a tuple of tensors that identify the samples.

    Attributes:
        groups: For each sample, a number that it shares with those that belong together, such as
            one patient's rows. A shard to train on has them only if record DP protects groups.
        table: For a table, the `TableSource` whose rows `rows` numbers.
    """

    def __init__(
        self,
        rows: Indices | None = None,
        fetch: Fetch = _fetch_nothing,
        *,
        shuffle: bool = True,
        even_batches: bool = False,
        logit_offsets: Tensor | None = None,
        prepare: Callable[[OnStep], None] | None = None,
        rows_to_bytes: Callable[[Indices], bytes] | None = None,
    ) -> None:
        self.rows = np.arange(0) if rows is None else rows
        self.groups: Indices | None = None
        self.table: object = None
        self._fetch = fetch
        self._shuffle = shuffle
        self._even_batches = even_batches
        self._logit_offsets = logit_offsets
        self._prepare = prepare
        self._rows_to_bytes = rows_to_bytes
        self._transform: Callable[[Batch], Batch] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def num_records(self) -> int:
        """The number of groups, if the samples have any, or else the number of samples."""
        return len(self) if self.groups is None else len(np.unique(self.groups))

    @property
    def num_tokens(self) -> int:
        """The number of tokens that count toward a language model's loss.

        It is 0 for other kinds of data, whose loss is averaged over samples and not over tokens.
        """
        return 0

    @property
    def is_shuffled(self) -> bool:
        """Whether each training epoch is known to take the samples in a new random order."""
        return self._shuffle

    def prepare(self, on_step: OnStep) -> None:
        """Do any slow work before the first epoch, such as computing a frozen model's features."""
        if self._prepare:
            self._prepare(on_step)

    def batches(
        self, size: int, device: torch.device, rng: RandomState | None = None
    ) -> Iterator[Batch]:
        """Return the batches of one epoch: for training if `rng` is given, else in stored order."""
        order = rng.permutation(len(self)) if rng and self._shuffle else np.arange(len(self))
        if not (rng and self._even_batches):
            return self.batches_at(order, size, device, rng)
        return (
            batch
            for positions, even_size in even_batches(order, size)
            for batch in self.batches_at(positions, even_size, device, rng)
        )

    def round_batches(
        self, settings: TrainingSettings, device: torch.device, rng: RandomState, number: int
    ) -> Iterator[Batch]:
        """Return the batches of round `number`: all local epochs, or the first `local_steps`.

        If the order is fixed and a round is less than an epoch, it goes on where the previous round
        has ended. The later samples would otherwise never be trained on.
        """

        def epochs(count: int) -> Iterator[Batch]:
            for _ in range(count):
                yield from self.batches(settings.batch_size, device, rng)

        steps = settings.local_steps
        if steps and not self.is_shuffled:
            per_epoch = self.num_batches(settings.batch_size)
            if steps < per_epoch:
                start = (number - 1) * steps % per_epoch
                return itertools.islice(epochs(2), start, start + steps)
        return itertools.islice(epochs(settings.local_epochs), steps)

    def batches_at(
        self, order: Indices, size: int, device: torch.device, rng: RandomState | None
    ) -> Iterator[Batch]:
        """Return batches of the samples at the positions in `order`, which count from 0."""
        return self._transformed(self._fetch(self.rows[order], size, device, rng))

    def num_batches(self, size: int) -> int:
        """Return the number of batches in one training epoch with this batch size."""
        return math.ceil(len(self) / size)

    def logit_offsets(self) -> Tensor | None:
        """Return the values that training adds to the model's logits, or None if there are none."""
        return self._logit_offsets

    def subset(self, positions: Indices) -> Self:
        """Return a shard of the samples at these positions, which count from 0."""
        subset = copy.copy(self)
        subset.rows = self.rows[positions]
        subset.groups = None if self.groups is None else self.groups[positions]
        return subset

    def positions(self, first: int) -> "Shard":
        """Return a shard of the same length whose batches hold sample numbers instead of data.

        The samples are numbered upward from `first`. They are shuffled and batched as in this
        shard.
        """
        rows = np.arange(first, first + len(self))
        return Shard(rows, _fetch_rows, shuffle=self._shuffle, even_batches=self._even_batches)

    def with_transform(
        self, transform: Callable[[Batch], Batch] | None, *, logit_offsets: Tensor | None
    ) -> Self:
        """Return a copy of this shard that passes every batch through `transform`.

        The transform may change the labels, so the caller also gives the copy's `logit_offsets`.
        """
        transformed = copy.copy(self)
        transformed._transform = transform
        transformed._logit_offsets = logit_offsets
        return transformed

    def identifying_bytes(self) -> bytes:
        """Return the bytes of the first few samples, which tell this data from other data."""
        if self._rows_to_bytes:
            return self._rows_to_bytes(self.rows[:IDENTIFYING_SAMPLES])
        untransformed = self.with_transform(None, logit_offsets=None) if self._transform else self
        tensors = next(untransformed.batches(IDENTIFYING_SAMPLES, CPU)).content
        return b"".join(each.reshape(-1).view(torch.uint8).numpy().tobytes() for each in tensors)

    def as_user_dataset(self) -> Any:
        """Return the samples as the object that a user's `fit` or `evaluate` function receives."""
        [batch] = self.batches(len(self), CPU)
        return TensorDataset(*(tensor.contiguous() for tensor in batch.content))

    def _transformed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return map(self._transform, batches) if self._transform else batches


def even_batches(order: Indices, max_size: int) -> list[tuple[Indices, int]]:
    """Split an epoch's sample order into at most two slices, and return each with its batch size.

    The batch sizes differ by at most one. If the remainder were a batch of its own, training could
    end with a full step on one image, which can cost ten points of accuracy on CIFAR-10.
    """
    num_batches = math.ceil(len(order) / max_size)
    size, num_larger = divmod(len(order), num_batches)
    boundary = num_larger * (size + 1)
    parts = (order[:boundary], size + 1), (order[boundary:], size)
    return [(positions, batch_size) for positions, batch_size in parts if len(positions)]
