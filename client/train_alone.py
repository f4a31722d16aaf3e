"""Comparing the global model with a model that one site trains alone, for `--compare-alone`.

The site scores both models on its holdout. The 95% confidence intervals come from the grouped
jackknife, which scores the holdout again without each tenth of its rows. That works for any metric,
including a user's own, and it pairs the two models on the same rows.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..common.comparison import PERCENT_METRICS
from ..common.data.shard import OnStep, Shard
from ..common.deciding_metric import DecidingMetric
from ..common.fits.method import Total, fit_alone
from ..common.messages import CompareRequest, Comparison, ScoreInterval
from ..common.settings import RoundSettings
from ..common.statistics import Statistic
from ..common.strategies.fedavg import FedAvg, LocalRound
from ..common.tasks.data import ClientData
from ..common.updates.weights import Weights
from .trainer import Trainer

JACKKNIFE_GROUPS = 10
Z_95 = 1.959964  # The 97.5th percentile of the standard normal distribution.
# In a run without a deciding metric, the first of these that the task has gives the verdict.
DEFAULT_METRICS = [DecidingMetric.parse(name) for name in ("accuracy", "mae", "loss")]

# For each metric: its value on the whole holdout, followed by its value without each group.
JackknifeScores = dict[str, list[float]]


def train_alone(
    trainer: Trainer,
    initial_weights: Weights,
    request: CompareRequest,
    data: Shard,
    key: int,
    on_step: OnStep,
) -> None:
    """Train the trainer's model as FedAvg would if this client were the only one.

    The training starts from the run's initial weights, and has the run's number of rounds and its
    learning rates. `key` identifies the client when its random seeds are derived.
    """
    trainer = copy.copy(trainer)  # The copy shares the model, but gets its own strategy.
    trainer.strategy = FedAvg(trainer.experiment.strategy)
    model = trainer.model
    settings = trainer.experiment.training
    model.attributes.restore(b"")
    model.load_tensors(initial_weights)

    steps = settings.steps_in_round(data.num_batches(settings.batch_size))
    start = model.layout.flatten(initial_weights)
    local = LocalRound(start, {}, {}, settings, steps, device=trainer.device)
    schedule = RoundSettings.model_construct(
        lr_decay=request.lr_decay,
        lr_decay_every=max(request.lr_decay_every, 1),
        lr_horizon=request.lr_horizon,
    )

    def report_progress(rounds_done: int, share_of_round: float) -> None:
        on_step((rounds_done + share_of_round) / request.round)

    for round_number in range(1, request.round + 1):
        lr = settings.lr * schedule.lr_factor_in_round(round_number)
        local = replace(
            local,
            start=model.layout.flatten(model.weights()),
            settings=settings.model_copy(update={"lr": lr}),
            round=round_number,
            progress=partial(report_progress, round_number - 1),
        )
        trainer.train_locally(local, data, key, trainer.strategy.correction)
    model.attributes.restore(b"")  # The global model is scored with its initial attributes too.


def fit_on_own_rows(
    trainer: Trainer, initial_weights: Weights, data: ClientData, on_step: OnStep
) -> None:
    """Run the task's exact fit as if this site were the only one, and load the model.

    The fit does not see the holdout. No sum leaves the site, so none has a minimum of rows.
    """
    own = ClientData(data.index, data.shard, validation=data.validation)

    def compute(statistic: Statistic) -> Total:
        on_step(0)
        return statistic.compute_at(own).numpy()

    method = trainer.task.build_method({data.index: "this site"})
    trainer.model.load_tensors(fit_alone(method, initial_weights, compute).weights)


def jackknife_scores(score: Callable[[Shard], dict[str, float]], holdout: Shard) -> JackknifeScores:
    """Score a model on the whole holdout, and then again without each group of its rows."""
    scores = [score(holdout)]
    num_groups = min(JACKKNIFE_GROUPS, holdout.num_records)
    if num_groups > 1:
        # Rows that belong together are not independent, and so are left out together. Both
        # numberings are in random order, so every tenth number is a random group.
        numbers = np.arange(len(holdout)) if holdout.groups is None else holdout.groups
        for group in range(num_groups):
            scores.append(score(holdout.subset(np.flatnonzero(numbers % num_groups != group))))
    return {metric: [each.get(metric, math.nan) for each in scores] for metric in scores[0]}


def compare_scores(
    together: JackknifeScores,
    alone: JackknifeScores,
    samples: int,
    holdout_samples: int,
    deciding: DecidingMetric | None = None,
    holdout_groups: int | None = None,
) -> Comparison:
    """Return both models' scores with confidence intervals, and the global model's gain.

    Args:
        together: The scores of the global model.
        alone: The scores of the model that the site has trained alone.
        samples: The size of the site's training set.
        holdout_samples: The size of the holdout on which both models were scored.
        deciding: The metric of the gain. If it has no value on the holdout, neither has the gain.
        holdout_groups: How many independent groups the holdout's samples form, if fewer.
    """

    def intervals(scores: JackknifeScores) -> dict[str, ScoreInterval]:
        return {
            metric: _metric_interval(metric, values, holdout_groups or holdout_samples)
            for metric, values in scores.items()
        }

    comparison = Comparison(
        samples=samples,
        holdout_samples=holdout_samples,
        together=intervals(together),
        alone=intervals(alone),
    )
    for metric in [deciding] if deciding else DEFAULT_METRICS:
        name = metric.name
        if name in together and name in alone:
            gains = metric.sign * np.subtract(together[name], alone[name])
            return replace(comparison, judged_by=name, gain=_jackknife_interval(gains.tolist()))
    return comparison


def _metric_interval(metric: str, values: list[float], num_samples: int) -> ScoreInterval:
    """Return a metric's confidence interval, limited to the values that the metric can take."""
    jackknife = _jackknife_interval(values)
    value = jackknife.value
    low, high = jackknife.low, jackknife.high
    if metric in (*PERCENT_METRICS, "auc") and 0 <= value <= 1:
        # Wilson's interval is the right one for accuracy. For the other metrics it is the smallest
        # allowed, since the jackknife finds no uncertainty in a perfect score on ten rows.
        wilson_low, wilson_high = _wilson_interval(value, num_samples)
        if metric == "accuracy":
            low = high = value
        elif math.isnan(low):
            low, high = 0, 1
        low = max(min(low, wilson_low), 0)
        high = min(max(high, wilson_high), 1)
    elif metric in ("mae", "rmse", "loss") and value >= 0:
        low = max(low, 0)
    elif metric == "r2":
        high = min(high, 1)
    return ScoreInterval(value, float(low), float(high))


def _jackknife_interval(values: list[float]) -> ScoreInterval:
    """Return the 95% interval around `values[0]`, from the scores without each group that follow.

    With g groups, the half-width is t(0.975, g - 1) * sqrt((g - 1) * the variance of their scores).
    Both ends are NaN if there are fewer than two groups, or if one of their scores is not finite.
    """
    from scipy.special import stdtrit

    value, *without_each_group = values
    degrees_of_freedom = len(without_each_group) - 1
    half_width = math.nan
    if degrees_of_freedom > 0 and all(map(math.isfinite, without_each_group)):
        standard_error = math.sqrt(degrees_of_freedom * np.var(without_each_group))
        half_width = stdtrit(degrees_of_freedom, 0.975) * standard_error
    return ScoreInterval(float(value), float(value - half_width), float(value + half_width))


def _wilson_interval(share: float, n: int) -> tuple[float, float]:
    """Return the ends of Wilson's 95% score interval for a share of `n` samples."""
    denominator = 1 + Z_95**2 / n
    center = (share + Z_95**2 / (2 * n)) / denominator
    half_width = Z_95 * math.sqrt(share * (1 - share) / n + (Z_95 / (2 * n)) ** 2) / denominator
    return center - half_width, center + half_width
