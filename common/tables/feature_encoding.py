"""Encodes a table's cells as the model's inputs and targets, following the schema.

Encoding has two steps. `encode_columns` stores one float32 for each cell: a standardized number,
or a category's index. `expand_features` turns those into one-hot features, and is applied to one
block of rows at a time, because the features of a whole table would take far more memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..data.catalog import Indices
from ..errors import InputError
from ..text import describe_moments, format_list, pluralize, quote_argument, sanitize
from .cell_syntax import CellRule, normalize_key
from .dates import read_date_part
from .schema import MIN_ROWS_TO_SHARE, ColumnSchema, Schema, category_key
from .table import Column, Table, as_categories, is_present, require_column, require_numbers

EncodedValues = NDArray[np.floating[Any]]  # NaN marks a missing cell.
UNKNOWN_CATEGORY = -1  # The index of a category that the schema lacks. Its features are all zero.
MAX_STANDARDIZED = 1e6  # Standardized numbers are clipped to this magnitude, to stay finite.
MAX_WARNINGS = 10
MIN_MEASURED_VALUES = 15  # A column with fewer different values may be a flag, a score or a count.
UNKNOWN_CATEGORY_EFFECT = (
    "Such cells all count as one category, (other). A regression without that term treats them as "
    "the reference level."
)


def read_column(table: Table, spec: ColumnSchema) -> Column:
    """Parse one of a table's input columns as the schema says, without standardizing it."""
    column = table.column(spec.source_key, rule=spec.rule(), cache=bool(spec.part))
    if spec.part:
        return read_date_part(table, spec.source_key, column, spec.part, spec.date_order)
    return column


def read_target(table: Table, schema: Schema, advice: str = "") -> Column:
    """Parse a table's target column as the schema says.

    `advice` ends the error message if the table lacks that column.
    """
    spec = schema.target
    return table.column(require_column(table, spec.name, advice), rule=spec.rule(is_target=True))


def read_times(table: Table, name: str, rule: CellRule | None = None) -> NDArray[np.float64]:
    """Return the column that --time names, in its own units, with NaN for a missing time."""
    key = require_column(table, name, "A survival model needs each row's time.")
    column = table.column(key, rule=rule)
    require_numbers(table, key, column, "A time is a duration, such as the days of follow-up.")
    return column.numbers


def is_positive(
    column: Column, positive: Sequence[str], key: Callable[[str], str] = category_key
) -> NDArray[np.bool_]:
    """Return a mask of the cells that hold one of the values in --positive."""
    keys = set(map(key, positive))
    names, codes = as_categories(column)
    return np.array([*(key(name) in keys for name in names), False])[codes]


def encode_columns(
    table: Table, schema: Schema, *, refuse_total: bool = False, dtype: DTypeLike = np.float32
) -> EncodedValues:
    """Encode a table's input columns as an array of shape (rows, columns of the schema).

    With `refuse_total`, raise InputError if the last row holds the sum of the rows above. Set it
    when that row has a target, since the row would then be trained on or scored.
    """
    advice = "The schema needs it. If it has no values, add it as an empty column."
    for spec in schema.columns:
        require_column(table, spec.source, advice)
    values = np.empty((len(schema.columns), len(table)), dtype)
    for index, spec in enumerate(schema.columns):
        column = read_column(table, spec)
        values[index] = _encode_column(table, spec, column)
        if refuse_total and not spec.date:
            _refuse_total_row(table, spec.key, column.numbers)
    return values.T


def encode_targets(table: Table, schema: Schema) -> EncodedValues:
    """Encode a table's target column as class indices, or as standardized numbers."""
    spec = schema.target
    column = read_target(table, schema)
    if spec.positive:
        labels = is_positive(column, spec.positive, spec.category_key)
        return np.where(is_present(column), labels, np.nan).astype(np.float32)
    values = _encode_column(table, spec, column)
    if not spec.categories:
        _refuse_total_row(table, spec.key, column.numbers)
    elif len(unknown_rows := np.flatnonzero(values == UNKNOWN_CATEGORY)):
        row = int(unknown_rows[0])
        names, codes = as_categories(column)
        advice = ""
        if not (column.words or schema.time):
            advice = f" To predict a number, such as a count, start it with --numeric {spec.name}."
        raise InputError(
            f"{table.locate(row, spec.key)}: {sanitize(names[codes[row]], 60)!r} is none of the "
            f"run's classes, {sanitize(format_list(spec.categories))}. Correct it. If it is a "
            f"class with fewer than {MIN_ROWS_TO_SHARE} rows at each site, start the run with all "
            f"of them in --classes.{sanitize(advice)}"
        )
    return values


