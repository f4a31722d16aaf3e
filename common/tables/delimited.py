"""Reading text with separators: CSV, TSV and the like.

The first rows give the separator and the header, and Arrow then reads the rest as text. No
library's sniffer is asked: where a file is ragged they pass over rows of data without a word.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import InputError
from ..text import count, plain
from .grid import make_table, no_rows
from .header import FIRST_ROWS, MAX_TITLE_ROWS, Row, find_start
from .spelling import is_number, is_word
from .table import MAX_CELLS, MAX_ROWS, Table, check_size, fold

NO_SEPARATOR = "\x1f"  # for a file of one column
SEPARATORS = "\t;|,"  # Of two that fit alike the earlier wins, as commas also stand in numbers.
STATED = re.compile(r'"?sep=([\t -~])"?[,;\s]*', re.IGNORECASE)  # Excel's first line
BLOCK = 4 << 20  # bytes that Arrow parses at once, and so the longest row


def read_delimited(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    try:
        return _read(path, columns, expected)
    except UnicodeDecodeError:
        raise _not_text(path) from None


def _read(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines(BLOCK // 2)
    if lines and (lines[0].count("\0") > len(lines[0]) / 4):
        raise _not_text(path)
    separator, rows = _first_rows(path, lines, columns, expected)
    check_size(path, 0, max((len(row.filled) for row in rows), default=0))
    if any(map(_spans_lines, rows[: MAX_TITLE_ROWS + 1])):  # An open quote may hide the header.
        for _ in islice(_Body(path, separator, rows[0].number, 0).rows(), MAX_TITLE_ROWS + 1):
            pass
    start = find_start(path.name, rows, columns, expected)
    if not (data := rows[start.first :]):
        raise no_rows(path)

    named = width = _usual_width(data)
    if header := start.header:
        # A separator at the end of each row, or of the header alone, adds no column.
        named = len(header.cells)
        if width <= header.filled[-1] or any(row.filled[-1] >= named for row in data):
            width = named
    body = _Body(path, separator, data[0].number, width)
    cells = body.cells()
    if any(pc.any(pc.match_substring_regex(c, r"\S")).as_py() for c in cells.columns[named:]):
        body.fail(named)
    usual = separator in {",", " ", NO_SEPARATOR}
    return make_table(path, cells, header, columns, body.shown_row, point_is_usual=usual)


def _split(
    path: Path, lines: Iterable[str], separator: str, top: int, strict: bool
) -> Iterator[Row]:
    """The rows from line `top` on, each with the number of the line where it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK))
    reader = csv.reader(islice(lines, top - 1, None), delimiter=separator, strict=strict)
    number = top
    try:
        for cells in reader:
            yield Row(number, cells)
            number = top + reader.line_num
    except csv.Error:
        raise (_unclosed(path, number) if strict else _too_long(path)) from None


def _first_rows(
    path: Path, lines: list[str], columns: Sequence[str], expected: Collection[str]
) -> tuple[str, list[Row]]:
    """The separator, and the first rows that are not empty."""
    keys = {*expected, *map(fold, columns)}

    def split(separator: str, top: int = 1) -> list[Row]:
        rows = _split(path, lines, separator, top, strict=False)
        found = islice((row for row in rows if "".join(row.cells).strip()), FIRST_ROWS)
        return [Row(row.number, list(map(_unquoted, row.cells))) for row in found]

    def fit(rows: list[Row]) -> tuple[int, int, bool, float]:
        """A good separator shows the names, gives rows of one width, and sets numbers free."""
        width = _usual_width(rows)
        fits = [len(row.cells) == width for row in rows]
        return (
            max(row.hits(keys) for row in rows[: MAX_TITLE_ROWS + 1]),
            sum(fits) - fits[fits.index(True) :].count(False),
            width == len(columns),
            sum(is_number(cell) for row in rows[-5:] for cell in row.cells) / width,
        )

    if lines and (stated := STATED.fullmatch(lines[0])):
        return stated[1], split(stated[1], top=2)
    splits = {separator: split(separator) for separator in (*SEPARATORS, " ", NO_SEPARATOR)}
    fits = {
        separator: fit(rows)
        for separator in SEPARATORS
        if (rows := splits[separator]) and (_usual_width(rows) > 1 or rows[0].hits(keys) > 1)
    }
    spaced = splits[" "]  # Words hold spaces too, so only where most rows have numbers.
    if not fits and sum(sum(map(is_number, r.cells)) > 1 for r in spaced) > len(spaced) / 3:
        if any("" in row.cells[:-1] for row in spaced[-10:]):
            raise InputError(
                f"{path.name} lines its columns up with spaces, so an empty cell would shift its "
                "row. Save it with commas or tabs between the cells."
            )
        fits[" "] = fit(spaced)
    whole = splits[NO_SEPARATOR]
    is_list = any(row.hits(keys) for row in whole[:1]) and not any(
        is_word(row.cell(0)) for row in whole[1:]
    )  # 1,5 under a single name is one number
    if not fits or is_list or fit(whole)[0] > max(fits.values())[0]:
        return NO_SEPARATOR, whole
    best = max(fits, key=fits.__getitem__)
    return best, splits[best]


def _unquoted(cell: str) -> str:
    """The space in `a, "b"` hides the quotes from a parser."""
    return quoted[1] if (quoted := re.fullmatch(' +"([^"]*)" *', cell)) else cell


def _usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _spans_lines(row: Row) -> bool:
    return any("\n" in cell or "\r" in cell for cell in row.cells)


