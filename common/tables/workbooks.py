"""Reading a sheet of an Excel or OpenDocument workbook."""

import datetime
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from ..errors import InputError
from ..text import listed
from .grid import make_table
from .header import FIRST_ROWS, MAX_TITLE_ROWS, Row, find_start
from .table import Table, check_size, fold

Grid = Sequence[Sequence[object]]


def read_workbook(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(
            f"{path.name} cannot be read as a workbook ({error}). Save it again, with no password."
        ) from None
    grids = {name: sheet.to_python(skip_empty_area=False) for name, sheet in sheets.items()}
    tops = {name: rows for name, grid in grids.items() if (rows := _first_rows(grid))}
    name = _choose(path, tops, {*expected, *map(fold, columns)})
    rows, grid = tops[name], grids[name]
    check_size(path, 0, len(grid[0]))
    start = find_start(path.name, rows, columns, expected)
    top = start.header.number + 1 if start.header else rows[start.first].number
    pairs = [_arrays(cells) for cells in zip(*grid[top - 1 :], strict=True)]
    names = list(map(str, range(len(pairs))))
    cells, values = (pa.table([pair[side] for pair in pairs], names) for side in (0, 1))
    return make_table(path, cells, start.header, columns, lambda row: top + row, False, values)


def _first_rows(grid: Grid) -> list[Row]:
    rows = (Row(number, list(map(_text, cells))) for number, cells in enumerate(grid, 1))
    return list(islice((row for row in rows if row.filled), FIRST_ROWS))


def _choose(path: Path, sheets: dict[str, list[Row]], keys: Collection[str]) -> str:
    if not sheets:
        raise InputError(f"{path.name} is empty. It needs a header and rows of data.")
    hits = {
        name: max(row.hits(keys) for row in rows[: MAX_TITLE_ROWS + 1])
        for name, rows in sheets.items()
    }
    best = [name for name in hits if hits[name] == max(hits.values())]
    if len(best) > 1:
        raise InputError(
            f"{path.name} has several sheets that may be the table: {listed(best)}. "
            "Save the right one as a file of its own."
        )
    return best[0]


def _text(cell: object) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def _arrays(cells: Sequence[object]) -> tuple[pa.Array, pa.Array]:
    """A column as it is written out again, and as it is converted."""
    if set(map(type, cells)) <= {float, int}:
        numbers = pa.array(cells, pa.float64())
        return numbers, numbers
    text = list(map(_text, cells))
    # With an exponent, a stored 1.234 is not taken for text that might mean 1234.
    exact = [
        word + "e0" if type(cell) is float and "e" not in word else word
        for cell, word in zip(cells, text, strict=True)
    ]
    return pa.array(text, pa.string()), pa.array(exact, pa.string())
