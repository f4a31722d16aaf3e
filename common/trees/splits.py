"""Finding the best split of each node from its histogram.

A histogram has three sums for each bin: the rows' gradients G, their second derivatives H, and
their count. The best value for a leaf is -G / (H + L2), which lowers the loss by about half of
G² / (H + L2). The gain of a split is that term for both children, less the term for their parent
(Chen and Guestrin, 2016, equations 5 and 7).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .bins import MAX_BINS, Binning, Doubles, Integers

SCALE = 2**24  # Gradients, second derivatives and losses are summed in units of 1 / SCALE.
GRADIENT, HESSIAN, COUNT = range(3)  # The first dimension of a histogram, or of a node's sums.
L2 = 1.0
MIN_LEAF_ROWS = 20
MIN_CATEGORY_ROWS = 10  # In a node, rarer categories are kept together with the missing cells.
MIN_GAIN = 1e-7  # A smaller gain may come from rounding.


class Splits(NamedTuple):
    """The best split of each of several nodes of a decision tree.

    A split tests one column, whose values are divided into ranges or categories, called bins.

    Attributes:
        is_useful: Whether the node has a split that lowers the loss and leaves enough rows.
        column: The column that the split tests.
        goes_right: The bins whose rows go to the right child, encoded as in a `Forest`.
        left_sums: The total gradient, second derivative and number of the rows that go to the
            left child, with shape (3, nodes).
    """

    is_useful: NDArray[np.bool]
    column: Integers
    goes_right: NDArray[np.uint8]
    left_sums: Integers


def leaf_values(sums: Integers) -> Doubles:
    """Return the value that each leaf of a boosted tree should add to its rows' predictions.

    The value is one step of Newton's method: -G / (H + L2). G and H are the totals in `sums` of the
    loss's first and second derivatives over the leaf's rows. L2 is a penalty on large values.
    """
    steps: Doubles = -sums[GRADIENT] / (sums[HESSIAN] + L2 * SCALE)
    return steps


def node_sums(histograms: Integers, binning: Binning) -> Integers:
    """Return the total gradient, second derivative and number of the rows in each tree node.

    `histograms` holds these totals for each bin (range of values) of each column. Every row is in
    exactly one bin of a column, so it is enough to add up the first column's bins.
    """
    sums: Integers = histograms[:, :, : binning.sizes[0]].sum(2)
    return sums


def best_splits(histograms: Integers, binning: Binning) -> Splits:
    """Return the split that lowers the loss most for each node of a decision tree.

    Each column's values are divided into bins. `histograms` has shape (3, nodes, bins), and holds
    the total gradient, second derivative and number of the rows in each bin.

    A column's bins are sorted, and a split sends the first few bins to the left child. Numeric bins
    are sorted by value. Categories are sorted by the value that a leaf with only that category
    would predict. The best split is known to follow this order, so other subsets of categories need
    not be tried (Fisher, 1958). The *unordered* bins, for missing cells and rare categories, are
    tried on both sides.
    """
    nodes = np.arange(histograms.shape[1])
    column_of = np.repeat(np.arange(len(binning.sizes)), binning.sizes)
    is_category = ~binning.is_numeric[column_of]
    is_unordered = is_category & (histograms[COUNT] < MIN_CATEGORY_ROWS)
    is_unordered[:, binning.starts + binning.sizes - 1] = True

    categories = np.flatnonzero(is_category)
    values = leaf_values(histograms[:, :, categories])
    by_value = np.lexsort((values, np.broadcast_to(column_of[categories], values.shape)))
    order = np.tile(np.arange(binning.total), (len(nodes), 1))
    order[:, categories] = categories[by_value]

    ordered = histograms * ~is_unordered
    ordered[:, :, categories] = ordered[:, nodes[:, None], order[:, categories]]
    running = ordered.cumsum(2)
    column_sums = np.add.reduceat(ordered, binning.starts, axis=2)
    prefixes = running - np.repeat(column_sums.cumsum(2) - column_sums, binning.sizes, axis=2)
    total = node_sums(histograms, binning)[:, :, None]
    unordered = total - column_sums
    # These prefixes are tried again, together with their column's unordered bins.
    again = np.flatnonzero(unordered[COUNT].any(0)[column_of])
    candidates = np.concatenate(
        [prefixes, prefixes.take(again, 2) + unordered.take(column_of[again], 2)], axis=2
    )

    others = total - candidates
    gains = _loss_reduction(candidates) + _loss_reduction(others) - _loss_reduction(total)
    gains[np.minimum(candidates[COUNT], others[COUNT]) < MIN_LEAF_ROWS] = 0
    best = gains.argmax(1)
    left_sums = candidates[:, nodes, best]
    last_left = np.concatenate([np.arange(binning.total), again])[best]
    column = column_of[last_left]

    # If no training row in the node is unordered, a new one follows the majority.
    is_left_larger = 2 * left_sums[COUNT] >= total[COUNT, :, 0]
    has_unordered = unordered[COUNT, nodes, column] > 0
    unordered_go_left = np.where(has_unordered, best >= binning.total, is_left_larger)
    is_right = np.empty_like(is_unordered)
    is_right[nodes[:, None], order] = np.arange(binning.total) > last_left[:, None]
    is_right = np.where(is_unordered, ~unordered_go_left[:, None], is_right)
    own_bins = binning.starts[column, None] + np.arange(MAX_BINS)
    exists = np.arange(MAX_BINS) < binning.sizes[column, None]
    goes_right = exists & is_right[nodes[:, None], own_bins * exists]
    packed = np.packbits(goes_right, axis=1, bitorder="little")
    return Splits(gains[nodes, best] > MIN_GAIN, column, packed, left_sums)


def _loss_reduction(sums: Integers) -> Doubles:
    """Return G² / (H + L2), twice the loss that each tree node saves by its best leaf value.

    G and H are the sums of its rows' gradients and second derivatives, and L2 is the penalty.
    """
    reduction: Doubles = (sums[GRADIENT] / SCALE) ** 2 / (sums[HESSIAN] / SCALE + L2)
    return reduction
