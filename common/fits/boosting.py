"""The server's side of gradient-boosted trees. A round adds one tree, or one for each class.

A tree grows by one level for each query. The sites sum a histogram for each of its leaves, and the
server splits each leaf where that lowers the loss most. A last query sums the new model's loss, and
the fit ends once the loss on the validation rows has stopped falling.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..statistics import fixed_point
from ..statistics.trees import Histograms, Losses, Packed, RowsBelow, pack
from ..text import pluralize, sanitize
from ..threshold import MIN_ROWS_OF_CLASS
from ..trees.bins import BinEdgeSearch, Binning, Floats, Integers
from ..trees.forest import Forest, Nodes
from ..trees.model import Ensemble
from ..trees.splits import (
    COUNT,
    GRADIENT,
    MIN_LEAF_ROWS,
    SCALE,
    best_splits,
    leaf_values,
    node_sums,
)
from .method import FitState, Method, Summing

MAX_BINS_PER_QUERY = 1 << 18  # In all of a query's histograms. A bin has 24 bytes.


class BoostedTreesMethod(Method):
    """Fits gradient-boosted trees to a table's classes or numbers."""

    def step(self, state: FitState) -> Summing[FitState]:
        """Add one boosting round's trees. The first round also finds the histogram bins."""
        model = Ensemble.from_weights(state.weights)
        if not state.round:
            model = replace(model, binning=(yield from agree_on_bins(model.binning)))
            model = replace(model, base=(yield from self._base_scores(model)))
        grower = TreeGrower(model, self.experiment.training.lr)
        trees = yield from grower.grow(self.experiment.fit.depth)
        model = replace(model, forest=model.forest.extended(trees))

        sums = yield Losses(pack(model.to_arrays()))
        rows, loss, validation_rows, validation_loss = fixed_point.decode(sums).tolist()
        metrics = {"train_loss": loss / rows}
        num_trees = model.forest.roots.size
        num_leaves = (len(model.forest.child) + num_trees) // 2  # Each split adds two nodes.
        notes = state.notes | {"trees": num_trees, "leaves": num_leaves}
        if validation_rows:
            metrics["validation_loss"] = mean_loss = validation_loss / validation_rows
            if mean_loss < notes.get("best_loss", np.inf):
                notes |= {"best_loss": mean_loss, "best_round": state.round + 1}
        messages = [*self._messages(state.round + 1, notes, trees, int(rows))]
        if self._has_converged(state.round + 1, notes):
            messages += self._rare_class_warnings(model, int(validation_rows))
        return replace(
            state,
            weights=model.to_weights(),
            notes=notes,
            metrics=metrics,
            messages=(*state.messages, *messages),
        )

    def is_done(self, state: FitState) -> bool:
        """Return whether all rounds are done, or the validation loss has stopped falling."""
        is_last = state.round >= self.experiment.schedule.rounds
        return is_last or self._has_converged(state.round, state.notes)

    def is_scored(self, state: FitState) -> bool:
        """Return whether `eval_every` asks for scores after this round."""
        return state.round % self.experiment.schedule.eval_every == 0

    def _has_converged(self, number: int, notes: dict[str, Any]) -> bool:
        """Return whether the validation loss has not improved in the last `patience` rounds."""
        patience = self.experiment.schedule.patience
        return bool(patience and number - notes.get("best_round", number) >= patience)

    def _messages(
        self, number: int, notes: dict[str, Any], trees: Forest, rows: int
    ) -> Iterator[str]:
        """Yield any messages for the user after one round of boosting.

        They say that the trees found no useful split, that they cannot stop early, or that they are
        stopping now. `number` is the round, and `trees` are the trees that it has added.
        """
        if number == 1 and not trees.depth:
            yield (
                f"Warning: no column splits the {pluralize(rows, 'training row')} into two parts "
                f"of {MIN_LEAF_ROWS} or more that differ in the target, so the trees predict the "
                "same for every row. With few rows, use --model linear."
            )
        if number == 1 and self.experiment.data.validation and "best_round" not in notes:
            yield "No site has five validation rows, so the trees cannot stop early."
        if self._has_converged(number, notes):
            yield (
                f"Stopping at {pluralize(notes['trees'], 'tree')}: the validation loss has not "
                f"fallen since round {notes['best_round']}."
            )

    def _rare_class_warnings(self, model: Ensemble, validation_rows: int) -> Iterator[str]:
        """Yield a warning if the validation rows of a class are too few to say when to stop.

        Their number is estimated from the class's share of the training rows.
        """
        if not (classes := self.schema.classes):
            return
        odds = np.exp(np.append(0, model.base) if len(classes) == 2 else model.base)
        expected = validation_rows * odds / odds.sum()
        if expected.min() < MIN_ROWS_OF_CLASS:
            yield (
                f"Warning: only about {expected.min():.0f} of the {validation_rows:,} validation "
                f"rows are of the class {sanitize(classes[expected.argmin()])}, so the trees may "
                "have stopped by chance. Raise --validation or --patience, or use --model linear."
            )

    def _base_scores(self, model: Ensemble) -> Summing[Floats]:
        """Return the constant prediction that boosting starts from, before any tree is added.

        For a numeric target, it is the mean. For classes, it is the logarithm of each class's share
        of the rows, or the log-odds if there are two classes.
        """
        roots = Forest.of_roots(len(model.base))
        sums = []
        for leaves in batches(roots.roots[0], model.binning):
            histograms = yield from TreeGrower(model).histograms(roots, leaves)
            sums.append(node_sums(histograms, model.binning))
        rows, gradients = np.concatenate(sums, axis=1)[[COUNT, GRADIENT]]
        # A gradient is the prediction less the target. Scores of 0 make all classes equally likely.
        num_classes = len(self.schema.classes)
        if not num_classes:
            return np.asarray(-gradients / SCALE / rows, np.float32)
        # Half a row keeps the score finite for a class that has none of the rows, or all.
        counts = np.rint(rows / num_classes - gradients / SCALE).clip(0.5, rows - 0.5)
        others = rows - counts if num_classes == 2 else rows
        return np.asarray(np.log(counts / others), np.float32)


