"""Settings of the rounds: how many, who takes part, and what changes on the way."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .group import Count, Group


def _fraction_changes(text: str) -> list[tuple[int, float]]:
    try:
        pairs = [part.split(":") for part in text.split(",")]
        changes = sorted((int(number), float(fraction)) for number, fraction in pairs)
        if len(dict(changes)) == len(changes) and all(n >= 0 and 0 < f <= 1 for n, f in changes):
            return changes
    except ValueError:
        pass
    raise ValueError("should be ROUND:FRACTION, like 50:0.6, or several with commas between")


def _spell_changes(text: str) -> str:
    return ",".join(f"{number}:{fraction}" for number, fraction in _fraction_changes(text))


class Seed(Group):
    """Seed"""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Decides the shards, the first weights, the sampling and the order of batches."""


class Schedule(Seed):
    """Rounds"""

    recipe: Literal["fast", "best"] | None = None
    """Other defaults, for images: fast learns more in the same time, and best takes far longer.
    Any setting that you give beats the recipe's."""
    rounds: Count = 20
    """Rounds to train. Raise it to extend a finished run."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the ready clients that is sampled in each round. For sites with a table each,
    the default is 1."""
    fraction_after: Annotated[str, AfterValidator(_spell_changes)] | None = None
    """Change `fraction` on the way: 50:0.6 means 0.6 after round 50. Commas separate several."""
    clients_per_round: Count | None = None
    """Sample this many clients in each round, whatever `fraction` is."""
    client_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a sampled client is treated as lost in a round."""
    select: Literal["uniform", "loss"] = "uniform"
    """Who is sampled. loss draws twice as many, and takes those whose last loss was highest."""
    buffer: Count | None = None
    """Wait for no slow client: a round ends with this many updates, and the others train on."""
    speed_spread: Annotated[float, Field(ge=0, le=10)] | None = None
    """In a simulation: the deviation of the logarithm of the clients' slowness. The run then keeps
    a simulated clock."""
    min_clients: Count | None = None
    """The fewest valid updates that make a round. Unset: 2, or 1 in a run of one client, or 3
    with secure aggregation, or what a robust aggregator needs."""
    lr_schedule: Literal["step", "cosine"] = "step"
    """How `lr` falls from round to round: by `lr_decay`, or along half a cosine towards 0."""
    lr_horizon: Count | None = None
    """The rounds that the cosine spans. A run cannot be extended past them. Unset: `rounds`."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Multiply `lr` by this, such as 0.8, after every `lr_decay_every` rounds."""
    lr_decay_every: Count = 20
    """Rounds between two steps of `lr_decay`."""
    target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    """Finish as soon as the test accuracy reaches this share of 1."""
    patience: Count | None = None
    """Finish after this many evaluated rounds in a row without a better accuracy, or, for a task
    that has none, a lower loss."""
    eval_every: Count = 1
    """Evaluate every this many rounds. The first and the last are always evaluated."""
    compare_alone: bool = False
    """At the end, each client trains a model on its own data alone, and scores both models on its
    holdout. It is on for personal models."""

    @property
    def fraction_changes(self) -> list[tuple[int, float]]:
        return _fraction_changes(self.fraction_after) if self.fraction_after else []

    def decay_in(self, number: int) -> float:
        """This round's learning rate, as a share of the first one's."""
        done = max(number - 1, 0)
        if self.lr_horizon:
            return (1 + math.cos(math.pi * done / self.lr_horizon)) / 2
        return self.lr_decay ** (done // self.lr_decay_every)

    def fraction_in(self, number: int) -> float:
        return [self.fraction, *(f for after, f in self.fraction_changes if number > after)][-1]


class Mode(Group):
    """Baseline"""

    centralised: bool = False
    """Train on all the data in one place, as `fedloom baseline` does."""
