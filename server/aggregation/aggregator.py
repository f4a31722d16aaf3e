"""The base class of aggregators. Updates arrive in any order, which must not change the result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from ...common.federation import PartialSum
from ...common.job import Row
from ...common.settings import Experiment
from ...common.updates.layout import FlatUpdate, UpdateLayout


@dataclass(frozen=True)
class RoundInfo:
    """What an aggregator knows about a round before the first update arrives."""

    experiment: Experiment
    layout: UpdateLayout
    round: int
    state: dict[str, Tensor] = field(default_factory=dict)  # The strategy's state on the server.


@dataclass(frozen=True)
class DecodedUpdate:
    """One client's update, decoded and checked."""

    shard: int
    samples: int  # Its weight in the mean.
    loss: float | None  # None if the client does not report it.
    values: FlatUpdate  # The change to the parameters and buffers, then the strategy's extras.
    metrics: Mapping[str, float] = field(default_factory=dict)  # Training metrics besides the loss.

    @cached_property
    def delta(self) -> Tensor:
        """The client's whole update as one float64 vector.

        This is for an aggregator that cannot process an update one slice at a time.
        """
        return self.values[:]


class Aggregator:
    """Combines the updates of one attempt at a round. A new one is built for each attempt."""

    # True if `add` changes nothing but `total`. The server then needs only the sum of the updates,
    # and a simulation's workers can each add up their own clients.
    is_additive = False

    def __init__(self, plan: RoundInfo) -> None:
        self.plan = plan
        self.total = PartialSum()

    def add(self, update: DecodedUpdate) -> None:
        """Include one client's update in the round's combined update."""
        raise NotImplementedError

    def result(self) -> Tensor:
        """Return the combined update, as a new float64 vector of `layout.size` values."""
        raise NotImplementedError

    def metrics(self) -> Row:
        """Return the columns that this aggregator adds to the round's row of metrics."""
        return {}
