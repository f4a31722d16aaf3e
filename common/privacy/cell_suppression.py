"""Chooses the cells of a table of counts to withhold, so that no small count can be worked out.

Leaving out a count of one to four rows is not enough, because the total less the other cells gives
it. So further cells are withheld with it, until each total that covers it leaves five rows or more
unaccounted for. Statistical offices call this complementary cell suppression.
"""

import numpy as np
from numpy.typing import NDArray

from .small_counts import MIN_ROWS_TO_SHARE

Counts = NDArray[np.float64]  # NaN is a count that is already withheld.
Mask = NDArray[np.bool_]


def is_small(counts: Counts) -> Mask:
    """Return a mask of the counts that are from one to four rows."""
    return (counts > 0) & (counts < MIN_ROWS_TO_SHARE)


def withheld_levels(counts: Counts) -> Mask:
    """Return a mask of the category counts to hide, so that no count of 1 to 4 can be derived.

    The total of the counts is assumed to be known.
    """
    withheld = is_small(counts) | np.isnan(counts)
    if is_small(counts[withheld].sum()):
        _add_complement(withheld, counts, sizes=counts)
    return withheld


def withheld_cells(counts: Counts, totals: Counts) -> Mask:
    """Return a mask of the counts to hide in a table of groups (rows) by categories (columns).

    A count from 1 to 4 is *small*. Once the masked counts are hidden, no small count can be
    derived, even from the row and column totals.

    The function chooses some rows and some columns, and hides every cell where they cross. It adds
    rows and columns until the hidden cells of each add up to zero or to at least five. Each small
    cell then shares its row and its column with other hidden cells, so several values would fit the
    totals.

    Args:
        counts: A row for each group, such as a site, and a column for each category (*level*).
            Lower bounds will do: 1 for any small count, and 5 for any larger one. If a further
            group must be hidden, the first suitable one is taken.
        totals: The total count of each category. If `withheld_levels` hides a total, that
            category is hidden in every group.
    """
    levels = withheld_levels(totals)
    groups = np.array(is_small(counts).any(axis=1) | levels.any())
    levels |= is_small(counts).any(axis=0)
    order = np.arange(len(groups), dtype=np.float64)
    has_grown = True
    while has_grown:
        has_grown = False
        for group in np.flatnonzero(groups):
            if is_small(counts[group, levels].sum()):
                has_grown |= _add_complement(levels, counts[group], sizes=totals)
        for level in np.flatnonzero(levels):
            if is_small(counts[groups, level].sum()):
                has_grown |= _add_complement(groups, counts[:, level], sizes=order)
    return np.outer(groups, levels) | np.isnan(counts)


def _add_complement(withheld: Mask, counts: Counts, sizes: Counts) -> bool:
    """Hide one more nonzero count, so that subtraction does not reveal those already hidden.

    The one with the smallest entry in `sizes` is chosen. Return whether there was one to hide.
    """
    candidates = np.flatnonzero(~withheld & (counts > 0))
    if len(candidates):
        withheld[candidates[sizes[candidates].argmin()]] = True
    return bool(len(candidates))
