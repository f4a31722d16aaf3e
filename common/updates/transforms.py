"""Transforms, which change a client's update, as one flat vector, before it is uploaded."""

from dataclasses import dataclass

from torch import Tensor

from ..errors import BadReplyError
from ..messages import TrainRequest
from ..privacy import noise
from ..settings import NOISE_RANGE, PrivacySettings
from .round_inputs import ClientRoundInputs


class Transform:
    """The base class of the steps that a client applies to its update after training."""

    def check_request(self, request: TrainRequest) -> None:
        """Raise an error, before any training, if the client must not answer this request."""

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        """Return the update to upload in place of the given one, such as a clipped copy."""
        raise NotImplementedError


@dataclass(frozen=True)
class ClipUpdate(Transform):
    """Scales the whole update down to an L2 norm of at most `max_norm`."""

    max_norm: float

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        """Return the clipped update."""
        return noise.clip(delta, self.max_norm)


@dataclass(frozen=True)
class GaussianNoise(Transform):
    """Adds the Gaussian noise of local differential privacy to an update that has been clipped.

    Compressing the update afterwards costs no further privacy.
    """

    settings: PrivacySettings
    seed: int

    def check_request(self, request: TrainRequest) -> None:
        """Refuse a request whose noise multiplier is missing or out of range."""
        if not NOISE_RANGE[0] <= request.noise_multiplier <= NOISE_RANGE[1]:
            raise BadReplyError("the request has no usable noise multiplier")

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        """Return the update with as much noise as the server's request asks for."""
        request = turn.request
        source = noise.random_source(self.settings, self.seed, "noise", request.round, turn.key)
        std = request.noise_multiplier * self.settings.dp_clip
        return delta + noise.gaussian(len(delta), std, source)
