"""Writing a user's table as CSV, so that their spreadsheet opens it and runs nothing in it."""

import codecs
import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from ...common.tables.reading import PARQUET, WORKBOOKS
from ...common.tables.spelling import NUMBER, marks_shown
from .cells import as_bytes, as_text, blocks, is_numeric, joined

FORMULA = r"^[\s\p{Z}\p{C}]*[-=+@]"
# These begin like a formula and are none: a number, a percentage, or dashes for a missing value.
HARMLESS = "|".join([*NUMBER.values(), "^[-+]?[0-9]+([.,][0-9]+)? ?%$", "^-+$"])
CONTROLS = r"[\x00-\x1f\x7f-\x9f\x{2028}-\x{202e}\x{2066}-\x{2069}]"
FIRST_ROWS = 200


@dataclass(frozen=True)
class Dialect:
    separator: str = ","
    decimal_mark: str = "."


def dialect_for(suffix: str, source: Path | None, cells: pa.Table) -> Dialect:
    """Where Excel saves with semicolons and decimal commas, it also needs them to open a file."""
    theirs, marks = ",", set[str]()
    if source and source.suffix.lower() not in PARQUET | WORKBOOKS:
        theirs = _separator(source, cells.num_columns)
        first = (cell for column in cells[:FIRST_ROWS].columns for cell in column.to_pylist())
        marks = marks.union(*map(marks_shown, set(first)))
    has_commas = theirs != "," and (marks == {","} or (theirs == ";" and not marks))
    separator = "\t" if suffix == ".tsv" else ";" if theirs == ";" or has_commas else ","
    return Dialect(separator, "," if has_commas else ".")


def write_csv(table: pa.Table, dialect: Dialect, file: BinaryIO) -> None:
    # Without the mark, Excel takes UTF-8 for its own code page, and a file that starts with ID for
    # SYLK. Some other programs trip over the mark, so a file gets it only if it needs it.
    if table.column_names[0].startswith("ID") or not _is_ascii(table):
        file.write(codecs.BOM_UTF8)
    file.writelines(csv_blocks(table, dialect))


def csv_blocks(table: pa.Table, dialect: Dialect, printable: bool = False) -> Iterator[bytes]:
    """With `printable`, no cell can drive a terminal."""

    def written(cells: pa.Array) -> pa.Array:
        text = as_text(cells)
        if is_numeric(cells.type):
            return pc.replace_substring(text, ".", dialect.decimal_mark)
        if printable:
            text = pc.replace_substring_regex(text, CONTROLS, "?")
        return _quoted(_inert(text), dialect.separator)

    header = written(pa.array(table.column_names, pa.string())).to_pylist()
    yield f"{dialect.separator.join(header)}\n".encode()
    for block in blocks(table):
        yield as_bytes(joined(joined(*map(written, block.columns), by=dialect.separator), "\n"))


def _inert(text: pa.Array) -> pa.Array:
    if not pc.any(suspect := pc.match_substring_regex(text, FORMULA)).as_py():
        return text
    harmless = pc.match_substring_regex(pc.utf8_trim_whitespace(text), HARMLESS)
    return pc.if_else(pc.and_not(suspect, harmless), joined("'", text), text)


def _quoted(text: pa.Array, separator: str) -> pa.Array:
    if not pc.any(needs := pc.match_substring_regex(text, f'[{separator};\t"\r\n]')).as_py():
        return text
    return pc.if_else(needs, joined('"', pc.replace_substring(text, '"', '""'), '"'), text)


def _is_ascii(table: pa.Table) -> bool:
    columns = (c for block in blocks(table) for c in block.columns if not is_numeric(c.type))
    return "".join(table.column_names).isascii() and all(
        pc.all(pc.string_is_ascii(as_text(column)), min_count=0).as_py() for column in columns
    )


def _separator(path: Path, width: int) -> str:
    """The one that gives the first rows the table's width."""
    if width < 2 or not path.is_file():
        return ","
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = list(islice(file, FIRST_ROWS))
    if lines and (stated := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)):
        return stated[1]

    def fit(separator: str) -> int:
        try:
            return sum(len(row) >= width for row in csv.reader(lines, delimiter=separator))
        except csv.Error:
            return 0

    return max("\t;|,", key=fit)
