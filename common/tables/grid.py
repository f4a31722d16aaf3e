"""From the cells under a header to a table: what is empty is left out, and the rest is named."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..errors import InputError
from ..text import count, plain
from .header import Row
from .spelling import is_number, is_word
from .table import ColumnNamesError, Table, check_size, fold
from .values import Values

TOTALS = {"total", "totals", "grand total", "sum", "summe", "gesamt"}
MEANS = {"average", "mean", "median"}  # They may be classes too, so only among numbers.


def make_table(
    path: Path,
    cells: pa.Table,
    header: Row | None,
    columns: Sequence[str],
    shown_row: Callable[[int], int],
    point_is_usual: bool,
    values: pa.Table | None = None,
    is_typed: bool = False,
) -> Table:
    """`values` are the cells to convert, where they differ from those to write out again.

    A file that `is_typed` was written by a program, and has no notes among its rows.
    """
    filled = ~_empty_rows(cells)
    if not filled.any():
        raise no_rows(path)
    names = _names(path, cells, header, columns)
    check_size(path, int(filled.sum()), len(names))

    def tidy(table: pa.Table) -> pa.Table:
        table = table.select(list(names)).rename_columns(list(names.values()))
        return table if filled.all() else _keep(table, filled)

    def shown(row: int) -> int:
        return shown_row(int(np.flatnonzero(filled)[row]))

    cells = tidy(cells)
    if not is_typed and cells.num_columns > 1:
        _check_second_header(path, cells, shown)
        ends = np.flatnonzero(filled)[[0, 1, -2, -1]] if cells.num_rows > 2 else None
        if ends is not None:
            _check_note(path, cells, cells.num_rows - 1, ends[3] - ends[2] > 1, shown)
        if ends is not None and header is None:
            _check_note(path, cells, 0, ends[1] - ends[0] > 1, shown)
    converter = Values(cells if values is None else tidy(values), point_is_usual)
    return Table(path, cells, converter.column, shown)


def no_rows(path: Path) -> InputError:
    return InputError(f"{path.name} has no rows of data. Add them under the header.")


def _keep(table: pa.Table, rows: NDArray[np.bool_]) -> pa.Table:
    """A few long stretches of rows need no copy."""
    edges = np.flatnonzero(np.diff(rows, prepend=False, append=False)).reshape(-1, 2)
    if len(edges) > 20:
        return table.filter(rows)
    return pa.concat_tables(table.slice(start, end - start) for start, end in edges)


def _blank(cells: pa.ChunkedArray) -> NDArray[np.bool_]:
    if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
        blank = pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)).fill_null(True)
    else:
        blank = cells.is_null()
    return np.array(blank.to_numpy(), bool)


def _empty_rows(cells: pa.Table) -> NDArray[np.bool_]:
    empty = np.ones(cells.num_rows, bool)
    for column in cells.columns:
        if not empty.any():
            break
        empty[empty] = _blank(column if empty.all() else column.filter(empty))
    return empty


def _names(
    path: Path, cells: pa.Table, header: Row | None, columns: Sequence[str]
) -> dict[int, str]:
    """The name of each column that has a name or a value, by its index."""
    width = cells.num_columns

    def used(index: int) -> bool:
        return not _blank(cells.column(index)).all()

    if header is None:
        first, end = 0, width
        while end > len(columns) and not used(end - 1):
            end -= 1
        while end - first > len(columns) and not used(first):
            first += 1
        if end - first != len(columns):
            raise ColumnNamesError(
                f"{path.name} has {count(end - first, 'column')}, but --columns gives "
                f"{count(len(columns), 'name')}. Give one name for each column, in order."
            )
        names = dict(enumerate((name.strip() for name in columns), first))
    else:
        names = {i: header.cell(i) for i in range(width) if fold(header.cell(i)) or used(i)}
    names = {i: name if fold(name) else f"column {i + 1}" for i, name in names.items()}
    seen: dict[str, int] = {}
    for index, name in names.items():
        if (other := seen.setdefault(fold(name), index)) != index:
            raise InputError(
                f"{path.name}: columns {other + 1} and {index + 1} are both called {name}, "
                "whatever the letter case. Rename or delete one."
            )
    return names


def _texts(cells: pa.Table) -> list[list[str]]:
    rows = zip(*(column.to_pylist() for column in cells.columns), strict=True)
    return [["" if cell is None else str(cell).strip() for cell in row] for row in rows]


def _check_second_header(path: Path, cells: pa.Table, shown: Callable[[int], int]) -> None:
    """Files that were joined end to end keep their headers."""
    first, name = cells.column(0), cells.column_names[0]
    if not pa.types.is_string(first.type):
        return
    keys = list(map(fold, cells.column_names))
    found = pc.indices_nonzero(pc.is_in(first, pa.array([name, f"\ufeff{name}"])))
    for row in found[:100].to_pylist():
        if list(map(fold, _texts(cells.slice(row, 1))[0])) == keys:
            raise InputError(f"{path.name}, row {shown(row)} repeats the header. Delete the row.")


def _check_note(
    path: Path, cells: pa.Table, index: int, is_apart: bool, shown: Callable[[int], int]
) -> None:
    """A total or a note at the table's edge would be trained on. Only its owner may drop it."""
    near = _texts(cells.slice(max(0, index - 30), 31))
    row = near.pop(min(index, 30))
    column, text = next(((i, text) for i, text in enumerate(row) if text), (0, ""))
    if not is_word(text) or fold(text) == "none":
        return
    others, rest = [other[column] for other in near], row[column + 1 :]
    among_words = any(map(is_word, others))
    key = fold(text).rstrip(":")
    if any(rest):
        is_total = key in TOTALS or (key in MEANS and not among_words)
        is_odd = is_total and any(map(is_number, rest)) and not any(map(is_word, rest))
    else:
        is_longer = text.count(" ") > max(other.count(" ") for other in others) + 1
        is_odd = all(any(other[column + 1 :]) for other in near) and (
            is_apart or is_longer or not among_words
        )
    if is_odd and pc.sum(pc.equal(cells[column], cells[column][index])).as_py() == 1:
        raise InputError(
            f"{path.name}, row {shown(index)} looks like a total or a note, not data: "
            f"{plain(text, 40)}. Delete the row."
        )
