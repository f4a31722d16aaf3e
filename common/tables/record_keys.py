"""Hash each row of a table, to decide whether it is used for training or held out.

The hash, called the row's *key*, is of its group, such as a patient, or else of its inputs.
`common/data/holdout.py` turns the keys into a split. A key is made from parsed cells, so it does
not depend on the file's format, on the order of its columns, or on a schema's means and scales.
"""

import re

import numpy as np

from ..data.catalog import Indices
from ..data.holdout import (
    Keys,
    hash_contents,
    isolates_records,
    samples_groups,
    scramble,
    splits_by_content,
    splits_by_position,
)
from ..errors import InputError
from ..privacy.mechanisms import privacy_of
from ..settings import Experiment, TableSettings
from ..settings.group import split_names
from ..text import pluralize
from .cell_syntax import MISSING_MARKERS, normalize_key
from .dates import parse_dates
from .feature_encoding import read_texts
from .identifiers import find_identifiers, repeating_identifiers
from .schema import ColumnSchema, Schema
from .table import Column, Table, require_column

WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0*)?")


def table_keys(
    table: Table, rows: Indices, experiment: Experiment, schema: Schema | None
) -> tuple[Keys | None, list[str]]:
    """Return a hash of each given row, which decides if it is held out, and notes for the user.

    Rows of one group, such as a patient, get the same hash, and a note then says how the rows are
    grouped. The hashes are None if the run does not need them. `schema` is None until the sites
    have agreed on how to encode the columns, which does not change the hashes.
    """
    group = _choose_group(table, rows, experiment, schema)
    if schema and isolates_records(experiment):
        _refuse_dependent_cells(table, schema)
    has_clusters = experiment.is_regression and group is not None
    if not (splits_by_content(experiment) or samples_groups(experiment) or has_clusters):
        return None, []
    if group is None:
        return _hash_inputs(table, rows, experiment, schema), []

    keys = _hash_cell_texts(table, group)[rows]
    lacks_group = keys == 0
    if lacks_group.any():
        if samples_groups(experiment):
            raise InputError(
                f"{table.locate(int(rows[lacks_group][0]), group)}: the group is missing, and "
                "record dp protects groups. Fill it in, or delete the row."
            )
        keys[lacks_group] = _hash_inputs(table, rows, experiment, schema)[lacks_group]
    return keys, [_describe_groups(table, group, len(np.unique(keys)), experiment)]


def groups_for_scoring(
    table: Table, rows: Indices, experiment: Experiment, schema: Schema
) -> tuple[Keys | None, str]:
    """Return a group key for each given row of a test table, and the grouping column's name.

    Rows with the same value in that column, such as a patient ID, get the same key. The column is
    the one that the setting `group` names, or else an identifier whose values repeat. If the table
    has no such column, the result is (None, "").
    """
    settings = experiment.table
    if settings.group:
        candidates = [normalize_key(settings.group_column)] if settings.group_column else []
    else:
        candidates = repeating_identifiers(table, rows, settings)
    inputs = {column.source_key for column in schema.all_columns}
    group = next((key for key in candidates if key in table.names and key not in inputs), None)
    if group is None:
        return None, ""
    keys = _hash_cell_texts(table, group)[rows]
    lacks_group = keys == 0
    keys[lacks_group] = scramble(rows[lacks_group].astype(np.uint64))  # Each is a group of one.
    return keys, table.names[group]


def _refuse_dependent_cells(table: Table, schema: Schema) -> None:
    """Raise InputError if the way in which a cell is parsed depends on other rows.

    An example is 1,234, whose comma only other rows show to be a thousands separator. Under
    record-level differential privacy, one row could otherwise change what all such cells mean.
    """
    for spec in schema.all_columns:
        if spec.kind == "text" or spec.source_key not in table.names:
            continue
        column = table.column(spec.source_key, cache=True)
        if spec.date:
            _refuse_dependent_dates(table, spec, column)
            continue
        if column.grouped_number_row is not None:
            raise InputError(
                f"{table.locate(column.grouped_number_row, spec.key)}: only the other rows show "
                "that this number has a thousands separator, and under record dp they must not "
                "decide that. Write the column's numbers without thousands separators."
            )
        if column.none_row is not None and spec.kind == "category":
            raise InputError(
                f"{table.locate(column.none_row, spec.key)}: none may be a category or a missing "
                "value, and under record dp the other rows must not decide that. Leave such cells "
                "empty, or write another word."
            )


def _refuse_dependent_dates(table: Table, spec: ColumnSchema, column: Column) -> None:
    """Raise InputError if the meaning of a date such as 01/02/2024 would depend on other rows.

    That happens if other dates in the column put the day and the month in a different order than
    the table's schema does. Under record-level DP, one row must not change how others are read.
    """
    dates = parse_dates(column.words)
    has_other_order = any(order != spec.date_order for order in dates.orders())
    if spec.kind == "category" and has_other_order and dates.is_ambiguous.any():
        row = int(np.argmax(column.codes == dates.is_ambiguous.argmax()))
        raise InputError(
            f"{table.locate(row, spec.source_key)}: only the other rows show whether this date has "
            "the day or the month first, and under record dp they must not decide that. Write the "
            "dates with the year first, as in 2024-03-15."
        )