@dataclass(frozen=True)
class _Body:
    """The rows of data: `width` cells each, from line `top` on."""

    path: Path
    separator: str
    top: int
    width: int

    def cells(self) -> pa.Table:
        with self.path.open(encoding="utf-8", newline="") as text:
            offset = sum(len(line.encode()) for line in islice(text, self.top - 1))
        lines, has_quotes = 0, False
        for block in self._blocks(offset):
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            has_quotes = has_quotes or b'"' in block
            if lines > min(MAX_ROWS, MAX_CELLS / self.width):
                has_quotes = self._check_rows(offset)
                break
        try:
            cells = self._parse(offset, has_quotes, None)
        except pa.ArrowInvalid:
            try:
                cells = self._parse(offset, has_quotes, self._skip_if_empty)
            except pa.ArrowInvalid:
                self.fail(self.width)
        if has_quotes:
            self._check_quotes(cells, offset)
        return cells

    def rows(self, strict: bool = True) -> Iterator[Row]:
        """The slow way, which knows where each row is."""
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            yield from _split(self.path, file, self.separator, self.top, strict)

    def shown_row(self, index: int) -> int:
        parsed = (row for row in self.rows(strict=False) if len(row.cells) == self.width)
        return next(islice(parsed, index, None)).number

    def fail(self, named: int) -> NoReturn:
        """Name the first row that has another width, or a value past the `named` columns."""
        for row in self.rows():
            if not "".join(row.cells[named if len(row.cells) == self.width else 0 :]).strip():
                continue
            width = named if len(row.cells) == self.width else self.width
            raise InputError(
                f"{self.path.name}, row {row.number} has {count(len(row.cells), 'cell')} where "
                f"the table has {width:,}: {plain(self.separator.join(row.cells), 40)}. Delete it "
                "if it is a note. Else add the cells that it lacks, or put quotes around a cell "
                "that holds the separator."
            )
        raise _too_long(self.path)

    def _blocks(self, offset: int) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(offset)
            while block := file.read(1 << 20):
                yield block

    def _check_rows(self, offset: int) -> bool:
        """Refuse a file past the limits before it is parsed. Say whether it holds any quote."""
        rows = quotes = 0
        for block in self._blocks(offset):
            data = np.frombuffer(block, np.uint8)
            ends, marks = (np.flatnonzero(data == ord(char)) for char in '\n"')
            ends = ends[(quotes + np.searchsorted(marks, ends)) % 2 == 0]  # those outside quotes
            quotes += len(marks)
            lengths = np.diff(ends) - (data[ends[1:] - 1] == ord("\r"))
            rows += int(np.count_nonzero(lengths > self.width))  # more than separators
            check_size(self.path, rows, self.width - 1)  # The last column may be empty.
        return quotes > 0

    def _parse(self, offset: int, has_quotes: bool, on_misfit: Any) -> pa.Table:
        names = list(map(str, range(self.width)))
        with pa.OSFile(bytes(self.path)) as file:
            file.seek(offset)
            return pyarrow.csv.read_csv(
                file,
                # A thread of Arrow's that calls Python may outlive the interpreter.
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=BLOCK, use_threads=on_misfit is None
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=has_quotes,
                    invalid_row_handler=on_misfit,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )

    def _skip_if_empty(self, row: Any) -> str:
        cells = row.text.split(self.separator)
        return "skip" if all(cell.strip() in {"", '""'} for cell in cells) else "error"

    def _check_quotes(self, cells: pa.Table, offset: int) -> None:
        """A stray quote takes the rows up to the next one into its cell, and Arrow lets it."""
        broken = [column for column in cells.columns if any(map(_has_breaks, column.chunks))]
        if broken and not self._quotes_close(offset):
            for _ in self.rows():  # It raises at the row.
                pass
        # Two stray quotes make a sound cell, but one that holds just the rest of its row and
        # the start of a later one. In prose a space follows a comma.
        for column in broken if self.width > 2 else ():
            breaks = np.asarray(pc.count_substring(column, "\n"))
            marks = np.asarray(pc.count_substring(column, self.separator))
            for index in np.flatnonzero((breaks > 0) & (marks == breaks * (self.width - 1))):
                if self.separator != " " and f"{self.separator} " not in column[index].as_py():
                    raise _unclosed(self.path, self.shown_row(int(index)))

    def _quotes_close(self, offset: int) -> bool:
        """Match the whole file against the grammar of CSV, far quicker than `rows` reads it."""
        ends = f"\\r\\n\\x{ord(self.separator):02x}"
        cell = f'(?:"(?:[^"]|"")*"|(?:[^"{ends}][^{ends}]*)?)'
        with pa.memory_map(bytes(self.path)) as file:
            data = file.read_buffer()
            span = pa.py_buffer(np.array([offset, data.size], np.int64))
            whole = pa.Array.from_buffers(pa.large_binary(), 1, [None, span, data])
            return bool(pc.match_substring_regex(whole, f"^{cell}(?:[{ends}]{cell})*$")[0].as_py())


def _has_breaks(text: pa.Array) -> bool:
    data = text.buffers()[2].to_pybytes()
    return b"\n" in data or b"\r" in data


def _not_text(path: Path) -> InputError:
    return InputError(
        f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8", or as an Excel workbook.'
    )


def _too_long(path: Path) -> InputError:
    return InputError(
        f"{path.name} cannot be split into rows of up to {BLOCK >> 20} MB. "
        "Check that it is a table, and shorten its longest text."
    )


def _unclosed(path: Path, number: int) -> InputError:
    return InputError(
        f"{path.name}, row {number} has a quote that does not close at the end of its cell. "
        'Close it or delete it. A quote inside a quoted cell is written twice: "".'
    )
