"""The interface of a job, and the state that jobs pass from step to step.

A run is a list of jobs, such as agreeing on a schema, training in rounds, and comparing with
training alone. The server stores a checkpoint after each step, and resumes from the last one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .events import EventBus
from .federation import Federation
from .messages import HOLDOUT_PREFIX, Request, Work
from .updates.weights import Weights

Row = dict[str, Any]  # One round's metrics, by the names of their columns in metrics.csv.


class LastAcceptedUpdate(NamedTuple):
    """The round, and the request in it, in which a client's update last went into the model."""

    exchange: str
    round: int


@dataclass(frozen=True)
class GlobalState:
    """The global model after a round, with all else that the next round starts from."""

    round: int  # The last round that is complete.
    weights: Weights  # Empty until the run has a model.
    strategy: Weights = field(default_factory=dict)  # The strategy's state on the server.
    # By shard. This tells a client which version of its own state to continue from.
    counted: dict[int, LastAcceptedUpdate] = field(default_factory=dict)
    schedule: dict[str, Any] = field(default_factory=dict)  # The schedule's state, as JSON values.
    # By round: older global models, from which clients in buffered rounds are still training.
    earlier: dict[int, Weights] = field(default_factory=dict)

    @staticmethod
    def as_holdout_tensors(weights: Weights) -> Weights:
        """Name the weights of a fit without the holdouts, so that `strategy` can hold them."""
        return {HOLDOUT_PREFIX + name: tensor for name, tensor in weights.items()}

    @property
    def holdout_tensors(self) -> Weights:
        """The weights of a fit without the holdouts, if there is one, under their stored names."""
        return {name: t for name, t in self.strategy.items() if name.startswith(HOLDOUT_PREFIX)}

    @property
    def holdout_weights(self) -> Weights:
        """The model to score on holdouts. It is `weights`, unless those were fitted on them."""
        tensors = self.holdout_tensors.items()
        return {name.removeprefix(HOLDOUT_PREFIX): t for name, t in tensors} or self.weights

    def request(self, shard: int, work: Work | None = None) -> Request:
        """Build a request that also names the version of the client's state to continue from."""
        if counted := self.counted.get(shard):
            return Request(work, last_counted=counted.exchange, last_counted_round=counted.round)
        return Request(work)


@dataclass(frozen=True)
class RunState:
    """Everything that the stages of a run, such as schema agreement and training, have produced."""

    model: GlobalState
    metrics: tuple[Row, ...] = ()  # A row for each round, from round 0.
    results: dict[str, Any] = field(default_factory=dict)  # Other results, as JSON values by name.


class Job(ABC):
    """One stage of a run, which advances in steps by querying the clients."""

    @abstractmethod
    def is_done(self, state: RunState) -> bool:
        """Return whether this job has no step left. A resumed run skips jobs that are done."""

    @abstractmethod
    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Do the job's next step, such as a training round, and return the run's new state.

        A crash makes the step run again.
        """

    @abstractmethod
    async def report(self, state: RunState, events: EventBus) -> None:
        """Announce the result of the job's last step, such as a round, once it is checkpointed."""
