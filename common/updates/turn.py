"""What a client has in hand between its training and its upload."""

from dataclasses import dataclass, field
from typing import Any

from ..messages import Masking, TrainRequest
from ..strategies.fedavg import Vectors
from .weights import Weights


@dataclass(frozen=True)
class Turn:
    """One client's part in one round."""

    request: TrainRequest
    key: int  # what this client's randomness derives from, with the seed and the round
    weight: int  # of its update in the mean
    shard: int = 0
    masking: Masking | None = None
    # From its last turn that counted:
    state: Vectors | None = field(default_factory=dict)  # the strategy's; None if that is lost
    state_round: int | None = None  # which round that was, if the server tells
    kept: Vectors = field(default_factory=dict)  # the codec's
    store: dict[str, Any] = field(default_factory=dict)  # the user's, which training changes
    personal: Weights = field(default_factory=dict)  # the tensors that are its own


@dataclass(frozen=True)
class Trained:
    """The outcome of local training. Neither model has its frozen parameters."""

    old: Weights  # the global model
    new: Weights
    extras: Vectors  # for the server's half of the strategy
    state: Vectors  # for the client's half to have in its next turn, if this one counts
    figures: dict[str, float]  # of the training: as a rule, its mean "loss"
    personal: Weights = field(default_factory=dict)  # to keep, and to be scored with
