"""With only a head to train, the body's features of each sample are computed once."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import torch
from torch import Tensor

from ..data.catalog import Labels, OnProgress
from ..data.shard import Batch, Shard
from ..files import replace
from .classifier import Classifier

BATCH = 32


class FeatureShard(Shard):
    """A shard's features. They are computed at its first use, when the body has its weights."""

    def __init__(
        self,
        shard: Shard,
        model: Classifier,
        device: torch.device,
        shuffle: bool,
        on_progress: OnProgress,
        file: Path | None,
    ) -> None:
        """In `file`, they outlive this object: a virtual client's next turn is another worker's."""
        self._shard, self._model, self._device, self._shuffle = shard, model, device, shuffle
        self._on_progress, self._file = on_progress, file
        self._done: list[tuple[Tensor, Tensor]] = []  # so far, should the work be abandoned
        self._whole: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self._shard)

    def content(self) -> bytes:
        return self._shard.content()

    def part(self, places: Labels) -> "FeatureShard":
        self.prepare(lambda done: None)
        part = copy.copy(self)
        part._shard, part._whole = self._shard.part(places), tuple(t[places] for t in self._whole)
        return part

    def prepare(self, on_step: Callable[[float], None]) -> None:
        if self._whole:
            return
        if self._file and self._file.exists():
            with np.load(self._file) as arrays:
                self._whole = tuple(map(torch.from_numpy, arrays.values()))
            return
        order = np.arange(BATCH * len(self._done), len(self))
        for (inputs, labels), _ in self._shard.batches_in(order, BATCH, self._device, None):
            with torch.no_grad():
                self._done.append((self._model.features(inputs).float().cpu(), labels.cpu()))
            done = min(BATCH * len(self._done), len(self))
            self._on_progress("Computing features", done, len(self))
            on_step(done / len(self))
        self._whole, self._done = tuple(map(torch.cat, zip(*self._done, strict=True))), []
        if self._file and self._file.parent.is_dir():  # Another machine has no such folder.
            np.savez(content := io.BytesIO(), *(each.numpy() for each in self._whole))
            with suppress(OSError), filelock.FileLock(f"{self._file}.lock"):
                replace(self._file, content.getvalue())

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        order = rng.permutation(len(self)) if rng and self._shuffle else np.arange(len(self))
        return self.batches_in(order, size, device, rng)

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        self.prepare(lambda done: None)
        for rows in torch.split(torch.as_tensor(order), size):
            yield Batch(tuple(each[rows].to(device) for each in self._whole), len(rows))
