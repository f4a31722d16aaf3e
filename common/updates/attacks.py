"""What a hostile client in a study does on its own. `server/aggregation/collusion.py` has the rest.

Only parameters are attacked. A BatchNorm variance with its sign flipped would make every answer
NaN, which tells nothing of an aggregator.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .. import seeds
from ..data.catalog import Labels
from ..data.shard import Batch, Shard
from ..data.survey import target_key, target_of
from ..errors import InputError
from .transforms import Transform
from .turn import Turn


@dataclass(frozen=True)
class SignFlip(Transform):
    """delta <- -scale * delta"""

    scale: float
    parameters: int

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        delta[: self.parameters] *= -self.scale
        return delta


@dataclass(frozen=True)
class Noise(Transform):
    """delta <- N(0, scale^2) for each value"""

    scale: float
    parameters: int
    seed: int

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        rng = seeds.generator(self.seed, "attack", turn.request.round, turn.key)
        delta[: self.parameters] = torch.from_numpy(rng.normal(0, self.scale, self.parameters))
        return delta


@dataclass(frozen=True, eq=False)
class FlippedLabels(Shard):
    """y <- classes - 1 - y"""

    shard: Shard
    classes: int

    def __len__(self) -> int:
        return len(self.shard)

    def content(self) -> bytes:
        return self.shard.content()

    def prepare(self, on_step: Callable[[float], None]) -> None:
        self.shard.prepare(on_step)

    def steps(self, size: int) -> int:
        return self.shard.steps(size)

    def offsets(self) -> Tensor | None:
        return None if (offsets := self.shard.offsets()) is None else offsets.flip(0)

    def part(self, places: Labels) -> "FlippedLabels":
        return replace(self, shard=self.shard.part(places))

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        return map(self._flipped, self.shard.batches(size, device, rng))

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        return map(self._flipped, self.shard.batches_in(order, size, device, rng))

    def _flipped(self, batch: Batch) -> Batch:
        content = batch.content
        if not (self.classes and isinstance(labels := target_of(content), Tensor)):
            raise InputError("label-flip needs labels that are classes. Choose another attack.")
        flipped = torch.where(labels < 0, labels, self.classes - 1 - labels)
        if isinstance(content, Mapping):
            return Batch({**content, target_key(content): flipped}, batch.size)
        parts = *content[:-1], flipped
        return Batch(content._make(parts) if hasattr(content, "_make") else parts, batch.size)
