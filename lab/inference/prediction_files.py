"""Write predictions, beside their inputs, as a CSV, Excel or Parquet file.

The user's own cells must come out as they went in. A CSV file keeps the separator and the decimal
mark of the input. In a workbook, text becomes a number or a date only if nothing is lost: 007 stays
text, and so do the code 250.10 and an identifier with more than the 15 digits that Excel keeps. No
cell is ever written as a formula.
"""

import codecs
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ...common.errors import InputError
from ...common.inference.predictions import Predictions
from ...common.json_lines import JSON_LINES_SUFFIXES
from ...common.safe_csv import encode_escaped_rows, escape_formula
from ...common.tables.cell_syntax import implied_decimal_marks, normalize_key
from ...common.tables.reading import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from ...common.text import replace_controls
from .load import SavedModel
from .output_path import open_output_file

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
BATCH_CELLS = 500_000  # how many cells are converted to text at a time
DIALECT_SAMPLE_ROWS = 200  # how many of the input's rows decide its separator and decimal mark

MAX_SHEET_ROWS = 1_048_575  # Excel's limit, less one row for the header
MAX_CELL_LENGTH = 32_767  # Excel's limit
SHEET_COLUMN_WIDTH = 16
LOSSLESS_NUMBER = re.compile(
    r"-?((0|[1-9][0-9]{0,14})(\.[0-9]+)?|[1-9](\.[0-9]+)?[eE][-+]?[0-9]{1,2})"
)
ISO_DATE = re.compile(r"(19|2[0-9])[0-9]{2}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}:[0-9]{2})?")
# Excel's calendar has a 29 February 1900, so it shows earlier dates off by one day.
FIRST_EXCEL_DATE = datetime(1900, 3, 1)
# Excel shows these two built-in formats in the way of the reader's own locale.
DATE_FORMAT = "mm-dd-yy"
DATE_TIME_FORMAT = "m/d/yy h:mm"
# A workbook stores a character that XML cannot hold as _xHHHH_ (ECMA-376, ST_Xstring). Text that
# already has that form needs its underscore escaped.
NEEDS_XML_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_x[0-9A-Fa-f]{4}_")


@dataclass(frozen=True)
class CsvDialect:
    """The separator and the decimal mark of a CSV file."""

    separator: str = ","
    decimal_mark: str = "."


def check_suffix(out: Path) -> None:
    """Raise InputError unless the name of `out` ends in a format that predict can write."""
    if out.suffix.lower() not in SUFFIXES:
        raise InputError(
            f"--out is {out}, and predict writes no {out.suffix or 'such'} file. "
            f"End its name with one of {', '.join(SUFFIXES)}."
        )


def write_predictions(predictions: Predictions, saved: SavedModel, out: Path) -> None:
    """Write the inputs and their predictions to `out`, in the format that its suffix names."""
    suffix = out.suffix.lower()
    table = predictions.full_table()
    dialect = _choose_dialect(predictions, suffix)
    # Whatever the model was trained on, the file holds the user's own inputs.
    with open_output_file(out, saved, is_private=True) as file:
        if suffix == ".parquet":
            pyarrow.parquet.write_table(table, file)
        elif suffix == ".xlsx":
            columns = saved.schema.columns if saved.schema else ()
            number_keys = {column.key for column in columns if column.kind == "number"}
            _write_workbook(table, dialect.decimal_mark, number_keys, file)
        else:
            if _needs_byte_order_mark(table):
                file.write(codecs.BOM_UTF8)
            file.writelines(_csv_chunks(table, dialect))


def printable_csv(predictions: Predictions) -> Iterator[bytes]:
    """Yield the inputs and their predictions as CSV, with "?" for each control character."""
    dialect = _choose_dialect(predictions, ".csv")
    return _csv_chunks(predictions.full_table(), dialect, hide_controls=True)


