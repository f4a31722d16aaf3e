"""Finding where a table starts among the first rows of a file, and what its columns are called.

A row is passed over as a title only if it cannot be data. Where that is in doubt, it is an error.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..text import count, listed, plain
from .spelling import is_number, is_word
from .table import fold

MAX_TITLE_ROWS = 50
FIRST_ROWS = 150  # how many rows that are not empty decide the layout


@dataclass(frozen=True)
class Row:
    number: int  # as an editor or a spreadsheet shows it
    cells: Sequence[str]

    @property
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
        return _under_given_names(file, rows, columns)
    index = _named(rows, expected, least=1)
    if named := index is not None:
        _check_titles(file, rows, index)
    else:
        index = _by_shape(rows)
    assert index is not None
    if _is_data(rows, index, named):
        raise InputError(
            f"{file} seems to have no header: row {rows[index].number} holds {rows[index]}. "
            f"Give the names of its {count(len(rows[index].cells), 'column')} with --columns, "
            "or add a header."
        )
    return Start(rows[index], index + 1)


def _under_given_names(file: str, rows: Sequence[Row], columns: Sequence[str]) -> Start:
    keys = set(map(fold, columns))
    index = _named(rows, keys, least=len(keys) // 2 + 1)
    if index is not None:
        _check_titles(file, rows, index)
        return Start(rows[index], index + 1)
    index = 0
    while index + 1 < len(rows) and _is_lone_title(rows, index):
        index += 1
    row, numeric = rows[index], _numeric_columns(rows[index + 1 :])
    over_numbers = sum(is_word(row.cell(column)) for column in numeric)
    if over_numbers > len(numeric) / 2 and not any(map(is_number, row.cells)):
        raise InputError(
            f"{file}, row {row.number} looks like a header ({row}), but not with the names of "
            f"--columns ({listed(columns, 4)}). Make the names agree, or delete the row."
        )
    return Start(None, index)


def _named(rows: Sequence[Row], keys: Collection[str], least: int) -> int | None:
    """The first of the rows with most of these names. A title may mention one of them too."""
    ranks = [(row.hits(keys), not _is_sparse(row, rows)) for row in rows[: MAX_TITLE_ROWS + 1]]
    return ranks.index(max(ranks)) if max(ranks)[0] >= least else None


def _by_shape(rows: Sequence[Row]) -> int:
    top = range(min(len(rows), MAX_TITLE_ROWS + 1))
    index = next((index for index in top if not _is_sparse(rows[index], rows)), 0)
    # A note such as "Site:, Basel" fills much of a narrow table's row. The header is then a
    # fuller row further down, with words above the numbers.
    for later in top[index + 1 :]:
        row = rows[later]
        if len(row.filled) > len(rows[index].filled):
            numeric = _numeric_columns(rows[later + 1 :])
            if numeric and all(is_word(row.cell(column)) for column in {*numeric, *row.filled}):
                return later
            break
    return index


def _check_titles(file: str, rows: Sequence[Row], index: int) -> None:
    header = rows[index]
    for row in rows[:index]:
        if len(row.filled) >= max(2, len(header.filled)) and any(map(is_number, row.cells)):
            raise InputError(
                f"{file}, row {row.number} looks like data, but the header is below it in row "
                f"{header.number}. Move the header to the top, or delete the row."
            )


def _is_sparse(row: Row, rows: Sequence[Row]) -> bool:
    """Whether it leaves half of the table's width empty, and the last column too."""
    widest = max((other.filled for other in rows[:: len(rows) // 8 + 1] + rows[-1:]), key=len)
    return len(row.filled) <= len(widest) / 2 and not row.cell(widest[-1])


def _is_lone_title(rows: Sequence[Row], index: int) -> bool:
    """With no header to go by: a few words that stand over numbers, or apart from the table."""
    row, below = rows[index], rows[index + 1 :]
    if not _is_sparse(row, rows) or not is_word(row.cell(row.filled[0])):
        return False
    apart = below[0].number > row.number + 1 and len(row.cells) < len(rows[-1].cells)
    return apart or row.filled[0] in _numeric_columns(below)


def _numeric_columns(rows: Sequence[Row]) -> list[int]:
    rows = rows[:30]
    return [
        column
        for column in range(max((len(row.cells) for row in rows), default=0))
        if sum(is_number(row.cell(column)) for row in rows)
        > sum(is_word(row.cell(column)) for row in rows)
    ]


def _is_data(rows: Sequence[Row], index: int, named: bool) -> bool:
    """Names are seldom numbers, and seldom come again in their own column."""
    row = rows[index]
    keys = list(map(fold, row.cells))
    below = [other for other in rows[index + 1 :] if list(map(fold, other.cells)) != keys]
    words = [column for column in row.filled if is_word(row.cell(column))]
    again = [c for c in words if any(fold(other.cell(c)) == keys[c] for other in below)]
    if named:
        return len(again) == len(words) and bool(words)
    if any(column in _numeric_columns(below) for column in words[:1] + words[-1:]):
        return False
    return any(map(is_number, row.cells)) or len(again) * 2 > len(words) or not words
