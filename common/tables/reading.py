"""Finding the files that hold tables, and reading one of any kind."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import InputError
from .table import Table

TEXT = frozenset({".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".dat"})
WORKBOOKS = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
PARQUET = frozenset({".parquet", ".pq"})
SUFFIXES = TEXT | WORKBOOKS | PARQUET  # in lower case

NOTES = re.compile(
    r"(read[-_ ]?me|licen[cs]e|copying|citation|changelog|requirements)([-_ .].*)?\.txt"
    r"|(notes?|notice|authors|changes|info|description|(md5|sha\d*|check)sums?)\.txt",
    re.IGNORECASE,
)


def tables_in(folder: Path) -> list[Path]:
    """The tables directly in a folder, without hidden files, lock files and notes."""
    try:
        return sorted(
            path
            for path in folder.iterdir()
            if path.suffix.lower() in SUFFIXES
            and not path.name.startswith((".", "~$"))
            and not NOTES.fullmatch(path.name)
            and not path.is_dir()
        )
    except OSError as error:
        raise _unreadable(folder, error) from None


def read_table(path: Path, columns: Sequence[str] = (), expected: Collection[str] = ()) -> Table:
    """`columns` names those of a file with no header; a header with such names counts instead.

    `expected` holds folded names that help to find the header and the sheet. They may be absent.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET:
            from .parquet import read_parquet

            return read_parquet(path)
        if suffix in WORKBOOKS:
            from .workbooks import read_workbook

            return read_workbook(path, columns, expected)
        from .delimited import read_delimited

        return read_delimited(path, columns, expected)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )
