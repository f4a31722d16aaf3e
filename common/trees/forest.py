"""Decision trees as arrays with one entry for each node, and the walk from a root to a leaf."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .bins import MAX_BINS, BinIndices, Doubles, Integers

MAX_DEPTH = 12
MASK_BYTES = MAX_BINS // 8
PAIRS_PER_BLOCK = 1 << 14  # This many pairs of a row and a tree fit in the processor's cache.

Nodes = NDArray[np.signedinteger]  # Numbers of nodes. A model stores them as int32.


class Forest(NamedTuple):
    """The decision trees of some boosting rounds, stored as arrays with an entry for each node.

    A row moves from a node to `child[node] + goes_right[node, bin]`.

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
        """Return a `Forest` that has no trees, and only one unattached leaf for each value."""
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
        """Return a forest for one boosting round, in which each tree is still a single leaf."""
        leaves = cls.of_leaves(np.zeros(trees_per_round), trees_per_round)
        return leaves._replace(roots=leaves.child[None].copy())

    @property
    def arrays(self) -> list[NDArray[Any]]:
        """The arrays that store the trees, in the order of this class's fields."""
        return list(self._asdict().values())

    def extended(self, other: "Forest") -> "Forest":
        """Return a copy of this forest, with the other's nodes and trees after its own."""
        offset = len(self.child)
        renumbered = other._replace(roots=other.roots + offset, child=other.child + offset)
        return Forest(*map(np.concatenate, zip(self.arrays, renumbered.arrays, strict=True)))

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
        pairs = zip(self.arrays, other.arrays, strict=True)
        return all(own[: len(earlier)].tobytes() == earlier.tobytes() for own, earlier in pairs)

    def rounds(self, start: int, stop: int) -> "Forest":
        """Return the trees of the rounds from `start` to before `stop`, counted from 0."""
        first = self.roots[start, 0]
        end = self.roots[stop, 0] if stop < len(self.roots) else None
        column, child, goes_right, value = (array[first:end] for array in self.arrays[1:])
        return Forest(self.roots[start:stop] - first, column, child - first, goes_right, value)

    def leaves(self, bins: BinIndices) -> Iterator[tuple[slice, Nodes]]:
        """Find the leaf that each row reaches in each tree, and yield the results in blocks.

        Each item is a slice of the rows, and an array of the leaves' node indices. The array has
        the shape (boosting rounds, trees in a round, rows in the slice).
        """
        cells = bins.ravel()
        column, child = self.column.astype(np.intp), self.child.astype(np.intp)
        goes_right = np.unpackbits(self.goes_right, bitorder="little")
        depth = self.depth
        block_size = max(PAIRS_PER_BLOCK // self.roots.size, 1)
        for start in range(0, len(bins), block_size):
            row_starts = np.arange(start, min(start + block_size, len(bins))) * bins.shape[1]
            nodes = self.roots.astype(np.intp)[:, :, None]
            for _ in range(depth):
                cell = cells.take(row_starts + column.take(nodes))
                nodes = child.take(nodes) + goes_right.take(nodes * MAX_BINS + cell)
            shape = *self.roots.shape, len(row_starts)
            yield slice(start, start + block_size), np.broadcast_to(nodes, shape)

    @property
    def depth(self) -> int:
        """The largest number of splits between a root and a leaf."""
        nodes = self.roots.ravel()
        for depth in range(MAX_DEPTH):
            left = self.child[nodes]
            left = left[left != nodes]
            if not len(left):
                return depth
            nodes = np.concatenate([left, left + 1])
        return MAX_DEPTH
