"""Reads one sheet of an Excel or OpenDocument workbook as a table.

`workbook_loader.py` loads the cells in a process of its own, whose memory is limited here.
"""

import datetime
import io
import pickle
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path

import psutil
import pyarrow as pa

from ..errors import InputError
from ..text import format_list, sanitize
from . import workbook_loader
from .cell_syntax import normalize_key, without_decimal_point
from .cleanup import build_table
from .header import PREVIEW_ROWS, RawRow, header_score, split_header
from .table import MAX_COLUMNS, MAX_ROWS, MAX_SHEET_CELLS, Table, check_size, empty_file_error
from .workbook_loader import MergedRanges, SheetCells

# Loading a workbook may take this much memory, and this much more for each byte of its file.
BASE_MEMORY = 300 << 20
MEMORY_PER_BYTE = 500
MEMORY_CHECK_SECONDS = 0.01
PICKLE_GROWTH = 5  # Loaded cells take about this many times the bytes of their pickle.


def read_workbook(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    """Read the visible Excel sheet whose header best matches the given or expected column names."""
    sheets = _load_sheets(path)
    previews = {name: rows for name, (cells, _) in sheets.items() if (rows := _preview(cells))}
    name = _choose_sheet(path, previews, keys={*expected, *map(normalize_key, columns)})
    header, data = split_header(path, previews[name], columns, expected)
    first_row = data[0].number
    cells, merged = sheets[name]
    _fill_merged_cells(cells, merged, first_row)

    sheet_columns = zip(*cells[first_row - 1 :], strict=True)
    as_written, to_parse = zip(*map(_to_arrow, sheet_columns), strict=True)
    placeholder_names = list(map(str, range(len(as_written))))
    return build_table(
        path,
        pa.table(list(as_written), placeholder_names),
        header=header,
        columns=columns,
        row_number=lambda index: first_row + index,
        assume_decimal_point=False,
        cells_to_parse=pa.table(list(to_parse), placeholder_names),
    )


def _load_sheets(path: Path) -> dict[str, tuple[SheetCells, MergedRanges]]:
    """Return the cells and the merged ranges of a workbook's visible sheets, by sheet name."""
    memory_limit = BASE_MEMORY + MEMORY_PER_BYTE * path.stat().st_size
    output, has_finished = _run_loader(path, memory_limit)
    sheets = {}
    name = ""
    with suppress(EOFError, pickle.UnpicklingError):  # A loader that was ended may stop anywhere.
        while True:
            kind, content = pickle.load(output)
            if kind == "start":
                name = content
            elif kind == "sheet":
                sheets[name] = content
            elif kind == "size":
                rows, columns = content
                check_size(path, rows, columns, MAX_SHEET_CELLS)
            else:
                raise InputError(
                    f"{path.name} cannot be read as a workbook ({sanitize(content, 80)}). "
                    "Save it again as .xlsx with no password, or name it .csv if it is text."
                )
    if not has_finished:
        place = f"{path.name}, sheet {sanitize(name, 60)}," if name else path.name
        raise InputError(
            f"{place} is damaged, or takes more than {memory_limit >> 20:,} MB to read, as a stray "
            "value far from the table does. Delete that value, or save the table as CSV."
        )
    return sheets


def _run_loader(path: Path, memory_limit: int) -> tuple[io.BytesIO, bool]:
    """Run `workbook_loader.py` on a file. Return its output, and whether it ran to its end."""
    limits = map(str, (MAX_ROWS, MAX_COLUMNS, MAX_SHEET_CELLS))
    command = [sys.executable, "-P", workbook_loader.__file__, *limits]
    output = io.BytesIO()
    with (
        path.open("rb") as file,
        psutil.Popen(
            command, stdin=file, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as loader,
        ThreadPoolExecutor(1) as pool,
    ):
        copying = pool.submit(shutil.copyfileobj, loader.stdout, output)
        with suppress(psutil.NoSuchProcess):
            while wait([copying], MEMORY_CHECK_SECONDS).not_done:
                # On Windows, a virtual environment's Python starts the real one as its child.
                processes = [loader, *loader.children()]
                memory = sum(process.memory_info().rss for process in processes)
                if memory + PICKLE_GROWTH * output.tell() > memory_limit:
                    for process in reversed(processes):
                        process.kill()
    output.seek(0)
    return output, loader.returncode == 0


def _preview(sheet: SheetCells) -> list[RawRow]:
    """Return the first non-empty rows of a sheet as text."""
    rows = (RawRow(number, list(map(_cell_text, cells))) for number, cells in enumerate(sheet, 1))
    return list(islice((row for row in rows if row.filled), PREVIEW_ROWS))


def _choose_sheet(path: Path, previews: dict[str, list[RawRow]], keys: Collection[str]) -> str:
    """Return the name of the sheet whose header best matches the wanted column names.

    A tie is an error.
    """
    if not previews:
        raise empty_file_error(path)
    scores = {name: header_score(rows, keys) for name, rows in previews.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise InputError(
            f"{path.name} has several sheets that may be the table: {format_list(best)}. "
            "Hide the others, or save each table as a file of its own."
        )
    return best[0]


def _fill_merged_cells(rows: SheetCells, merged: MergedRanges, first_row: int) -> None:
    """Copy the value of each merged cell into all rows that it spans, from `first_row` down."""
    for (top, column), (bottom, _) in merged:
        if top >= first_row - 1 and column < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]


def _cell_text(cell: object) -> str:
    """Return a spreadsheet cell's value as a CSV file would hold it."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def _to_arrow(cells: Sequence[object]) -> tuple[pa.Array, pa.Array]:
    """Convert a sheet's column to two Arrow arrays: one to write out again, and one to parse.

    The arrays differ only if the column mixes stored numbers with text or other types.
    """
    types = set(map(type, cells))
    if types <= {str}:
        array = pa.array(cells, pa.string())
    elif types <= {float, int}:
        array = pa.array(cells, pa.float64())
    elif types <= {float, int, str} and not any(cell for cell in cells if type(cell) is str):
        array = pa.array([None if cell == "" else cell for cell in cells], pa.float64())
    else:
        texts = list(map(_cell_text, cells))
        unambiguous = [
            without_decimal_point(text) if type(cell) is float else text
            for cell, text in zip(cells, texts, strict=True)
        ]
        return pa.array(texts, pa.string()), pa.array(unambiguous, pa.string())
    return array, array
