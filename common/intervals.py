"""Confidence intervals of 95% for a model's scores.

They come from the grouped jackknife, which scores the data again without each tenth of its rows.
That works for any metric, including a user's own.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from .data.shard import Shard
from .messages import ScoreInterval
from .metric_info import metric_info

JACKKNIFE_GROUPS = 10
Z_95 = 1.959964  # The 97.5th percentile of the standard normal distribution.
# The label of the class whose rows a metric is a mean over.
CLASS_OF_METRIC = {"specificity": 0, "sensitivity": 1, "average_precision": 1}

# For each metric: its value on the whole holdout, followed by its value without each group.
JackknifeScores = dict[str, list[float]]


def jackknife_scores(score: Callable[[Shard], dict[str, float]], holdout: Shard) -> JackknifeScores:
    """Score a model on all held-out rows, and then again with each group of them left out."""
    scores = [score(holdout)]
    num_groups = min(JACKKNIFE_GROUPS, holdout.num_records)
    if num_groups > 1:
        # Rows that belong together are not independent, and so are left out together. Both
        # numberings are in random order, so every tenth number is a random group.
        numbers = np.arange(len(holdout)) if holdout.groups is None else holdout.groups
        for group in range(num_groups):
            scores.append(score(holdout.subset(np.flatnonzero(numbers % num_groups != group))))
    return {metric: [each.get(metric, math.nan) for each in scores] for metric in scores[0]}


def metric_interval(
    metric: str, values: list[float], num_samples: int, rows_by_class: Sequence[float] = ()
) -> ScoreInterval:
    """Return a metric's confidence interval, limited to the values that the metric can take."""
    if metric == "perplexity" and min(values) >= 1:  # Its interval follows from that of the loss.
        loss = metric_interval("loss", list(map(math.log, values)), num_samples)
        return ScoreInterval(values[0], math.exp(loss.low), math.exp(min(loss.high, 700)))
    jackknife = jackknife_interval(values)
    value = jackknife.value
    # Related rows count as one sample, and the number of such samples in one class is not known.
    is_ungrouped = sum(rows_by_class) == num_samples
    is_share = metric == "accuracy" or (metric in ("sensitivity", "specificity") and is_ungrouped)
    if rows_by_class and metric in CLASS_OF_METRIC:
        num_samples = min(num_samples, max(int(rows_by_class[CLASS_OF_METRIC[metric]]), 1))
    low, high = jackknife.low, jackknife.high
    if metric_info(metric).is_between_0_and_1 and 0 <= value <= 1:
        # Wilson's interval is the right one for a share. For the other metrics it is the smallest
        # allowed, since the jackknife finds no uncertainty in a perfect score on ten rows.
        wilson_low, wilson_high = wilson_interval(value, num_samples)
        if is_share:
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


def jackknife_interval(values: list[float]) -> ScoreInterval:
    """Return a score with its 95% confidence interval, estimated by the jackknife method.

    `values[0]` is the score on all rows. Each further value is the score with one group of rows
    left out. The more those scores vary, the wider the interval is.

    With g groups, the interval extends t * sqrt((g - 1) * the variance of those scores) to each
    side. Here t is the 97.5th percentile of Student's t distribution with g - 1 degrees of freedom.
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


def wilson_interval(share: float, n: int) -> tuple[float, float]:
    """Return the ends of Wilson's 95% score interval for a share of `n` samples."""
    denominator = 1 + Z_95**2 / n
    center = (share + Z_95**2 / (2 * n)) / denominator
    half_width = Z_95 * math.sqrt(share * (1 - share) / n + (Z_95 / (2 * n)) ** 2) / denominator
    return center - half_width, center + half_width
