"""The summary statistics of a table's columns that a site sends for `--describe`.

`server/jobs/describe.py` explains the three queries. Each answer has counts and sums for every
column, as `common/description/summary.py` lays them out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..client_data import ClientData
from ..description.summary import (
    COUNTS,
    MOMENTS,
    Summary,
    entries_to_withhold_by_outcome,
    summarize,
    summary_width,
    with_mean_and_sd,
)
from ..description.table import Row, described_columns, description_rows, outcomes
from ..errors import BadReplyError
from ..privacy.cell_suppression import Mask, is_small
from ..privacy.mechanisms import hides_site_summaries
from ..privacy.small_counts import MIN_ROWS_TO_SHARE
from ..settings import Experiment
from ..tables.schema import ColumnSchema, Schema
from . import Statistic, fixed_point
from .table_rows import TableRows, table_rows


@dataclass(frozen=True)
class ColumnSummaries(Statistic):
    """Counts and sums for each column of a site's table. `size` is how many there are in all."""

    size: int

    def length(self) -> int:
        return fixed_point.DIGITS * (1 + self.size)

    def check(self, experiment: Experiment) -> None:
        if not experiment.table.describe:
            raise BadReplyError("it sends no description in a run without --describe")

    def compute_at(self, client: ClientData) -> Tensor:
        rows = table_rows(client, "all")
        return fixed_point.encode(len(rows), *self.summaries(rows, client.is_site))

    def summaries(self, rows: TableRows, is_site: bool) -> Iterator[Summary]:
        """Yield the counts and sums that summarize each column of a site's table.

        A value that the site must withhold for privacy is NaN.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class PooledSummaries(ColumnSummaries):
    """Each column's counts and sums, over all rows and by target class, to add up over sites."""

    is_summary: ClassVar[bool] = True

    is_hidden: bool  # Whether masks hide the site's part. If not, it withholds its small counts.

    def check(self, experiment: Experiment) -> None:
        super().check(experiment)
        if self.is_hidden and not hides_site_summaries(experiment):
            raise BadReplyError("it sends small counts only under masks")

    def summaries(self, rows: TableRows, is_site: bool) -> Iterator[Summary]:
        groups = [rows.targets == label for label in range(len(outcomes(rows.source.schema)))]
        for column, encoded in _columns(rows):
            parts = [encoded, *(encoded[is_in_group] for is_in_group in groups)]
            summary = np.array([summarize(column, part) for part in parts])
            if is_site and not self.is_hidden:
                withheld = entries_to_withhold_by_outcome(summary)
                if column.kind == "number":  # A sum is of no use without its count.
                    withheld[:, MOMENTS] |= withheld[:, :1]
                summary[withheld] = np.nan
            yield summary


@dataclass(frozen=True)
class CountClasses(ColumnSummaries):
    """A site's counts for each column, coarsened to 0 (none), 1 (one to four) or 5 (five or more).

    The server uses them to choose which of the exact counts must stay hidden.
    """

    by_site: ClassVar[bool] = True

    def summaries(self, rows: TableRows, is_site: bool) -> Iterator[Summary]:
        for column, encoded in _columns(rows):
            summary = summarize(column, encoded)
            summary[MOMENTS] = 0
            yield np.where(is_small(summary), 1, summary.clip(max=MIN_ROWS_TO_SHARE))


@dataclass(frozen=True)
class SiteSummaries(ColumnSummaries):
    """A site's counts, means and standard deviations, without the entries in `withheld`."""

    by_site: ClassVar[bool] = True

    withheld: Mask

    def summaries(self, rows: TableRows, is_site: bool) -> Iterator[Summary]:
        masks = split_by_column(self.withheld, rows.source.schema)
        for (column, encoded), withheld in zip(_columns(rows), masks, strict=True):
            summary = summarize(column, encoded)[None]
            if (is_small(summary) & ~withheld)[:, COUNTS].any():
                raise BadReplyError("it sends no count of fewer than five rows")
            yield with_mean_and_sd(column, summary, withheld)


def summaries_size(schema: Schema, groups: int = 1) -> int:
    """Return how many counts and sums summarize all columns, for this many groups of rows."""
    return groups * sum(map(summary_width, described_columns(schema)))


def split_by_column(entries: NDArray[Any], schema: Schema, groups: int = 1) -> list[NDArray[Any]]:
    """Split a flat vector of summary statistics into one array for each column of the table.

    Each array has a row for each group of table rows, such as a target class.
    """
    sizes = [groups * summary_width(column) for column in described_columns(schema)]
    return [part.reshape(groups, -1) for part in np.split(entries, np.cumsum(sizes)[:-1])]


def decode_summaries(
    total: NDArray[np.int64], schema: Schema, groups: int = 1
) -> tuple[int, list[Summary]]:
    """Decode the row count and each column's summary statistics from a fixed-point vector.

    The vector is one site's answer, or the sum of several.
    """
    numbers = fixed_point.decode_with_nan(total)
    return round(numbers[0]), split_by_column(numbers[1:], schema, groups)


def with_own_rows(pooled: Sequence[Row], client: ClientData) -> list[Row]:
    """Append a site's own column statistics to those over all sites, for its description.csv."""
    rows = table_rows(client, "all")
    own = []
    for column, encoded in _columns(rows):
        summary = summarize(column, encoded)[None]
        shown = with_mean_and_sd(column, summary, entries_to_withhold_by_outcome(summary))
        own += description_rows(column, shown, {"this site": len(rows)})
    return [*pooled, *own]


def _columns(rows: TableRows) -> Iterator[tuple[ColumnSchema, NDArray[Any]]]:
    """Yield each column to summarize, with its standardized numbers or category indices."""
    schema = rows.source.schema
    encoded = [rows.targets, *rows.values.T]
    if time := schema.time:
        encoded.insert(
            1, (rows.source.times_and_events(rows.indices)[:, 0] - time.mean) / time.scale
        )
    return zip(described_columns(schema), encoded, strict=True)
