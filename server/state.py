"""What one round hands to the next, and what it leaves in the history."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..common.strategies.fedavg import Vectors
from ..common.updates.weights import Weights
from ..proto import federation_pb2 as pb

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
    schedule: dict[str, Any] = field(default_factory=dict)  # what it remembers, as JSON's values
    earlier: dict[int, Weights] = field(default_factory=dict)  # global models in use, by round

    def request(self, shard: int, **work: Any) -> pb.Request:
        """One that tells the client from which version of its own state to go on, if any."""
        exchange, number = self.counted.get(shard, (None, None))
        return pb.Request(**work, last_counted=exchange, last_counted_round=number)
