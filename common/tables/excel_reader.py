"""Reads one sheet of an Excel or OpenDocument workbook as a table.

The calamine library loads the cells, but it has two gaps. It reads an error such as #DIV/0! as an
empty cell, and one stray value in a far corner makes it allocate more memory than there is, which
ends the process. So the XML of an .xlsx file is first scanned for error cells and for its size.
"""

import datetime
import posixpath
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from ..errors import InputError
from ..text import format_list, sanitize
from .cell_syntax import UNCALCULATED_FORMULA, normalize_key
from .cleanup import build_table
from .header import PREVIEW_ROWS, RawRow, header_score, split_header
from .table import MAX_SHEET_CELLS, Table, check_size, empty_file_error

SheetCells = list[list[Any]]  # A sheet's rows, starting at cell A1.
ErrorCells = dict[tuple[int, int], str]  # The error text by row and column, both counted from 0.

DAMAGED_FILE_ERRORS = (
    CalamineError,
    ElementTree.ParseError,
    EOFError,
    KeyError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)

# Patterns for a sheet's XML, in which a cell is written like <c r="B2" t="e"><v>#DIV/0!</v></c>.
_CELL_START = rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"'
COLUMN_OF_FILLED_CELL = re.compile(rb' r="([A-Z]+)\d+"[^>]*+(?<!/)><(?!/)')
ROW_OF_FILLED_CELL = re.compile(rb' r="[A-Z]+(\d+)"[^>]*+(?<!/)><(?!/)')
ERROR_CELL = re.compile(_CELL_START + rb'[^>]* t="e"[^>]*>(?:(?!c>).)*?v>([^<]+)<', re.DOTALL)
FORMULA_WITHOUT_RESULT = re.compile(
    _CELL_START + rb'(?![^>]* t="str")[^>]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


def read_workbook(path: Path, columns: Sequence[str], expected: Collection[str]) -> Table:
    """Read the visible Excel sheet whose header best matches the given or expected column names."""
    try:
        errors = _scan_xlsx(path)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {
                sheet.name: workbook.get_sheet_by_name(sheet.name)
                for sheet in workbook.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            }
    except DAMAGED_FILE_ERRORS as error:
        raise InputError(
            f"{path.name} cannot be read as a workbook ({sanitize(str(error), 80)}). "
            "Save it again as .xlsx with no password, or name it .csv if it is text."
        ) from None
    contents = {name: _load_cells(path, sheets[name], errors.get(name, {})) for name in sheets}
    previews = {name: rows for name in sheets if (rows := _preview(contents[name]))}
    name = _choose_sheet(path, previews, keys={*expected, *map(normalize_key, columns)})
    header, data = split_header(path, previews[name], columns, expected)
    first_row = data[0].number
    _fill_merged_cells(sheets[name], contents[name], first_row)

    sheet_columns = zip(*contents[name][first_row - 1 :], strict=True)
    as_written, to_parse = zip(*map(_to_arrow, sheet_columns), strict=True)
    placeholder_names = list(map(str, range(len(as_written))))
    return build_table(
        path,
        pa.table(list(as_written), placeholder_names),
        header=header,
        columns=columns,
        row_number=lambda index: first_row + index,
        assume_decimal_point=False,
        cells_to_parse=pa.table(list(to_parse), placeholder_names),
    )


def _load_cells(path: Path, sheet: CalamineSheet, errors: ErrorCells) -> SheetCells:
    """Return a sheet's cells, with each error cell as the text that the spreadsheet shows."""
    if sheet.end:
        last_row, last_column = sheet.end
        check_size(path, last_row + 1, last_column + 1, MAX_SHEET_CELLS)
    rows: SheetCells = sheet.to_python(skip_empty_area=False)
    if errors:
        # calamine takes error cells for empty ones, so they may lie outside the area it returns.
        height = max(row for row, _ in errors) + 1
        width = max(max(column for _, column in errors) + 1, len(rows[0]) if rows else 0)
        rows += [[] for _ in range(height - len(rows))]
        for cells in rows:
            cells += [""] * (width - len(cells))
        for (row, column), error in errors.items():
            rows[row][column] = error
    return rows


def _preview(sheet: SheetCells) -> list[RawRow]:
    """Return the first non-empty rows of a sheet as text."""
    rows = (RawRow(number, list(map(_cell_text, cells))) for number, cells in enumerate(sheet, 1))
    return list(islice((row for row in rows if row.filled), PREVIEW_ROWS))


def _choose_sheet(path: Path, previews: dict[str, list[RawRow]], keys: Collection[str]) -> str:
    """Return the name of the sheet whose header best matches the wanted column names.

    A tie is an error.
    """
    if not previews:
        raise empty_file_error(path)
    scores = {name: header_score(rows, keys) for name, rows in previews.items()}
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise InputError(
            f"{path.name} has several sheets that may be the table: {format_list(best)}. "
            "Hide the others, or save each table as a file of its own."
        )
    return best[0]


def _fill_merged_cells(sheet: CalamineSheet, rows: SheetCells, first_row: int) -> None:
    """Copy the value of each merged cell into all rows that it spans, from `first_row` down."""
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        if top >= first_row - 1 and column < len(rows[0]):
            for row in rows[top + 1 : bottom + 1]:
                row[column] = rows[top][column]


def _cell_text(cell: object) -> str:
    """Return a spreadsheet cell's value as a CSV file would hold it."""
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def _to_arrow(cells: Sequence[object]) -> tuple[pa.Array, pa.Array]:
    """Convert a sheet's column to two Arrow arrays: one to write out again, and one to parse.

    The arrays differ only if the column mixes stored numbers with text or other types.
    """
    types = set(map(type, cells))
    if types <= {str}:
        array = pa.array(cells, pa.string())
    elif types <= {float, int}:
        array = pa.array(cells, pa.float64())
    elif types <= {float, int, str} and not any(cell for cell in cells if type(cell) is str):
        array = pa.array([None if cell == "" else cell for cell in cells], pa.float64())
    else:
        texts = list(map(_cell_text, cells))
        unambiguous = [
            _without_decimal_point(text) if type(cell) is float else text
            for cell, text in zip(cells, texts, strict=True)
        ]
        return pa.array(texts, pa.string()), pa.array(unambiguous, pa.string())
    return array, array


def _without_decimal_point(number: str) -> str:
    """Rewrite a number such as 1.234 as 1234e-3.

    A number that the spreadsheet stores is never ambiguous, and it must not count as evidence of
    the decimal mark that the sheet's text cells use.
    """
    digits, _, exponent = number.partition("e")
    whole, _, fraction = digits.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}" if fraction else number


