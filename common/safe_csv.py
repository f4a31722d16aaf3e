"""Write CSV files that are safe to open in a spreadsheet.

A spreadsheet runs a cell that starts with =, +, - or @ as a formula. Class names, site names and
table cells come from other people, so the text in every CSV file that fedloom writes goes through
`escape_formula`.
"""

import csv
import re
from collections.abc import Iterable, Sequence
from types import SimpleNamespace

from .tables.cell_syntax import is_number

FORMULA_STARTS = ("=", "+", "-", "@")
# Like a negative number, these only look like a formula: a percentage, and dashes for no value.
PERCENTAGE_OR_DASHES = re.compile(r"[-+]?[0-9]+([.,][0-9]+)? ?%|-+")
# A spreadsheet in another locale splits cells at a semicolon or a tab, whatever the file's own
# separator is, and would then find a formula in "a;=1+1". So cells with these are always quoted.
QUOTED_CHARACTERS = ";\t\r\n"


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Numbers such as -1 and +3 are returned unchanged.
    """
    if not _starts_like_formula(text):
        return text
    if is_number(text) or PERCENTAGE_OR_DASHES.fullmatch(text.strip()):
        return text
    return f"'{text}"


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return the content of a CSV file with this header and these rows, with formulas escaped."""
    return csv_lines([header, *rows])


def csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    """Return rows as CSV lines in UTF-8, with formulas escaped."""
    escaped_rows = (
        [escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return encode_escaped_rows(escaped_rows)


def encode_escaped_rows(rows: Iterable[Sequence[object]], separator: str = ",") -> bytes:
    """Return rows as CSV lines in UTF-8. The caller must have applied `escape_formula` to text."""
    # The csv module has no option for extra characters to quote, but it quotes every character of
    # the line terminator. So each line is written with that terminator, which is then replaced.
    lines: list[str] = []
    output = SimpleNamespace(write=lines.append)
    csv.writer(output, delimiter=separator, lineterminator=QUOTED_CHARACTERS).writerows(rows)
    text = "".join(line.removesuffix(QUOTED_CHARACTERS) + "\n" for line in lines)
    return text.encode(errors="replace")


def _starts_like_formula(text: str) -> bool:
    """Return whether the first visible character of `text` is one that starts a formula."""
    for character in text:
        if character.isprintable() and character != " ":
            return character in FORMULA_STARTS
    return False
