"""The sums behind the Kaplan-Meier curve and the concordance index of a Cox regression."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from ..client_data import ClientData
from ..errors import BadReplyError
from ..privacy.cell_suppression import is_small
from ..privacy.mechanisms import hides_site_summaries
from ..settings import Experiment
from ..survival.concordance import count_pairs
from ..survival.kaplan_meier import (
    Floats,
    candidate_times,
    censored_exposure,
    choose_grid,
    cumulative_counts,
)
from ..tables.feature_encoding import expand_features
from ..tables.source import FEATURES_PER_BLOCK
from . import Statistic, fixed_point
from .table_rows import TableRows, table_rows


@dataclass(frozen=True)
class SurvivalStatistic(Statistic):
    """Some `size` numbers about the times and the events in all of a site's rows.

    Unless masks hide its part, a site with one to four events, or as few censored rows, adds zeros.
    """

    is_summary: ClassVar[bool] = True

    size: int
    is_hidden: bool

    def length(self) -> int:
        """Return the number of integers that the numbers take in fixed point."""
        return fixed_point.DIGITS * self.size

    def check(self, experiment: Experiment) -> None:
        """Refuse to send small counts in a run without masks."""
        if not experiment.table.time or (self.is_hidden and not hides_site_summaries(experiment)):
            raise BadReplyError("it sends small counts of events only under masks")

    def compute_at(self, client: ClientData) -> Tensor:
        """Compute the numbers on a client's rows."""
        rows = table_rows(client, "all")
        outcomes = rows.source.times_and_events(rows.indices)
        is_seen = client.is_site and not self.is_hidden
        events = outcomes[:, 1].sum()
        if is_seen and is_small(np.array([events, len(rows) - events])).any():
            return fixed_point.encode(np.zeros(self.size))
        return fixed_point.encode(self.numbers(rows, outcomes, is_seen))

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Return the numbers. `is_seen` says whether the server sees this site's own."""
        raise NotImplementedError


@dataclass(frozen=True)
class EventCounts(SurvivalStatistic):
    """The events and the censored rows up to each candidate time, and their totals."""

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count the rows. If the server sees them, all times but the site's own grid get NaN."""
        counts = cumulative_counts(outcomes, _candidates(rows))
        if is_seen:
            counts[np.setdiff1d(np.arange(len(counts)), choose_grid(counts))] = np.nan
        return counts


@dataclass(frozen=True)
class CensoredExposure(SurvivalStatistic):
    """For each interval of a grid, the summed shares of it that its censored rows were at risk."""

    grid: list[int]  # Indices of candidate times.

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Sum the shares. If the server sees them, the grid must be within the site's own."""
        times = _candidates(rows)
        if is_seen and not set(self.grid) <= set(choose_grid(cumulative_counts(outcomes, times))):
            raise BadReplyError("it sends no sum over fewer than five rows")
        return censored_exposure(outcomes, times[self.grid])


@dataclass(frozen=True)
class ConcordantPairs(SurvivalStatistic):
    """The concordant and the comparable pairs of rows, for a linear model with these weights."""

    weights: Floats

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count the pairs. Equal rows get exactly equal risks, which a matrix product may not."""
        schema = rows.source.schema
        blocks = np.array_split(
            rows.values, len(rows) * len(self.weights) // FEATURES_PER_BLOCK + 1
        )
        risks = [(expand_features(block, schema) * self.weights).sum(axis=1) for block in blocks]
        return np.array(count_pairs(np.concatenate(risks), outcomes))


def _candidates(rows: TableRows) -> Floats:
    assert rows.source.schema.time
    return candidate_times(rows.source.schema.time)
