"""Reads CSV, TSV and other text files whose cells are divided by a separator.

Python's `csv` module splits the first rows, from which the separator and the header are found.
Arrow then parses the remaining rows as text. No library's sniffer is used, because in a file with
uneven rows they silently skip rows of data.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ..errors import InputError
from ..text import pluralize, sanitize
from .cell_parsing import buffer_bytes
from .cell_syntax import is_number, is_word, normalize_key
from .cleanup import build_table
from .header import MAX_TITLE_ROWS, PREVIEW_ROWS, RawRow, split_header
from .table import MAX_CELLS, MAX_ROWS, Table, check_size

# If two separators fit equally well, the earlier wins. Commas are last, as numbers contain them.
SEPARATORS = "\t;|,"
NO_SEPARATOR = "\x1f"  # Text files lack this character, so splitting at it gives one column.
# Excel accepts a first line such as "sep=;" that declares the separator.
SEPARATOR_DECLARATION = re.compile(r'"?sep=([\t -~])"?[,;\s]*', re.IGNORECASE)
BLOCK_BYTES = 4 << 20  # Arrow parses this much at a time, so no row can be longer.


def read_csv(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    """Read a UTF-8 text file as a table. `columns` and `expected` are as in `read_table`."""
    try:
        separator, rows = _read_preview(path, columns, expected)
        header, data = split_header(path, rows, columns, expected)
        width, named_width = _row_widths(header, data)
        body = _CsvBody(path, separator, first_line=data[0].number, width=width)
        cells = body.read_cells()
        unnamed_columns = cells.columns[named_width:]
        if any(pc.any(pc.match_substring_regex(each, r"\S")).as_py() for each in unnamed_columns):
            body.refuse_uneven_row(named_width)
    except UnicodeDecodeError:
        raise _not_utf8_error(path) from None
    return build_table(
        path,
        cells,
        header=header,
        columns=columns,
        row_number=body.row_number,
        assume_decimal_point=separator in {",", " ", NO_SEPARATOR},
    )


def _read_preview(
    path: Path, columns: Sequence[str], expected: Collection[str]
) -> tuple[str, list[RawRow]]:
    """Return a text file's separator and its first non-empty rows."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = file.readlines(BLOCK_BYTES // 2)
    # UTF-16 without a byte-order mark decodes as UTF-8, with a zero beside each letter.
    if lines and lines[0].count("\0") > len(lines[0]) / 4:
        raise _not_utf8_error(path)
    if lines and (declared := SEPARATOR_DECLARATION.fullmatch(lines[0])):
        separator = declared[1]
        rows = _split_preview(path, lines, separator, first_line=2)
    else:
        keys = {*expected, *map(normalize_key, columns)}
        separator, rows = _detect_separator(path, lines, keys, given_width=len(columns))
    check_size(path, 0, max((len(row.filled) for row in rows), default=0))
    # A title with an unclosed quote swallows the header. Strict parsing reports that quote.
    if any(map(_has_line_break, rows[: MAX_TITLE_ROWS + 1])):
        _check_quotes_close(path, separator, first_line=rows[0].number, limit=MAX_TITLE_ROWS + 1)
    return separator, rows


class _SeparatorScore(NamedTuple):
    """How well a separator fits a file. Scores are compared field by field, and higher wins."""

    names_found: int  # The most expected column names that one row has.
    even_rows: int  # The rows of the most common width, minus the other rows after the titles.
    has_given_width: bool  # Whether that width is the number of names in --columns.
    numbers_per_column: float  # The cells of the last five rows that are numbers, per column.


def _score_separator(
    rows: Sequence[RawRow], keys: Collection[str], given_width: int
) -> _SeparatorScore:
    """Score a separator by the rows that it splits the start of a file into."""
    width = _most_common_width(rows)
    is_even = [len(row.cells) == width for row in rows]
    after_titles = is_even[is_even.index(True) :]
    return _SeparatorScore(
        names_found=max(row.count_names(keys) for row in rows[: MAX_TITLE_ROWS + 1]),
        even_rows=after_titles.count(True) - after_titles.count(False),
        has_given_width=width == given_width,
        numbers_per_column=sum(is_number(cell) for row in rows[-5:] for cell in row.cells) / width,
    )


