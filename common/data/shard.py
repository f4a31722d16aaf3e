"""All that training and scoring know about data."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from .catalog import Labels


class Batch(NamedTuple):
    content: Any  # as a DataLoader would yield it: as a rule, (inputs, targets)
    size: int  # in samples, which the content need not show


class Shard:
    """Some samples. This base has none."""

    def __len__(self) -> int:
        return 0

    def prepare(self, on_step: Callable[[float], None]) -> None:
        """Do any slow work that its first pass would need."""

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        """One pass: for training with `rng`, else in the stored order."""
        return iter(())

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        """The samples at these places."""
        raise NotImplementedError

    def part(self, places: Labels) -> "Shard":
        """The samples at these places, as a shard of their own."""
        raise NotImplementedError

    def steps(self, size: int) -> int:
        """The number of batches in a pass for training."""
        return math.ceil(len(self) / size)

    def offsets(self) -> torch.Tensor | None:
        """What training adds to the model's score for each class, if anything."""
        return None

    def content(self) -> bytes:
        """That of the first few samples, to tell this data from other data."""
        batch = next(self.batches(8, torch.device("cpu"))).content
        return b"".join(part.reshape(-1).view(torch.uint8).numpy().tobytes() for part in batch)

    def as_given(self) -> Any:
        """The samples as the object that a user's `fit` or `evaluate` takes."""
        raise NotImplementedError


def even_batches(order: Labels, most: int) -> list[tuple[Labels, int]]:
    """Runs of `order`, each with its batch size. The sizes differ by one at most.

    Were the remainder a batch of its own, training could end with a full step on one image, which
    can cost ten points on CIFAR-10.
    """
    size, larger = divmod(len(order), math.ceil(len(order) / most))
    cut = larger * (size + 1)
    return [(part, n) for part, n in ((order[:cut], size + 1), (order[cut:], size)) if len(part)]
