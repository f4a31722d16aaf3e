"""The interface of a job, and the state that jobs pass from step to step.

A *job* is one stage of a run on the server.

A run is a list of jobs, such as agreeing on a schema, training in rounds, and comparing with
training alone. The server stores a checkpoint after each step, and resumes from the last one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .events import EventBus
from .federation import Federation
from .messages import HOLDOUT_PREFIX, Request, Work
from .updates.layout import EXTRA, SITE_BIASES
from .updates.weights import Weights

Row = dict[str, Any]  # One round's metrics, by the names of their columns in metrics.csv.


class LastAcceptedUpdate(NamedTuple):
    """Identifies the last round and request in which a client's update went into the model."""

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
        """Prefix the names of a second model's weights, so that they fit in the strategy's state.

        That model was fitted without the held-out rows, and so can be scored on them.
        """
        return {HOLDOUT_PREFIX + name: tensor for name, tensor in weights.items()}

    @property
    def holdout_tensors(self) -> Weights:
        """The weights of a second model that was fitted without the held-out rows, if there is one.

        Their names have the prefix under which they are stored in the strategy's state.
        """
        return {name: t for name, t in self.strategy.items() if name.startswith(HOLDOUT_PREFIX)}

    @property
    def site_weights(self) -> Weights:
        """The model to send to the sites: `weights`, with each site's bias if it has its own."""
        return self.weights | {n: t for n, t in self.strategy.items() if n == EXTRA + SITE_BIASES}

    @property
    def holdout_weights(self) -> Weights:
        """The weights to score on held-out rows, which must not have been fitted on those rows.

        They are `weights`, unless the run has fitted a second model for this purpose.
        """
        tensors = self.holdout_tensors.items()
        return {name.removeprefix(HOLDOUT_PREFIX): t for name, t in tensors} or self.site_weights

    def request(self, shard: int, work: Work | None = None) -> Request:
        """Build a request that tells a client which of its updates the server last accepted.

        The client continues from the state that it had after that update.
        """
        if counted := self.counted.get(shard):
            return Request(work, last_counted=counted.exchange, last_counted_round=counted.round)
        return Request(work)


@dataclass(frozen=True)
class RunState:
    """The results of a run's stages so far, such as the global model and a table's schema."""

    model: GlobalState
    metrics: tuple[Row, ...] = ()  # A row for each round, from round 0.
    results: dict[str, Any] = field(default_factory=dict)  # Other results, as JSON values by name.


class Job(ABC):
    """One stage of a run, which advances in steps by querying the clients."""

    @abstractmethod
    def is_done(self, state: RunState) -> bool:
        """Return whether this stage of the run is complete, so that a resumed run skips it."""

    @abstractmethod
    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Do this stage's next step, such as a training round, and return the run's new state.

        A crash makes the step run again.
        """

    @abstractmethod
    async def report(self, state: RunState, events: EventBus) -> None:
        """Announce the result of the last step, such as a round, once it is in the checkpoint."""
