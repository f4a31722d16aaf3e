"""Transforms: each changes an update, as one flat vector, before it leaves its client."""

from dataclasses import dataclass

from torch import Tensor

from ..errors import Refused
from ..messages import TrainRequest
from ..privacy import noise
from ..privacy.mechanisms import LOCAL
from ..settings import NOISE_RANGE, PrivacySettings
from .turn import Turn


class Transform:
    def admit(self, request: TrainRequest) -> None:
        """Called before any training. Raises if the client must not take this turn."""

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        """The change that is uploaded in place of `delta`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Clip(Transform):
    """Scales the whole update down to an L2 norm of at most `bound`."""

    bound: float

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        return noise.clip(delta, self.bound)


@dataclass(frozen=True)
class LocalNoise(Transform):
    """Local differential privacy, after `Clip`. What a codec then does costs no more of it."""

    mechanism = LOCAL

    privacy: PrivacySettings
    seed: int

    def admit(self, request: TrainRequest) -> None:
        if not NOISE_RANGE[0] <= request.noise_multiplier <= NOISE_RANGE[1]:
            raise Refused("the request has no usable noise multiplier")

    def apply(self, delta: Tensor, turn: Turn) -> Tensor:
        source = noise.entropy(self.privacy, self.seed, "noise", turn.request.round, turn.key)
        deviation = turn.request.noise_multiplier * self.privacy.dp_clip
        return delta + noise.gaussian(len(delta), deviation, source)
