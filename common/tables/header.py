"""Finds the header row and the first data row of a CSV file or a spreadsheet.

People put titles and notes above a table. A row is skipped as a title only if it cannot be data.
If that is unclear, the file is refused with a message, so that no data row is silently lost.

In this module, `rows` always means the file's first non-empty rows, and `index` is a position
in that list.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import InputError
from ..text import format_list, sanitize
from .cell_syntax import is_number, is_word, is_word_except_none, normalize_key
from .table import ColumnNamesError, empty_file_error, no_rows_error

MAX_TITLE_ROWS = 50
PREVIEW_ROWS = 150  # The number of non-empty rows from which the header is found.


@dataclass(frozen=True)
class RawRow:
    """One row of a table file as unparsed text, with the row number that an editor shows."""

    number: int
    cells: Sequence[str]

    @cached_property
    def filled(self) -> list[int]:
        """The indices of the row's cells that are not blank."""
        return [index for index, cell in enumerate(self.cells) if cell.strip()]

    def cell(self, index: int) -> str:
        """Return a cell's text without surrounding spaces, or "" past the end of the row."""
        return self.cells[index].strip() if index < len(self.cells) else ""

    def count_names(self, keys: Collection[str]) -> int:
        """Count how many of the given normalized column names appear among the row's cells."""
        if not keys:
            return 0
        return len({normalize_key(cell) for cell in self.cells}.intersection(keys))

    def __str__(self) -> str:
        return format_list((sanitize(self.cell(index), 30) for index in self.filled), 4)


def split_header(
    path: Path, rows: Sequence[RawRow], columns: Sequence[str], expected: Collection[str]
) -> tuple[RawRow | None, Sequence[RawRow]]:
    """Split a file's first non-empty rows into the header and the data rows, skipping titles.

    `columns` and `expected` are as in `read_table`. The header is None if the file has none and
    `columns` gives the names. At least one data row is returned.
    """
    if not rows:
        raise empty_file_error(path)
    if columns:
        keys = set(map(normalize_key, columns))
        index = _find_header_by_names(rows, keys, min_matches=min(2, len(columns)))
        if index is None:
            return None, _skip_titles_without_header(path, rows, columns)
    else:
        index = _find_required_header(path, rows, expected)
    header = rows[index]
    data = rows[index + 1 :]
    if not data:
        raise no_rows_error(path)
    _refuse_data_above_header(path, titles=rows[:index], header=header, data=data)
    _refuse_units_row(path, data)
    return header, data


def header_score(rows: Sequence[RawRow], keys: Collection[str]) -> tuple[int, bool]:
    """Score how well a sheet's header matches the wanted column names. A higher score is better.

    The score is the number of keys in the header, and then whether the shape of the rows also
    points to that row as the header.
    """
    index = _find_header_by_names(rows, keys, min_matches=1)
    if index is None:
        return 0, False
    return rows[index].count_names(keys), index == _find_header_by_shape(rows)


def _find_required_header(path: Path, rows: Sequence[RawRow], expected: Collection[str]) -> int:
    """Return the header's index, or raise ColumnNamesError if the likeliest row looks like data."""
    index = _find_header_by_names(rows, expected, min_matches=1)
    if index is None:
        index = _find_header_by_shape(rows)
        is_data = _looks_like_data(rows, index)
    else:
        # The expected name may be a value: then all words of the row repeat in their columns.
        is_data = 0 < sum(map(is_word, rows[index].cells)) == len(_repeated_words(rows, index))
    if is_data:
        raise ColumnNamesError(
            f"{path.name} seems to have no header: row {rows[index].number} holds {rows[index]}. "
            "Name its columns with --columns, or add a header."
        )
    return index


def _find_header_by_names(
    rows: Sequence[RawRow], keys: Collection[str], min_matches: int
) -> int | None:
    """Return the index of the row with the most expected column names, or None if unsure."""
    matches = [row.count_names(keys) for row in rows[: MAX_TITLE_ROWS + 1]]
    best = max(matches)
    if best < min_matches:
        return None
    candidates = [index for index, count in enumerate(matches) if count == best]
    by_shape = _find_header_by_shape(rows)
    if by_shape in candidates:  # A title above the header may mention a column's name too.
        return by_shape
    for index in candidates:
        if index < by_shape or best > 1:
            return index
        # Further down, a single name may be an ordinary value, like "spam" under "label". Such a
        # row needs one more sign of being the header.
        is_widest = len(rows[index].filled) > max(len(row.filled) for row in rows[:index])
        starts_block = _follows_empty_row(rows, index) and not _repeated_words(rows, index)
        if _words_above_numbers(rows, index) or starts_block or is_widest:
            return index
    return None


def _find_header_by_shape(rows: Sequence[RawRow]) -> int:
    """Return the index of the likely header, judging only by which cells are filled and how."""
    candidates = range(min(len(rows), MAX_TITLE_ROWS + 1))
    first = next((index for index in candidates if not _is_mostly_empty(rows[index], rows)), 0)
    # In a narrow table, a note such as "Site:, Basel" fills most of its row. The header is then a
    # later row that is fuller or follows an empty row, and has a word above each numeric column.
    is_label = rows[first].cell(0).endswith(":")
    for index in candidates[first + 1 :]:
        row = rows[index]
        is_fuller = len(row.filled) > len(rows[first].filled)
        if is_fuller or (is_label and _follows_empty_row(rows, index)):
            numeric = _numeric_columns(rows[index + 1 :])
            if numeric and all(is_word(row.cell(column)) for column in {*numeric, *row.filled}):
                return index
            break
    return first