def _scan_xlsx(path: Path) -> dict[str, ErrorCells]:
    """Return the error cells of an .xlsx file by sheet name, and refuse a sheet that is too large.

    Workbooks in other formats are not scanned.
    """
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        # workbook.xml gives each sheet a relationship ID, which the .rels file maps to a file.
        relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {each.get("Id"): each.get("Target", "") for each in relationships}
        workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        errors = {}
        for sheet in workbook.iterfind(".//{*}sheet"):
            sheet_id = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            member = posixpath.normpath(posixpath.join("/xl", targets.get(sheet_id, "")))[1:]
            if member in archive.namelist():
                with archive.open(member) as file:
                    errors[sheet.get("name", "")] = _scan_sheet(path, file)
        return errors


def _scan_sheet(path: Path, file: IO[bytes]) -> ErrorCells:
    """Return the error cells in one sheet's XML, and refuse the sheet if it is too large."""
    errors: ErrorCells = {}
    width = 0
    for block in _blocks_of_whole_rows(file):
        if used_columns := set(COLUMN_OF_FILLED_CELL.findall(block)):
            width = max(width, *(_column_index(letters) + 1 for letters in used_columns))
            # The last filled cell is nearly always close to the block's end.
            rows = ROW_OF_FILLED_CELL.findall(block[-2000:]) or ROW_OF_FILLED_CELL.findall(block)
            check_size(path, int(rows[-1]), width, MAX_SHEET_CELLS)
        if b' t="e"' in block:
            for letters, row, error in ERROR_CELL.findall(block):
                errors[int(row) - 1, _column_index(letters)] = error.decode(errors="replace")
        if b"<f" in block:
            for letters, row in FORMULA_WITHOUT_RESULT.findall(block):
                errors[int(row) - 1, _column_index(letters)] = UNCALCULATED_FORMULA
    return errors


def _blocks_of_whole_rows(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a sheet's XML in blocks of about a megabyte that never end inside a row."""
    remainder = b""
    while data := file.read(1 << 20):
        block, end_tag, remainder = (remainder + data).rpartition(b"row>")
        yield block + end_tag


def _column_index(letters: bytes) -> int:
    """Convert a spreadsheet column's letters to its index: A is 0, and AA is 26."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number - 1
