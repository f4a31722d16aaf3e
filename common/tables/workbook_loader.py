"""Loads the cells of a workbook's visible sheets. `excel_reader.py` runs this file as a program.

    python workbook_loader.py MAX_ROWS MAX_COLUMNS MAX_CELLS < book.xlsx

The calamine library allocates every cell up to a sheet's farthest value, and ends its process if
that fails. In a process of its own it can do no harm. It also reads an error such as #DIV/0! as an
empty cell, so the XML of .xlsx and .ods files is scanned for those.

The output is a series of pickled pairs. This file imports nothing of fedloom, to start quickly.

    ("start", name)                 The sheet that is loaded next.
    ("size", (rows, columns))       That sheet is past the limits. Nothing follows.
    ("sheet", (cells, merged))      Its rows from cell A1 on, and its ranges of merged cells.
    ("damaged", cause)              The file cannot be read. Nothing follows.
"""

import io
import pickle
import posixpath
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

SheetCells = list[list[Any]]  # A sheet's rows, starting at cell A1.
Position = tuple[int, int]  # A row and a column, both counted from 0.
MergedRanges = list[tuple[Position, Position]]  # The first and the last cell of each.
ErrorCells = dict[Position, str]

DAMAGED_FILE_ERRORS = (
    CalamineError,
    ElementTree.ParseError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)
UNCALCULATED_FORMULA = "#FORMULA!"  # The text that `cell_syntax.py` knows by this name.

# Patterns for a sheet's XML, in which a cell is written like <c r="B2" t="e"><v>#DIV/0!</v></c>.
_CELL_START = rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"'
COLUMN_OF_FILLED_CELL = re.compile(rb' r="([A-Z]+)\d+"[^>]*+(?<!/)><(?!/)')
ROW_OF_FILLED_CELL = re.compile(rb' r="[A-Z]+(\d+)"[^>]*+(?<!/)><(?!/)')
ERROR_CELL = re.compile(_CELL_START + rb'[^>]* t="e"[^>]*>(?:(?!c>).)*?v>([^<]+)<', re.DOTALL)
FORMULA_WITHOUT_RESULT = re.compile(
    _CELL_START + rb'(?![^>]* t="str")[^>]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
# XML namespaces of OpenDocument.
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


def main() -> None:
    """Load the workbook on standard input, and write its sheets to standard output."""
    content = sys.stdin.buffer.read()
    try:
        archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
        members = archive.namelist() if archive else []
        ods_sheets = _scan_ods(archive) if archive and "content.xml" in members else {}
        xlsx_sheets = _xlsx_members(archive) if archive and "xl/workbook.xml" in members else {}
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        for each in workbook.sheets_metadata:
            if each.visible != SheetVisibleEnum.Visible:
                continue
            _send("start", each.name)
            errors, merged = ods_sheets.get(each.name, ({}, []))
            if archive and xlsx_sheets.get(each.name) in members:
                with archive.open(xlsx_sheets[each.name]) as file:
                    errors = _scan_xlsx_sheet(file)
            sheet = workbook.get_sheet_by_name(each.name)
            with suppress(*DAMAGED_FILE_ERRORS):  # calamine has these for .xls and .xlsx only.
                merged = sheet.merged_cell_ranges or merged
            _send("sheet", (_load_cells(sheet, errors), merged))
    except DAMAGED_FILE_ERRORS as error:
        _send("damaged", str(error))


def _send(kind: str, content: object) -> None:
    pickle.dump((kind, content), sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _check_size(rows: int, columns: int) -> None:
    """Report a sheet's size and exit, if it is past the limits in the program's arguments."""
    max_rows, max_columns, max_cells = map(int, sys.argv[1:])
    if rows > max_rows or columns > max_columns or rows * columns > max_cells:
        _send("size", (rows, columns))
        sys.exit()


def _load_cells(sheet: CalamineSheet, errors: ErrorCells) -> SheetCells:
    """Return a sheet's cells, with each error cell as the text that the spreadsheet shows."""
    # calamine takes error cells for empty ones, so they may lie outside the area it returns.
    corners = [*errors, sheet.end or (-1, -1)]
    height, width = (max(indices) + 1 for indices in zip(*corners, strict=True))
    _check_size(height, width)
    rows: SheetCells = sheet.to_python(skip_empty_area=False)
    if errors:
        rows += [[] for _ in range(height - len(rows))]
        for cells in rows:
            cells += [""] * (width - len(cells))
        for (row, column), error in errors.items():
            rows[row][column] = error
    return rows


def _scan_ods(archive: zipfile.ZipFile) -> dict[str, tuple[ErrorCells, MergedRanges]]:
    """Return the error cells and the merged cells of each sheet in an OpenDocument file."""
    sheets: dict[str, tuple[ErrorCells, MergedRanges]] = {}
    errors: ErrorCells = {}
    merged: MergedRanges = []
    row = 0
    for _, element in ElementTree.iterparse(archive.open("content.xml")):
        if element.tag == f"{TABLE}table":
            sheets[element.get(f"{TABLE}name", "")] = errors, merged
            errors, merged, row = {}, [], 0
        elif element.tag == f"{TABLE}table-row":
            rows = range(row, row + int(element.get(f"{TABLE}number-rows-repeated", 1)))
            column = 0
            for cell in element:
                repeats = int(cell.get(f"{TABLE}number-columns-repeated", 1))
                if (span := int(cell.get(f"{TABLE}number-rows-spanned", 1))) > 1:
                    merged.append(((row, column), (row + span - 1, column)))
                if cell.get(f"{CALC}value-type") == "error":
                    _check_size(rows.stop, column + repeats)
                    text = "".join(cell.itertext()).strip()
                    text = text if text.startswith("#") else "#ERROR!"  # As in Err:502.
                    errors |= {(at, column + n): text for at in rows for n in range(repeats)}
                column += repeats
            row = rows.stop
            element.clear()
    return sheets


def _xlsx_members(archive: zipfile.ZipFile) -> dict[str, str]:
    """Return the name of each sheet's XML file in an .xlsx file."""
    # workbook.xml gives each sheet a relationship ID, which the .rels file maps to a file.
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {each.get("Id"): each.get("Target", "") for each in relationships}
    members = {}
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
        sheet_id = next((value for key, value in sheet.items() if key.endswith("}id")), None)
        member = posixpath.normpath(posixpath.join("/xl", targets.get(sheet_id, "")))
        members[sheet.get("name", "")] = member[1:]
    return members


def _scan_xlsx_sheet(file: IO[bytes]) -> ErrorCells:
    """Return the error cells in one sheet's XML, and refuse the sheet if it is too large."""
    errors: ErrorCells = {}
    width = 0
    for block in _blocks_of_whole_rows(file):
        if used_columns := set(COLUMN_OF_FILLED_CELL.findall(block)):
            width = max(width, *(_column_index(letters) + 1 for letters in used_columns))
            # The last filled cell is nearly always close to the block's end.
            rows = ROW_OF_FILLED_CELL.findall(block[-2000:]) or ROW_OF_FILLED_CELL.findall(block)
            _check_size(int(rows[-1]), width)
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


if __name__ == "__main__":
    main()
