"""Read a new table for a trained model, and predict its rows or prepare them for scoring.

The table is read as in training. The user is told where it differs from the run's tables: missing
values, unknown categories, and columns that seem to be in other units.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ..errors import InputError
from ..files import user_path
from ..settings import Experiment
from ..settings.group import split_names
from ..tables.cell_syntax import normalize_key
from ..tables.feature_encoding import (
    MAX_WARNINGS,
    UNKNOWN_CATEGORY,
    UNKNOWN_CATEGORY_EFFECT,
    EncodedValues,
    distribution_warnings,
    encode_columns,
    expand_features,
    outlier_warning,
    read_column,
    read_target,
    read_times,
)
from ..tables.reading import read_table
from ..tables.record_keys import groups_for_scoring
from ..tables.schema import ColumnSchema, Schema
from ..tables.source import FEATURES_PER_BLOCK, LabeledTable
from ..tables.table import ColumnNamesError, Table, as_categories, is_present, require_column
from ..text import format_list, pluralize, sanitize
from .predictions import DECIMALS, InferenceRequest, Predictions, TestSet

MAX_CATEGORY_WARNINGS = 10
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic")
EMPTY_COLUMN_ADVICE = "If there are no values, add the name over empty cells."

# By column name: a linear model's weights, with one row for each of the column's categories.
CategoryWeights = dict[str, torch.Tensor]


def predict_table(
    model: nn.Module, schema: Schema, experiment: Experiment, request: InferenceRequest
) -> Predictions:
    """Predict the target column for each row of the table file given to `fedloom predict`."""
    table, notes = read_input_table(schema, experiment, request)
    values = encode_columns(table, schema)
    outputs = _predict_rows(model, values, schema)
    weights = _category_weights(model, schema) if experiment.model.model == "linear" else {}
    notes += _value_warnings(table, values, schema, weights)
    notes += _levels_without_estimates(weights, values, schema)[:MAX_CATEGORY_WARNINGS]
    return Predictions.for_rows(table, schema.classes, outputs, notes=notes)


def read_test_table(
    schema: Schema,
    experiment: Experiment,
    request: InferenceRequest,
    find_warnings: Callable[[Table, Schema], list[str]] | None = None,
) -> TestSet:
    """Read the table that the `test_data` setting names, and keep the rows that have a target.

    `find_warnings` replaces the default checks of the table's numbers and categories.
    """
    path = experiment.files.test_data
    if not path:
        raise InputError("This folder names no test table. Name one with --test-data.")
    if not path.exists():
        raise InputError(f"The test table {path} does not exist. Name it with --test-data.")
    table, notes = _read_for_model(path, schema, experiment, request.columns)

    target = schema.target.name
    targets = read_target(table, schema, "Scoring needs it, and predict does not.")
    is_labeled = is_present(targets)
    if time := schema.time:
        is_labeled &= ~np.isnan(read_times(table, time.name, time.rule()))
        target += f" or {time.name}"
    labeled_rows = np.flatnonzero(is_labeled)
    if not len(labeled_rows):
        raise InputError(f"{path} has no value in {sanitize(target)} to score by.")
    if unlabeled := len(table) - len(labeled_rows):
        notes.append(f"Left out: {pluralize(unlabeled, 'row')} with no {target}.")

    source = LabeledTable(table, labeled_rows).source(schema)
    keys, group = groups_for_scoring(table, labeled_rows, experiment, schema)
    source = replace(source, record_keys=keys)
    if schema.target.positive and not source.targets.any():
        notes.append(f"Warning: no row has {format_list(schema.target.positive)} in {target}.")
    if find_warnings:
        notes += find_warnings(table, schema)
    else:
        notes += _value_warnings(table, encode_columns(table, schema), schema, {})
    return TestSet(source, "row", notes, group)


def read_input_table(
    schema: Schema, experiment: Experiment, request: InferenceRequest
) -> tuple[Table, list[str]]:
    """Read the one table file that predict was given. Return it with notes on how it was read."""
    if len(request.inputs) > 1:
        raise InputError(
            f"predict takes one table, and got {len(request.inputs)}. Run it for each."
        )
    return _read_for_model(user_path(request.inputs[0]), schema, experiment, request.columns)


@torch.no_grad()
def _predict_rows(model: nn.Module, values: EncodedValues, schema: Schema) -> NDArray[np.float64]:
    """Return each row's class probabilities, or its predicted number in the target's units."""
    # In float32, a row's last digits would depend on which other rows are in its batch.
    model = copy.deepcopy(model).double()
    outputs = np.empty((len(values), len(schema.classes) or 1))
    batch_size = max(FEATURES_PER_BLOCK // schema.num_features, 1)
    for start in range(0, len(values), batch_size):
        rows = slice(start, start + batch_size)
        scores = model(torch.from_numpy(expand_features(values[rows], schema)).double())
        outputs[rows] = scores.softmax(1) if schema.classes else scores
    if schema.classes:
        return outputs
    target = schema.target
    decimals = DECIMALS - math.ceil(math.log10(target.scale))
    return (outputs * target.scale + target.mean).round(decimals)


def _read_for_model(
    path: Path, schema: Schema, experiment: Experiment, columns: Sequence[str]
) -> tuple[Table, list[str]]:
    """Read a table that must have all the model's input columns. Return it with notes for the user.

    `columns` are the names in --columns. If there are none, those of the run's own --columns
    setting are tried.
    """
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        raise InputError(
            f"This model was trained on a table, and {path} is not one. "
            "Name one CSV, Excel or Parquet file."
        )
    run_columns = split_names(experiment.table.columns)
    if run_columns and not columns:
        table, notes = _read_with_run_columns(path, schema, run_columns)
    else:
        table = read_table(path, columns, {field.source_key for field in schema.all_columns})
        notes = []

    sources = {field.source_key: field.source for field in schema.columns}
    missing = [name for key, name in sources.items() if key not in table.names]
    if len(missing) > 1:
        needed = sanitize(format_list(missing, 20))
        present = sanitize(format_list(table.names.values(), 20))
        raise InputError(
            f"{path} lacks {len(missing):,} columns that the model needs: {needed}. "
            f"It has {present}. Add or rename them. {EMPTY_COLUMN_ADVICE}"
        )
    if missing:  # This call raises an error that suggests the closest name in the table.
        require_column(table, missing[0], f"The model needs it. {EMPTY_COLUMN_ADVICE}")
    return table, notes


def _read_with_run_columns(
    path: Path, schema: Schema, run_columns: Sequence[str]
) -> tuple[Table, list[str]]:
    """Read a table to predict on, for a model that was trained on files without a header row.

    `run_columns` are the column names that the user gave for those files. A new table without a
    header must have the same columns, though it may omit the target. A table with a header is
    accepted too. Returns the table, and notes that tell the user how it was read.
    """
    keys = {field.source_key for field in schema.all_columns}
    # An error that is not about the header is raised again by the attempts below.
    with suppress(InputError):
        table = read_table(path, (), keys)
        if 2 * len(keys & table.names.keys()) >= len(keys):
            return table, []

    outcomes = {column.key for column in (schema.target, schema.time) if column}
    without_target = [name for name in run_columns if normalize_key(name) not in outcomes]
    other_errors = []
    for names in run_columns, without_target:
        try:
            table = read_table(path, names, keys)
        except ColumnNamesError:
            continue
        except InputError as error:
            other_errors.append(error)
        else:
            return table, [f"{path.name} is read with the columns {format_list(names, 30)}."]
    if other_errors:
        raise other_errors[0]
    raise InputError(
        f"{path.name} has no header that names the model's columns, and does not have the run's "
        f"{len(run_columns):,} columns, with or without {sanitize(schema.target.name)}: "
        f"{sanitize(format_list(run_columns, 20))}. Add a header, or name its columns with "
        "--columns."
    )


def _category_weights(model: nn.Module, schema: Schema) -> CategoryWeights:
    """Return a linear model's weights for the categories of each categorical column."""
    if (weight := model.state_dict().get("output.weight")) is None:
        return {}
    blocks = weight.T.split([field.num_features for field in schema.columns])
    return {
        field.name: block[:-1]  # The last input marks a missing value.
        for field, block in zip(schema.columns, blocks, strict=True)
        if field.kind == "category"
    }


