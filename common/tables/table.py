"""The in-memory form of a table, which is the same for every file format, and its size limits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..leave_reasons import LeaveReason
from ..text import did_you_mean, format_list, sanitize
from .cell_syntax import CellRule, normalize_key, number_to_text

if TYPE_CHECKING:
    import pyarrow

MAX_ROWS = 10_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 200_000_000  # A table is held in memory, at about 10 bytes a cell.
MAX_SHEET_CELLS = 60_000_000  # Reading a workbook takes about ten times as much for each cell.
MAX_MAGNITUDE = 1e30


class ColumnNamesError(InputError):
    """A table has no header, or its columns do not match the names given with --columns."""


class CellError(Exception):
    """A cell cannot be parsed. `Table.column` adds the file, row and column to the message."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


@dataclass(frozen=True)
class Column:
    """A parsed column of a table, in which each cell is a number, a word or missing.

    Attributes:
        numbers: Each cell's number, or NaN if the cell is a word or missing. No number is
            infinite or -0.0.
        codes: Each cell's index into `words`, or -1 if the cell is a number or missing.
        words: The distinct words, sorted by `normalize_key`. Words with the same key appear once,
            in their most common spelling.
        grouped_number_row: The first row with a number such as 1,234 whose mark separates
            thousands only because of the file's other numbers, or None.
        none_row: The first row in which "none" is a missing value only because the column has no
            other word, or None.
    """

    numbers: NDArray[np.float64]
    codes: NDArray[np.int32]
    words: Sequence[str]
    grouped_number_row: int | None = None
    none_row: int | None = None


class Table:
    """The data rows of one table file. Each column is parsed only when it is requested.

    A bad cell is therefore an error only in a column that is used. `names` maps each column's
    key, as `normalize_key` returns it, to the name that the file gives the column. `rules` maps
    a key to the rule by which the run's settings have that column read.

    Args:
        path: The file that the table was read from.
        cells: The unparsed data rows, with the names of the columns.
        parse_column: A function that parses the column with a given index, by a given rule.
        row_number: A function from a data row's index to the row number that an editor shows.
    """

    def __init__(
        self,
        path: Path,
        cells: "pyarrow.Table",
        parse_column: Callable[[int, CellRule], Column],
        row_number: Callable[[int], int],
    ) -> None:
        self.path = path
        self.names: dict[str, str] = {normalize_key(name): name for name in cells.column_names}
        self.rules: Mapping[str, CellRule] = {}
        self._cells = cells
        self._parse_column = parse_column
        self._row_number = row_number
        self._cache: dict[tuple[str, CellRule], Column] = {}

    def __len__(self) -> int:
        return int(self._cells.num_rows)

    def column(self, key: str, *, cache: bool = False, rule: CellRule | None = None) -> Column:
        """Parse and return the column with this normalized name.

        With `cache`, the result is kept for the next call. A `rule` replaces the column's settings
        for parsing cells in `rules`.
        """
        rule = rule or self.rules.get(key, CellRule())
        index = self._cells.column_names.index(self.names[key])
        try:
            column = self._cache.pop((key, rule), None) or self._parse_column(index, rule)
        except CellError as error:
            raise InputError(f"{self.locate(error.row, key)}: {error}") from None
        if cache:
            self._cache[key, rule] = column
        return column

    def locate(self, row: int, key: str) -> str:
        """Return a cell's file name, row number and column name, for an error message.

        Finding the row number may read the whole file again.
        """
        return f"{self.path.name}, row {self._row_number(int(row))}, column {self.names[key]}"

    def cells(self) -> "pyarrow.Table":
        """Return the data rows unparsed, as the file has them."""
        return self._cells


def require_column(table: Table, name: str, advice: str = "") -> str:
    """Return a column's normalized name, or raise InputError if the table lacks the column.

    The error's message ends with `advice`.
    """
    key = normalize_key(name)
    if key not in table.names:
        names = [sanitize(each, 60) for each in table.names.values()]
        hint = did_you_mean(name, names) or f" It has {format_list(names, 20)}."
        raise InputError(
            f"{table.path} has no column {sanitize(name)}.{hint} {advice}".strip(),
            leave_reason=LeaveReason.MISSING_COLUMN,
        )
    return key


def require_numbers(table: Table, key: str, column: Column, advice: str) -> None:
    """Raise an InputError that names the first word in a column, if the column has any word."""
    word_rows = np.flatnonzero(column.codes >= 0)
    if len(word_rows):
        row = int(word_rows[0])
        word = sanitize(column.words[column.codes[row]], 60)
        raise InputError(f"{table.locate(row, key)}: {word!r} is no number. {advice}")


def is_present(column: Column) -> NDArray[np.bool_]:
    """Return a mask of the column's cells that are not missing."""
    return ~np.isnan(column.numbers) | (column.codes >= 0)


def missing_markers(table: Table, key: str) -> list[str]:
    """Return the texts, such as NA, that a column of words has for missing values by default."""
    column = table.column(key, cache=True)
    if not column.words:
        return []
    cells = table.cells()[table.names[key]].filter(~is_present(column)).to_pylist()
    named = set(map(normalize_key, table.rules.get(key, CellRule()).missing))
    texts = {str(cell or "").strip() for cell in set(cells)}
    return sorted(text for text in texts if normalize_key(text) not in {"", *named})


def as_categories(column: Column) -> tuple[list[str], NDArray[np.int64]]:
    """Turn each distinct value of a column, whether a word or a number, into a category.

    Returns:
        The names of the categories, and each row's index into them, or -1 if it is missing.
    """
    has_number = ~np.isnan(column.numbers)
    numbers, number_codes = np.unique(column.numbers[has_number], return_inverse=True)
    codes = column.codes.astype(np.int64)
    codes[has_number] = number_codes + len(column.words)
    return [*column.words, *map(number_to_text, numbers.tolist())], codes


def check_size(path: Path, rows: int, columns: int, max_cells: int = MAX_CELLS) -> None:
    """Raise InputError if a table has more columns, rows or cells than the limits allow."""
    for size, limit, noun, advice in (
        (columns, MAX_COLUMNS, "columns", "Leave out those that the model does not need"),
        (rows, MAX_ROWS, "rows", "Keep a sample of them"),
        (rows * columns, max_cells, "cells", "Keep fewer rows or fewer columns"),
    ):
        if size > limit:
            raise InputError(f"{path.name} has more than {limit:,} {noun}, the limit. {advice}.")


def empty_file_error(path: Path) -> InputError:
    """Return the error for a table file that holds nothing at all."""
    return InputError(f"{path.name} is empty. It needs a header and rows of data.")


def no_rows_error(path: Path) -> InputError:
    """Return the error for a table file that has a header but no data."""
    return InputError(f"{path.name} has no rows of data. Add them under the header.")
