"""The Kaplan-Meier curve over all sites, on a time grid too coarse to reveal single patients.

The grid is chosen among round times that follow from the mean and the standard deviation of all
times, and never from a first or a last one. An interval of it holds five patients or more, and
neither its events nor its censored patients are from one to four.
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
    """Return evenly spaced round times, from which the Kaplan-Meier curve's grid is chosen."""
    least = time.scale / STEPS_PER_DEVIATION
    exponent = math.floor(math.log10(least))
    step = next(n * 10.0**exponent for n in (1, 2, 5, 10) if n * 10.0**exponent >= least)
    first = max(math.floor((time.mean - DEVIATIONS * time.scale) / step), 0)
    last = max(math.ceil((time.mean + DEVIATIONS * time.scale) / step), first + 1)
    return np.round(np.arange(first, last + 1) * step, -exponent)


def cumulative_counts(outcomes: Floats, times: Floats) -> Floats:
    """Return the events and the censored rows up to each time, with a last row for the totals.

    The first row is zero, since the first interval takes in any time before the start.
    """
    counts = np.zeros((len(times) + 1, 2))
    for column, is_event in enumerate((1, 0)):
        own = np.sort(outcomes[outcomes[:, 1] == is_event, 0])
        counts[1:, column] = np.searchsorted(own, [*times[1:], np.inf], side="right")
    return counts


def choose_grid(cumulative: Floats) -> list[int]:
    """Choose the Kaplan-Meier curve's time points, and return their indices in `cumulative`.

    The first and the last are always included. An interval is halved as long as neither half is
    empty or has one to four events or censored patients. Different sites therefore choose mostly
    the same times. A row of NaN, which some site has withheld, is never chosen.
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
    """Return the censored patients' time at risk in each interval, in units of that interval."""
    censored = outcomes[(outcomes[:, 1] == 0) & (outcomes[:, 0] <= times[-1]), 0]
    interval = np.searchsorted(times[1:], censored)
    shares = (censored - times[interval]) / np.diff(times)[interval]
    return np.bincount(interval, shares.clip(0), len(times) - 1).astype(np.float64)


def survival_rows(times: Floats, cumulative: Floats, exposure: Floats) -> list[dict[str, Any]]:
    """Return the Kaplan-Meier curve as rows of survival.csv, one for each interval of `times`.

    The order of the times within an interval is unknown, so a censored patient counts as at risk
    for the share of it that they were observed. The confidence interval is Greenwood's, on the
    scale of log(-log S).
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
