"""The inputs and the result of one client's training in one round."""

from dataclasses import dataclass, field
from typing import Any

from ..messages import Masking, TrainRequest
from ..strategies.fedavg import Vectors
from .weights import Weights


@dataclass(frozen=True)
class ClientRoundInputs:
    """What a client knows in one round: the request, and the state from its earlier rounds."""

    request: TrainRequest
    key: int  # This client's randomness derives from it, the seed and the round.
    weight: int  # The weight of its update in the mean.
    shard: int = 0
    masking: Masking | None = None
    # The rest is the state from the client's last accepted round.
    state: Vectors | None = field(default_factory=dict)  # The strategy's, or None if it is lost.
    state_round: int | None = None  # The number of that round.
    codec_state: Vectors = field(default_factory=dict)  # The codec's, such as its residual.
    store: dict[str, Any] = field(default_factory=dict)  # The user's `local.store`.
    personal: Weights = field(default_factory=dict)  # The client's personal tensors.


@dataclass(frozen=True)
class TrainingResult:
    """The result of a client's training in one round. The weights exclude frozen tensors."""

    old: Weights  # The global model before training.
    new: Weights
    extras: Vectors  # Vectors to upload for the strategy on the server.
    state: Vectors  # The strategy's state for the next round, if this update is accepted.
    metrics: dict[str, float]  # The training metrics, usually the mean "loss".
    personal: Weights = field(default_factory=dict)  # The tensors that stay on the client.
