"""Compute a frozen backbone's features once for each sample, when only the head is trained."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from ..data.catalog import Indices, OnProgress
from ..data.shard import Batch, OnStep, Shard
from ..files import write_atomically
from .classifier import PretrainedClassifier

BATCH_SIZE = 32


def feature_shard(
    shard: Shard,
    model: PretrainedClassifier,
    device: torch.device,
    shuffle: bool,
    on_progress: OnProgress,
    file: Path | None,
) -> Shard:
    """Return a shard that yields the backbone's features in place of the images or texts.

    The features are computed on first use, by which time the backbone has its weights. If `file` is
    given they are also saved there, because a simulated client's next round may run in another
    worker.
    """
    cache = BackboneFeatureCache(shard, model, device, on_progress, file)
    features = Shard(
        np.arange(len(shard)),
        cache.fetch,
        shuffle=shuffle,
        prepare=cache.compute,
        rows_to_bytes=cache.original_bytes,
    )
    features.groups = shard.groups
    return features


class BackboneFeatureCache:
    """Holds the backbone's features and the label of each sample in a shard."""

    def __init__(
        self,
        shard: Shard,
        model: PretrainedClassifier,
        device: torch.device,
        on_progress: OnProgress,
        file: Path | None,
    ) -> None:
        self._shard = shard
        self._model = model
        self._device = device
        self._on_progress = on_progress
        self._file = file
        # If `on_step` interrupts the work, the next call continues after these batches.
        self._finished_batches: list[tuple[Tensor, Tensor]] = []
        self._tensors: tuple[Tensor, ...] = ()  # The features and the labels, once complete.

    def compute(self, on_step: OnStep) -> None:
        """Compute the backbone's features for all samples, unless they are in memory or on disk."""
        if self._tensors:
            return
        if self._file and self._file.exists():
            with np.load(self._file) as arrays:
                self._tensors = tuple(map(torch.from_numpy, arrays.values()))
            return
        total = len(self._shard)
        finished = self._finished_batches
        remaining = np.arange(BATCH_SIZE * len(finished), total)
        for batch in self._shard.batches_at(remaining, BATCH_SIZE, self._device, None):
            inputs, labels = batch.content
            with torch.no_grad():
                finished.append((self._model.features(inputs).float().cpu(), labels.cpu()))
            done = min(BATCH_SIZE * len(finished), total)
            self._on_progress("Computing features", done, total)
            on_step(done / total)
        self._tensors = tuple(map(torch.cat, zip(*finished, strict=True)))
        finished.clear()
        if self._file and self._file.parent.is_dir():  # A worker on another machine lacks it.
            buffer = io.BytesIO()
            np.savez(buffer, *(tensor.numpy() for tensor in self._tensors))
            with suppress(OSError), filelock.FileLock(f"{self._file}.lock"):
                write_atomically(self._file, buffer.getvalue())

    def fetch(
        self, rows: Indices, size: int, device: torch.device, rng: RandomState | None
    ) -> Iterator[Batch]:
        """Yield the features and labels of these samples in batches."""
        self.compute(lambda done: None)
        for batch_rows in torch.split(torch.as_tensor(rows), size):
            content = tuple(tensor[batch_rows].to(device) for tensor in self._tensors)
            yield Batch(content, len(batch_rows))

    def original_bytes(self, rows: Indices) -> bytes:
        """Return the bytes of some images or texts, to identify them without their features."""
        return self._shard.subset(rows).identifying_bytes()