def _detect_separator(
    path: Path, lines: Sequence[str], keys: Collection[str], given_width: int
) -> tuple[str, list[RawRow]]:
    """Return the separator that fits a file's first lines best, and the rows that it gives."""
    previews = {
        separator: _split_preview(path, lines, separator)
        for separator in (*SEPARATORS, " ", NO_SEPARATOR)
    }
    candidates = [
        separator
        for separator in SEPARATORS
        if (rows := previews[separator])
        and (_most_common_width(rows) > 1 or rows[0].count_names(keys) > 1)
    ]
    if not candidates and _is_space_separated(path, previews[" "]):
        candidates = [" "]
    unsplit = previews[NO_SEPARATOR]
    if not candidates:
        return NO_SEPARATOR, unsplit

    scores = {each: _score_separator(previews[each], keys, given_width) for each in candidates}
    best = max(scores, key=scores.__getitem__)
    # A file with one column can still contain separators: in its name, or as in the number 1,5.
    is_one_numeric_column = unsplit[0].count_names(keys) > 0 and not any(
        is_word(row.cell(0)) for row in unsplit[1:]
    )
    names_if_unsplit = max(row.count_names(keys) for row in unsplit[: MAX_TITLE_ROWS + 1])
    if is_one_numeric_column or names_if_unsplit > scores[best].names_found:
        return NO_SEPARATOR, unsplit
    return best, previews[best]


def _is_space_separated(path: Path, rows: Sequence[RawRow]) -> bool:
    """Return whether single spaces separate a file's cells, given its rows split at spaces.

    Words contain spaces too, so over a third of the rows must have two numbers or more. A file
    whose columns are aligned with several spaces is refused.
    """
    rows_with_numbers = sum(sum(map(is_number, row.cells)) > 1 for row in rows)
    if rows_with_numbers <= len(rows) / 3:
        return False
    if any("" in row.cells[:-1] for row in rows[-10:]):
        raise InputError(
            f"{path.name} lines its columns up with spaces, so an empty cell would shift its "
            "row. Save it with commas or tabs between the cells."
        )
    return True


def _row_widths(header: RawRow | None, data: Sequence[RawRow]) -> tuple[int, int]:
    """Return the number of cells that each data row must have, and the number of header cells.

    The two differ if a separator ends every data row, or only the header. That adds no column.
    """
    width = _most_common_width(data)
    if header is None:
        return width, width
    named_width = len(header.cells)
    lacks_named_columns = width <= header.filled[-1]
    has_unnamed_values = any(row.filled[-1] >= named_width for row in data)
    if lacks_named_columns or has_unnamed_values:
        width = named_width  # The rows that do not match the header will be reported.
    return width, named_width


def _most_common_width(rows: Sequence[RawRow]) -> int:
    """Return the most common number of cells in a row. A tie goes to the larger number."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _has_line_break(row: RawRow) -> bool:
    """Return whether any cell of a row spans several lines."""
    return any("\n" in cell or "\r" in cell for cell in row.cells)


def _split_lines(
    path: Path, lines: Iterable[str], separator: str, first_line: int, strict: bool
) -> Iterator[RawRow]:
    """Split lines into rows with Python's `csv` module, starting at line number `first_line`.

    Each row gets the number of the line where it starts. With `strict`, a quote that does not
    close at the end of its cell raises InputError.
    """
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK_BYTES))
    reader = csv.reader(islice(lines, first_line - 1, None), delimiter=separator, strict=strict)
    number = first_line
    try:
        for cells in reader:
            yield RawRow(number, cells)
            number = first_line + reader.line_num
    except csv.Error:
        raise (_unclosed_quote_error(path, number) if strict else _long_row_error(path)) from None


def _split_file(path: Path, separator: str, first_line: int, strict: bool) -> Iterator[RawRow]:
    """Yield a file's rows with their line numbers. This is far slower than Arrow's parser."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from _split_lines(path, file, separator, first_line, strict)


