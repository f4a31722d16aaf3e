"""The Kaplan-Meier curve over all sites: the share of patients still without an event, over time.

The curve's time points are too far apart to reveal single patients. They are round numbers that
follow from the mean and the standard deviation of all times, and never from the first or the last
patient's time. Each interval holds at least five patients. The number who have an event in it, and
the number whose observation ends without one (who are *censored*), are never from one to four.
"""

import bisect
import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..privacy.cell_suppression import is_small
from ..tables.schema import ColumnSchema

FILE = "survival.csv"
STEPS_PER_DEVIATION = 8  # At most. A step is rounded up to 1, 2 or 5 times a power of ten.
DEVIATIONS = 4  # The candidate times reach this far on each side of the mean.
Z_95 = NormalDist().inv_cdf(0.975)

Floats = NDArray[np.float64]


def candidate_times(time: ColumnSchema) -> Floats:
    """Return evenly spaced times, such as 0, 5, 10, at which a survival curve may have points.

    Their range and spacing follow from the mean and standard deviation of the column of times.
    """
    least = time.scale / STEPS_PER_DEVIATION
    exponent = math.floor(math.log10(least))
    step = next(n * 10.0**exponent for n in (1, 2, 5, 10) if n * 10.0**exponent >= least)
    first = max(math.floor((time.mean - DEVIATIONS * time.scale) / step), 0)
    last = max(math.ceil((time.mean + DEVIATIONS * time.scale) / step), first + 1)
    return np.round(np.arange(first, last + 1) * step, -exponent)


def cumulative_counts(outcomes: Floats, times: Floats) -> Floats:
    """Count the patients whose observation has ended by each of `times`, in two columns.

    The first column counts those with an event, such as a death, and the second those without one.
    An extra last row holds the totals. The first row is zero, because any time up to `times[0]` is
    counted in the second row.
    """
    counts = np.zeros((len(times) + 1, 2))
    for column, is_event in enumerate((1, 0)):
        own = np.sort(outcomes[outcomes[:, 1] == is_event, 0])
        counts[1:, column] = np.searchsorted(own, [*times[1:], np.inf], side="right")
    return counts


def choose_grid(cumulative: Floats) -> list[int]:
    """Choose time points for a survival curve, so that no interval reveals a few patients.

    `cumulative` counts, up to each candidate time, the patients with an event and those whose
    observation ended without one. The result holds indices of its rows, always including the first
    and the last. A row of NaN, which some site has withheld, is never chosen.

    Intervals are halved repeatedly, so different sites choose mostly the same times. An interval
    stays whole if a half would be empty, or would have one to four patients of either kind.
    """
    grid = [0, len(cumulative) - 1]
    for row in sorted(range(1, grid[-1]), key=lambda row: -(row & -row)):
        place = bisect.bisect(grid, row)
        parts = np.diff(cumulative[[grid[place - 1], row, grid[place]]], axis=0)
        # An empty part would narrow down the first or the last patient's time.
        if (parts.sum(axis=1) > 0).all() and not is_small(parts).any():
            grid.insert(place, row)
    return grid


def censored_exposure(outcomes: Floats, times: Floats) -> Floats:
    """Return how long censored patients were observed in each interval between `times`.

    A patient is *censored* if their observation ended without an event. Each one adds to the
    interval in which that happened the fraction of it for which they were observed.
    """
    censored = outcomes[(outcomes[:, 1] == 0) & (outcomes[:, 0] <= times[-1]), 0]
    interval = np.searchsorted(times[1:], censored)
    shares = (censored - times[interval]) / np.diff(times)[interval]
    return np.bincount(interval, shares.clip(0), len(times) - 1).astype(np.float64)


def survival_rows(times: Floats, cumulative: Floats, exposure: Floats) -> list[dict[str, Any]]:
    """Return the rows of survival.csv: the estimated share of patients still without an event.

    This is the Kaplan-Meier curve, with a row for each interval between `times`. Only the totals of
    an interval are known. So a patient whose observation ends in it without an event counts for the
    fraction of the interval in which they were observed.

    The 95% confidence interval uses Greenwood's formula for the variance, applied to
    log(-log(survival)).
    """
    events, censored = np.diff(cumulative[:-1], axis=0).T
    at_risk = cumulative[-1].sum() - cumulative[:-2].sum(axis=1)
    effective = at_risk - censored + exposure
    log_survival = np.log1p(-events / effective).cumsum()
    variance = (events / (effective * (effective - events))).cumsum()
    spread = np.exp(Z_95 * np.sqrt(variance) / np.where(log_survival < 0, -log_survival, 1))
    columns = {
        "time": times[1:],
        "at_risk": at_risk.astype(int),
        "events": events.astype(int),
        "survival": np.exp(log_survival).round(6),
        "low": np.exp(log_survival * spread).round(6),
        "high": np.exp(log_survival / spread).round(6),
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
