"""The histogram bins of each column for boosted trees, and how sites agree on them from counts.

The sites never send a value. The server names thresholds, and they count their rows below each.
It begins with one interval that holds every number, and keeps halving the intervals that hold many
rows. An interval with fewer than ten rows is not halved, so the search finds a value exactly only
if at least ten rows share it. Neighboring intervals are then joined into bins.

Quantiles would not do. If 92% of a column is 0, they leave few bins for the values that matter.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..privacy.small_counts import MIN_ROWS_TO_SHARE
from ..tables.schema import Schema

MAX_BINS = 256  # For each column, including the last one, which is for missing cells.
MAX_EDGES = MAX_BINS - 2
UNUSED_EDGE = np.finfo(np.float32).max  # It fills up a column's edges. No number reaches it.
NUMERIC = -1  # In place of a column's number of categories.
MIN_ROWS_TO_HALVE = 2 * MIN_ROWS_TO_SHARE
FINEST_SHARE = 1 / 1024  # An interval with a smaller share of the rows is not halved either.

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
BinIndices = NDArray[np.uint8]


@dataclass(frozen=True)
class Binning:
    """The bins of all columns of a table. A histogram has them side by side, column after column.

    A numeric column has a bin for each interval between its edges. A categorical column has one for
    all unknown categories, then one for each category. The last bin of either is for missing cells.

    Attributes:
        categories: For each column, its number of categories, or `NUMERIC`.
        edges: For each column, `MAX_EDGES` increasing standardized numbers.
    """

    categories: Integers
    edges: Floats

    @classmethod
    def without_edges(cls, schema: Schema) -> "Binning":
        """Return the histogram bins of a table's columns, with no edges yet for numeric ones."""
        columns = schema.columns
        categories = [NUMERIC if c.kind == "number" else c.num_features - 1 for c in columns]
        return cls(np.array(categories, np.int64), np.full((len(columns), MAX_EDGES), UNUSED_EDGE))

    @cached_property
    def is_numeric(self) -> NDArray[np.bool]:
        """For each column, whether it holds numbers."""
        return np.equal(self.categories, NUMERIC)

    @cached_property
    def sizes(self) -> Integers:
        """The number of bins of each column."""
        num_edges = (self.edges < UNUSED_EDGE).sum(1)
        return np.where(self.is_numeric, num_edges + 2, self.categories + 2)

    @cached_property
    def starts(self) -> Integers:
        """The position in a histogram of each column's first bin."""
        return np.asarray(self.sizes.cumsum() - self.sizes)

    @property
    def total(self) -> int:
        """The number of bins of all columns together."""
        return int(self.sizes.sum())

    @cached_property
    def widths(self) -> Integers:
        """The number of model inputs that each column becomes, such as its one-hot features."""
        return np.where(self.is_numeric, 1, self.categories) + 1

    def numbers(self, features: Floats) -> Floats:
        """Return the numeric columns in a batch of features, with NaN for a missing cell."""
        flags = (self.widths.cumsum() - 1)[self.is_numeric]
        return np.where(features[:, flags], np.float32("nan"), features[:, flags - 1])

    def assign(self, features: Floats) -> BinIndices:
        """Return the bin of each cell in a batch of features, with shape (rows, columns)."""
        bins = np.empty((len(features), len(self.sizes)), np.uint8)
        for column, end in enumerate(self.widths.cumsum()):
            own = features[:, end - self.widths[column] : end]
            last = self.sizes[column] - 1
            if self.is_numeric[column]:
                interval = np.searchsorted(self.edges[column, : last - 1], own[:, 0], side="right")
                bins[:, column] = np.where(own[:, 1], last, interval)
            else:  # At most one of the features is 1.
                bins[:, column] = own @ np.arange(1, last + 1, dtype=own.dtype)
        return bins


class BinEdgeSearch:
    """The server's search for the edges of one numeric column's histogram bins.

    Ask the sites how many rows lie below each of `thresholds`, pass the totals to `record`, and
    repeat until there are no thresholds. Each step splits the intervals that hold many rows, so
    that both halves contain equally many float32 numbers. There are only 2^32 such numbers, so the
    search takes at most 33 queries, whatever the column's scale.
    """

    def __init__(self) -> None:
        largest = _rank(UNUSED_EDGE)
        self._bounds = np.array([-largest])  # The ranks of the thresholds that have been counted.
        self._below = np.array([0])  # The number of rows below each.
        self._next = np.array([largest])

    @property
    def thresholds(self) -> Floats:
        """The numbers below which the sites are to count their rows next."""
        return _number_at(self._next)

    def record(self, rows_below: Integers) -> None:
        """Take the sites' total row counts below `thresholds`, and choose the next thresholds."""
        positions = np.searchsorted(self._bounds, self._next)
        self._bounds = np.insert(self._bounds, positions, self._next)
        self._below = np.insert(self._below, positions, rows_below)
        low, high = self._bounds[:-1], self._bounds[1:]
        is_full = np.diff(self._below) >= max(MIN_ROWS_TO_HALVE, self._below[-1] * FINEST_SHARE)
        self._next = ((low + high) // 2)[is_full & (high - low > 1)]

    def edges(self) -> Floats:
        """Return the edges of a numeric column's histogram bins, once the search has ended.

        Neighboring intervals of the search are merged into bins, aiming at five rows or more in
        each. The bins are as small as the limit of `MAX_EDGES` edges allows.
        """
        counts = np.diff(self._below)
        occupied = np.flatnonzero(counts > 0)
        counts = counts[occupied].tolist()
        min_rows = bisect_left(
            range(sum(counts) + 1),
            True,
            lo=MIN_ROWS_TO_SHARE,
            key=lambda rows: len(_bin_starts(counts, rows)) <= MAX_EDGES,
        )
        starts = np.array(_bin_starts(counts, min_rows), np.int64)
        # An edge lies in the middle of the empty stretch between two bins.
        gap_start = _number_at(self._bounds[occupied[starts - 1] + 1]).astype(np.float64)
        gap_end = _number_at(self._bounds[occupied[starts]])
        edges = np.full(MAX_EDGES, UNUSED_EDGE)
        edges[: len(starts)] = (gap_start + gap_end) / 2
        return edges


def _bin_starts(counts: Sequence[int], min_rows: int) -> list[int]:
    """Merge neighboring intervals into histogram bins, given each interval's row count.

    Return where each bin but the first begins.

    A bin ends once it has `min_rows`, or sooner if the next interval fills a bin by itself.
    """
    starts = []
    rows = 0
    remaining = sum(counts)
    for index, count in enumerate(counts):
        if max(rows, count) >= min_rows and min(rows, remaining) >= MIN_ROWS_TO_SHARE:
            starts.append(index)
            rows = 0
        rows += count
        remaining -= count
    return starts


def _rank(positive: np.float32) -> int:
    """Return the position of a positive number among all float32 numbers, counted from zero."""
    return int(positive.view(np.int32))


def _number_at(ranks: Integers) -> Floats:
    """Return the float32 numbers that have these ranks in the sorted list of all float32 numbers.

    Rank 0 is zero, rank 1 is the smallest positive float32, and negative ranks mirror positive
    ones.
    """
    magnitudes = np.abs(ranks).astype(np.int32).view(np.float32)
    return np.where(ranks < 0, -magnitudes, magnitudes)
