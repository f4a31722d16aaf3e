"""Finds the table files in a folder, and reads a file of any known format into a `Table`.

pyarrow and the readers are imported only when a file is read, because they are slow to import.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from ..errors import InputError
from ..json_lines import JSON_LINES_SUFFIXES
from ..text import sanitize
from .table import Table, check_size

# File suffixes, in lower case.
CSV_SUFFIXES = frozenset({".csv", ".tsv", ".tab", ".psv", ".txt", ".data", ".dat"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"})
PARQUET_SUFFIXES = frozenset({".parquet", ".pq"})
TABLE_SUFFIXES = CSV_SUFFIXES | WORKBOOK_SUFFIXES | PARQUET_SUFFIXES | {*JSON_LINES_SUFFIXES}

# Text files that often lie beside the data and are not tables, such as README.txt.
DOCUMENTATION_FILE = re.compile(
    r"(read[-_ ]?me|licen[cs]e|copying|citation|changelog|requirements)([-_ .].*)?\.txt"
    r"|(notes?|notice|authors|changes|info|description|(md5|sha\d*|check)sums?)\.txt",
    re.IGNORECASE,
)
# The column in which pandas stores an unnamed index. A named index is read as a normal column.
PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def find_tables(folder: Path) -> list[Path]:
    """List the table files directly in a folder, without hidden, lock and documentation files."""
    try:
        return sorted(
            path
            for path in folder.iterdir()
            if path.suffix.lower() in TABLE_SUFFIXES
            and not path.name.startswith((".", "~$"))
            and not DOCUMENTATION_FILE.fullmatch(path.name)
            and not path.is_dir()
        )
    except OSError as error:
        raise _unreadable_error(folder, error) from None


def read_table(path: Path, columns: Sequence[str] = (), expected: Collection[str] = ()) -> Table:
    """Read a table file. Its suffix decides the format, and an unknown suffix is read as CSV.

    Args:
        path: The file to read.
        columns: The column names, in order, for a file that has no header. If the file does have
            a header with these names, the header decides the order.
        expected: Keys of columns that the file probably has. They help to find the header row,
            the separator and the sheet, and it is no error if they are absent.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in PARQUET_SUFFIXES:
            return _read_parquet(path)
        if suffix in JSON_LINES_SUFFIXES:
            from .json_reader import read_json_table

            return read_json_table(path)
        if suffix in WORKBOOK_SUFFIXES:
            from .excel_reader import read_workbook

            return read_workbook(path, columns, expected)
        from .csv_reader import read_csv

        return read_csv(path, columns, expected)
    except OSError as error:
        raise _unreadable_error(path, error) from None


def _read_parquet(path: Path) -> Table:
    """Read a Parquet file, which stores its column names and types and so needs no detection."""
    import pyarrow as pa
    import pyarrow.parquet

    from .cleanup import build_table
    from .header import RawRow

    with pa.OSFile(bytes(path)) as file:
        try:
            parquet = pyarrow.parquet.ParquetFile(file)
            names = parquet.schema_arrow.names
            wanted = [index for index, name in enumerate(names) if not PANDAS_INDEX.fullmatch(name)]
            check_size(path, parquet.metadata.num_rows, len(wanted))
            cells = parquet.read().select(wanted).replace_schema_metadata()
            cells.validate(full=True)  # Reading does not check that text is valid UTF-8.
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = sanitize(str(error), 80)
            raise InputError(
                f"{path.name} cannot be read as Parquet ({cause}). Write it again."
            ) from None
    for index, field in enumerate(cells.schema):
        if pa.types.is_string_view(field.type):  # Few of Arrow's functions accept this type.
            cells = cells.set_column(index, field.name, cells[index].cast(pa.large_string()))
    return build_table(
        path,
        cells,
        header=RawRow(0, cells.column_names),
        row_number=lambda index: index + 1,
        assume_decimal_point=True,
        may_have_notes=False,
    )


def _unreadable_error(path: Path, error: OSError) -> InputError:
    """Return the error for a file or folder that the operating system cannot open."""
    return InputError(
        f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
    )
