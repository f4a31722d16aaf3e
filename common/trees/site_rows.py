"""A site's half of boosting: the sums over its rows that the server asks for.

Each method is given the whole model, so a site that has restarted can answer at once. What an
object keeps between calls only saves time.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..data.catalog import Indices
from ..tables.feature_encoding import expand_features
from ..tables.source import FEATURES_PER_BLOCK, TableSource
from .bins import BinIndices, Binning, Doubles, Floats, Integers
from .forest import Forest, Nodes
from .model import Ensemble
from .splits import COUNT, GRADIENT, HESSIAN, SCALE


class SiteRows:
    """Some rows of a site's table, with their bins and their scores under the latest model."""

    def __init__(self, source: TableSource, indices: Indices) -> None:
        self._source = source
        self._indices = indices
        self._has_classes = bool(source.classes)
        self._targets = source.targets[indices].astype(np.int64 if source.classes else np.float64)
        self._sorted_numbers: Floats | None = None
        self._model: Ensemble | None = None
        self._bins: BinIndices
        self._scores: Doubles  # With shape (scores of a row, rows), as are the derivatives.
        self._derivatives: tuple[Doubles, Doubles] | None = None

    def __len__(self) -> int:
        return len(self._indices)

    def count_below(self, thresholds: Sequence[Floats]) -> Integers:
        """Count the rows below each threshold, given an array of them for each numeric column."""
        if self._sorted_numbers is None:
            binning = Binning.without_edges(self._source.schema)
            numbers = list(map(binning.numbers, self._features()))
            self._sorted_numbers = np.sort(np.concatenate(numbers).T)  # NaN comes last.
        pairs = zip(self._sorted_numbers, thresholds, strict=True)
        return np.concatenate([np.searchsorted(column, own) for column, own in pairs])

    def histograms(self, model: Ensemble, growing: Forest, nodes: Nodes) -> Integers:
        """Return the histograms of some leaves of this round's trees, with shape (3, nodes, bins).

        `model` has the earlier rounds, and `growing` has this round's trees as they are so far.
        """
        self._update(model)
        if not self._derivatives:
            self._derivatives = self._compute_derivatives()
        slot_of_node = np.full(len(growing.child), -1)
        slot_of_node[nodes] = np.arange(len(nodes))
        slots = np.empty(self._scores.shape, np.intp)
        for block, leaves in growing.leaves(self._bins):
            slots[:, block] = slot_of_node.take(leaves[0])
        selected = np.flatnonzero(slots >= 0)
        slots = slots.take(selected)
        rows = selected % len(self)
        gradients, hessians = (each.take(selected) for each in self._derivatives)

        binning = model.binning
        histograms = np.empty((3, len(nodes), binning.total), np.int64)
        for bins, start, size in zip(self._bins.T, binning.starts, binning.sizes, strict=True):
            cells = slots * size + bins.take(rows)
            # The weights are whole numbers, which float64 adds exactly.
            for kind, weights in (GRADIENT, gradients), (HESSIAN, hessians), (COUNT, None):
                sums = np.bincount(cells, weights, minlength=len(nodes) * size)
                histograms[kind, :, start : start + size] = sums.reshape(len(nodes), size)
        return histograms

    def loss(self, model: Ensemble) -> float:
        """Return the sum of the rows' cross-entropies or squared errors, each rounded."""
        self._update(model)
        scores = self._scores
        if not self._has_classes:
            losses = (scores[0] - self._targets) ** 2
        elif len(scores) == 1:
            losses = np.logaddexp(0, scores[0]) - scores[0] * self._targets
        else:
            shifted = scores - scores.max(0)
            losses = np.log(np.exp(shifted).sum(0)) - shifted[self._targets, np.arange(len(self))]
        return float(np.rint(losses * SCALE).sum() / SCALE)

    def _compute_derivatives(self) -> tuple[Doubles, Doubles]:
        """Return the loss's first and second derivatives by each score, in units of 1 / SCALE."""
        scores = self._scores
        if not self._has_classes:
            return np.rint((scores - self._targets) * SCALE), np.full_like(scores, SCALE)
        if len(scores) == 1:
            probabilities = (1 + np.tanh(scores / 2)) / 2  # The logistic function.
            is_class = self._targets[None] == 1
        else:
            exponentials = np.exp(scores - scores.max(0))
            probabilities = exponentials / exponentials.sum(0)
            is_class = self._targets == np.arange(len(scores))[:, None]
        hessians = probabilities * (1 - probabilities)
        return np.rint((probabilities - is_class) * SCALE), np.rint(hessians * SCALE)

    def _update(self, model: Ensemble) -> None:
        """Bring the rows' bins and scores up to date, by adding only new trees where possible."""
        known = self._model
        if not (known and np.array_equal(known.binning.edges, model.binning.edges)):
            blocks = list(map(model.binning.assign, self._features()))
            self._bins = np.asfortranarray(np.concatenate(blocks))
            self._sorted_numbers = known = None
        if known and model.has_grown_from(known):
            first_round = len(known.forest.roots)
            if first_round == len(model.forest.roots):
                return
        else:
            first_round = 0
            self._scores = np.repeat(model.base[:, None].astype(np.float64), len(self), axis=1)
        self._model = self._derivatives = None  # The scores are of no model until all are added.
        model.add_scores(self._scores, self._bins, first_round)
        self._model = model

    def _features(self) -> Iterator[Floats]:
        """Yield the rows' features in blocks, of which there is at least one."""
        schema = self._source.schema
        num_blocks = len(self) * schema.num_features // FEATURES_PER_BLOCK + 1
        for block in np.array_split(self._indices, num_blocks):
            yield expand_features(self._source.values[block], schema)
