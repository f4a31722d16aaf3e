"""Tests whether one column alone predicts the target almost perfectly.

Such a column is often a copy or a consequence of the target, such as a date of death. The rows are
sorted by the column, and each row's target is predicted by that of its neighbor. This works alike
for numbers, categories and missing values, and for any shape of the relation.
"""

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Indices
from ..privacy.small_counts import MIN_ROWS_TO_SHARE
from .table import Column

MIN_ROWS = 20
MAX_ROWS = 20_000  # A larger site tests a random sample.
# The most of the target's variation that the column may leave unexplained.
MAX_UNEXPLAINED_CLASSES = 0.1
MAX_UNEXPLAINED_NUMBER = 0.02


def sample_rows(rows: Indices) -> Indices:
    """Return a random sample of rows on which to test for target leakage.

    Their order is random too, since a file may be sorted by its target.
    """
    return np.random.default_rng(0).permutation(rows)[:MAX_ROWS]


def predicts_target(
    column: Column, rows: Indices, targets: NDArray[np.float64], are_classes: bool
) -> bool:
    """Return whether one column alone predicts `targets` almost perfectly on these `rows`.

    The rows come from `sample_rows`.
    """
    _, counts = np.unique(targets, return_counts=True)
    if len(rows) < MIN_ROWS or len(rows) - counts.max() < MIN_ROWS_TO_SHARE:
        return False
    steps = np.diff(targets[np.lexsort((column.numbers[rows], column.codes[rows]))])
    if not are_classes:
        # Rows in random order differ by twice the variance, in the mean of squares.
        return bool(np.mean(steps**2) <= MAX_UNEXPLAINED_NUMBER * 2 * targets.var())
    changes_by_chance = len(steps) * (1 - np.sum((counts / len(rows)) ** 2))
    unavoidable = len(counts) - 1
    changes = np.count_nonzero(steps)
    return bool(changes - unavoidable < MAX_UNEXPLAINED_CLASSES * (changes_by_chance - unavoidable))
