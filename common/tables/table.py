"""A table as the rest of the program sees it, whatever kind of file it came from."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError

if TYPE_CHECKING:
    import pyarrow

MAX_ROWS = 10_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 200_000_000  # A table is held in memory, at about 10 bytes a cell.
MAX_SHEET_CELLS = 60_000_000  # A workbook takes about ten times as much while it is read.
MAX_MAGNITUDE = 1e30

INVISIBLE = "\x00\u00ad\u200b\u200e\u200f\u2060\ufeff"
_UNSEEN = dict.fromkeys(map(ord, INVISIBLE))


def fold(text: str) -> str:
    """The key of a column's name or of a word: the same however it was typed."""
    text = unicodedata.normalize("NFKC", text.translate(_UNSEEN))
    return " ".join(unicodedata.normalize("NFKC", text.casefold()).split())


def check_size(path: Path, rows: int, columns: int, most_cells: int = MAX_CELLS) -> None:
    for found, most, noun, cure in (
        (columns, MAX_COLUMNS, "columns", "Leave out those that the model does not need"),
        (rows, MAX_ROWS, "rows", "Keep a sample of them"),
        (rows * columns, most_cells, "cells", "Keep fewer rows or fewer columns"),
    ):
        if found > most:
            raise InputError(f"{path.name} has more than {most:,} {noun}, the limit. {cure}.")


class ColumnNamesError(InputError):
    """A table has no header, or its columns do not match the names given with --columns."""


class BadCell(Exception):
    """A cell cannot be read. The table adds its place to the message."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


@dataclass(frozen=True)
class Column:
    """Each cell is a number, a word or missing."""

    numbers: NDArray[np.float64]  # NaN where the cell is missing or a word; never infinite or -0.0
    codes: NDArray[np.int32]  # an index into `words`; -1 where the cell is missing or a number
    words: Sequence[str]  # one for each fold, in its most common spelling; sorted by fold


class Table:
    """The data rows of one file. A column is converted when it is asked for."""

    def __init__(
        self,
        path: Path,
        cells: "pyarrow.Table",
        convert: Callable[[int], Column],
        shown_row: Callable[[int], int],
    ) -> None:
        """`convert` takes a column's index, and `shown_row` that of a data row."""
        self.path = path
        self.names: dict[str, str] = {fold(name): name for name in cells.column_names}
        self._cells, self._convert, self._shown_row = cells, convert, shown_row
        self._kept: dict[str, Column] = {}

    def __len__(self) -> int:
        return int(self._cells.num_rows)

    def column(self, key: str, *, keep: bool = False) -> Column:
        """With `keep`, it is kept for the next call."""
        place = self._cells.column_names.index(self.names[key])
        try:
            column = self._kept.pop(key, None) or self._convert(place)
        except BadCell as bad:
            raise InputError(f"{self.place(bad.row, key)}: {bad}") from None
        self._kept |= {key: column} if keep else {}
        return column

    def place(self, row: int, key: str) -> str:
        """Where a user finds a cell. It may read the file again, so it is for errors only."""
        return f"{self.path.name}, row {self._shown_row(int(row))}, column {self.names[key]}"

    def cells(self) -> "pyarrow.Table":
        """The data rows as the file has them."""
        return self._cells
