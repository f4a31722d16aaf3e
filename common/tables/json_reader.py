"""Reads a JSON Lines file as a table. Each line is a row, and each key names a column."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..json_lines import read_json_lines
from .cell_syntax import without_decimal_point
from .cleanup import build_table
from .header import RawRow
from .table import Table, check_size, no_rows_error

ROWS_BETWEEN_CHECKS = 1000


def read_json_table(path: Path) -> Table:
    """Read a JSON Lines file. A key that a line lacks, or whose value is null, is missing."""
    columns: dict[str, list[Any]] = {}
    line_numbers: list[int] = []
    for number, record in read_json_lines(path):
        has_new_key = not columns.keys() >= record.keys()
        if has_new_key or len(line_numbers) % ROWS_BETWEEN_CHECKS == 0:
            check_size(path, len(line_numbers), len(columns.keys() | record.keys()))
            columns |= {key: [None] * len(line_numbers) for key in record if key not in columns}
        for key, cells in columns.items():
            cells.append(record.get(key))
        line_numbers.append(number)
    if not columns:
        raise no_rows_error(path)
    as_written, to_parse = zip(*map(_to_arrow, columns.values()), strict=True)
    placeholder_names = list(map(str, range(len(columns))))
    return build_table(
        path,
        pa.table(list(as_written), placeholder_names),
        header=RawRow(0, list(map(_text, columns))),
        row_number=line_numbers.__getitem__,
        assume_decimal_point=True,
        cells_to_parse=pa.table(list(to_parse), placeholder_names),
        may_have_notes=False,
    )


def _to_arrow(cells: list[Any]) -> tuple[pa.Array, pa.Array]:
    """Convert a column to two Arrow arrays: one to write out again, and one to parse."""
    types = set(map(type, cells)) - {type(None)}
    if types <= {int, float} or types == {str}:
        with suppress(OverflowError, pa.ArrowInvalid, UnicodeEncodeError):
            array = pa.array(cells)
            return array, array
    texts = [None if cell is None else _text(cell) for cell in cells]
    if types & {list, dict}:  # Such cells are an error only if their column is used.
        to_parse = pa.array([[""] if isinstance(cell, list | dict) else None for cell in cells])
    else:
        pairs = zip(cells, texts, strict=True)
        to_parse = pa.array(
            [
                without_decimal_point(repr(cell)) if type(cell) is float else text
                for cell, text in pairs
            ]
        )
    return pa.array(texts, pa.string()), to_parse


def _text(cell: object) -> str:
    """Return a JSON value as text. JSON can hold half of a character, which becomes "?"."""
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text.encode(errors="replace").decode()
