"""The parts of boosted trees: the bins that counts give, and the best split of a histogram."""

from itertools import combinations

import numpy as np
import pytest

from fedloom.common.trees.bins import MAX_EDGES, NUMERIC, UNUSED_EDGE, BinEdgeSearch, Binning
from fedloom.common.trees.splits import SCALE, best_splits


def search(values):
    """Return the bin edges for a column, and every threshold that its rows were counted below."""
    values = np.sort(np.float32(values))
    searching, asked = BinEdgeSearch(), []
    while len(thresholds := searching.thresholds):
        asked.append(thresholds)
        searching.record(np.searchsorted(values, thresholds))
    assert len(asked) <= 33
    edges = searching.edges()
    return edges[edges < UNUSED_EDGE], np.sort(np.concatenate(asked))


def test_a_column_that_is_mostly_zero_keeps_a_bin_for_each_common_value():
    edges, _ = search(np.repeat(np.arange(101), [20_000] + [30] * 100))
    assert np.array_equal(np.searchsorted(edges, np.arange(101), "right"), np.arange(101))


@pytest.mark.parametrize("scale", [1e-20, 1, 1e5])
def test_bins_are_about_equally_full_at_any_scale(scale):
    values = np.float32(np.random.RandomState(0).standard_cauchy(20_000) * scale)
    edges, _ = search(values)
    counts = np.bincount(np.searchsorted(edges, values, "right"))
    assert 245 < len(edges) <= MAX_EDGES
    assert counts.min() >= 5 and counts.max() < 1.5 * 20_000 / 255


def test_the_search_does_not_close_in_on_a_value_that_few_rows_have():
    edges, asked = search([1.0] * 500 + [7.3] * 9 + [1234.5])
    after = np.searchsorted(asked, [7.3, 1234.5])
    assert np.all(asked[after] - asked[after - 1] > 5)
    assert len(edges) == 1  # The single row has no bin of its own.


@pytest.mark.parametrize("values", [[], [3.0] * 50, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]])
def test_an_empty_constant_or_tiny_column_has_no_edges(values):
    assert not len(search(values)[0])


def test_the_split_is_the_best_of_all_thresholds_and_all_sets_of_categories():
    edges = np.full((2, MAX_EDGES), UNUSED_EDGE)
    edges[0, :4] = 1, 2, 3, 4
    binning = Binning(np.array([NUMERIC, 5]), edges)  # Six bins, and seven.
    thresholds = [(0, [*range(n), *missing]) for n in range(6) for missing in ([], [5])]
    sets = [(1, list(some)) for n in range(7) for some in combinations(range(1, 7), n)]
    rng = np.random.RandomState(0)
    chosen = set()
    for _ in range(30):
        bins = np.stack([rng.randint(6, size=400), rng.randint(1, 7, size=400)])
        gradients = rng.normal(size=(2, 7))[[[0], [1]], bins].sum(0) + rng.normal(size=400)
        gradients = np.rint(gradients * SCALE) / SCALE

        def gain(is_left, gradients=gradients):
            return sum(
                gradients[side].sum() ** 2 / (side.sum() + 1) for side in (is_left, ~is_left)
            )

        cells = (bins + binning.starts[:, None]).ravel()
        terms = gradients * SCALE, np.full(400, SCALE), np.ones(400)
        histogram = np.int64([np.bincount(cells, np.tile(each, 2), 13) for each in terms])
        split = best_splits(histogram[:, None], binning)
        goes_right = np.unpackbits(split.goes_right[0], bitorder="little").astype(bool)
        is_left = ~goes_right[bins[split.column[0]]]
        best = max(gain(np.isin(bins[column], left)) for column, left in thresholds + sets)
        assert gain(is_left) == pytest.approx(best)
        assert split.left_sums[2, 0] == is_left.sum()
        chosen.add(split.column[0])
    assert chosen == {0, 1}
