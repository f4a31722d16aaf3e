"""FedAvg (McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data"), and the hooks that every other strategy overrides.

    w <- w + sum_k (n_k / n) (w_k - w)      over this round's participants k, with n = sum_k n_k

A strategy keeps nothing on `self` but its settings. State is passed into the hooks and returned
from them, so that the server's state can be checkpointed, and a client's can be rolled back if its
update is not accepted. That happens if the update is refused, or if its round is tried again.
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
    """What a client knows about the current round. Hooks and `fit` receive it as `local`."""

    start: Tensor
    """The global parameters at the start of the round, as one flat vector."""
    received: Vectors
    """The vectors that the server's `broadcast` hook returned."""
    state: Vectors | None
    """The state that `finish` returned in this client's last accepted round. It is empty in the
    client's first round, and None if the state was lost, as when another machine takes over."""
    settings: TrainingSettings
    """The settings of local training, such as `batch_size`. `lr` is this round's learning rate."""
    steps: int
    """The number of training steps in this round."""
    sizes: tuple[int, ...] = ()
    """The size of each parameter tensor. `vector.split(sizes)` gives a flat view of each."""
    state_round: int | None = None
    """The round in which `state` was saved, if the server reports it."""
    round: int = 0
    """The number of the round, counted from 1."""
    client: int = 0
    """The number of this client's shard, counted from 0."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """The device that the model is on."""
    progress: Callable[[float], None] = lambda share: None
    """Call `progress(share)` to report how much of the round is done, from 0 to 1."""
    store: dict[str, Any] = field(default_factory=dict)
    """A dict for anything that `fit` keeps between rounds, such as an optimizer's state. It holds
    what the client left in it in its last accepted round."""
    model_with: Callable[[Tensor], nn.Module] = _not_in_a_round
    """`model_with(vector)` returns a copy of the model with those parameters, in evaluation mode
    and without gradients. Another call with the same tensor returns the same copy."""
    loss: Callable[[nn.Module, Any], Tensor] = _not_in_a_round
    """`loss(model, batch)` returns the training loss of a model on a batch."""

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
    """What the server knows about one client that is ready to train. `select` receives these."""

    client: int
    """The number of the client's shard, counted from 0."""
    samples: int
    """The number of the client's training samples."""
    sampled: bool
    """Whether the default random sampling would choose the client in this round."""
    updates: int = 0
    """How many of the client's updates have been accepted so far."""
    last_round: int | None = None
    """The last round in which its update was accepted, or None if there is none yet."""
    loss: float | None = None
    """Its training loss in that round, or None if it has reported none."""


@dataclass(frozen=True)
class ClientUpdate:
    """One client's update in a round. `aggregate` receives these."""

    client: int
    """The number of the client's shard, counted from 0."""
    samples: int
    """The number of training samples that the client reports. The server cannot verify it."""
    loss: float | None
    """The client's training loss in this round, or None if it reported none."""
    delta: Tensor
    """The change that the client made to the global parameters, as one flat vector."""
    extras: Vectors
    """The further vectors that the client's `finish` hook returned, by name."""


@dataclass(frozen=True)
class Average:
    """The combined updates of a round. `step` receives it."""

    delta: Tensor
    """The mean of the updates, weighted by sample count, or the result of another aggregator."""
    extras: Vectors
    """The weighted mean of each further vector that the clients uploaded, by name."""
    share: float
    """The share of all clients' samples that took part in the round."""
    round: int = 0
    """The number of the round, counted from 1."""
    population: int = 1
    """The number of samples of all clients. It grows when a client with its own data joins."""


@dataclass(frozen=True)
class Correction:
    """A term that a client adds to its gradient at every step: `pull * w + offset`.

    Here `w` is the flat vector of the client's current parameters. For example, FedProx adds
    `mu * (w - start)`, which is `Correction(offset=-mu * local.start, pull=mu)`.
    """

    offset: Tensor
    """The constant part of the term, as one flat vector."""
    pull: float = 0.0
    """The factor by which the current parameters are multiplied."""