def _choose_group(
    table: Table, rows: Indices, experiment: Experiment, schema: Schema | None
) -> str | None:
    """Return the column, such as a patient ID, whose rows must be held out together, or None."""
    settings = experiment.table
    inputs = {column.source_key for column in schema.columns} if schema else set()
    if settings.group_column:
        key = require_column(table, settings.group_column, "The run groups the rows by it.")
        if key in inputs:
            raise InputError(
                f"group is {settings.group_column}, which the schema has as an input. A group "
                "column is no input: remove it from the schema."
            )
        return key
    if settings.group or splits_by_position(experiment):
        return None
    if privacy_of(experiment).protects_records:
        # One row can make a column repeat, so the data must not decide what a record is.
        if repeating := repeating_identifiers(table, rows, settings):
            name = table.names[repeating[0]]
            raise InputError(
                f"{table.path} has several rows with the same {name}, and record dp must know "
                f"what one record is. Start the run with --group {name} to protect each {name} as "
                "a whole, or with --group none to protect single rows."
            )
        return None
    if not (experiment.data.sets_rows_aside or experiment.is_regression):
        return None
    return next((k for k in repeating_identifiers(table, rows, settings) if k not in inputs), None)


def _describe_groups(table: Table, group: str, num_groups: int, experiment: Experiment) -> str:
    """Return the line that tells the user which column groups the rows, and to what effect."""
    name = table.names[group]
    line = f"{table.path.name}: {pluralize(num_groups, 'group')} by {name}."
    if experiment.data.holdout:
        line += " All rows of a group are in the holdout, or none."
    if samples_groups(experiment):
        line += " Record dp samples and clips each group as one record."
    if not experiment.table.group:
        line += f" {name} is an identifier whose values repeat. To change this, set --group."
    return line


def _hash_inputs(
    table: Table, rows: Indices, experiment: Experiment, schema: Schema | None
) -> Keys:
    """Return a hash of each row's inputs: a sum over its cells, so that their order is ignored."""
    settings = experiment.table
    if settings.text:
        texts = read_texts(table, settings.text)[rows, 0]
        return hash_contents(normalize_key(text).encode(errors="replace") for text in texts)
    if schema and privacy_of(experiment).protects_records:
        # The schema is public, whereas one row can change which columns look like identifiers.
        sources = (require_column(table, column.source) for column in schema.columns)
        columns = list(dict.fromkeys(sources))
    else:
        columns = _input_columns(table, rows, settings)
    keys = np.zeros(len(rows), np.uint64)
    for column, name_hash in zip(columns, _hash_texts(columns), strict=True):
        cells = _hash_cells(table, column)[rows]
        keys += np.where(cells == 0, cells, scramble(scramble(cells) ^ name_hash))
    return keys


def _input_columns(table: Table, rows: Indices, settings: TableSettings) -> list[str]:
    """Return the normalized names of the columns that may become the model's inputs.

    Identifiers are left out if there are other columns, since a new export may renumber them.
    """
    unused = [settings.target, settings.time, settings.site_column, settings.group_column]
    unused_keys = {normalize_key(name) for name in (*unused, *split_names(settings.ignore)) if name}
    columns = [key for key in table.names if key not in unused_keys]
    identifiers = find_identifiers(table, rows, settings)
    return [key for key in columns if key not in identifiers] or columns


def _hash_cells(table: Table, key: str) -> Keys:
    """Return a 64-bit value for each parsed cell of a column, which is 0 if the cell is missing."""
    try:
        column = table.column(key, cache=True)
    except InputError:  # A bad cell is an error only if the model uses the column.
        return _hash_cell_texts(table, key)
    # "none" is a word or a missing value, depending on the column's other cells.
    words = ["" if word == "none" else word for word in map(normalize_key, column.words)]
    hashes = _hash_texts([*words, ""])
    if words:
        # A date counts by its value. Which of two numbers is the month may depend on other rows.
        dates = parse_dates(column.words)
        low, high = np.minimum(dates.month, dates.day), np.maximum(dates.month, dates.day)
        moments = ((dates.year * 100 + low) * 100 + high) * 100 + dates.hour
        hashes[:-1] = np.where(dates.is_date, scramble(moments.astype(np.uint64)), hashes[:-1])
    word_hashes = hashes[column.codes]  # Code -1 picks the last one.
    number_bits = ~np.ascontiguousarray(column.numbers).view(np.uint64)  # 0.0 must not give 0.
    return np.where(np.isnan(column.numbers), word_hashes, number_bits)


def _hash_cell_texts(table: Table, key: str) -> Keys:
    """Return a hash of the text in each cell of a column, or 0 if the cell is missing.

    Long identifiers are not parsed as numbers, which would round different ones to the same float.
    """
    cells = table.cells()[table.names[key]].to_pylist()
    texts = ["" if cell is None else str(cell) for cell in cells]
    indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
    hashes = _hash_texts(list(map(_identifier_text, indices)))
    return hashes[np.fromiter(map(indices.__getitem__, texts), np.int64, len(texts))]


def _identifier_text(cell: str) -> str:
    """Return the form in which identifiers are compared, so that "007" and "7.0" both equal "7"."""
    text = normalize_key(cell)
    if text in MISSING_MARKERS:
        return ""
    number = WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def _hash_texts(texts: list[str]) -> Keys:
    """Return a hash of each text. That of an empty text is 0."""
    hashes = hash_contents(text.encode(errors="replace") for text in texts)
    hashes[np.array([not text for text in texts], bool)] = 0
    return hashes
