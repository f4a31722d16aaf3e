"""Reading text with separators: CSV, TSV and the like.

The first rows give the separator and the header, and Arrow then reads the rest as text. No
library's sniffer is asked: where a file is ragged they pass over rows of data without a word.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from ..errors import InputError
from ..text import count, plain
from .grid import make_table
from .header import FIRST_ROWS, MAX_TITLE_ROWS, Row, find_start
from .table import MAX_COLUMNS, Table, check_size, fold

NO_SEPARATOR = "\x1f"  # for a file of one column
SEPARATORS = "\t;|,"  # Of two that fit alike the earlier wins, as commas also stand in numbers.
BLOCK = 4 << 20  # bytes that Arrow parses at once, and so the longest row


def read_delimited(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    try:
        return _read(path, columns, expected)
    except UnicodeDecodeError:
        raise InputError(
            f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8", or as an Excel workbook.'
        ) from None


def _read(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    separator, rows = _first_rows(path, {*expected, *map(fold, columns)})
    check_size(path, 0, max((len(row.filled) for row in rows), default=0))
    start = find_start(path.name, rows, columns, expected)
    if not (data := rows[start.first :]):
        raise InputError(f"{path.name} has no rows of data. Add them under the header.")
    top = data[0].number
    width = len(data[0].cells)
    model = start.header or Row(0, [""] * _usual_width(data))
    if width <= max(model.filled, default=-1) or any(
        map(data[0].cell, range(len(model.cells), width))
    ):
        raise _ragged(path, data[0], len(model.cells))
    if start.header is None:
        width = len(model.cells)

    cells = _cells(path, separator, top, width)
    if start.header and any(
        cell.strip()
        for extra in cells.columns[len(model.cells) :]
        for cell in extra.unique().to_pylist()
    ):
        raise _find_fault(path, separator, top, width, len(model.cells))

    def shown_row(index: int) -> int:
        with closing(_rows(path, separator, top)) as found:
            return next(
                islice((row for row in found if len(row.cells) == width), index, None)
            ).number

    usual = separator in {",", NO_SEPARATOR}
    return make_table(path, cells, start.header, columns, shown_row, usual)


def _rows(path: Path, separator: str, top: int = 1, strict: bool = False) -> Iterator[Row]:
    """The rows from line `top` on, each with the number of the line where it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK))
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(islice(file, top - 1, None), delimiter=separator, strict=strict)
        number = top
        try:
            for cells in reader:
                yield Row(number, cells)
                number = top + reader.line_num
        except csv.Error:
            raise _unclosed(path, number) from None


def _first_rows(path: Path, keys: Collection[str]) -> tuple[str, list[Row]]:
    """The separator, and the first rows that are not empty."""

    def split(separator: str, top: int = 1) -> list[Row]:
        with closing(_rows(path, separator, top)) as rows:
            return list(islice((row for row in rows if "".join(row.cells).strip()), FIRST_ROWS))

    def fit(rows: list[Row]) -> tuple[int, int]:
        width = _usual_width(rows)
        fits = [len(row.cells) == width for row in rows]
        hits = max(row.hits(keys) for row in rows[: MAX_TITLE_ROWS + 1])
        return hits, 2 * sum(fits) - len(fits[fits.index(True) :])

    with path.open(encoding="utf-8-sig") as file:
        if stated := re.match(r'"?sep=(.)"?[,;\t ]*$', file.readline(BLOCK), re.IGNORECASE):
            return stated[1], split(stated[1], top=2)
    splits = {separator: split(separator) for separator in SEPARATORS}
    fits = {s: fit(rows) for s, rows in splits.items() if rows and _usual_width(rows) > 1}
    whole = split(NO_SEPARATOR)
    if not fits or fit(whole)[0] > max(fits.values())[0]:
        return NO_SEPARATOR, whole
    best = max(fits, key=fits.__getitem__)
    return best, splits[best]


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _cells(path: Path, separator: str, top: int, width: int) -> pa.Table:
    check_size(path, 0, width if width > 20 * MAX_COLUMNS else 0)
    with path.open(encoding="utf-8", newline="") as text:
        offset = sum(len(line.encode()) for line in islice(text, top - 1))
    names = list(map(str, range(width)))
    with pa.OSFile(str(path)) as file:
        file.seek(offset)
        try:
            cells = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=names, block_size=BLOCK),
                pyarrow.csv.ParseOptions(
                    delimiter=separator,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: (
                        "error" if row.text.replace(separator, "").strip() else "skip"
                    ),
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            raise _find_fault(path, separator, top, width, width) from None
    chunks = (
        chunk.buffers()[2].to_pybytes() for column in cells.columns for chunk in column.chunks
    )
    if any(b"\n" in chunk or b"\r" in chunk for chunk in chunks):
        for _ in _rows(path, separator, top, strict=True):
            pass
    return cells


def _find_fault(path: Path, separator: str, top: int, width: int, named: int) -> InputError:
    for row in _rows(path, separator, top, strict=True):
        if "".join(row.cells[named if len(row.cells) == width else 0 :]).strip():
            return _ragged(path, row, named)
    return InputError(f"{path.name} has a row of more than {BLOCK >> 20} MB. Shorten its text.")


def _ragged(path: Path, row: Row, width: int) -> InputError:
    return InputError(
        f"{path.name}, row {row.number} has {count(len(row.cells), 'cell')} where the table has "
        f"{width:,}. It starts with {plain(row.cell(row.filled[0]), 30)}. Delete it if it is a "
        "note; else add what is missing, or put quotes around a cell that holds the separator."
    )


def _unclosed(path: Path, number: int) -> InputError:
    return InputError(
        f"{path.name}, row {number} has a quote that does not close at the end of its cell. "
        'Close it or delete it. A quote inside a quoted cell is written twice: "".'
    )
