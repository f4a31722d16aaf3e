"""FedAvg (McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data"), and the hooks that every other strategy overrides.

    w <- w + sum_k (n_k / n) (w_k - w)      over this round's participants k, with n = sum_k n_k

A round calls the hooks in this order: select, broadcast, correction, penalty, personal, revise,
finish, aggregate, step. Vectors are flat, and cover the trainable parameters only. *Extras* are
further vectors that a client uploads, and that are averaged like its update.

A strategy keeps nothing on `self` but its settings. State is passed into the hooks and returned
from them, so that the server's state can be checkpointed, and a client's can be rolled back if its
update does not *count*. An update does not count if it is refused, or if its round is tried again.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..settings import StrategySettings, TrainingSettings
from ..traits import Trait
from .options import parse_options

Vectors = dict[str, Tensor]


def _not_in_a_round(*arguments: object) -> Any:
    """Replace the callbacks of a `LocalRound` that was built without a model, as in a test."""
    raise TypeError("only the LocalRound of a real round has a model")


@dataclass(frozen=True)
class LocalRound:
    """What a client knows about the current round, as passed to the strategy's methods."""

    start: Tensor  # The global parameters at the start of the round.
    received: Vectors  # What the server's `broadcast` returned.
    # The state from this client's last `finish` whose update counted. It is None if that state
    # was lost, for example with the disk of the client that held this shard before.
    state: Vectors | None
    settings: TrainingSettings  # `lr` is this round's learning rate.
    steps: int  # The number of training steps in this round.
    sizes: tuple[int, ...] = ()  # `vector.split(sizes)` gives a view of each parameter tensor.
    state_round: int | None = None  # The round that `state` is from, if the server reports it.
    round: int = 0
    client: int = 0  # The number of this client's shard.
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    progress: Callable[[float], None] = lambda share: None  # Reports progress, from 0 to 1.
    # Free storage across rounds, as this client left it in its last round that counted.
    store: dict[str, Any] = field(default_factory=dict)
    # Returns a copy of the model with the given parameters, in eval() mode and without gradients.
    # Another call with the same tensor returns the same copy.
    model_with: Callable[[Tensor], nn.Module] = _not_in_a_round
    # Returns the task's loss for a model and a batch.
    loss: Callable[[nn.Module, Any], Tensor] = _not_in_a_round

    @property
    def global_model(self) -> nn.Module:
        """Return a frozen copy of the global model at the start of the round."""
        return self.model_with(self.start)

    @property
    def effective_steps(self) -> float:
        """Return the number of training steps, adjusted for momentum.

        This is how far a constant gradient of 1 would move a weight, in units of the learning rate.
        With momentum rho, step t moves it by 1 + rho + ... + rho^(t-1). This sums over t.
        """
        rho = self.settings.momentum
        return (self.steps - rho * (1 - rho**self.steps) / (1 - rho)) / (1 - rho)


@dataclass(frozen=True)
class ClientInfo:
    """What the server knows about one ready client, as passed to `select`."""

    client: int  # The number of the client's shard.
    samples: int
    sampled: bool  # Whether the default random sampling would choose it in this round.
    updates: int = 0  # How many of its updates have counted so far.
    last_round: int | None = None  # The last round in which its update counted.
    loss: float | None = None  # Its training loss in that round, if it reported one.


@dataclass(frozen=True)
class ClientUpdate:
    """One client's update, as passed to `aggregate`."""

    client: int
    samples: int  # As reported by the client. The server cannot verify it.
    loss: float | None
    delta: Tensor
    extras: Vectors


@dataclass(frozen=True)
class Average:
    """The mean of a round's updates, weighted by sample count, as passed to `step`."""

    delta: Tensor
    extras: Vectors
    share: float  # The share of the federation's samples that took part in the round.
    round: int = 0
    population: int = 1  # All samples. It grows when a client with its own data joins.


@dataclass(frozen=True)
class Correction:
    """A term that a client adds to its gradient at every step: pull * w + offset."""

    offset: Tensor
    pull: float = 0.0


@dataclass(frozen=True)
class FedAvg:
    """Federated averaging, and the base class of every strategy.

    Override the hooks in which your method differs. Which other settings a strategy can be combined
    with follows from the hooks that it overrides. Declare settings of its own, with types and
    defaults, in a nested class `Options`, and read them from `self.options`.
    """

    # The fields of `settings` that the strategy reads. Changing any other one is refused, except
    # for a user's class without `Options`, which may read any.
    settings_read: ClassVar[tuple[str, ...]] = ()
    # Traits of other parts for which the method's formulas do not hold, each with the reason.
    forbids: ClassVar[Mapping[Trait, str]] = {}

    settings: StrategySettings = field(default_factory=StrategySettings)

    @cached_property
    def options(self) -> SimpleNamespace:
        """Return the values of the settings that the strategy declares in its class `Options`."""
        return SimpleNamespace(**dict(parse_options(type(self), self.settings.option)))

    @classmethod
    def overrides(cls, hook: str) -> bool:
        """Return whether this strategy overrides the named hook. Callers skip the other hooks."""
        return getattr(cls, hook) is not getattr(FedAvg, hook)

    def extras(self, parameters: int) -> dict[str, int]:
        """Return the name and length of each vector that a client uploads beside its update."""
        return {}

    def derived_extras(self, delta: Tensor, extras: Vectors) -> Vectors:
        """Compute on the server the strategy's extra vectors that follow from a client's upload.

        These need not be uploaded, since the server computes them itself.
        """
        return {}

    # The client's half

    def correction(self, local: LocalRound) -> Correction | None:
        """Return the term to add to the gradient at each local step, if any."""
        return None

    def penalty(self, model: nn.Module, batch: Any, local: LocalRound) -> Tensor | None:
        """Return the term to add to the loss at each local step, if any."""
        return None

    def personal(self, local: LocalRound) -> Correction | None:
        """Return the term to add to the gradient of the client's personal model, if it has one.

        If this returns a Correction, the client trains a second model. It keeps that model between
        rounds, never uploads it, and is scored with it.
        """
        return None

    def revise(self, local: LocalRound, delta: Tensor) -> Tensor:
        """Return the update to upload, given `delta`, the change that local training made."""
        return delta

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """Return the extra vectors to upload and the client state to keep, after local training."""
        return {}, {}

    # The server's half

    def select(self, round: int, clients: Sequence[ClientInfo]) -> Sequence[ClientInfo | int]:
        """Return the clients that train in this round, or the numbers of their shards."""
        return [client for client in clients if client.sampled]

    def broadcast(self, state: Vectors) -> Vectors:
        """Return the vectors that the server sends to the clients beside the global model."""
        return {}

    def aggregate(
        self, state: Vectors, updates: Sequence[ClientUpdate]
    ) -> Tensor | tuple[Tensor, Vectors]:
        """Combine the clients' updates into the one vector from which the server takes its step.

        An override may also return a pair: that vector, and the state that `step` receives.
        """
        total = sum(update.samples for update in updates)
        weighted = [update.delta * (update.samples / total) for update in updates]
        return torch.stack(weighted).sum(0)

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Return the change to the global parameters, and the server's next state.

        In the first round, `state` is empty.
        """
        return average.delta, state
