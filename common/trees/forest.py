"""Decision trees as arrays with one entry for each node, and the walk from a root to a leaf."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .bins import MAX_BINS, BinIndices, Doubles, Integers

MAX_DEPTH = 12
MASK_BYTES = MAX_BINS // 8

Nodes = NDArray[np.signedinteger]  # Numbers of nodes. A model stores them as int32.


class Forest(NamedTuple):
    """The trees of some rounds. A row moves from a node to `child[node] + goes_right[node, bin]`.

    A split sends any set of one column's bins to the right, which serves for thresholds, categories
    and missing cells alike. A leaf is its own child, and sends no bin to the right.

    Attributes:
        roots: The root of each tree, with shape (rounds, trees in a round).
        column: The column that each node tests.
        child: Each node's left child. Its right child is the next node.
        goes_right: For each node, a bit for each bin, packed with the lowest bit first.
        value: What each leaf adds to the score of its rows.
    """

    roots: Nodes
    column: NDArray[np.int16]
    child: Nodes
    goes_right: NDArray[np.uint8]
    value: NDArray[np.float32]

    @classmethod
    def of_leaves(cls, values: Doubles, trees_per_round: int) -> Self:
        """Return leaves with these values, which are in no tree yet."""
        size = len(values)
        return cls(
            roots=np.zeros((0, trees_per_round), np.int32),
            column=np.zeros(size, np.int16),
            child=np.arange(size, dtype=np.int32),
            goes_right=np.zeros((size, MASK_BYTES), np.uint8),
            value=values.astype(np.float32),
        )

    @classmethod
    def of_roots(cls, trees_per_round: int) -> Self:
        """Return one round of trees that are each a single leaf."""
        leaves = cls.of_leaves(np.zeros(trees_per_round), trees_per_round)
        return leaves._replace(roots=leaves.child[None].copy())

    def extended(self, other: "Forest") -> "Forest":
        """Return a copy of this forest, with the other's nodes and trees after its own."""
        offset = len(self.child)
        renumbered = other._replace(roots=other.roots + offset, child=other.child + offset)
        return Forest(*map(np.concatenate, zip(self, renumbered, strict=True)))

    def with_splits(
        self, leaves: Nodes, column: Integers, goes_right: NDArray[np.uint8], values: Doubles
    ) -> "Forest":
        """Return a copy of this forest in which some leaves are split.

        The new leaves come last, in pairs of left and right, and have these `values`.
        """
        forest = self.extended(Forest.of_leaves(values, self.roots.shape[1]))
        forest.column[leaves] = column
        forest.child[leaves] = len(self.child) + 2 * np.arange(len(leaves))
        forest.goes_right[leaves] = goes_right
        return forest

    def starts_with(self, other: "Forest") -> bool:
        """Return whether this forest is the other one, or has grown from it by further rounds."""
        pairs = zip(self, other, strict=True)
        return all(own[: len(earlier)].tobytes() == earlier.tobytes() for own, earlier in pairs)

    def leaves(self, bins: BinIndices, roots: Nodes) -> Nodes:
        """Return the leaf that each row reaches from each root, with shape (roots, rows)."""
        num_rows = len(bins)
        cells = bins.T.ravel()
        rows = np.arange(num_rows)
        masks = self.goes_right.ravel()
        nodes = np.repeat(roots[:, None], num_rows, axis=1)
        for _ in range(self._depth_below(roots)):
            at = nodes.astype(np.intp)
            cell = cells.take(self.column.take(at).astype(np.intp) * num_rows + rows)
            mask_byte = masks.take(at * MASK_BYTES + (cell >> 3))
            nodes = self.child.take(at) + ((mask_byte >> (cell & 7)) & 1)
        return nodes

    @property
    def depth(self) -> int:
        """The largest number of splits between a root and a leaf."""
        return self._depth_below(self.roots.ravel())

    def _depth_below(self, nodes: Nodes) -> int:
        for depth in range(MAX_DEPTH):
            left = self.child[nodes]
            left = left[left != nodes]
            if not len(left):
                return depth
            nodes = np.concatenate([left, left + 1])
        return MAX_DEPTH
