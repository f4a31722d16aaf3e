"""The interface of a model that is fitted from statistics summed over sites, like a regression.

A method is written as a generator. It yields a `Statistic`, and receives the sum over the sites:

    total = yield LossAndGradient("all", coefficients)

So it does not know who answers. `server/jobs/fit.py` asks all sites, or all but one, and
`fit_alone` computes the same sums on one site's rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..settings import Experiment
from ..statistics import Statistic
from ..tables.schema import Schema
from ..updates.weights import Weights

T = TypeVar("T")
Total = NDArray[np.int64]
# A computation that asks for sums of statistics, and finally returns a T.
Summing = Generator[Statistic, Total, T]


@dataclass(frozen=True)
class FitState:
    """The state of fitting a regression or boosted trees, from which the next round can resume.

    Attributes:
        weights: The model's `state_dict`. Before the first round, it is the initial model's.
        round: The number of rounds that are done. The caller of `Method.step` counts them.
        tensors: Any other tensors that the method needs in its next round.
        notes: The same for JSON values. The run stores them as its result "fit". A key such as
            "coefficients.csv" holds the rows of a result file, as dicts.
        holdout_weights: If `weights` were fitted on the holdout too, a model that was not.
        metrics: The columns of metrics.csv for the last round, such as `train_loss`.
        messages: Sentences for the user, from all rounds so far.
    """

    weights: Weights
    round: int = 0
    tensors: Weights = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    holdout_weights: Weights = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    messages: tuple[str, ...] = ()


class Method(ABC):
    """An algorithm that fits a model on a table from statistics that are summed over the sites.

    Args:
        experiment: The run's settings.
        schema: The table's schema.
        sites: The name of each site that takes part, by shard.
    """

    def __init__(self, experiment: Experiment, schema: Schema, sites: Mapping[int, str]) -> None:
        self.experiment = experiment
        self.schema = schema
        self.sites = sites

    @abstractmethod
    def step(self, state: FitState) -> Summing[FitState]:
        """Do one round of model fitting, as a generator.

        It yields each statistic that it needs, and receives that statistic's sum over the sites.
        """

    @abstractmethod
    def is_done(self, state: FitState) -> bool:
        """Return whether the model is fully fitted, and needs no more rounds."""

    def is_scored(self, state: FitState) -> bool:
        """Return whether to score the model after this round. The last one is always scored."""
        return False


def advance(steps: Summing[T], total: Total | None) -> Statistic | T:
    """Resume a model-fitting generator by sending it a statistic's sum over the sites.

    Such a generator yields each statistic that it needs, and waits for the sum. Return the next
    statistic that it yields, or its result if it has finished.
    """
    try:
        return next(steps) if total is None else steps.send(total)
    except StopIteration as end:
        result: T = end.value
        return result


def fit_alone(method: Method, initial: Weights, compute: Callable[[Statistic], Total]) -> FitState:
    """Fit a regression or boosted trees on local data alone, with no server.

    `compute` returns the value of each statistic that the method asks for.
    """
    state = FitState(initial)
    while not method.is_done(state):
        steps = method.step(state)
        outcome = advance(steps, None)
        while isinstance(outcome, Statistic):
            outcome = advance(steps, compute(outcome))
        state = next_round(state, outcome)
    return state


def next_round(before: FitState, after: FitState) -> FitState:
    """Return a model's fitting state after a round, with its round counter increased by one."""
    return replace(after, round=before.round + 1)
