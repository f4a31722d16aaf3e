"""Build the ONNX graph of a model for tabular data, from raw cell values to the prediction.

The graph must prepare its inputs exactly as `common/tables/feature_encoding.py` does.
"""

from collections.abc import Iterator

import numpy as np
from torch import nn

from ..models.builtin import PoissonOutputLayer
from ..tables.cell_syntax import MISSING_MARKERS, PLAIN_NUMBER, normalize_key, number_to_text
from ..tables.feature_encoding import MAX_STANDARDIZED, UNKNOWN_CATEGORY
from ..tables.schema import ColumnSchema, Schema
from ..text import format_list, pluralize
from ..threshold import as_metadata
from ..trees.model import BoostedTrees
from .onnx_export import GraphBuilder, import_onnx
from .predictions import OnnxExport, output_names
from .trees_onnx import add_trees

OPSET = 13  # released in 2020


def table_onnx(model: nn.Module, schema: Schema, threshold: float | None = None) -> OnnxExport:
    """Export a table's model to ONNX, with one input for each column."""
    helper = import_onnx().helper
    inputs = [field.name for field in schema.columns]
    outputs = output_names(schema.classes, inputs)
    empty_graph = helper.make_graph([], "table", [], [])
    onnx_model = helper.make_model(empty_graph, opset_imports=[helper.make_opsetid("", OPSET)])
    graph = GraphBuilder(onnx_model, reserved_names=inputs + outputs)

    features = [
        _number_features(graph, field)
        if field.kind == "number"
        else _category_features(graph, field)
        for field in schema.columns
    ]
    if isinstance(model, BoostedTrees):
        scores = add_trees(graph, model, features)
    else:
        scores = _add_layers(graph, model, graph.node("Concat", *features, axis=1))
    if schema.classes:
        graph.add_classifier_outputs(scores, schema.classes, outputs, threshold)
    else:
        scale = graph.constant(schema.target.scale, float)
        mean = graph.constant(schema.target.mean, float)
        scaled = graph.node("Mul", graph.cast(graph.column(scores, 0), "DOUBLE"), scale)
        graph.add_output(graph.node("Add", scaled, mean, output=outputs[0]), "DOUBLE")

    instructions = (
        f"It has {pluralize(len(inputs), 'input')} ({format_list(inputs)}). Numbers are doubles, "
        "NaN if missing. Categories are strings, empty if missing."
    )
    if any(field.date for field in schema.columns):
        instructions += (
            " Each part of a date is an input. The month is a string from 1 to 12, and the weekday "
            "one from 1, for Monday, to 7."
        )
    metadata = {"schema": schema.toml} | as_metadata(threshold)
    return OnnxExport(graph.serialize(metadata), [instructions])


def _add_layers(graph: GraphBuilder, model: nn.Module, value: str) -> str:
    """Add a linear model's or an MLP's layers to an ONNX graph, and return the output's name."""
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            weight = graph.constant(layer.weight.numpy(force=True), np.float32)
            bias = graph.constant(layer.bias.numpy(force=True), np.float32)
            value = graph.node("Gemm", value, weight, bias, transB=1)
        elif isinstance(layer, PoissonOutputLayer):
            limited = graph.node("Min", value, graph.constant(layer.MAX_LOG_COUNT, np.float32))
            mean = graph.constant(layer.mean.item(), np.float32)
            centered = graph.node("Sub", graph.node("Exp", limited), mean)
            value = graph.node("Div", centered, graph.constant(layer.scale.item(), np.float32))
        else:
            assert isinstance(layer, nn.ReLU)
            value = graph.node("Relu", value)
    return value


def _number_features(graph: GraphBuilder, field: ColumnSchema) -> str:
    """Add ONNX nodes for a numeric column's standardized value and its missing-value flag.

    A missing value is replaced by 0.
    """
    cells = _as_column(graph, graph.add_input(field.name, "DOUBLE"))
    centered = graph.node("Sub", cells, graph.constant(field.mean, float))
    # Older runtimes have IsNaN and Where only for float32.
    scaled = graph.cast(graph.node("Div", centered, graph.constant(field.scale, float)), "FLOAT")
    low = graph.constant(-MAX_STANDARDIZED, np.float32)
    zero = graph.constant(0, np.float32)
    high = graph.constant(MAX_STANDARDIZED, np.float32)
    is_missing = graph.node("IsNaN", scaled)
    for code in filter(PLAIN_NUMBER.fullmatch, _missing_values(field)):
        is_code = graph.node("Equal", cells, graph.constant(float(code), float))
        is_missing = graph.node("Or", is_missing, is_code)
    number = graph.node("Clip", graph.node("Where", is_missing, zero, scaled), low, high)
    return graph.node("Concat", number, graph.cast(is_missing, "FLOAT"), axis=1)


def _category_features(graph: GraphBuilder, field: ColumnSchema) -> str:
    """Add ONNX nodes that one-hot encode a categorical column. The last feature means missing.

    An unknown category gives only zeros.
    """
    cells = graph.add_input(field.name, "STRING")
    # "C" is the one locale that every machine has. It changes the case of A to Z only.
    lowercase = graph.node("StringNormalizer", cells, case_change_action="LOWER", locale="C")
    indices: dict[str, int] = {}
    for index, category in enumerate(field.categories):
        indices |= dict.fromkeys(_spellings(field, category), index)
    for missing_mark in *sorted(MISSING_MARKERS), *_missing_values(field):
        indices |= dict.fromkeys(_spellings(field, missing_mark), len(field.categories))
    encoded = graph.node(
        "LabelEncoder",
        lowercase,
        keys_strings=list(indices),
        values_int64s=list(indices.values()),
        default_int64=UNKNOWN_CATEGORY,
    )
    all_indices = graph.constant(range(field.num_features), np.int64)
    return graph.cast(graph.node("Equal", _as_column(graph, encoded), all_indices), "FLOAT")


def _missing_values(field: ColumnSchema) -> tuple[str, ...]:
    """Return the cell values that mean "missing" in one input column, as set by --missing.

    An input that is derived from a date, such as its year or month, has no such values. They apply
    to the whole date, and not to its parts.
    """
    return () if field.date else field.missing


def _as_column(graph: GraphBuilder, vector: str) -> str:
    """Add a node that reshapes a vector from [rows] to [rows, 1]."""
    return graph.node("Unsqueeze", vector, graph.constant([1], np.int64))


def _spellings(field: ColumnSchema, name: str) -> Iterator[str]:
    """Yield the common ways to write a category's name, with A to Z in lowercase.

    ONNX cannot trim text or parse numbers, so the graph has to list each spelling that it accepts.
    """
    forms = [name, normalize_key(name), name.lower(), name.upper(), name.title(), name.capitalize()]
    if PLAIN_NUMBER.fullmatch(name.strip()):
        number = float(name)
        forms += [number_to_text(number), f"{number:.1f}", f"{number:.2f}"]
        forms += [number_to_text(number).zfill(digits) for digits in range(2, 6)]
    for form in forms:
        if field.category_key(form) == field.category_key(name):
            lowercase = form.encode().lower().decode()  # bytes.lower() changes only A to Z.
            yield from (lowercase, f" {lowercase}", f"{lowercase} ", f" {lowercase} ")
