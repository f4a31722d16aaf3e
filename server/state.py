"""What one round hands to the next, and what it leaves in the history."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.strategies.fedavg import Vectors
from ..common.updates.weights import Weights

Row = dict[str, Any]  # a round's figures, by their columns in metrics.csv


class Counted(NamedTuple):
    """The last time that a shard's update went into the global model."""

    exchange: str
    round: int


@dataclass(frozen=True)
class GlobalState:
    round: int  # the last one that is complete
    weights: Weights  # the global model
    strategy: Vectors = field(default_factory=dict)  # the state of the strategy's server half
    # By shard. It tells a client which version of its own state to go on from.
    counted: dict[int, Counted] = field(default_factory=dict)
