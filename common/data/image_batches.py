"""Serve decoded images in batches, which are augmented and normalized one at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import torch
from numpy.random import RandomState
from torch import Tensor

from ..device import allows_channels_last
from ..settings import MODEL_NAMES, Experiment, TrainingSettings
from .catalog import ImageDatasetSpec, Indices, Labels, Pixels
from .holdout import Keys, hash_contents
from .image_cache import DecodedImages
from .shard import Batch, Shard


@dataclass(frozen=True)
class ImageSource:
    """The decoded images of a data set, from which each client's share is taken."""

    dataset: ImageDatasetSpec
    images: DecodedImages

    @property
    def classes(self) -> Sequence[str]:
        """The class names, in the order of their labels."""
        return self.dataset.classes

    @property
    def labels(self) -> Labels:
        """The label of each image."""
        return self.images.labels

    @property
    def fingerprint(self) -> str:
        """A hash of all the images and labels."""
        return self.images.fingerprint

    @cached_property
    def record_keys(self) -> Keys:
        """A hash of each image's pixels, whatever its file's name and format."""
        return hash_contents(image.tobytes() for image in self.images.pixels)

    @property
    def content_hashes(self) -> Keys:
        """A 64-bit value for each image, which changes if the data set changes.

        It combines the image's row number with one hash of all the images and labels. No image
        needs a hash of its own, because the rows are already sorted by their content.
        """
        return np.arange(len(self), dtype=np.uint64) ^ hash_contents([self.fingerprint.encode()])

    def __len__(self) -> int:
        return len(self.labels)

    def shard(self, rows: Indices, experiment: Experiment, to_score: bool = False) -> Shard:
        """Return a shard of the images in `rows`."""
        settings = experiment.training
        if experiment.model.pretrained:
            return Shard(rows, partial(self._fetch_from_disk, settings), shuffle=settings.shuffle)
        # A user's model may call .view(), which fails on tensors in the channels-last format.
        is_built_in_model = experiment.model.model in MODEL_NAMES
        return image_shard(
            self.dataset,
            self.images.pixels,
            self.labels,
            settings,
            rows,
            channels_last=is_built_in_model,
        )

    def _fetch_from_disk(
        self,
        settings: TrainingSettings,
        rows: Indices,
        size: int,
        device: torch.device,
        rng: RandomState | None,
    ) -> Iterator[Batch]:
        """Yield batches while copying only one at a time, so the images can stay on the disk."""
        for start in range(0, len(rows), size):
            batch_rows = rows[start : start + size]
            batcher = ImageBatcher(
                self.dataset,
                self.images.pixels,
                self.labels,
                settings,
                batch_rows,
                channels_last=False,
            )
            yield from batcher(np.arange(len(batch_rows)), size, device, rng)


def image_shard(
    dataset: ImageDatasetSpec,
    pixels: Pixels,
    labels: Labels,
    settings: TrainingSettings,
    rows: Indices | slice = slice(None),
    *,
    channels_last: bool = True,
) -> Shard:
    """Return a shard that copies its images to the training device when it is first used."""
    batcher = ImageBatcher(dataset, pixels, labels, settings, rows, channels_last=channels_last)
    num_images = len(batcher.labels)
    logit_offsets = None
    if settings.adjust_logits:
        # Logit adjustment (Menon et al., 2021). A class that the shard lacks counts as one image.
        class_counts = batcher.labels.bincount(minlength=len(dataset.classes)).clamp(min=1)
        logit_offsets = (class_counts / num_images).log()
    return Shard(
        np.arange(num_images),
        batcher,
        shuffle=settings.shuffle,
        even_batches=settings.even_batches,
        logit_offsets=logit_offsets,
    )