def row_batches(table: pa.Table) -> list[pa.RecordBatch]:
    """Split a table into batches of rows that are small enough to convert to Python objects."""
    return list(table.to_batches(max(BATCH_CELLS // table.num_columns, 1)))


def cells_as_text(column: pa.Array) -> list[str]:
    """Return each cell of a column of any type as text. A missing cell becomes an empty string."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    text = None
    if pa.types.is_floating(column.type):
        text = _floats_as_text(column)
    elif not pa.types.is_duration(column.type):  # Arrow would write a duration without its unit.
        # Arrow cannot convert lists, or bytes that are not UTF-8.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            text = column.cast(pa.string())
    if text is None:
        return ["" if cell is None else str(cell) for cell in column.to_pylist()]
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        text = pc.replace_substring_regex(text, r"\.0+($|[-+Z])", r"\1")  # Drop .000000 seconds.
    return list(text.fill_null("").to_numpy(zero_copy_only=False))


def _floats_as_text(column: pa.Array) -> pa.Array:
    """Convert floats to text. Whole numbers are written in full, since they may be identifiers."""
    numbers = column.to_numpy(zero_copy_only=False).astype(np.float64)
    text = (pa.array(numbers) if pa.types.is_float16(column.type) else column).cast(pa.string())
    # Arrow would write these in the form 1.2345678901e+10.
    is_long_integer = (
        (abs(numbers) >= 1e9) & (abs(numbers) < 2**53) & (numbers == np.trunc(numbers))
    )
    if is_long_integer.any():
        integers = pa.array(np.where(is_long_integer, numbers, 0).astype(np.int64))
        text = pc.if_else(is_long_integer, integers.cast(pa.string()), text)
    return pc.if_else(np.isnan(numbers), "", text)


def _is_numeric(column: pa.Array) -> bool:
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(check(column.type) for check in checks)


def _choose_dialect(predictions: Predictions, suffix: str) -> CsvDialect:
    """Return the CSV dialect that the user's spreadsheet expects, judging by their input file.

    In locales where Excel saves semicolons and decimal commas, it also needs them to open a file.
    """
    input_separator = ","
    decimal_marks: set[str] = set()
    path = predictions.table_path
    if path and path.suffix.lower() not in {
        *PARQUET_SUFFIXES,
        *WORKBOOK_SUFFIXES,
        *JSON_LINES_SUFFIXES,
    }:
        input_separator = _detect_separator(path, predictions.inputs.num_columns)
        for column in predictions.inputs[:DIALECT_SAMPLE_ROWS].columns:
            for cell in set(column.to_pylist()):
                decimal_marks |= implied_decimal_marks(cell)

    if decimal_marks:
        has_decimal_commas = input_separator != "," and decimal_marks == {","}
    else:
        has_decimal_commas = input_separator == ";"
    if suffix == ".tsv":
        separator = "\t"
    elif input_separator == ";" or has_decimal_commas:
        separator = ";"
    else:
        separator = ","
    return CsvDialect(separator, "," if has_decimal_commas else ".")


def _detect_separator(path: Path, num_columns: int) -> str:
    """Return the separator that splits most of a file's first rows into `num_columns` cells."""
    if num_columns < 2 or not path.is_file():
        return ","
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = list(islice(file, DIALECT_SAMPLE_ROWS))
    if lines and (declared := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)):
        return declared[1]

    def count_full_rows(separator: str) -> int:
        try:
            return sum(len(row) >= num_columns for row in csv.reader(lines, delimiter=separator))
        except csv.Error:
            return 0

    return max("\t;|,", key=count_full_rows)


def _needs_byte_order_mark(table: pa.Table) -> bool:
    """Return whether Excel would misread this table's CSV file without a byte order mark.

    Excel takes an unmarked file to be in the local code page, and one that starts with "ID" to be
    in the SYLK format. Some other programs cannot handle the mark, so other files do not get it.
    """
    header = "".join(table.column_names)
    if table.column_names[0].startswith("ID") or not header.isascii():
        return True
    columns = (column for batch in row_batches(table) for column in batch.columns)
    text_columns = (column for column in columns if not _is_numeric(column))
    return not all("".join(cells_as_text(column)).isascii() for column in text_columns)


def _csv_chunks(
    table: pa.Table, dialect: CsvDialect, hide_controls: bool = False
) -> Iterator[bytes]:
    """Yield a table as CSV, one batch of rows at a time."""

    def format_column(column: pa.Array) -> list[str]:
        cells = cells_as_text(column)
        if _is_numeric(column):
            return [cell.replace(".", dialect.decimal_mark) for cell in cells]
        if hide_controls and not "".join(cells).isprintable():
            cells = list(map(replace_controls, cells))
        # Most columns repeat their values, so each distinct value is checked once.
        escaped = {cell: escape_formula(cell) for cell in set(cells)}
        return [escaped[cell] for cell in cells]

    header = format_column(pa.array(table.column_names, pa.string()))
    yield encode_escaped_rows([header], dialect.separator)
    for batch in row_batches(table):
        rows = zip(*map(format_column, batch.columns), strict=True)
        yield encode_escaped_rows(rows, dialect.separator)


def _write_workbook(
    table: pa.Table, decimal_mark: str, number_keys: set[str], file: BinaryIO
) -> None:
    """Write a table as an Excel workbook.

    `decimal_mark` is that of the table's text columns, and `number_keys` has the normalized names
    of the columns that the model reads as numbers.
    """
    from openpyxl import Workbook
    from openpyxl.utils import get_column_letter

    if table.num_rows > MAX_SHEET_ROWS:
        raise InputError(
            f"A sheet holds {MAX_SHEET_ROWS:,} rows, and there are {table.num_rows:,}. "
            "Write a .csv or a .parquet file."
        )
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Predictions")
    for number in range(1, table.num_columns + 1):
        sheet.column_dimensions[get_column_letter(number)].width = SHEET_COLUMN_WIDTH
    marks = [decimal_mark if pa.types.is_string(field.type) else "." for field in table.schema]
    are_amounts = [
        _holds_amounts(column, mark, normalize_key(name) in number_keys)
        for name, column, mark in zip(table.column_names, table.columns, marks, strict=True)
    ]
    try:
        sheet.append([_text_cell(sheet, name) for name in table.column_names])
        for batch in row_batches(table):
            for row in zip(*map(cells_as_text, batch.columns), strict=True):
                cells = zip(row, marks, are_amounts, strict=True)
                sheet.append([_typed_cell(sheet, *cell) for cell in cells])
    finally:
        # openpyxl keeps the user's rows in a temporary file, which only saving deletes.
        workbook.save(file)


def _holds_amounts(column: pa.ChunkedArray, decimal_mark: str, is_model_number: bool) -> bool:
    """Return whether a column's numbers are amounts, for which 1.50 and 1.5 mean the same.

    Text may hold codes instead. It counts as amounts only if the model reads it as numbers, and no
    two different cells in it would become the same number.
    """
    if _is_numeric(column):
        return True
    if not is_model_number:
        return False
    cells = {cell for chunk in column.chunks for cell in cells_as_text(chunk)}
    digits = {cell.replace(decimal_mark, ".") for cell in cells}
    numbers = [float(text) for text in digits if LOSSLESS_NUMBER.fullmatch(text)]
    return len(set(numbers)) == len(numbers)


def _is_shortest_form(digits: str) -> bool:
    """Return whether text stays the same when it is converted to a number and back.

    This is true of "250.1". It is false of "250.10" and "1e5", which come back as "250.1" and
    "100000".
    """
    return digits != "-0" and digits == np.format_float_positional(float(digits), trim="-")


def _typed_cell(sheet: Any, text: str, decimal_mark: str, is_amount: bool) -> Any:
    """Return a workbook cell that holds `text` as a number or a date if that loses nothing."""
    if not text:
        return None
    has_thousands_dot = decimal_mark == "," and "." in text  # 1.234 is then over a thousand.
    digits = text.replace(decimal_mark, ".")
    is_number = not has_thousands_dot and LOSSLESS_NUMBER.fullmatch(digits)
    if is_number and (is_amount or _is_shortest_form(digits)):
        return _new_cell(sheet, digits, data_type="n")  # openpyxl would round a float to 16 digits.
    if ISO_DATE.fullmatch(text):
        with suppress(ValueError):  # The calendar may not have that day.
            if (date := datetime.fromisoformat(text)) >= FIRST_EXCEL_DATE:
                cell = _new_cell(sheet, date, data_type="d")
                cell.number_format = DATE_FORMAT if date.time() == time.min else DATE_TIME_FORMAT
                return cell
    return _text_cell(sheet, text)


def _text_cell(sheet: Any, text: str) -> Any:
    """Return a workbook cell that holds `text` as text, even if it looks like a formula."""
    escaped = NEEDS_XML_ESCAPE.sub(lambda match: f"_x{ord(match[0][0]):04X}_{match[0][1:]}", text)
    if len(escaped) > MAX_CELL_LENGTH:  # openpyxl would cut it short without a warning.
        raise InputError(
            f"A cell has more than the {MAX_CELL_LENGTH:,} letters that Excel holds. "
            "Write a .csv or a .parquet file."
        )
    return _new_cell(sheet, escaped, data_type="s")


def _new_cell(sheet: Any, value: Any, data_type: str) -> Any:
    """Return a workbook cell of a fixed type. openpyxl would otherwise take =1+1 for a formula."""
    from openpyxl.cell import WriteOnlyCell

    cell = WriteOnlyCell(sheet, value)
    cell.data_type = data_type
    return cell