@dataclass(frozen=True)
class FedAvg:
    """Federated averaging (McMahan et al., 2017), and the base class of every strategy.

    To write a new method, subclass it and override the hooks in which the method differs. A round
    calls them in this order:

    1. On the server, `select` and `broadcast`.
    2. On each client, `correction`, `penalty`, `personal`, `revise` and `finish`.
    3. On the server, `aggregate`, `step` and `round_metrics`.

    Parameters and updates are flat vectors of the trainable parameters. Do not keep state on
    `self`. Return it from `finish` or `step` as a dict of vectors, so that fedloom can save it and
    restore it after a crash.

    To give the strategy settings of its own, declare them with types and defaults in a nested
    class `Options`, and read them from `self.options`. fedloom refuses settings that cannot work
    with the hooks that you override, such as a robust aggregator with `aggregate`.

    Example:
        ```python
        import fedloom


        class Damped(fedloom.FedAvg):
            class Options:
                share: float = 0.5

            def step(self, state, average):
                return self.options.share * average.delta, state


        fedloom.simulate(dataset="digits", rounds=3, strategy=Damped(), option={"share": 0.8})
        ```
    """

    settings_read: ClassVar[tuple[str, ...]] = ()
    """The built-in settings that the strategy reads, such as `("mu",)`. A run that changes any
    other field of `settings` is refused. A class of your own without `Options` may read any."""
    forbids: ClassVar[Mapping[Trait, str]] = {}
    """Properties of other settings with which the method does not work, each with the reason."""

    settings: StrategySettings = field(default_factory=StrategySettings)
    """The run's strategy settings, such as `mu` and `server_lr`."""

    @cached_property
    def options(self) -> SimpleNamespace:
        """Return the values of the settings that the strategy declares in its class `Options`."""
        return SimpleNamespace(**dict(parse_options(type(self), self.settings.option)))

    @classmethod
    def overrides(cls, hook: str) -> bool:
        """Return whether this strategy overrides the named hook. Callers skip the other hooks."""
        return getattr(cls, hook) is not getattr(FedAvg, hook)

    def extras(self, parameters: int) -> dict[str, int]:
        """Declare the further vectors that each client uploads with its update.

        `finish` returns their values, and the server averages them like the updates.

        Args:
            parameters: The number of trainable parameters.

        Returns:
            The length of each vector, by name. By default there are none.
        """
        return {}

    def derived_extras(self, delta: Tensor, extras: Vectors) -> Vectors:
        """Compute further vectors on the server, so that a client does not have to upload them.

        Args:
            delta: A client's update.
            extras: The further vectors that the client uploaded.

        Returns:
            The computed vectors, by name. By default there are none.
        """
        return {}

    # Hooks that run on a client

    def correction(self, local: LocalRound) -> Correction | None:
        """Return a term to add to the gradient at each training step. It runs on the client.

        Args:
            local: The client's view of the round.

        Returns:
            The term, or None to leave the gradient unchanged.
        """
        return None

    def penalty(self, model: nn.Module, batch: Any, local: LocalRound) -> Tensor | None:
        """Return a term to add to the loss at each training step. It runs on the client.

        Args:
            model: The model that is being trained.
            batch: The batch of this step.
            local: The client's view of the round.

        Returns:
            A scalar tensor that gradients can flow through, or None to leave the loss unchanged.
        """
        return None

    def personal(self, local: LocalRound) -> Correction | None:
        """Return the gradient term for a personal model. It runs on the client.

        If this returns a `Correction`, the client trains a second model, as in Ditto. It keeps that
        model between rounds, never uploads it, and is evaluated with it.

        Args:
            local: The client's view of the round.

        Returns:
            The term to add to the personal model's gradient, or None for no personal model.
        """
        return None

    def revise(self, local: LocalRound, delta: Tensor) -> Tensor:
        """Change the update before it is uploaded. It runs on the client.

        Args:
            local: The client's view of the round.
            delta: The change that local training made to the parameters.

        Returns:
            The update to upload. By default it is `delta`.
        """
        return delta

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """Return what to upload besides the update, and what to keep. It runs on the client.

        Args:
            local: The client's view of the round.
            delta: The update that `revise` returned, before anything else has changed it.

        Returns:
            A pair of dicts: the vectors that `extras` declares, and the client's new state. If the
                server accepts the update, that state is `local.state` in the client's next round.
        """
        return {}, {}

    # Hooks that run on the server

    def select(self, round: int, clients: Sequence[ClientInfo]) -> Sequence[ClientInfo | int]:
        """Choose the clients that train in a round. It runs on the server.

        Args:
            round: The number of the round, counted from 1.
            clients: The clients that are ready.

        Returns:
            The chosen clients, or their shard numbers. By default they are a random sample.
        """
        return [client for client in clients if client.sampled]

    def broadcast(self, state: Vectors) -> Vectors:
        """Return vectors to send to the clients with the global model. It runs on the server.

        Args:
            state: The server's state, as `step` last returned it.

        Returns:
            The vectors by name, which the clients get as `local.received`.
        """
        return {}

    def aggregate(
        self, state: Vectors, updates: Sequence[ClientUpdate]
    ) -> Tensor | tuple[Tensor, Vectors]:
        """Combine the clients' updates into one vector. It runs on the server.

        If you override it, the server holds all updates of a round in memory.

        Args:
            state: The server's state, as `step` last returned it.
            updates: The updates of this round, in the order of the clients' numbers.

        Returns:
            The vector that `step` gets as `average.delta`, or a pair of that vector and the state
                that `step` gets. By default it is the mean, weighted by sample count.
        """
        total = sum(update.samples for update in updates)
        weighted = [update.delta * (update.samples / total) for update in updates]
        return torch.stack(weighted).sum(0)

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Compute the change to the global parameters. It runs on the server.

        Args:
            state: The server's state, which is empty in the first round.
            average: The combined updates of this round.

        Returns:
            A pair: the vector to add to the global parameters, and the server's next state.
        """
        return average.delta, state

    def round_metrics(self, state: Vectors) -> Mapping[str, float | Tensor]:
        """Return numbers to record for the round that has just ended. It runs on the server.

        Each is stored in the column `train_NAME` of `metrics.csv`, and plotted in the report.

        Args:
            state: The server's state, as `step` has returned it in this round.

        Returns:
            The numbers by name. By default there are none.
        """
        return {}
