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
    """The base class of statistics on the time until an event, such as a death.

    Each site computes `size` numbers from its rows. A row either ends in an event or is *censored*,
    which means that its observation ended first. Without secure aggregation, a site sends only
    zeros if it has one to four rows of either kind.
    """

    is_summary: ClassVar[bool] = True

    size: int
    is_hidden: bool

    def length(self) -> int:
        """Return the length of the integer vector that encodes this survival statistic."""
        return fixed_point.DIGITS * self.size

    def check(self, experiment: Experiment) -> None:
        """Raise BadReplyError if the run's settings do not allow this survival statistic.

        The run must have a column of times. A request with `is_hidden` asks even for counts of very
        few patients, so the run must also be able to hide them by secure aggregation.
        """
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
        """Compute the values that one site contributes to this statistic of a survival analysis.

        `outcomes` has each row's time, and whether it ended in an event such as a death. `is_seen`
        is true if the server sees this site's own values, and not only the sum over all sites.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class EventCounts(SurvivalStatistic):
    """The cumulative numbers of events and of censored rows at evenly spaced times, and in all."""

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count the rows that have ended with an event, and without one, up to each of some times.

        The times are evenly spaced. If the server sees this site's own counts, some are replaced by
        NaN, so that no count of 1 to 4 can be derived from the rest.
        """
        counts = cumulative_counts(outcomes, _candidates(rows))
        if is_seen:
            counts[np.setdiff1d(np.arange(len(counts)), choose_grid(counts))] = np.nan
        return counts


@dataclass(frozen=True)
class NegativeTimes(SurvivalStatistic):
    """The number of rows whose time is negative, as a code for a missing value may be."""

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Count a site's rows whose time is negative.

        If the server sees this site's own count, a count of 1 to 4 is sent as 0, for privacy.
        """
        count = np.array([np.count_nonzero(outcomes[:, 0] < 0)], np.float64)
        return np.where(is_seen & is_small(count), 0, count)


@dataclass(frozen=True)
class CensoredExposure(SurvivalStatistic):
    """The time at risk of censored patients in each interval of the Kaplan-Meier curve.

    Each patient adds the fraction of the interval that passed before they were censored.
    """

    grid: list[int]  # Indices of candidate times.

    def numbers(self, rows: TableRows, outcomes: Floats, is_seen: bool) -> Floats:
        """Return how long a site's censored patients were observed in each time interval.

        A patient is *censored* if their observation ended without an event. Each one adds the
        fraction of their last interval for which they were observed. If the server sees this site's
        own sums, intervals that could reveal one to four patients raise BadReplyError.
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
        """Count a site's pairs of patients that the model ranks correctly, and all it could rank.

        A pair is *comparable* if it is known which patient had the event first. It is *concordant*
        if the model gives that patient the higher risk. The risks are summed row by row, because a
        matrix product could give equal rows slightly different risks.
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
