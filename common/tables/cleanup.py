"""Builds a `Table` from the cells that a reader found under the header.

Empty rows and columns are dropped, and the remaining columns are named. A total, a note or a
repeated header among the rows is refused, because it would otherwise be trained on.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import InputError
from ..text import pluralize, sanitize
from .cell_parsing import ColumnParser, is_string_type
from .cell_syntax import is_number, is_word, is_word_except_none, normalize_key
from .header import RawRow
from .table import ColumnNamesError, Table, check_size, no_rows_error

TOTAL_LABELS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}
# These words can also be classes, so they mark a summary row only in a column of numbers.
AVERAGE_LABELS = {"average", "mean", "median"}
NEIGHBOR_ROWS = 30  # The number of rows that a possible note is compared with.


def build_table(
    path: Path,
    cells: pa.Table,
    *,
    header: RawRow | None,
    row_number: Callable[[int], int],
    assume_decimal_point: bool,
    columns: Sequence[str] = (),
    cells_to_parse: pa.Table | None = None,
    may_have_notes: bool = True,
) -> Table:
    """Drop empty rows and columns from a file's cells, name the columns, and return the table.

    Args:
        path: The file that the cells come from.
        cells: The rows under the header, as they should be written out again.
        header: The header row, or None if the file has none.
        row_number: A function from a row's index in `cells` to the number that an editor shows.
        assume_decimal_point: Whether 1.234 is a decimal if no other number shows what it means.
        columns: The column names to use if `header` is None.
        cells_to_parse: The same cells in another form, if that form is to be parsed instead.
        may_have_notes: Whether to look for totals and notes. Files written by a program, such as
            Parquet files, have none.
    """
    has_data = ~_empty_rows(cells)
    if not has_data.any():
        raise no_rows_error(path)
    names = _column_names(path, cells, header, columns)
    check_size(path, int(has_data.sum()), len(names))

    def drop_empty(table: pa.Table) -> pa.Table:
        named = table.select(list(names)).rename_columns(list(names.values()))
        return _select_rows(named, has_data)

    def data_row_number(index: int) -> int:
        return row_number(int(np.flatnonzero(has_data)[index]))

    data = drop_empty(cells)
    if may_have_notes and data.num_columns > 1:
        _refuse_repeated_header(path, data, data_row_number)
        if data.num_rows > 2:
            first, second, second_last, last = np.flatnonzero(has_data)[[0, 1, -2, -1]]
            _refuse_note(path, data, data.num_rows - 1, last - second_last > 1, data_row_number)
            if header is None:
                _refuse_note(path, data, 0, second - first > 1, data_row_number)
    to_parse = data if cells_to_parse is None else drop_empty(cells_to_parse)
    parser = ColumnParser(to_parse, assume_decimal_point)
    return Table(path, data, parse_column=parser.parse, row_number=data_row_number)


def _select_rows(table: pa.Table, mask: NDArray[np.bool_]) -> pa.Table:
    """Return the rows where `mask` is true, without copying if they form a few long ranges."""
    ranges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    if len(ranges) > 20:
        return table.filter(mask)
    return pa.concat_tables(table.slice(start, end - start) for start, end in ranges)


def _is_blank(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return a mask of the cells that are null, empty or only white space."""
    if is_string_type(cells.type):
        blank = pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)).fill_null(True)
    else:
        blank = cells.is_null()
    return np.array(blank.to_numpy(), bool)


def _empty_rows(cells: pa.Table) -> NDArray[np.bool_]:
    """Return a mask of the rows in which every cell is blank."""
    empty = np.ones(cells.num_rows, bool)
    for column in cells.columns:
        if not empty.any():
            break
        # Only rows that are empty so far need a look, and usually none is left after one column.
        empty[empty] = _is_blank(column if empty.all() else column.filter(empty))
    return empty


