"""Reading a new table for a trained model, and saying where it is unlike those of the run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...common.errors import InputError
from ...common.tables.features import UNKNOWN, Values, oddities
from ...common.tables.profile import as_categories, key_in
from ...common.tables.reading import read_table
from ...common.tables.schema import Schema
from ...common.tables.table import Table, fold
from ...common.text import count, listed, plain

MOST_LINES = 10
PICTURES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".heic"}
IF_EMPTY = "If there are no values, add the name over empty cells."


def read_rows(
    path: Path, schema: Schema, given: Sequence[str], usual: Sequence[str]
) -> tuple[Table, list[str]]:
    """The table, with every column that the model needs, and notes on how it was read.

    `given` are the names in --columns, and `usual` those that the run had there.
    """
    if path.is_dir() or path.suffix.lower() in PICTURES:
        raise InputError(
            f"This model was trained on a table, and {path} is not one. "
            "Name one CSV, Excel or Parquet file."
        )
    keys = {field.key for field in schema.fields}
    if given or not usual:
        table, notes = read_table(path, given, keys), list[str]()
    else:
        table, notes = _like_the_runs(path, schema, usual)
    lacking = [field.name for field in schema.columns if field.key not in table.names]
    if lacking[1:]:
        raise InputError(
            f"{path} lacks {len(lacking):,} columns that the model needs: "
            f"{plain(listed(lacking, 20))}. It has {plain(listed(table.names.values(), 20))}. "
            f"Add or rename them. {IF_EMPTY}"
        )
    if lacking:
        key_in(table, lacking[0], f"The model needs it. {IF_EMPTY}")
    return table, notes


def _like_the_runs(path: Path, schema: Schema, usual: Sequence[str]) -> tuple[Table, list[str]]:
    """The run's files had no header. This one may have, or it may lack the target."""
    keys = {field.key for field in schema.fields}
    with suppress(InputError):  # Unless it is about the header, it comes again below.
        table = read_table(path, (), keys)
        if 2 * len(keys & table.names.keys()) >= len(keys):
            return table, []
    errors = []
    for names in usual, [name for name in usual if fold(name) != schema.target.key]:
        try:
            table = read_table(path, names, keys)
        except InputError as error:
            errors.append(error)
        else:
            return table, [f"{path.name} is read with the columns {listed(names, 30)}."]
    if others := [error for error in errors if "--columns" not in str(error)]:
        raise others[0]
    raise InputError(
        f"{path.name} has no header that names the model's columns, and does not have the run's "
        f"{len(usual):,} columns, with or without {plain(schema.target.name)}: "
        f"{plain(listed(usual, 20))}. Add a header, or name its columns with --columns."
    )


def remarks(table: Table, values: Values, schema: Schema) -> list[str]:
    """Missing values, unknown categories, and columns that look like other units."""
    missing, lines = np.isnan(values), []
    if incomplete := int(np.count_nonzero(missing.any(1))):
        names = [schema.columns[place].name for place in np.flatnonzero(missing.any(0))]
        lines.append(f"Values are missing in {count(incomplete, 'row')}, in {listed(names)}.")
    unknown = [
        (field, rows)
        for field, column in zip(schema.columns, values.T, strict=True)
        if field.kind == "category" and len(rows := np.flatnonzero(column == UNKNOWN))
    ]
    for field, rows in unknown[:MOST_LINES]:
        names, codes = as_categories(table.column(field.key))
        shown = listed((plain(names[code], 40) for code in np.unique(codes[rows])[:6]), 5)
        lines.append(
            f"Warning: {field.name} has an unknown category in {count(len(rows), 'row')} "
            f"({shown}), where the model answers from the other columns."
        )
    if rest := unknown[MOST_LINES:]:
        lines.append(f"Warning: there are unknown categories in {count(len(rest), 'more column')}.")
    return lines + [f"Warning: {line}" for line in oddities(values, schema, np.arange(len(values)))]
