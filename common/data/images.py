"""Images as shards: decoded once, and augmented and normalised a batch at a time."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ..device import CPU, allows_channels_last
from ..settings import MODEL_NAMES, Experiment, TrainingSettings
from .catalog import Dataset, Labels, Pixels
from .shard import Batch, Shard, even_batches
from .store import Images


@dataclass(frozen=True)
class ImageSource:
    dataset: Dataset
    images: Images

    @property
    def classes(self) -> Sequence[str]:
        return self.dataset.classes

    @property
    def labels(self) -> Labels:
        return self.images.labels

    @property
    def fingerprint(self) -> str:
        return self.images.fingerprint

    def __len__(self) -> int:
        return len(self.labels)

    def shard(self, rows: Labels, experiment: Experiment, to_score: bool = False) -> Shard:
        if experiment.model.pretrained:
            return MappedShard(self, rows, experiment.training)
        # A user's model may call .view(), which fails on tensors that are not in the usual layout.
        tuned = experiment.model.model in MODEL_NAMES
        arrays = self.images.pixels, self.labels
        return ImageShard(self.dataset, *arrays, experiment.training, rows, channels_last=tuned)


class ImageShard(Shard):
    """Images stay uint8, a quarter the size of floats, and are normalised a batch at a time."""

    def __init__(
        self,
        dataset: Dataset,
        pixels: Pixels,
        labels: Labels,
        settings: TrainingSettings,
        rows: Labels | slice = slice(None),
        *,
        channels_last: bool = True,
    ) -> None:
        self._unread = pixels, rows
        self.labels = torch.tensor(labels[rows])
        self.settings, self.channels_last = settings, channels_last
        self._classes = len(dataset.classes)
        mean, std = (dataset.mean, dataset.std) if settings.normalize else ([0.0], [1.0])
        # Spelt out for a whole row of pixels: arithmetic on three values at a time is slow.
        self.mean, self.std = (255 * torch.tensor(v).expand(dataset.shape[1:]) for v in (mean, std))

    @cached_property
    def pixels(self) -> torch.Tensor:
        """Gathered when they are first used: a virtual client that only scores never does."""
        pixels, rows = vars(self).pop("_unread")
        return torch.from_numpy(np.require(pixels[rows], requirements=["C", "W"]))

    def __len__(self) -> int:
        return len(self.labels)

    def part(self, places: Labels) -> "ImageShard":
        part = copy.copy(self)
        part.pixels, part.labels = self.pixels[places], self.labels[places]
        return part

    def as_given(self) -> TensorDataset:
        [((images, labels), _)] = self.batches(len(self), CPU)
        return TensorDataset(images.contiguous(), labels)

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        order = (
            rng.permutation(len(self)) if rng and self.settings.shuffle else np.arange(len(self))
        )
        runs = even_batches(order, size) if rng and self.settings.even_batches else [(order, size)]
        return (batch for run in runs for batch in self.batches_in(*run, device, rng))

    def offsets(self) -> torch.Tensor | None:
        """Logit adjustment (Menon et al., 2021). A class that it lacks counts as one image."""
        if not self.settings.adjust_logits:
            return None
        return (self.labels.bincount(minlength=self._classes).clamp(min=1) / len(self)).log()

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        self.pixels, self.labels = self.pixels.to(device), self.labels.to(device)
        mean, std, rows = self.mean.to(device), self.std.to(device), torch.tensor(order).to(device)
        crops = None
        if rng and self.settings.augments:
            height, width = self.pixels.shape[1:3]
            ys, xs = (_crops(side, len(order), self.settings, rng) for side in (height, width))
            if self.settings.augment or self.settings.flip:
                xs = np.where(rng.rand(len(order), 1) < 0.5, xs[:, ::-1], xs)
            starts = (order[:, None] * height + ys) * width  # of rows, among all the pixels
            crops = [torch.tensor(part).to(device) for part in (starts[:, :, None], xs[:, None])]
        for start in range(0, len(order), size):
            batch = slice(start, start + size)
            if crops:
                places = (crops[0][batch] + crops[1][batch]).view(-1)
                images = self.pixels.flatten(0, 2).index_select(0, places)
                images = images.view(-1, *self.pixels.shape[1:])
            else:
                images = self.pixels.index_select(0, rows[batch])
            # Only the strides change: this is PyTorch's channels_last layout.
            inputs = images.float().sub_(mean).div_(std).permute(0, 3, 1, 2)
            if not (self.channels_last and allows_channels_last(device)):
                inputs = inputs.clone(memory_format=torch.contiguous_format)
            yield Batch((inputs, self.labels[rows[batch]]), len(inputs))


@dataclass(frozen=True, eq=False)
class MappedShard(Shard):
    """Only a batch is ever copied, so the images may lie on the disk."""

    source: ImageSource
    rows: Labels
    settings: TrainingSettings

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, places: Labels) -> "MappedShard":
        return replace(self, rows=self.rows[places])

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        shuffled = rng and self.settings.shuffle
        order = rng.permutation(len(self)) if rng and shuffled else np.arange(len(self))
        return self.batches_in(order, size, device, rng)

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        source = self.source
        for start in range(0, len(order), size):
            rows = self.rows[order[start : start + size]]
            arrays = source.images.pixels[rows], source.labels[rows]
            some = ImageShard(source.dataset, *arrays, self.settings, channels_last=False)
            yield from some.batches_in(np.arange(len(rows)), size, device, rng)


def _crops(
    side: int, number: int, settings: TrainingSettings, rng: np.random.RandomState
) -> Labels:
    """For each image, which of its rows (or columns) a random crop of its padded self shows."""
    pad = math.ceil(side / 8) if settings.augment else settings.shift  # 4 for CIFAR-10 and MNIST
    padded = np.pad(np.arange(side), pad, mode="reflect")
    return np.take(padded, rng.randint(2 * pad + 1, size=(number, 1)) + np.arange(side))