def _levels_without_estimates(
    weights: CategoryWeights, values: EncodedValues, schema: Schema
) -> list[str]:
    """Return warnings about rows whose category has no coefficient of its own in a regression.

    A category has none if it had no training rows, or was dropped from the fit. The model treats it
    like the column's baseline category, which is called the reference level.
    """
    lines = []
    for field, column in zip(schema.columns, values.T, strict=True):
        if (block := weights.get(field.name)) is None:
            continue
        levels = np.flatnonzero((block[:, None] == block).all(2).sum(1).numpy() > 1)
        if rows := int(np.isin(column, levels).sum()):
            names = sanitize(format_list([field.categories[level] for level in levels], 12))
            lines.append(
                f"Warning: {field.name} is one of {names} in {pluralize(rows, 'row')}. These all "
                "predict as the reference level does, which is one of them: the others had no "
                "training rows, or their terms were dropped."
            )
    return lines


def _describe_unknown_category(field: ColumnSchema, weights: CategoryWeights) -> str:
    """Say how the model treats a category that the schema lacks, and list the known ones."""
    known = sanitize(format_list(field.categories, 12))
    if field.name not in weights:
        return f"{UNKNOWN_CATEGORY_EFFECT} The known values are {known}."
    # An unknown category sets no input, so it predicts like a category whose weights are all zero.
    alike = np.flatnonzero(~weights[field.name].numpy().any(1))
    name = sanitize(field.categories[alike[0]]) if len(alike) else "(other), like a rare category"
    return f"It is treated as {name}; the known values are {known}."