def read_texts(table: Table, name: str) -> NDArray[Any]:
    """Return a table's text column as an array of strings with shape (rows, 1).

    The texts are not normalized like other words, because a tokenizer may use letter case.
    """
    cells = table.cells()[table.names[require_column(table, name)]].to_pylist()
    texts = ("" if cell is None else str(cell).replace("\r\n", "\n").strip() for cell in cells)
    return np.fromiter(texts, object, len(cells))[:, None]


def expand_features(values: EncodedValues, schema: Schema) -> NDArray[np.float32]:
    """Expand a table's standardized numbers and category indices into the model's input features.

    Each column gives its number or its one-hot vector, followed by a flag that is 1 if the cell
    is missing. A missing number becomes 0, which is the column's mean.
    """
    widths = np.array([spec.num_features for spec in schema.columns])
    starts = widths.cumsum() - widths
    is_numeric = np.array([spec.kind == "number" for spec in schema.columns])
    is_missing = np.isnan(values)
    features = np.zeros((len(values), widths.sum()), np.float32)
    features[:, starts + widths - 1] = is_missing
    features[:, starts[is_numeric]] = np.where(is_missing, 0, values)[:, is_numeric]
    rows, columns = np.nonzero(~is_numeric & (values >= 0))
    features[rows, starts[columns] + values[rows, columns].astype(np.int64)] = 1
    return features


def _encode_column(table: Table, spec: ColumnSchema, column: Column) -> EncodedValues:
    """Encode one parsed column as standardized numbers or as indices into its categories."""
    if spec.kind == "number":
        # In a numeric column, the word "none" is a missing value.
        if [normalize_key(word) for word in column.words] != ["none"]:
            advice = "The schema has numbers in that column. Correct the cell, or leave it empty."
            require_numbers(table, spec.key, column, advice)
        standardized = (column.numbers - spec.mean) / spec.scale
        return np.clip(standardized, -MAX_STANDARDIZED, MAX_STANDARDIZED)
    schema_index = {spec.category_key(name): at for at, name in enumerate(spec.categories)}
    names, codes = as_categories(column)
    indices = [schema_index.get(spec.category_key(name), UNKNOWN_CATEGORY) for name in names]
    return np.array([*indices, np.nan], np.float32)[codes]  # Code -1, for missing, picks the NaN.


def _refuse_total_row(table: Table, key: str, numbers: NDArray[np.float64]) -> None:
    """Raise InputError if a column's last number is the sum of the numbers above it."""
    last, above = numbers[-1], numbers[:-1]
    is_sum = math.isclose(last, np.nansum(above), rel_tol=1e-4)
    if is_sum and np.count_nonzero(above > 0) >= 10 and last > np.nanmax(above):
        raise InputError(
            f"{table.locate(len(above), key)}: this is the sum of the rows above. Delete the total."
        )


