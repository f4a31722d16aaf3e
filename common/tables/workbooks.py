"""Reading a sheet of an Excel or OpenDocument workbook."""

import datetime
import zlib
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from ..errors import InputError
from ..text import listed, plain
from .grid import make_table, no_rows
from .header import FIRST_ROWS, Row, find_start, likeness
from .table import MAX_SHEET_CELLS, Table, check_size, fold
from .xlsx import Faults, survey

Grid = list[list[Any]]
DAMAGED = CalamineError, BadZipFile, EOFError, KeyError, ParseError, RuntimeError, zlib.error


def read_workbook(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    try:
        faults = survey(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            sheets = {name: book.get_sheet_by_name(name) for name in shown}
    except DAMAGED as error:
        raise InputError(
            f"{path.name} cannot be read as a workbook ({plain(str(error), 80)}). "
            "Save it again as .xlsx with no password, or name it .csv if it is text."
        ) from None
    grids = {name: _grid(path, sheet, faults.get(name, {})) for name, sheet in sheets.items()}
    tops = {name: rows for name, grid in grids.items() if (rows := _first_rows(grid))}
    name = _choose(path, tops, {*expected, *map(fold, columns)})
    rows, grid = tops[name], grids[name]
    start = find_start(path.name, rows, columns, expected)
    if start.first == len(rows):
        raise no_rows(path)
    top = rows[start.first].number
    for (first, column), (last, _) in sheets[name].merged_cell_ranges or ():
        # A cell that is merged down several rows shows its value in each.
        for row in grid[first + 1 : last + 1] if first >= top - 1 and column < len(grid[0]) else ():
            row[column] = grid[first][column]
    pairs = [_arrays(cells) for cells in zip(*grid[top - 1 :], strict=True)]
    names = list(map(str, range(len(pairs))))
    cells, values = (pa.table([pair[side] for pair in pairs], names) for side in (0, 1))
    return make_table(path, cells, start.header, columns, lambda row: top + row, False, values)


def _grid(path: Path, sheet: CalamineSheet, faults: Faults) -> Grid:
    """The cells from A1 on, with an error as the text that the spreadsheet shows."""
    if sheet.end:
        check_size(path, sheet.end[0] + 1, sheet.end[1] + 1, MAX_SHEET_CELLS)
    grid: Grid = sheet.to_python(skip_empty_area=False)
    if faults:  # They may lie outside of what calamine takes for the sheet.
        height = max(row for row, _ in faults) + 1
        width = max(max(column for _, column in faults) + 1, len(grid[0]) if grid else 0)
        grid += ([] for _ in range(height - len(grid)))
        for cells in grid:
            cells += [""] * (width - len(cells))
        for (row, column), error in faults.items():
            grid[row][column] = error
    return grid


def _first_rows(grid: Grid) -> list[Row]:
    rows = (Row(number, list(map(_text, cells))) for number, cells in enumerate(grid, 1))
    return list(islice((row for row in rows if row.filled), FIRST_ROWS))


def _choose(path: Path, sheets: dict[str, list[Row]], keys: Collection[str]) -> str:
    if not sheets:
        raise InputError(f"{path.name} is empty. It needs a header and rows of data.")
    ranks = {name: likeness(rows, keys) for name, rows in sheets.items()}
    best = [name for name in ranks if ranks[name] == max(ranks.values())]
    if len(best) > 1:
        raise InputError(
            f"{path.name} has several sheets that may be the table: {listed(best)}. "
            "Hide the others, or save each table as a file of its own."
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
    kinds = set(map(type, cells))
    if kinds <= {str}:
        array = pa.array(cells, pa.string())
    elif kinds <= {float, int}:
        array = pa.array(cells, pa.float64())
    elif kinds <= {float, int, str} and not any(cell for cell in cells if type(cell) is str):
        array = pa.array([None if cell == "" else cell for cell in cells], pa.float64())
    else:
        text = list(map(_text, cells))
        exact = [_no_mark(t) if type(c) is float else t for c, t in zip(cells, text, strict=True)]
        return pa.array(text, pa.string()), pa.array(exact, pa.string())
    return array, array


def _no_mark(number: str) -> str:
    """1.234 as 1234e-3. A stored number is in no doubt, and says nothing of how text is typed."""
    digits, _, exponent = number.partition("e")
    whole, _, fraction = digits.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}" if fraction else number
