"""A site's side of gradient boosting: the sums over its rows that the server asks for.

Each method is given the whole model, so a site that has restarted can answer at once. What an
object keeps between calls only saves time.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..data.catalog import Indices
from ..tables.feature_encoding import expand_features
from ..tables.source import FEATURES_PER_BLOCK, TableSource
from .bins import BinIndices, Binning, Doubles, Floats, Integers
from .forest import Forest
from .model import Ensemble
from .splits import GRADIENT, HESSIAN, SCALE


class SiteRows:
    """Computes the sums that gradient boosting needs over some rows of a site's table.

    It caches two things for each row. The *bins* say which range or category each of the row's
    values falls into. The *scores* are the latest model's raw outputs for the row, like logits.
    """

    def __init__(self, source: TableSource, indices: Indices) -> None:
        self._source = source
        self._indices = indices
        self._has_classes = bool(source.classes)
        self._targets = source.targets[indices].astype(np.int64 if source.classes else np.float64)
        self._sorted_numbers: Floats | None = None
        self._model: Ensemble | None = None
        self._bins: BinIndices
        self._scores: Doubles  # With shape (scores of a row, rows).
        self._terms: Integers | None = None

    def __len__(self) -> int:
        return len(self._indices)

    def count_below(self, thresholds: Sequence[Floats]) -> Integers:
        """Count how many rows have a value below each of the given thresholds.

        `thresholds` has one array for each numeric column. The counts of all columns are joined
        into one vector.
        """
        if self._sorted_numbers is None:
            binning = Binning.without_edges(self._source.schema)
            numbers = list(map(binning.numbers, self._features()))
            self._sorted_numbers = np.sort(np.concatenate(numbers).T)  # NaN comes last.
        pairs = zip(self._sorted_numbers, thresholds, strict=True)
        return np.concatenate([np.searchsorted(column, own) for column, own in pairs])

    def histograms(self, model: Ensemble, growing: Forest, nodes: list[int]) -> Integers:
        """Return the histograms from which the server decides how to split the tree leaves `nodes`.

        Each column's values are divided into bins. For each leaf and bin, a histogram holds three
        sums over the rows: the loss's gradients, its second derivatives, and the number of rows.
        The shape is (nodes, bins, 3).

        `model` holds the trees of earlier rounds, and `growing` holds this round's unfinished
        trees.
        """
        from scipy.sparse import csc_array

        self._update(model)
        if self._terms is None:
            self._terms = self._histogram_terms()
        binning = model.binning
        num_columns = len(binning.sizes)
        # The position in the result of each wanted node's first bin of each column.
        offsets = np.add.outer(np.arange(len(nodes)) * binning.total, binning.starts)
        offsets = offsets.astype(np.int32)
        slot_of_node = np.full(len(growing.child), -1)
        slot_of_node[nodes] = np.arange(len(nodes))

        histograms = np.zeros((len(nodes) * binning.total, 3), np.int64)
        for block, leaves in growing.leaves(self._bins):
            slots = slot_of_node.take(leaves[0]).ravel()
            selected = np.flatnonzero(slots >= 0)
            bins = self._bins[block]
            cells = offsets.take(slots.take(selected), 0) + bins.take(selected % len(bins), 0)
            # A matrix with a column for each row, which has a 1 in each of that row's bins.
            starts = np.arange(0, cells.size + 1, num_columns, dtype=np.int32)
            is_in_bin = csc_array(
                (np.ones(cells.size, np.int64), cells.ravel(), starts),
                shape=(len(histograms), len(selected)),
            )
            histograms += is_in_bin @ self._terms[:, block].reshape(-1, 3).take(selected, 0)
        return histograms.reshape(len(nodes), binning.total, 3)

    def loss(self, model: Ensemble) -> float:
        """Return the model's total loss on these rows: cross-entropy, or squared error for numbers.

        Each row's loss is rounded to a multiple of 1 / SCALE before the losses are added.
        """
        self._update(model)
        scores = self._scores
        if not self._has_classes:
            losses = (scores[0] - self._targets) ** 2
        elif len(scores) == 1:
            against = np.where(self._targets, -scores[0], scores[0])  # The wrong class's log-odds.
            losses = np.maximum(against, 0) + np.log1p(np.exp(-np.abs(against)))
        else:
            shifted = scores - scores.max(0)
            losses = np.log(np.exp(shifted).sum(0)) - shifted[self._targets, np.arange(len(self))]
        return float(np.rint(losses * SCALE).sum() / SCALE)

    def _histogram_terms(self) -> Integers:
        """Return the three numbers that each row adds to the histograms from which trees are grown.

        They are the gradient of the row's loss, its second derivative, and a 1 that counts the row.
        The derivatives are fixed-point integers. The shape is (outputs of the model, rows, 3).
        """
        gradients, hessians = self._derivatives()
        terms = np.ones((*gradients.shape, 3), np.int64)
        terms[:, :, GRADIENT] = np.rint(gradients * SCALE)
        terms[:, :, HESSIAN] = np.rint(hessians * SCALE)
        return terms

    def _derivatives(self) -> tuple[Doubles, Doubles]:
        """Return the first and second derivatives of each row's loss by each of its scores."""
        scores = self._scores
        if not self._has_classes:
            return np.subtract(scores, self._targets), np.ones_like(scores)
        if len(scores) == 1:
            probabilities = (1 + np.tanh(scores / 2)) / 2  # The logistic function.
            is_class = self._targets[None] == 1
        else:
            exponentials = np.exp(scores - scores.max(0))
            probabilities = exponentials / exponentials.sum(0)
            is_class = self._targets == np.arange(len(scores))[:, None]
        return probabilities - is_class, probabilities * (1 - probabilities)

    def _update(self, model: Ensemble) -> None:
        """Compute and cache the raw outputs (scores) of the boosted trees in `model` for every row.

        If `model` only adds trees to the model of the previous call, just the new trees are
        evaluated. The rows' values are sorted into bins again only if the edges of the bins have
        changed.
        """
        known = self._model
        if model is known:
            return
        if not (known and np.array_equal(known.binning.edges, model.binning.edges)):
            blocks = list(map(model.binning.assign, self._features()))
            self._bins = np.concatenate(blocks)
            self._sorted_numbers = known = None
        if known and model.has_grown_from(known):
            first_round = len(known.forest.roots)
        else:
            first_round = 0
            self._scores = np.repeat(model.base[:, None].astype(np.float64), len(self), axis=1)
        self._model = self._terms = None  # The scores are of no model until all are added.
        model.add_scores(self._scores, self._bins, first_round)
        self._model = model

    def _features(self) -> Iterator[Floats]:
        """Yield the rows' features in blocks, of which there is at least one."""
        schema = self._source.schema
        num_blocks = len(self) * schema.num_features // FEATURES_PER_BLOCK + 1
        for block in np.array_split(self._indices, num_blocks):
            yield expand_features(self._source.values[block], schema)