def _value_warnings(
    table: Table, values: EncodedValues, schema: Schema, weights: CategoryWeights
) -> list[str]:
    """Describe missing values, unknown categories, and columns that seem to be in other units."""
    lines = []
    is_missing = np.isnan(values)
    if incomplete_rows := int(np.count_nonzero(is_missing.any(1))):
        names = [schema.columns[index].name for index in np.flatnonzero(is_missing.any(0))]
        lines.append(
            f"Values are missing in {pluralize(incomplete_rows, 'row')}, in {format_list(names)}."
        )

    unknown = [
        (field, rows)
        for field, column in zip(schema.columns, values.T, strict=True)
        if field.kind == "category" and len(rows := np.flatnonzero(column == UNKNOWN_CATEGORY))
    ]
    for field, rows in unknown[:MAX_CATEGORY_WARNINGS]:
        categories, codes = as_categories(read_column(table, field))
        examples = (sanitize(categories[code], 40) for code in np.unique(codes[rows])[:6])
        lines.append(
            f"Warning: {field.name} has an unknown category in {pluralize(len(rows), 'row')} "
            f"({format_list(examples, 5)}). {_describe_unknown_category(field, weights)}"
        )
    if unlisted := unknown[MAX_CATEGORY_WARNINGS:]:
        more_columns = pluralize(len(unlisted), "more column")
        lines.append(f"Warning: there are unknown categories in {more_columns}.")

    warnings = distribution_warnings(values, schema, np.arange(len(values)))
    for field, column in zip(schema.columns, values.T, strict=True):
        is_named = any(line.startswith(f"{field.name} ") for line in warnings)
        if field.kind != "number" or field.date or is_named or len(warnings) >= MAX_WARNINGS:
            continue
        if warning := outlier_warning(field, column):
            warnings.append(warning)
    return lines + [f"Warning: {line}" for line in warnings]