def distribution_warnings(
    values: EncodedValues,
    schema: Schema,
    rows: Indices,
    targets: EncodedValues | None = None,
    times: EncodedValues | None = None,
) -> list[str]:
    """Warn of columns whose values in `rows` differ greatly from those that the schema describes.

    Typical causes are other units, other names for categories, and a code such as -999 for a
    missing value. At most 10,000 evenly spaced rows are checked, but all of their `times` are.
    """
    if schema.is_text:
        return []
    sample = rows[:: len(rows) // 10_000 + 1]
    columns = list(zip(schema.columns, values[sample].T, strict=True))
    if targets is not None:
        columns.append((schema.target, targets[sample]))
    warnings = []
    if schema.time and times is not None and (times[rows] < 0).any():
        warnings.append(describe_negative_times(schema.time.name))
    for spec, column in columns:
        present = column[~np.isnan(column)].astype(np.float64)
        check = _category_warning if spec.kind == "category" else _number_warning
        if (
            not spec.date
            and len(present) >= MIN_ROWS_TO_SHARE
            and (warning := check(spec, present))
        ):
            warnings.append(warning)
    if len(warnings) > MAX_WARNINGS:
        more = pluralize(len(warnings) - MAX_WARNINGS, "more column")
        return [*warnings[:MAX_WARNINGS], f"Similar warnings apply to {more}."]
    return warnings


def outlier_warning(spec: ColumnSchema, standardized: EncodedValues) -> str | None:
    """Return a warning if single values of a numeric column are far from the training values."""
    # Many measurements have a long upper tail, so a high value must be further out than a low one.
    far = standardized[(standardized < -4) | (standardized > 10)].astype(np.float64)
    original = _original_numbers(spec, far)
    if not len(far) or (0 <= spec.mean <= 1 and np.isin(original, (0, 1)).all()):
        return None  # The rare value of a yes-or-no column is far from its mean too.
    examples = format_list([f"{number:g}" for number in np.unique(original)[:6]], 5)
    return (
        f"{spec.name} is far outside its usual range in {pluralize(len(far), 'row')} ({examples}). "
        f"In training it was {describe_moments(spec.mean, spec.scale)}. Check for other units."
    )


def describe_negative_times(name: str, rows: int | None = None) -> str:
    """Return the warning about negative values in the column of times, in so many rows if known."""
    return (
        f"{name} is negative in {pluralize(rows, 'row') if rows else 'one row or more'}, and is "
        "used as it is. If a code such as -99 stands for a missing time, start the run with "
        f"--missing {name}=-99."
    )


def _category_warning(spec: ColumnSchema, indices: NDArray[np.float64]) -> str | None:
    """Return a warning if most of a column's cells hold categories that the schema lacks."""
    if spec.positive and not indices.any():
        return (
            f"no row has {format_list(spec.positive, 5)} in {spec.name}, so all count as "
            f"{spec.categories[0]}. Is it written in another way here?"
        )
    unknown_share = np.mean(indices == UNKNOWN_CATEGORY)
    if unknown_share <= 0.5:
        return None
    return (
        f"{unknown_share:.0%} of {spec.name} is none of the schema's categories, "
        f"{format_list(spec.categories, 5)}. {UNKNOWN_CATEGORY_EFFECT}"
    )


def _original_numbers(spec: ColumnSchema, standardized: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert a column's standardized numbers back to its own units."""
    decimals = 3 - math.floor(math.log10(spec.scale))  # float32 has not kept many more digits.
    return (standardized * spec.scale + spec.mean).round(decimals) + 0.0


def _number_warning(spec: ColumnSchema, standardized: NDArray[np.float64]) -> str | None:
    """Return a warning if a numeric column seems to have other units or a missing-value code."""
    original = _original_numbers(spec, standardized)
    if (code := _find_missing_value_code(original, spec.scale)) is not None:
        return (
            f"{spec.name} has {code}, far outside its other values. If that stands for a missing "
            f"value, start the run with --missing {quote_argument(f'{spec.name}={code}')}."
        )
    if 0 <= spec.mean <= 1 and np.isin(original, (0, 1)).all():
        return None  # A yes-or-no column has no units, and its mean may well differ by site.
    # One unusual site widens the pooled scale, so the shift is measured by these rows' own spread.
    spread = standardized.std()
    sampling_error = 1 / math.sqrt(len(standardized))  # The mean of a few rows varies by chance.
    is_shifted = abs(standardized.mean()) > 2 * (np.clip(spread, 0.25, 1) + sampling_error)
    is_rescaled = spread > 10 or 1e-6 < spread < 0.05
    if not (is_shifted or is_rescaled):
        return None
    return (
        f"{spec.name} is {describe_moments(original.mean(), original.std())} here, but "
        f"{describe_moments(spec.mean, spec.scale)} in the run as a whole. Check for other units, "
        "or for a number that stands for a missing value."
    )


def _find_missing_value_code(numbers: NDArray[np.float64], scale: float) -> int | None:
    """Return a column's minimum or maximum if it seems to be a code for a missing value.

    A distant outlier made of nines, such as -999, is always one. A nearer one in several rows, or a
    0 or -1 even in one row, needs a gap between it and a measurement's other values.
    """
    for extreme in numbers.min(), numbers.max():
        code = round(float(extreme))
        others = numbers[numbers != extreme]
        if len(others) < MIN_ROWS_TO_SHARE:
            continue
        nines = int(math.copysign(10 ** round(math.log10(abs(extreme) + 1)) - 1, extreme))
        is_nines = nines not in (0, 9) and abs(nines - extreme) <= 1e-3 * scale
        distance, spread = abs(extreme - others.mean()), others.std()
        if is_nines and distance > 6 * spread:
            return nines
        rows = len(numbers) - len(others)
        is_common = rows >= MIN_ROWS_TO_SHARE
        # A few rows with a nearer 99, such as hours of work in a week, are taken to be real.
        is_code = (is_nines and is_common) or (
            code in (0, -1) and abs(code - extreme) <= 1e-3 * scale
        )
        # An amount that is 0 in most rows, such as a capital loss, is taken to be really 0.
        is_minority = rows < len(others)
        min_distance = (3 if is_common else 4) * spread
        is_apart = distance > min_distance and abs(others - extreme).min() > spread
        if is_code and is_minority and is_apart and len(np.unique(others)) >= MIN_MEASURED_VALUES:
            return nines if is_nines else code
    return None
