"""FedAvg (McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data"), and the hooks through which every other strategy departs from it.

    w <- w + sum_k (n_k / n) (w_k - w)      over this round's participants k, with n = sum_k n_k

A round calls the hooks in this order: select, broadcast, correction, penalty, personal, revise,
finish, aggregate, step. Vectors are flat, and cover the trainable parameters only. *Extras* are
further vectors that a client uploads, and that are averaged like its update.

A strategy keeps nothing on `self` but its settings. State goes in and out of the hooks, so that
the server's can be checkpointed, and a client's rolled back if its update does not *count*: if it
is refused, or its round is tried again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..settings import StrategySettings, TrainingSettings

Vectors = dict[str, Tensor]


def _not_in_a_round(*arguments: object) -> Any:
    raise TypeError("only the LocalRound of a real round has a model")


@dataclass(frozen=True)
class LocalRound:
    """What a client knows when it begins a round."""

    start: Tensor  # the global parameters
    received: Vectors  # from `broadcast`
    state: Vectors | None  # from its last `finish` that counted; None if that died with a client
    settings: TrainingSettings  # with this round's learning rate
    steps: int
    sizes: tuple[int, ...] = ()  # of the tensors: `vector.split(sizes)` gives a view of each
    state_round: int | None = None  # the round that `state` is from, if the server tells
    round: int = 0
    client: int = 0  # its shard's number
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    progress: Callable[[float], None] = lambda share: None  # shows how much is done, from 0 to 1
    store: dict[str, Any] = field(default_factory=dict)  # as its last round that counted left it
    # A copy of the model with these parameters, in eval() and without gradients. Asked again for
    # the same tensor, it is the same copy.
    model_with: Callable[[Tensor], nn.Module] = _not_in_a_round
    loss: Callable[[nn.Module, Any], Tensor] = _not_in_a_round  # the task's, of a model on a batch

    @property
    def global_model(self) -> nn.Module:
        return self.model_with(self.start)

    @property
    def effective_steps(self) -> float:
        """How far a constant gradient of 1 moves a weight, in learning rates.

        With momentum rho, step t moves it by 1 + rho + ... + rho^(t-1). This is the sum over t.
        """
        rho = self.settings.momentum
        return (self.steps - rho * (1 - rho**self.steps) / (1 - rho)) / (1 - rho)


@dataclass(frozen=True)
class ClientInfo:
    """What the server knows of a client that is ready."""

    client: int  # its shard's number
    samples: int
    sampled: bool  # whether the usual draw would take it in this round
    updates: int = 0  # that have counted
    last_round: int | None = None  # in which one did
    loss: float | None = None  # of its training in that round, if it tells


@dataclass(frozen=True)
class ClientUpdate:
    """One client's update, as `aggregate` sees it."""

    client: int
    samples: int  # as the client claims
    loss: float | None
    delta: Tensor
    extras: Vectors


@dataclass(frozen=True)
class Average:
    """A round's updates, weighted by sample count."""

    delta: Tensor
    extras: Vectors
    share: float  # of the federation's samples, how much took part
    round: int = 0
    population: int = 1  # the federation's samples, which grow when a client brings its own


@dataclass(frozen=True)
class Correction:
    """A term that a client adds to its gradient at every step: pull * w + offset."""

    offset: Tensor
    pull: float = 0.0


@dataclass(frozen=True)
class FedAvg:
    """The base of every strategy. Override the hooks in which yours differs."""

    settings: StrategySettings = field(default_factory=StrategySettings)

    def overrides(self, hook: str) -> bool:
        """A hook that is left alone costs nothing."""
        return getattr(type(self), hook) is not getattr(FedAvg, hook)

    def extras(self, parameters: int) -> dict[str, int]:
        """The name and length of each vector that a client uploads beside its weights."""
        return {}

    def derived_extras(self, delta: Tensor, extras: Vectors) -> Vectors:
        """Those extras that follow from `delta` and the others, and so need not travel."""
        return {}

    # The client's half

    def correction(self, local: LocalRound) -> Correction | None:
        """What to add to the gradient at each local step."""
        return None

    def penalty(self, model: nn.Module, batch: Any, local: LocalRound) -> Tensor | None:
        """What to add to the loss at each local step."""
        return None

    def personal(self, local: LocalRound) -> Correction | None:
        """If there is one, the client also trains a model of its own, and adds this to that
        model's gradient. It keeps that model, and is scored with it."""
        return None

    def revise(self, local: LocalRound, delta: Tensor) -> Tensor:
        """After training: the change to the parameters that is uploaded in place of `delta`."""
        return delta

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """After training: the extras to upload, and the state to keep."""
        return {}, {}

    # The server's half

    def select(self, round: int, clients: Sequence[ClientInfo]) -> Sequence[ClientInfo | int]:
        """Who trains in this round."""
        return [client for client in clients if client.sampled]

    def broadcast(self, state: Vectors) -> Vectors:
        """What is sent beside the global model."""
        return {}

    def aggregate(
        self, state: Vectors, updates: Sequence[ClientUpdate]
    ) -> Tensor | tuple[Tensor, Vectors]:
        """What `step` gets as the average's `delta`; perhaps with the state that it gets."""
        total = sum(update.samples for update in updates)
        return torch.stack([u.delta * (u.samples / total) for u in updates]).sum(0)

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """What to add to the global parameters, and the next state. The first state is empty."""
        return average.delta, state