def _skip_titles_without_header(
    path: Path, rows: Sequence[RawRow], columns: Sequence[str]
) -> Sequence[RawRow]:
    """Return the data rows of a file in which no header has the names given with --columns.

    Raises ColumnNamesError if the first data row looks like a header with other names.
    """
    index = 0
    while index + 1 < len(rows) and _is_title(rows, index):
        index += 1
    row = rows[index]
    has_a_given_name = (
        row.count_names(set(map(normalize_key, columns))) > 0
        and not _looks_like_data(rows, index)
        and not _repeated_words(rows, index)
    )
    numeric = _numeric_columns(rows[index + 1 :])
    labels_most_numbers = len(_words_above_numbers(rows, index)) > len(numeric) / 2
    if has_a_given_name or (labels_most_numbers and not any(map(is_number, row.cells))):
        raise ColumnNamesError(
            f"{path.name}, row {row.number} looks like a header ({row}), but not with the names of "
            f"--columns ({format_list(columns, 4)}). Make the names agree, or delete the row."
        )
    return rows[index:]


def _refuse_data_above_header(
    path: Path, titles: Sequence[RawRow], header: RawRow, data: Sequence[RawRow]
) -> None:
    """Raise InputError if a row that would be skipped as a title looks like a data row."""
    numeric = _numeric_columns(data)
    for row in titles:
        if (
            len(row.filled) > max(1, len(header.filled) / 2)
            and any(is_number(row.cell(column)) for column in numeric)
            and not any(is_word(row.cell(column)) for column in numeric)
            and not row.cell(0).endswith(":")
        ):
            raise InputError(
                f"{path.name}, row {row.number} looks like data, but the header is below it in row "
                f"{header.number}. Move the header to the top, or delete the row."
            )


def _refuse_units_row(path: Path, data: Sequence[RawRow]) -> None:
    """Raise InputError if the row under the header holds units, or dashes that underline it."""
    row = data[0]
    if len(data) < 3 or any(map(is_number, row.cells)):
        return
    unit_columns = set(_words_above_numbers(data, 0)) - set(_repeated_words(data, 0))
    has_brackets = any(row.cell(column).startswith(("(", "[")) for column in unit_columns)
    dash_means_missing = any(
        other.cell(column) == "-" for other in data[1:] for column in row.filled
    )
    is_underline = not "".join(row.cells).strip("-=: ") and not dash_means_missing
    if is_underline or len(unit_columns) > 1 or has_brackets:
        raise InputError(
            f"{path.name}, row {row.number} looks like units or a second header, not data: "
            f"{row}. Delete the row."
        )


def _looks_like_data(rows: Sequence[RawRow], index: int) -> bool:
    """Return whether a row is more like data than like a header.

    Column names are seldom numbers, and seldom appear again in their own column.
    """
    cells = rows[index].cells
    numbers = sum(map(is_number, cells))
    labels = len(_words_above_numbers(rows, index))
    if numbers or labels:
        return numbers > labels
    return 2 * len(_repeated_words(rows, index)) >= sum(map(is_word, cells))


def _is_title(rows: Sequence[RawRow], index: int) -> bool:
    """Return whether a row is a title, in a file that has no header.

    A title has only a few words, which stand above numbers or are followed by an empty row.
    """
    row = rows[index]
    if not _is_mostly_empty(row, rows):
        return False
    if not all(is_word(row.cell(column)) for column in row.filled):
        return False
    is_set_apart = _follows_empty_row(rows, index + 1) and len(row.cells) < len(rows[-1].cells)
    return is_set_apart or row.filled[0] in _words_above_numbers(rows, index)


def _is_mostly_empty(row: RawRow, rows: Sequence[RawRow]) -> bool:
    """Return whether a row is blank in at least half of the table's columns, including the last."""
    sample = (*rows[:: len(rows) // 8 + 1], rows[-1])
    table_columns = max((other.filled for other in sample), key=len)
    return len(row.filled) <= len(table_columns) / 2 and not row.cell(table_columns[-1])


def _follows_empty_row(rows: Sequence[RawRow], index: int) -> bool:
    """Return whether the file has an empty row directly above `rows[index]`."""
    return rows[index].number > rows[index - 1].number + 1


def _numeric_columns(rows: Sequence[RawRow]) -> list[int]:
    """Return the columns that have more numbers than words in the first 30 of these rows."""
    rows = rows[:30]
    return [
        column
        for column in range(max((len(row.cells) for row in rows), default=0))
        if sum(is_number(row.cell(column)) for row in rows)
        > sum(is_word(row.cell(column)) for row in rows)
    ]


def _words_above_numbers(rows: Sequence[RawRow], index: int) -> list[int]:
    """Return the columns in which `rows[index]` has a word and the rows below have numbers."""
    numeric = _numeric_columns(rows[index + 1 :])
    return [column for column in numeric if is_word_except_none(rows[index].cell(column))]


def _repeated_words(rows: Sequence[RawRow], index: int) -> list[int]:
    """Return the columns in which the word in `rows[index]` appears again further down.

    Exact copies of the row are ignored, because they may be a repeated header.
    """
    row = rows[index]
    below = [other for other in rows[index + 1 :] if other.cells != row.cells]
    keys = {
        column: normalize_key(row.cell(column))
        for column in row.filled
        if is_word(row.cell(column))
    }
    return [
        column
        for column, key in keys.items()
        if any(normalize_key(other.cell(column)) == key for other in below)
    ]