def _column_names(
    path: Path, cells: pa.Table, header: RawRow | None, columns: Sequence[str]
) -> dict[int, str]:
    """Map the index of each column that has a name or a value to a unique name."""

    def has_values(index: int) -> bool:
        return not _is_blank(cells.column(index)).all()

    if header is None:
        # Drop empty columns at the right and then at the left, until the given names fit.
        start, end = 0, cells.num_columns
        while end > len(columns) and not has_values(end - 1):
            end -= 1
        while end - start > len(columns) and not has_values(start):
            start += 1
        if end - start != len(columns):
            raise ColumnNamesError(
                f"{path.name} has {pluralize(end - start, 'column')}, but --columns gives "
                f"{pluralize(len(columns), 'name')}. Give one name for each column, in order."
            )
        names = {index: name.strip() for index, name in enumerate(columns, start)}
    else:
        names = {
            index: header.cell(index)
            for index in range(cells.num_columns)
            if normalize_key(header.cell(index)) or has_values(index)
        }
    names = {
        index: name if normalize_key(name) else f"column {index + 1}"
        for index, name in names.items()
    }
    first_with_key: dict[str, int] = {}
    for index, name in names.items():
        first = first_with_key.setdefault(normalize_key(name), index)
        if first != index:
            raise InputError(
                f"{path.name}: columns {first + 1} and {index + 1} are both called {name}, "
                "whatever the letter case. Rename or delete one."
            )
    return names


def _rows_as_text(cells: pa.Table) -> list[list[str]]:
    """Convert a few Arrow rows to lists of stripped strings, with "" for a null."""
    rows = zip(*(column.to_pylist() for column in cells.columns), strict=True)
    return [["" if cell is None else str(cell).strip() for cell in row] for row in rows]


def _refuse_repeated_header(path: Path, cells: pa.Table, row_number: Callable[[int], int]) -> None:
    """Raise InputError if a row repeats the header, as happens when files are joined end to end."""
    first_column = cells.column(0)
    if not pa.types.is_string(first_column.type):
        return
    keys = list(map(normalize_key, cells.column_names))
    name = cells.column_names[0]
    candidates = pc.indices_nonzero(pc.is_in(first_column, pa.array([name, f"\ufeff{name}"])))
    for index in candidates[:100].to_pylist():
        [row] = _rows_as_text(cells.slice(index, 1))
        if list(map(normalize_key, row)) == keys:
            raise InputError(
                f"{path.name}, row {row_number(index)} repeats the header. Delete the row."
            )


def _refuse_note(
    path: Path, cells: pa.Table, index: int, is_set_apart: bool, row_number: Callable[[int], int]
) -> None:
    """Raise InputError if the first or last row, given by `index`, looks like a total or a note.

    The row is refused and not dropped, because only the file's owner can be sure that it is no
    data. `is_set_apart` says whether an empty row lies between it and the other rows.
    """
    neighbors = _rows_as_text(cells.slice(max(0, index - NEIGHBOR_ROWS), NEIGHBOR_ROWS + 1))
    row = neighbors.pop(min(index, NEIGHBOR_ROWS))
    # The label is the row's first cell that is not empty.
    column, label = next(((at, text) for at, text in enumerate(row) if text), (0, ""))
    if not is_word_except_none(label):
        return
    same_column = [other[column] for other in neighbors]
    is_among_words = any(map(is_word, same_column))
    after_label = row[column + 1 :]
    if any(after_label):
        key = normalize_key(label).rstrip(":")
        has_total_label = key in TOTAL_LABELS or (key in AVERAGE_LABELS and not is_among_words)
        has_only_numbers = any(map(is_number, after_label)) and not any(map(is_word, after_label))
        is_suspect = has_total_label and has_only_numbers
    else:
        neighbors_are_wider = all(any(other[column + 1 :]) for other in neighbors)
        has_more_words = label.count(" ") > max(text.count(" ") for text in same_column) + 1
        is_suspect = neighbors_are_wider and (is_set_apart or has_more_words or not is_among_words)
    # A label that appears elsewhere in its column is an ordinary value.
    if is_suspect and pc.sum(pc.equal(cells[column], cells[column][index])).as_py() == 1:
        raise InputError(
            f"{path.name}, row {row_number(index)} looks like a total or a note, not data: "
            f"{sanitize(label, 40)}. Delete the row."
        )
