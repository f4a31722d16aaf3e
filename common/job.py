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
        """Add `HOLDOUT_PREFIX` to the names of some weights, to store them in the `strategy` dict.

        The prefix marks the weights of a model that was fitted without the held-out rows, and that
        is kept beside the global model to be scored on those rows.
        """
        return {HOLDOUT_PREFIX + name: tensor for name, tensor in weights.items()}

    @property
    def holdout_tensors(self) -> Weights:
        """The weights of a second model that was fitted without the held-out rows, or {}.

        A regression has such a model for scoring, since its final model is fitted on all rows. The
        names still begin with `HOLDOUT_PREFIX`, as they are stored in the `strategy` dict.
        """
        return {name: t for name, t in self.strategy.items() if name.startswith(HOLDOUT_PREFIX)}

    @property
    def site_weights(self) -> Weights:
        """The global model's weights, as they are sent to the sites.

        If a regression has an intercept for each site, a tensor with those intercepts is added.
        """
        return self.weights | {n: t for n, t in self.strategy.items() if n == EXTRA + SITE_BIASES}

    @property
    def holdout_weights(self) -> Weights:
        """The weights to use when the model is scored on held-out rows.

        Normally these are the global model's. If that model was fitted on the held-out rows too, as
        a regression is, they are the weights of a second model that has not seen those rows.
        """
        tensors = self.holdout_tensors.items()
        return {name.removeprefix(HOLDOUT_PREFIX): t for name, t in tensors} or self.site_weights

    def request(self, shard: int, work: Work | None = None) -> Request:
        """Build a request that asks the client with this shard number to do `work`.

        The request also names the client's last update that the server accepted. The client then
        continues from the state that it saved with that update.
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
        """Publish the result of the step that has just ended, such as a training round.

        The server calls this only after it has saved that step in the checkpoint.
        """