def _split_preview(
    path: Path, lines: Sequence[str], separator: str, first_line: int = 1
) -> list[RawRow]:
    """Split the start of a file at a separator, and return the first non-empty rows."""
    rows = _split_lines(path, lines, separator, first_line, strict=False)
    non_empty = islice((row for row in rows if "".join(row.cells).strip()), PREVIEW_ROWS)
    return [RawRow(row.number, list(map(_unquote, row.cells))) for row in non_empty]


def _unquote(cell: str) -> str:
    """Remove quotes that a CSV parser leaves because a space precedes them, as in `a, "b"`."""
    quoted = re.fullmatch(' +"([^"]*)" *', cell)
    return quoted[1] if quoted else cell


def _check_quotes_close(
    path: Path, separator: str, first_line: int, limit: int | None = None
) -> None:
    """Parse up to `limit` rows strictly, which raises InputError at the first misplaced quote."""
    for _ in islice(_split_file(path, separator, first_line, strict=True), limit):
        pass


@dataclass(frozen=True)
class _CsvBody:
    """The data rows of a CSV file, which start at line `first_line` and have `width` cells each."""

    path: Path
    separator: str
    first_line: int
    width: int

    def read_cells(self) -> pa.Table:
        """Parse all data rows as text, or raise an InputError that names the first bad row."""
        with self.path.open(encoding="utf-8", newline="") as file:
            offset = sum(len(line.encode()) for line in islice(file, self.first_line - 1))
        lines = 0
        has_quotes = False
        for block in self._blocks(offset):
            lines += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            has_quotes = has_quotes or b'"' in block
            if lines > min(MAX_ROWS, MAX_CELLS / self.width):
                self._check_row_count(offset)
                has_quotes = True  # The rest of the file may have some. It is safe to assume so.
                break
        try:
            cells = self._parse(offset, has_quotes)
        except pa.ArrowInvalid:
            # Empty rows may have any number of cells. Skipping them is slower, so it comes second.
            try:
                cells = self._parse(offset, has_quotes, on_uneven_row=self._skip_if_empty)
            except pa.ArrowInvalid:
                self.refuse_uneven_row(self.width)
        if has_quotes:
            self._refuse_stray_quotes(cells)
        return cells

    def row_number(self, index: int) -> int:
        """Return the line of the CSV file on which the data row with this index starts."""
        rows = _split_file(self.path, self.separator, self.first_line, strict=False)
        parsed = (row for row in rows if len(row.cells) == self.width)
        return next(islice(parsed, index, None)).number

    def refuse_uneven_row(self, named_width: int) -> NoReturn:
        """Raise InputError for the first row of the wrong width, or with a value beyond the header.

        `named_width` is the number of columns that may hold values.
        """
        for row in _split_file(self.path, self.separator, self.first_line, strict=True):
            if len(row.cells) == self.width:
                unexpected, table_width = row.cells[named_width:], named_width
            else:
                unexpected, table_width = row.cells, self.width
            if "".join(unexpected).strip():
                raise InputError(
                    f"{self.path.name}, row {row.number} has {pluralize(len(row.cells), 'cell')} "
                    f"where the table has {table_width:,}: "
                    f"{sanitize(self.separator.join(row.cells), 40)}. Delete it if it is a note. "
                    "Else add the cells that it lacks, or put quotes around a cell that holds the "
                    "separator."
                )
        raise _long_row_error(self.path)  # This is the only other reason for Arrow to fail.

    def _blocks(self, offset: int) -> Iterator[bytes]:
        """Yield the file's bytes from `offset` on, one megabyte at a time."""
        with self.path.open("rb") as file:
            file.seek(offset)
            while block := file.read(1 << 20):
                yield block

    def _check_row_count(self, offset: int) -> None:
        """Refuse a file with too many rows or cells before parsing it uses up the memory.

        Empty rows and line breaks inside quotes do not count.
        """
        rows = 0
        quotes_seen = 0
        for block in self._blocks(offset):
            data = np.frombuffer(block, np.uint8)
            line_ends = np.flatnonzero(data == ord("\n"))
            quotes = np.flatnonzero(data == ord('"'))
            row_ends = line_ends[(quotes_seen + np.searchsorted(quotes, line_ends)) % 2 == 0]
            quotes_seen += len(quotes)
            lengths = np.diff(row_ends) - (data[row_ends[1:] - 1] == ord("\r"))
            rows += int(np.count_nonzero(lengths > self.width))  # Shorter rows are only separators.
            check_size(self.path, rows, self.width - 1)  # The last column may be empty.

    def _parse(
        self,
        offset: int,
        has_quotes: bool,
        on_uneven_row: Callable[[pyarrow.csv.InvalidRow], str] | None = None,
    ) -> pa.Table:
        """Parse the file from byte `offset` on with Arrow, keeping every cell as a string."""
        names = list(map(str, range(self.width)))
        # An Arrow thread that calls back into Python can outlive the interpreter, and crash it.
        use_threads = on_uneven_row is None
        with pa.OSFile(bytes(self.path)) as file:
            file.seek(offset)
            return pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=BLOCK_BYTES, use_threads=use_threads
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    newlines_in_values=has_quotes,
                    invalid_row_handler=on_uneven_row,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )

    def _skip_if_empty(self, row: pyarrow.csv.InvalidRow) -> str:
        """Tell Arrow to skip a row of the wrong width if it is empty, and to fail if it is not."""
        cells = row.text.split(self.separator)
        return "skip" if all(cell.strip() in {"", '""'} for cell in cells) else "error"

    def _refuse_stray_quotes(self, cells: pa.Table) -> None:
        """Raise InputError if a stray quote has pulled later rows into one cell.

        Arrow accepts such a cell, so the rows inside it would be lost silently.
        """
        multiline_columns = [
            (position, column)
            for position, column in enumerate(cells.columns)
            if any(b"\n" in data or b"\r" in data for data in map(buffer_bytes, column.chunks))
        ]
        if not multiline_columns:
            return
        _check_quotes_close(self.path, self.separator, self.first_line)
        if self.width < 2 or self.separator == " ":
            return
        # Two stray quotes in one column make a valid cell, whose lines are rows of the table.
        for position, column in multiline_columns:
            has_rows = pc.and_(
                pc.match_substring_regex(column, "[\r\n]"),
                pc.match_substring(column, self.separator),
            )
            for index in np.flatnonzero(np.asarray(has_rows)).tolist():
                if self._holds_rows(cells, position, column[index].as_py()):
                    raise _unclosed_quote_error(self.path, self.row_number(index))

    def _holds_rows(self, cells: pa.Table, position: int, text: str) -> bool:
        """Return whether a multi-line cell seems to contain whole rows, because of a stray quote.

        The cell is in the column at `position`.
        """
        if self.separator != "\t" and f"{self.separator} " in text:
            return False  # Prose has a space after a comma or a semicolon.
        padded = self.separator * position + text + self.separator * (self.width - 1 - position)
        rows = [line.split(self.separator) for line in re.split("[\r\n]+", padded)]
        if any(len(row) != self.width for row in rows):
            return False
        if self.width > 2:
            return True
        # With two columns, one separator in a line may be chance, so more evidence is needed.
        other = 1 - position
        swallowed = [row[other] for row in (rows[1:] if position else rows[:-1])]
        if not all(cell.strip() for cell in (*swallowed, *(row[position] for row in rows))):
            return False
        is_known_value = pc.any(pc.equal(cells[other], swallowed[0])).as_py()
        return self.separator == "\t" or len(rows) > 2 or is_known_value or is_number(swallowed[0])


def _not_utf8_error(path: Path) -> InputError:
    """Return the error for a text file that is not encoded as UTF-8."""
    return InputError(
        f'{path.name} is not UTF-8 text. Save it as "CSV UTF-8", or as an Excel workbook.'
    )


def _long_row_error(path: Path) -> InputError:
    """Return the error for a file with a row that is too long to parse."""
    return InputError(
        f"{path.name} cannot be split into rows of up to {BLOCK_BYTES >> 20} MB. "
        "Check that it is a table, and shorten its longest text."
    )


def _unclosed_quote_error(path: Path, row_number: int) -> InputError:
    """Return the error for a quote that opens a cell and does not close it."""
    return InputError(
        f"{path.name}, row {row_number} has a quote that does not close at the end of its cell. "
        'Close it or delete it. A quote inside a quoted cell is written twice: "".'
    )
