"""Saving a table with its answers, in the format that the file's name asks for."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from ...common.errors import InputError
from .answers import Answers
from .csv_file import dialect_for, write_csv
from .destination import writing
from .xlsx_file import write_xlsx

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def check_format(out: Path) -> None:
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"--out is {out}, and predict writes no {out.suffix or 'such'} file. "
            f"End its name with one of {', '.join(SUFFIXES)}."
        )


def names_table(names: Sequence[Path | str], column: str = "image") -> pa.Table:
    return pa.table({column: [str(name).encode(errors="replace").decode() for name in names]})


def save(cells: pa.Table, answers: Answers, source: Path | None, out: Path) -> None:
    """`source` is the file that the cells are from."""
    suffix, table = out.suffix.lower(), answers.beside(cells)
    dialect = dialect_for(suffix, source, cells)
    with writing(out) as file:
        if suffix == ".parquet":
            pyarrow.parquet.write_table(table, file)
        elif suffix == ".xlsx":
            write_xlsx(table, dialect.decimal_mark, file)
        else:
            write_csv(table, dialect, file)
