"""The counts and sums that summarize one column of a table, and which of them may be shown.

A column's *summary* is an array with a row for each group of table rows, such as a site or a
target class. NaN marks an entry that is hidden for privacy. Each row has three parts:

    CELLS    the number of rows in each category, in any other category, and with no value; for a
             numeric column, the number of rows with a value and without
    SPLIT    for a numeric column, two row counts that its mean and standard deviation could
             reveal, such as the numbers of zeros and ones
    MOMENTS  for a numeric column, the sum and the sum of squares of its standardized values, until
             `with_mean_and_sd` replaces them
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..privacy.cell_suppression import Mask, is_small, withheld_cells, withheld_levels
from ..tables.feature_encoding import UNKNOWN_CATEGORY
from ..tables.schema import ColumnSchema

Summary = NDArray[np.float64]
CELLS = slice(0, -4)
SPLIT = slice(-4, -2)
MOMENTS = slice(-2, None)
COUNTS = slice(0, -2)
DIGITS = 7  # Of a column's scale. Its values are stored as float32, which has no more.


def summary_width(column: ColumnSchema) -> int:
    """Return how many counts and sums make up a column's summary statistics for one group."""
    return len(column.categories) + 6


def summarize(column: ColumnSchema, encoded: NDArray[Any]) -> Summary:
    """Return the counts and sums that summarize one column in one group of rows.

    `encoded` holds the column's standardized numbers or its category indices.
    """
    present = encoded[~np.isnan(encoded)].astype(np.float64)
    missing = len(encoded) - len(present)
    if column.kind == "number":
        moments = math.fsum(present), math.fsum(present**2)
        return np.array([len(present), missing, *_split(present), *moments])
    other = len(column.categories)
    indices = np.where(present == UNKNOWN_CATEGORY, other, present).astype(np.int64)
    return np.array([*np.bincount(indices, minlength=other + 1), missing, 0, 0, 0, 0], np.float64)


def _split(standardized: NDArray[np.float64]) -> tuple[int, int]:
    """Return two row counts that show whether a column's mean and variance are safe to share.

    They are unsafe if either count is small, because they would then describe only a few rows.

    For example, the mean of a column of 0 and 1 reveals how many rows have each value. So for up to
    three distinct values, the rarest value is counted. For more, the rows that differ from the most
    frequent value are counted.
    """
    counts = np.unique(standardized, return_counts=True)[1]
    rows = len(standardized)
    if len(counts) <= 1:  # If other sites have a second value, the pooled mean 0 lies between them.
        above = int(np.count_nonzero(standardized > 0))
        return rows - above, above
    if len(counts) == 2:
        return counts[0], counts[1]
    return rows, counts.min() if len(counts) == 3 else rows - counts.max()


def entries_to_withhold(groups: Summary, total: Summary) -> Mask:
    """Choose which of a table column's summary statistics to hide, and return a boolean mask.

    A count of 1 to 4 rows could identify people, so it must not be shown or be computable from the
    rest. `groups` has the statistics of each group of rows, such as a site. `total` has the
    statistics of all groups together, and readers are assumed to know it.
    """
    withheld = np.ones(groups.shape, bool)
    withheld[:, CELLS] = withheld_cells(groups[:, CELLS], total[CELLS])
    splits = withheld_cells(groups[:, SPLIT], total[SPLIT])
    withheld[:, MOMENTS] = splits.any(axis=1, keepdims=True)
    withheld[:, SPLIT] = withheld[:, MOMENTS]
    return withheld


def entries_to_withhold_by_outcome(summary: Summary) -> Mask:
    """Choose which of a column's statistics to hide when they are broken down by target class.

    Returns a boolean mask with the shape of `summary`. The first row of `summary` covers the whole
    table, and each further row covers one class. With the masked entries hidden, nobody can work
    out a count of 1 to 4 rows.
    """
    total = summary[0]
    withheld = np.zeros(len(total), bool)
    withheld[CELLS] = withheld_levels(total[CELLS])
    withheld[SPLIT] = withheld[MOMENTS] = withheld_levels(total[SPLIT]).any()
    by_outcome = entries_to_withhold(summary[1:], total)
    # Any column's cells add up to the size of an outcome, so that must not be small itself.
    by_outcome |= is_small(summary[1:, CELLS].sum(axis=1)).any()
    return np.vstack([withheld, by_outcome])


def with_mean_and_sd(column: ColumnSchema, summary: Summary, withheld: Mask) -> Summary:
    """Convert a column's sums to means and standard deviations, with NaN for hidden entries.

    The results are in the column's original units.

    If the number of values is hidden, the mean and the standard deviation are rounded coarsely, by
    more than one row could change them. An exact mean of whole numbers is a fraction, and its
    denominator would reveal the hidden number.
    """
    shown = summary.copy()
    shown[:, SPLIT] = shown[:, MOMENTS] = np.nan
    for row, entries, hidden in zip(shown, summary, withheld, strict=True):
        count = entries[0]
        total, squares = entries[MOMENTS]
        if column.kind == "number" and count > 1:
            decimals = DIGITS - 1 - math.floor(math.log10(column.scale))
            if hidden[0]:
                decimals = -math.ceil(math.log10(column.scale / count))
            mean = column.mean + column.scale * total / count
            sd = column.scale * np.sqrt(np.maximum(squares - total**2 / count, 0) / (count - 1))
            row[MOMENTS] = round(float(mean), decimals) + 0.0, round(float(sd), decimals)
    return np.where(withheld, np.nan, shown)
