"""Boosted trees as ONNX nodes, which must compute what `common/trees/model.py` does.

ONNX's own tree operator tests one category at a time, and sets of them only in recent runtimes. So
the graph moves all rows down all trees with `Gather`, one level at a time.
"""

from collections.abc import Sequence

import numpy as np

from ..trees.bins import Binning
from ..trees.forest import MASK_BYTES, Forest
from ..trees.model import BoostedTrees
from .onnx_export import GraphBuilder


def add_trees(graph: GraphBuilder, model: BoostedTrees, features: Sequence[str]) -> str:
    """Add boosted trees to an ONNX graph, and return the name of the output with their scores.

    The graph must already compute each column's `features`.
    """
    ensemble = model.ensemble
    forest = ensemble.forest
    columns = [_bins(graph, ensemble.binning, index, own) for index, own in enumerate(features)]
    bins = graph.cast(graph.node("Concat", *columns, axis=1), "INT64")
    rounds, num_scores = forest.roots.shape

    # The base scores are one more round of leaves, so a model without trees needs no other graph.
    forest = forest.extended(Forest.of_roots(num_scores)._replace(value=ensemble.base))
    leaves = _leaves(graph, forest, bins)
    values = graph.node("Gather", graph.constant(forest.value, np.float64), leaves)
    by_round = graph.node("Reshape", values, graph.constant([0, rounds + 1, num_scores], np.int64))
    sums = graph.node("ReduceSum", by_round, graph.constant([1], np.int64), keepdims=0)
    scores = graph.cast(sums, "FLOAT")
    if model.has_two_classes:
        return graph.node("Pad", scores, graph.constant([0, 1, 0, 0], np.int64))
    return scores


def _bins(graph: GraphBuilder, binning: Binning, column: int, features: str) -> str:
    """Add ONNX nodes that map each value of one column to its bin number, with shape [rows, 1].

    Boosted trees split on bins, and not on raw values. A bin is a range of numbers, or a category.
    """
    last = binning.sizes[column] - 1
    if not binning.is_numeric[column]:
        indices = graph.constant(np.arange(1, last + 1)[:, None], np.float32)
        return graph.node("MatMul", features, indices)
    number = graph.node("Gather", features, graph.constant([0], np.int64), axis=1)
    flag = graph.node("Gather", features, graph.constant([1], np.int64), axis=1)
    # Every number reaches the first edge here, which keeps the list from being empty.
    edges = graph.constant([-np.inf, *binning.edges[column, : last - 1]], np.float32)
    reached = graph.cast(graph.node("GreaterOrEqual", number, edges), "FLOAT")
    count = graph.node("ReduceSum", reached, graph.constant([1], np.int64))
    interval = graph.node("Sub", count, graph.constant(1, np.float32))
    return graph.node("Max", interval, graph.node("Mul", flag, graph.constant(last, np.float32)))


def _leaves(graph: GraphBuilder, forest: Forest, bins: str) -> str:
    """Add nodes that find each row's leaf in each tree, with shape [rows, trees]."""
    column = graph.constant(forest.column, np.int64)
    child = graph.constant(forest.child, np.int64)
    masks = graph.constant(forest.goes_right.ravel(), np.uint8)
    bits_of_bytes = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    bits = graph.constant(bits_of_bytes, np.int64)
    eight, mask_bytes = graph.constant(8, np.int64), graph.constant(MASK_BYTES, np.int64)

    any_column = graph.node("Gather", bins, graph.constant([0], np.int64), axis=1)
    zeros = graph.node("Sub", any_column, any_column)
    nodes = graph.node("Add", zeros, graph.constant(forest.roots.ravel(), np.int64))
    for _ in range(forest.depth):
        cell = graph.node("GatherElements", bins, graph.node("Gather", column, nodes), axis=1)
        position = graph.node(
            "Add", graph.node("Mul", nodes, mask_bytes), graph.node("Div", cell, eight)
        )
        byte = graph.cast(graph.node("Gather", masks, position), "INT64")
        bit = graph.node("Add", graph.node("Mul", byte, eight), graph.node("Mod", cell, eight))
        nodes = graph.node(
            "Add", graph.node("Gather", child, nodes), graph.node("Gather", bits, bit)
        )
    return nodes
