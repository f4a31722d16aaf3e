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
    """The base class of survival statistics: `size` numbers from a site's times and events.

    Without secure aggregation, a site with one to four events, or as few censored rows, sends
    zeros.
    """

    is_summary: ClassVar[bool] = True

    size: int
    is_hidden: bool

    def length(self) -> int:
        """Return the length of the integer vector that encodes this survival statistic."""
        return fixed_point.DIGITS * self.size

    def check(self, experiment: Experiment) -> None:
        """Refuse to send small counts of events in a run that cannot use secure aggregation."""
        if not experiment.table.time or (self.is_hidden and not hides_site_summaries(experiment)):
            raise BadReplyError("it sends small counts of events only under masks")

    def compute_at(self, client: ClientData) -> Tensor:
        """Compute this survival statistic on a client's rows, and encode it as integers."""
        rows = table_rows(client, "all")
        outcomes = rows.source.times_and_events(rows.indices)
        is_seen = client.is_site and not self.is_hidden
        events = outcomes[:, 1].sum()
        if is_seen and is_small(np.array([events, len(rows) - events])).any():
            return fixed_point.encode(np.zeros(self.size))
        return fixed_point.encode(self.numbers(rows, outcomes, is_seen))

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Compute this survival statistic's values on one site's rows.

        `is_seen` is true if the server sees this site's values, and not only the sum over all
        sites.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class EventCounts(SurvivalStatistic):
    """The cumulative numbers of events and of censored rows at evenly spaced times, and in all."""

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count the events and the censored rows up to each of the evenly spaced times.

        If the server sees this site's own counts, times that would reveal a count of 1 to 4 get
        NaN.
        """
        counts = cumulative_counts(outcomes, _candidates(rows))
        if is_seen:
            counts[np.setdiff1d(np.arange(len(counts)), choose_grid(counts))] = np.nan
        return counts


@dataclass(frozen=True)
class NegativeTimes(SurvivalStatistic):
    """The number of rows whose time is negative, as a code for a missing value may be."""

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count the rows. If the server sees the count, a small one is sent as 0."""
        count = np.array([np.count_nonzero(outcomes[:, 0] < 0)], np.float64)
        return np.where(is_seen & is_small(count), 0, count)


@dataclass(frozen=True)
class CensoredExposure(SurvivalStatistic):
    """The time at risk of censored patients in each interval of the Kaplan-Meier curve.

    Each patient adds the fraction of the interval that passed before they were censored.
    """

    grid: list[int]  # Indices of candidate times.

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Sum the censored rows' time at risk in each interval, as fractions of the interval.

        If the server sees this site's own sums, intervals that could reveal one to four rows are
        refused.
        """
        times = _candidates(rows)
        if is_seen and not set(self.grid) <= set(choose_grid(cumulative_counts(outcomes, times))):
            raise BadReplyError("it sends no sum over fewer than five rows")
        return censored_exposure(outcomes, times[self.grid])


@dataclass(frozen=True)
class ConcordantPairs(SurvivalStatistic):
    """The pair counts for the concordance index of a linear survival model with these weights."""

    weights: Floats

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count the concordant and the comparable pairs of rows at one site.

        The risks are not computed by a matrix product, which could give equal rows slightly
        different values.
        """
        schema = rows.source.schema
        blocks = np.array_split(
            rows.values, len(rows) * len(self.weights) // FEATURES_PER_BLOCK + 1
        )
        risks = [(expand_features(block, schema) * self.weights).sum(axis=1) for block in blocks]
        return np.array(count_pairs(np.concatenate(risks), outcomes))


def _candidates(rows: TableRows) -> Floats:
    assert rows.source.schema.time
    return candidate_times(rows.source.schema.time)
