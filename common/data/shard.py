"""All that training and scoring know about data."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class Shard(Protocol):
    def __len__(self) -> int: ...

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[tuple[Any, Tensor]]:
        """One pass of (inputs, targets): for training with `rng`, else in the stored order."""
