"""A table's model as ONNX, from the cells to the answer. It mirrors `common/tables/features.py`."""

from collections.abc import Iterator

import numpy as np
from torch import nn

from ...common.tables.features import FARTHEST, UNKNOWN
from ...common.tables.schema import NUMBER, Field, category_key, spell
from ...common.tables.spelling import MISSING
from ...common.tables.table import fold
from .answers import added_names
from .onnx_graph import Graph, import_onnx
from .table_model import TableModel

OPSET = 13  # of 2020


def table_onnx(model: TableModel) -> bytes:
    helper, schema = import_onnx().helper, model.schema
    inputs = [field.name for field in schema.columns]
    outputs = added_names(schema.classes, inputs)
    empty = helper.make_graph([], "table", [], [])
    opsets = [helper.make_opsetid("", OPSET)]
    graph = Graph(helper.make_model(empty, opset_imports=opsets), inputs + outputs)

    parts = [(_number if f.kind == "number" else _category)(graph, f) for f in schema.columns]
    value = graph.node("Concat", *parts, axis=1)
    for layer in model.network.children():
        if isinstance(layer, nn.Linear):
            weights = (graph.constant(t.numpy(force=True), np.float32) for t in layer.parameters())
            value = graph.node("Gemm", value, *weights, transB=1)
        else:
            assert isinstance(layer, nn.ReLU)
            value = graph.node("Relu", value)

    if schema.classes:
        graph.classify(value, schema.classes, outputs)
    else:
        scale, mean = (graph.constant(x, float) for x in (schema.target.scale, schema.target.mean))
        scaled = graph.node("Mul", graph.cast(graph.column(value, 0), "DOUBLE"), scale)
        graph.output(graph.node("Add", scaled, mean, output=outputs[0]), "DOUBLE")
    return graph.finish({"schema": schema.text})


def _number(graph: Graph, field: Field) -> str:
    """The standardised number or 0, and 1 if it is missing."""
    cells = _upright(graph, graph.input(field.name, "DOUBLE"))
    centred = graph.node("Sub", cells, graph.constant(field.mean, float))
    # Older runtimes have IsNaN and Where only for single precision.
    scaled = graph.cast(graph.node("Div", centred, graph.constant(field.scale, float)), "FLOAT")
    low, zero, high = (graph.constant(x, np.float32) for x in (-FARTHEST, 0, FARTHEST))
    missing = graph.node("IsNaN", scaled)
    number = graph.node("Clip", graph.node("Where", missing, zero, scaled), low, high)
    return graph.node("Concat", number, graph.cast(missing, "FLOAT"), axis=1)


def _category(graph: Graph, field: Field) -> str:
    """A 1 at the category's place, or at the last if it is missing. An unknown one has none."""
    # Every machine has the locale C, which knows the case of A to Z only.
    cells = graph.input(field.name, "STRING")
    lower = graph.node("StringNormalizer", cells, case_change_action="LOWER", locale="C")
    places = {s: place for place, name in enumerate(field.categories) for s in _spellings(name)}
    places |= {s: len(field.categories) for mark in sorted(MISSING) for s in _spellings(mark)}
    keys, values = list(places), list(places.values())
    place = graph.node(
        "LabelEncoder", lower, keys_strings=keys, values_int64s=values, default_int64=UNKNOWN
    )
    every = graph.constant(range(field.width), np.int64)
    return graph.cast(graph.node("Equal", _upright(graph, place), every), "FLOAT")


def _upright(graph: Graph, vector: str) -> str:
    return graph.node("Unsqueeze", vector, graph.constant([1], np.int64))


def _spellings(name: str) -> Iterator[str]:
    """The usual ways to write it, with A to Z in lower case: ONNX cannot trim or parse text."""
    forms = [name, fold(name), name.lower(), name.upper(), name.title(), name.capitalize()]
    if NUMBER.fullmatch(name.strip()):
        number = float(name)
        forms += [spell(number), *(f"{number:.{decimals}f}" for decimals in (1, 2))]
        forms += [spell(number).zfill(digits) for digits in range(2, 6)]
    for form in forms:
        if category_key(form) == category_key(name):
            lower = form.encode().lower().decode()
            yield from (lower, f" {lower}", f"{lower} ", f" {lower} ")