def agree_on_bins(binning: Binning) -> Summing[Binning]:
    """Find the histogram bin edges of all numeric columns, from row counts summed over sites."""
    searches = [BinEdgeSearch() for _ in range(binning.is_numeric.sum())]
    while any(sizes := [len(search.thresholds) for search in searches]):
        ends = np.cumsum(sizes)
        counts = yield RowsBelow(np.concatenate([search.thresholds for search in searches]), ends)
        for search, own_counts in zip(searches, np.split(counts, ends[:-1]), strict=True):
            search.record(own_counts)
    edges = binning.edges.copy()
    for column, search in zip(np.flatnonzero(binning.is_numeric), searches, strict=True):
        edges[column] = search.edges()
    return Binning(binning.categories, edges)


@dataclass(frozen=True)
class TreeGrower:
    """Grows the decision trees that one round of gradient boosting adds to `model`.

    Each leaf holds a correction to the model's predictions for its rows. The correction is one step
    of Newton's method on the loss, multiplied by the learning rate `lr`.
    """

    model: Ensemble
    lr: float = 1.0

    def grow(self, depth: int) -> Summing[Forest]:
        """Grow a tree of at most this depth for each output of the model, such as each class."""
        binning = self.model.binning
        trees = Forest.of_roots(len(self.model.base))
        for roots in batches(trees.roots[0], binning):
            histograms = yield from self.histograms(trees, roots)
            trees.value[roots] = self.lr * leaf_values(node_sums(histograms, binning))
            trees = yield from self._split(trees, roots, histograms, depth)
        return trees

    def histograms(self, trees: Forest, leaves: Nodes) -> Summing[Integers]:
        """Ask the sites for the gradient histograms of some leaves of the `trees` being grown.

        The result is their sum over the sites, with shape (3, leaves, bins).
        """
        num_bins = self.model.binning.total
        total = yield Histograms(self._packed, pack(trees._asdict()), leaves.tolist(), num_bins)
        return np.moveaxis(total.reshape(len(leaves), num_bins, 3), 2, 0).copy()

    @cached_property
    def _packed(self) -> Packed:
        return pack(self.model.to_arrays())

    def _split(
        self, trees: Forest, leaves: Nodes, histograms: Integers, depth: int
    ) -> Summing[Forest]:
        """Grow decision trees by up to `depth` more levels below `leaves`, and return the trees.

        `histograms` holds each leaf's gradient sums for every bin of every column, from which its
        best split is chosen. A leaf with no useful split stays a leaf.
        """
        binning = self.model.binning
        splits = best_splits(histograms, binning)
        chosen = np.flatnonzero(splits.is_useful)
        parents = histograms[:, chosen]
        left = splits.left_sums[:, chosen]
        sums = np.stack([left, node_sums(parents, binning) - left], axis=2)  # (3, parents, 2)
        first_child = len(trees.child)
        values = self.lr * leaf_values(sums).ravel()
        trees = trees.with_splits(
            leaves[chosen], splits.column[chosen], splits.goes_right[chosen], values
        )
        if depth == 1:
            return trees

        for batch in batches(np.flatnonzero(sums[COUNT].max(1) >= 2 * MIN_LEAF_ROWS), binning):
            # The sites sum only the child with fewer rows. The other one has the parent's rest.
            side = sums[COUNT, batch].argmin(1)
            smaller = first_child + 2 * batch + side
            larger = first_child + 2 * batch + 1 - side
            of_smaller = yield from self.histograms(trees, smaller)
            of_both = np.concatenate([of_smaller, parents[:, batch] - of_smaller], axis=1)
            children = np.concatenate([smaller, larger])
            trees = yield from self._split(trees, children, of_both, depth - 1)
        return trees


def batches(nodes: Nodes, binning: Binning) -> list[Nodes]:
    """Divide tree nodes into batches, each of which is covered by one request to the sites.

    The sites compute a histogram for each node in a request. The batch size limits the memory that
    those histograms take.
    """
    size = max(MAX_BINS_PER_QUERY // binning.total, 1)
    return [nodes[start : start + size] for start in range(0, len(nodes), size)]
