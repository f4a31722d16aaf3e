"""From a table's cells to the model's inputs and targets, as the schema says.

A row is kept as one value for each column: a standardised number, or a category's place. It is
spread into features only a block at a time, since one-hot columns would take far more memory.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Labels
from ..errors import InputError
from ..text import count, listed, plain
from .profile import as_categories, key_in, refuse_words
from .schema import FEWEST_ROWS, Field, Schema, category_key
from .table import Column, Table, fold

Values = NDArray[np.float32]  # NaN where a cell is missing
UNKNOWN = -1  # the place of a category that the schema lacks, which gives only zeros
FARTHEST = 1e6  # A standardised number is cut off here, so that it stays finite.


def encode(table: Table, schema: Schema, *, labelled: bool = False) -> Values:
    """Rows by the schema's columns. `labelled` says that the last has a target, and so counts."""
    cure = "The schema needs it. If it has no values, add it as an empty column."
    keys = [key_in(table, field.name, cure) for field in schema.columns]
    values = np.empty((len(keys), len(table)), np.float32)
    for place, field in enumerate(schema.columns):
        values[place] = _values(table, field, column := table.column(field.key))
        if labelled:
            _refuse_total(table, field.key, column.numbers)
    return values.T


def texts_in(table: Table, name: str) -> NDArray[Any]:
    """As they are written, as a column of strings: a tokeniser may care for letter case."""
    cells = table.cells()[table.names[key_in(table, name)]].to_pylist()
    texts = ("" if cell is None else str(cell).replace("\r\n", "\n").strip() for cell in cells)
    return np.fromiter(texts, object, len(cells))[:, None]


def encode_targets(table: Table, schema: Schema) -> Values:
    field = schema.target
    column = table.column(key_in(table, field.name))
    values = _values(table, field, column)
    if not schema.classes:
        _refuse_total(table, field.key, column.numbers)
    if schema.classes and len(rows := np.flatnonzero(values == UNKNOWN)):
        names, codes = as_categories(column)
        raise InputError(
            f"{table.place(int(rows[0]), field.key)}: {plain(names[codes[rows[0]]], 60)!r} is none "
            f"of the run's classes, {plain(listed(schema.classes))}. Correct it. If it is a class "
            f"with fewer than {FEWEST_ROWS} rows at each site, start the run with all of them in "
            "--classes."
        )
    return values


def features(values: Values, schema: Schema) -> Values:
    """For each column in turn: its number or a 1 for its category, then a 1 if it is missing."""
    widths = np.array([field.width for field in schema.columns])
    starts, missing = widths.cumsum() - widths, np.isnan(values)
    are_numbers = np.array([field.kind == "number" for field in schema.columns])
    result = np.zeros((len(values), widths.sum()), np.float32)
    result[:, starts + widths - 1] = missing
    result[:, starts[are_numbers]] = np.where(missing, 0, values)[:, are_numbers]
    rows, columns = np.nonzero(~are_numbers & (values >= 0))
    result[rows, starts[columns] + values[rows, columns].astype(np.int64)] = 1
    return result


def oddities(
    values: Values, schema: Schema, rows: Labels, targets: Values | None = None
) -> list[str]:
    """Where these rows are unlike those that the schema was made from, as in other units."""
    if schema.is_text:
        return []
    lines, rows = [], rows[:: len(rows) // 10_000 + 1]
    columns = [*values[rows].T, *([] if targets is None else [targets[rows]])]
    for field, column in zip(schema.fields, columns, strict=False):
        if len(known := column[~np.isnan(column)].astype(np.float64)) < FEWEST_ROWS:
            continue
        if field.kind == "category":
            if (share := np.mean(known == UNKNOWN)) > 0.5:
                lines.append(
                    f"{share:.0%} of {field.name} is none of the schema's categories, "
                    f"{listed(field.categories, 5)}, and so counts for nothing."
                )
            continue
        digits = 3 - math.floor(math.log10(field.scale))  # float32 has not kept many more
        own, spread = (known * field.scale + field.mean).round(digits) + 0.0, known.std()
        is_flag = 0 <= field.mean <= 1 and np.isin(own, (0, 1)).all()
        # One odd site widens the pooled scale, so its own spread is the better yardstick.
        is_far = abs(known.mean()) > 2 * np.clip(spread, 0.25, 1)
        if code := _code_in(own, field.scale):
            lines.append(f"{field.name} has {code}. If that stands for a missing value, empty it.")
        elif not is_flag and (is_far or spread > 10 or 1e-6 < spread < 0.05):
            lines.append(
                f"{field.name} is about {own.mean():.4g} ± {own.std():.2g} here, and "
                f"{field.mean:.4g} ± {field.scale:.2g} in the schema. Does this site or another "
                "use other units, or a number for a missing value?"
            )
    more = [f"So it is with {count(len(lines) - 10, 'more column')}."] * (len(lines) > 10)
    return lines[:10] + more


def _code_in(numbers: NDArray[np.float64], scale: float) -> int:
    """A lone extreme of nines, such as -999, or else 0."""
    for extreme in numbers.min(), numbers.max():
        code = int(math.copysign(10 ** round(math.log10(abs(extreme) + 1)) - 1, extreme))
        rest = numbers[numbers != extreme]
        is_nines = code not in (0, 9) and abs(code - extreme) <= 1e-3 * scale
        if is_nines and len(rest) >= FEWEST_ROWS and abs(code - rest.mean()) > 6 * rest.std():
            return code
    return 0


def _refuse_total(table: Table, key: str, numbers: NDArray[np.float64]) -> None:
    last, rest = numbers[-1], numbers[:-1]
    is_sum = math.isclose(last, np.nansum(rest), rel_tol=1e-4)
    if is_sum and np.count_nonzero(rest > 0) >= 10 and last > np.nanmax(rest):
        raise InputError(
            f"{table.place(len(rest), key)}: this is the sum of the rows above. Delete the total."
        )


def _values(table: Table, field: Field, column: Column) -> Values:
    if field.kind == "number":
        if [*map(fold, column.words)] != ["none"]:  # which is missing, where numbers are due
            refuse_words(table, field.key, column, "The schema has numbers in that column.")
        scaled = np.clip((column.numbers - field.mean) / field.scale, -FARTHEST, FARTHEST)
        return scaled.astype(np.float32)
    places = {category_key(name): place for place, name in enumerate(field.categories)}
    names, codes = as_categories(column)
    lookup = [*(places.get(category_key(name), UNKNOWN) for name in names), np.nan]
    return np.array(lookup, np.float32)[codes]
