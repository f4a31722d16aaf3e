"""Finding where a table starts among the first rows of a file, and what its columns are called.

A row is passed over as a title only if it cannot be data. Where that is in doubt, it is an error.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..errors import InputError
from ..text import listed, plain
from .spelling import is_number, is_word
from .table import ColumnNamesError, fold

MAX_TITLE_ROWS = 50
FIRST_ROWS = 150  # how many rows that are not empty decide the layout


@dataclass(frozen=True)
class Row:
    number: int  # as an editor or a spreadsheet shows it
    cells: Sequence[str]

    @cached_property
    def filled(self) -> list[int]:
        return [index for index, cell in enumerate(self.cells) if cell.strip()]

    def cell(self, index: int) -> str:
        return self.cells[index].strip() if index < len(self.cells) else ""

    def hits(self, keys: Collection[str]) -> int:
        return sum(key in keys for key in set(map(fold, self.cells))) if keys else 0

    def __str__(self) -> str:
        return listed((plain(self.cell(index), 30) for index in self.filled), 4)


@dataclass(frozen=True)
class Start:
    header: Row | None
    first: int  # the index of the first data row


def find_start(
    file: str, rows: Sequence[Row], columns: Sequence[str], expected: Collection[str]
) -> Start:
    """`rows` are the first that are not empty."""
    if not rows:
        raise InputError(f"{file} is empty. It needs a header and rows of data.")
    if columns:
        index = _named(rows, set(map(fold, columns)), least=min(2, len(columns)))
        if index is None:
            return Start(None, _first_data(file, rows, columns))
    else:
        named = _named(rows, expected, least=1)
        index = _by_shape(rows) if named is None else named
        if _is_data(rows, index, named is not None):
            raise ColumnNamesError(
                f"{file} seems to have no header: row {rows[index].number} holds {rows[index]}. "
                "Name its columns with --columns, or add a header."
            )
    _check_titles(file, rows, index)
    _check_units(file, rows[index + 1 :])
    return Start(rows[index], index + 1)


def likeness(rows: Sequence[Row], keys: Collection[str]) -> tuple[int, bool]:
    """How many of these names the header has, and whether it is where a header is likely."""
    index = _named(rows, keys, least=1)
    return (0, False) if index is None else (rows[index].hits(keys), index == _by_shape(rows))


def _first_data(file: str, rows: Sequence[Row], columns: Sequence[str]) -> int:
    index = 0
    while index + 1 < len(rows) and _is_lone_title(rows, index):
        index += 1
    row = rows[index]
    has_a_name = row.hits(set(map(fold, columns))) and not _is_data(rows, index, named=False)
    numeric = _numeric_columns(rows[index + 1 :])
    if (has_a_name and not _recurring(rows, index)) or (
        len(_over_numbers(rows, index)) > len(numeric) / 2 and not any(map(is_number, row.cells))
    ):
        raise ColumnNamesError(
            f"{file}, row {row.number} looks like a header ({row}), but not with the names of "
            f"--columns ({listed(columns, 4)}). Make the names agree, or delete the row."
        )
    return index


def _named(rows: Sequence[Row], keys: Collection[str], least: int) -> int | None:
    """The first of the rows with most of these names. A title may mention one of them too."""
    hits = [row.hits(keys) for row in rows[: MAX_TITLE_ROWS + 1]]
    if max(hits) < least:
        return None
    best = [index for index, found in enumerate(hits) if found == max(hits)]
    usual = _by_shape(rows)
    if usual in best:
        return usual
    for index in best:
        # Further down, one name alone may well be a value: "spam" under "label".
        if index < usual or hits[index] > 1 or _over_numbers(rows, index):
            return index
        if rows[index].number > rows[index - 1].number + 1 and not _recurring(rows, index):
            return index
        if len(rows[index].filled) > max(len(row.filled) for row in rows[:index]):
            return index
    return None


def _by_shape(rows: Sequence[Row]) -> int:
    top = range(min(len(rows), MAX_TITLE_ROWS + 1))
    index = next((index for index in top if not _is_sparse(rows[index], rows)), 0)
    # A note such as "Site:, Basel" fills much of a narrow table's row. The header is then a
    # row further down, fuller or set apart, with words above all the numbers.
    for later in top[index + 1 :]:
        row = rows[later]
        is_fuller = len(row.filled) > len(rows[index].filled)
        is_apart = row.number > rows[later - 1].number + 1
        if is_fuller or (is_apart and rows[index].cell(0).endswith(":")):
            numeric = _numeric_columns(rows[later + 1 :])
            if numeric and all(is_word(row.cell(column)) for column in {*numeric, *row.filled}):
                return later
            break
    return index


def _check_titles(file: str, rows: Sequence[Row], index: int) -> None:
    header = rows[index]
    numeric = _numeric_columns(rows[index + 1 :])
    for row in rows[:index]:
        if (
            len(row.filled) > max(1, len(header.filled) / 2)
            and any(is_number(row.cell(column)) for column in numeric)
            and not any(is_word(row.cell(column)) for column in numeric)
            and not row.cell(0).endswith(":")
        ):
            raise InputError(
                f"{file}, row {row.number} looks like data, but the header is below it in row "
                f"{header.number}. Move the header to the top, or delete the row."
            )


def _check_units(file: str, data: Sequence[Row]) -> None:
    if len(data) < 3 or any(map(is_number, data[0].cells)):
        return
    units = set(_over_numbers(data, 0)) - set(_recurring(data, 0))
    is_rule = not "".join(data[0].cells).strip("-=: ") and not any(
        row.cell(column) == "-" for row in data[1:] for column in data[0].filled
    )
    if is_rule or len(units) > 1 or any(data[0].cell(column)[0] in "([" for column in units):
        raise InputError(
            f"{file}, row {data[0].number} looks like units or a second header, not data: "
            f"{data[0]}. Delete the row."
        )


def _is_sparse(row: Row, rows: Sequence[Row]) -> bool:
    """Whether it leaves half of the table's width empty, and the last column too."""
    some = (*rows[:: len(rows) // 8 + 1], rows[-1])
    widest = max((other.filled for other in some), key=len)
    return len(row.filled) <= len(widest) / 2 and not row.cell(widest[-1])


def _is_lone_title(rows: Sequence[Row], index: int) -> bool:
    """With no header to go by: a few words that stand over numbers, or apart from the table."""
    row, below = rows[index], rows[index + 1 :]
    if not _is_sparse(row, rows) or not all(is_word(row.cell(c)) for c in row.filled):
        return False
    apart = below[0].number > row.number + 1 and len(row.cells) < len(rows[-1].cells)
    return apart or row.filled[0] in _over_numbers(rows, index)


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    rows = rows[:30]
    return [
        column
        for column in range(max((len(row.cells) for row in rows), default=0))
        if sum(is_number(row.cell(column)) for row in rows)
        > sum(is_word(row.cell(column)) for row in rows)
    ]


def _over_numbers(rows: Sequence[Row], index: int) -> list[int]:
    """The columns of numbers in which this row has a word."""
    cells = {column: rows[index].cell(column) for column in _numeric_columns(rows[index + 1 :])}
    return [column for column, cell in cells.items() if is_word(cell) and fold(cell) != "none"]


def _recurring(rows: Sequence[Row], index: int) -> list[int]:
    """The columns in which this row's word comes again, other than in a copy of the row."""
    row = rows[index]
    below = [other for other in rows[index + 1 :] if other.cells != row.cells]
    words = {column: fold(row.cell(column)) for column in row.filled if is_word(row.cell(column))}
    return [c for c, word in words.items() if any(fold(other.cell(c)) == word for other in below)]


def _is_data(rows: Sequence[Row], index: int, named: bool) -> bool:
    """Names are seldom numbers, and seldom come again in their own column."""
    words = sum(map(is_word, rows[index].cells))
    if named:
        return 0 < words == len(_recurring(rows, index))
    numbers, over = sum(map(is_number, rows[index].cells)), len(_over_numbers(rows, index))
    if numbers or over:
        return numbers > over
    return len(_recurring(rows, index)) * 2 >= words
