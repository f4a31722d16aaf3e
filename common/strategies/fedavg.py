"""FedAvg (McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from
Decentralized Data"), and the hooks through which every other strategy departs from it.

    w <- w + sum_k (n_k / n) (w_k - w)      over this round's participants k, with n = sum_k n_k

A round calls the hooks in this order: broadcast, correction, revise, finish, step. Vectors are
flat, and cover the trainable parameters only. *Extras* are further vectors that a client uploads,
and that are averaged like its update.

A strategy keeps nothing on `self` but its settings. State goes in and out of the hooks, so that
the server's can be checkpointed, and a client's rolled back if its update does not *count*: if it
is refused, or its round is tried again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..settings import StrategySettings, TrainingSettings

Vectors = dict[str, Tensor]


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

    @property
    def effective_steps(self) -> float:
        """How far a constant gradient of 1 moves a weight, in learning rates.

        With momentum rho, step t moves it by 1 + rho + ... + rho^(t-1). This is the sum over t.
        """
        rho = self.settings.momentum
        return (self.steps - rho * (1 - rho**self.steps) / (1 - rho)) / (1 - rho)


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

    def revise(self, local: LocalRound, delta: Tensor) -> Tensor:
        """After training: the change to the parameters that is uploaded in place of `delta`."""
        return delta

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """After training: the extras to upload, and the state to keep."""
        return {}, {}

    # The server's half

    def broadcast(self, state: Vectors) -> Vectors:
        """What is sent beside the global model."""
        return {}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """What to add to the global parameters, and the next state. The first state is empty."""
        return average.delta, state