class ImageBatcher:
    """A callable that makes batches of a client's images, and crops, flips and normalizes them.

    The images stay uint8, a quarter of the size of floats, until they are put into a batch.
    """

    def __init__(
        self,
        dataset: ImageDatasetSpec,
        pixels: Pixels,
        labels: Labels,
        settings: TrainingSettings,
        rows: Indices | slice,
        *,
        channels_last: bool,
    ) -> None:
        self._uncopied = pixels, rows
        self.labels = torch.from_numpy(np.array(labels[rows]))
        self._settings = settings
        self._channels_last = channels_last
        mean, std = (dataset.mean, dataset.std) if settings.normalize else ([0.0], [1.0])
        self._mean_and_std = tuple(mean), tuple(std)
        self._row_shape = tuple(dataset.shape[1:])

    @cached_property
    def pixels(self) -> Tensor:
        """The shard's images, copied to the training device on first use.

        A simulated client that only scores never needs them.
        """
        pixels, rows = vars(self).pop("_uncopied")
        return torch.from_numpy(np.require(pixels[rows], requirements=["C", "W"]))

    def __call__(
        self, rows: Indices, size: int, device: torch.device, rng: RandomState | None
    ) -> Iterator[Batch]:
        """Yield the images at these positions in batches. They are augmented if `rng` is given."""
        self.pixels = self.pixels.to(device)
        self.labels = self.labels.to(device)
        mean, std = (_for_row(values, self._row_shape, device) for values in self._mean_and_std)
        positions = torch.tensor(rows).to(device)
        crops = self._draw_crops(rows, device, rng) if rng and self._settings.augments else None
        for start in range(0, len(rows), size):
            batch = slice(start, start + size)
            if crops:
                line_starts, columns = crops
                pixel_indices = (line_starts[batch] + columns[batch]).view(-1)
                images = self.pixels.flatten(0, 2).index_select(0, pixel_indices)
                images = images.view(-1, *self.pixels.shape[1:])
            else:
                images = self.pixels.index_select(0, positions[batch])
            # permute changes only the strides, and the result is in the channels-last format.
            inputs = images.float().sub_(mean).div_(std).permute(0, 3, 1, 2)
            if not (self._channels_last and allows_channels_last(device)):
                inputs = inputs.clone(memory_format=torch.contiguous_format)
            yield Batch((inputs, self.labels[positions[batch]]), len(inputs))

    def _draw_crops(
        self, rows: Indices, device: torch.device, rng: RandomState
    ) -> tuple[Tensor, Tensor]:
        """Draw a random crop and flip for each image, as indices into the list of all pixels.

        The two results have the shapes (N, height, 1) and (N, 1, width), and their sum gives the
        index of every pixel of the cropped images.
        """
        height, width = self.pixels.shape[1:3]
        ys = _draw_crop_coordinates(height, len(rows), self._settings, rng)
        xs = _draw_crop_coordinates(width, len(rows), self._settings, rng)
        if self._settings.augment or self._settings.flip:
            xs = np.where(rng.rand(len(rows), 1) < 0.5, xs[:, ::-1], xs)
        line_starts = (rows[:, None] * height + ys) * width
        return (
            torch.tensor(line_starts[:, :, None]).to(device),
            torch.tensor(xs[:, None]).to(device),
        )


@cache
def _for_row(by_channel: tuple[float, ...], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Turn a mean or standard deviation for each channel into a tensor for one row of pixels.

    The values are scaled from 0-1 to 0-255, and repeated for each pixel of the row. Normalizing a
    whole row at a time is faster than broadcasting over three channels.
    """
    return (255 * torch.tensor(by_channel).expand(shape)).to(device)


def _draw_crop_coordinates(
    side: int, num_images: int, settings: TrainingSettings, rng: RandomState
) -> Indices:
    """Return, for each image, the coordinates along one axis of a random reflect-padded crop."""
    pad = math.ceil(side / 8) if settings.augment else settings.shift  # 4 for CIFAR-10 and MNIST
    padded = np.pad(np.arange(side), pad, mode="reflect")
    return np.take(padded, rng.randint(2 * pad + 1, size=(num_images, 1)) + np.arange(side))
