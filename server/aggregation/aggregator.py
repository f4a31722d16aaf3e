"""What every aggregator does. Updates arrive in any order, which must not change its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from torch import Tensor

from ...common.settings import Experiment
from ...common.updates.layout import Flat, Layout
from ..state import Row


@dataclass(frozen=True)
class Plan:
    """What is known of a round before its first update."""

    experiment: Experiment
    layout: Layout
    round: int
    state: dict[str, Tensor] = field(default_factory=dict)  # the strategy's, as its step gets it


@dataclass(frozen=True)
class Update:
    """One client's update, decoded and checked."""

    shard: int
    samples: int  # its weight
    loss: float | None  # if its client tells
    values: Flat  # `layout.size` of them: the change to parameters and buffers, then the extras
    figures: Mapping[str, float] = field(default_factory=dict)  # of its training, beside the loss

    @cached_property
    def delta(self) -> Tensor:
        """All the values at once, for an aggregator that cannot take them a block at a time."""
        return self.values[:]


class Aggregator:
    """One is made for each attempt at a round."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def add(self, update: Update) -> None:
        raise NotImplementedError

    @property
    def merges(self) -> bool:
        """An inherited `merge` does not count: it knows nothing of what a subclass adds up."""
        return "merge" in vars(type(self))

    def merge(self, other: Self) -> None:
        """Take in all that `other` was given. One that needs single updates leaves this out."""
        raise NotImplementedError(f"{type(self).__name__} needs single updates")

    def result(self) -> Tensor:
        """A new float64 vector of `layout.size` values, which stands for all the updates."""
        raise NotImplementedError

    def figures(self) -> Row:
        """Columns for the round's row."""
        return {}
