"""Writing a table as an Excel workbook of one sheet (ECMA-376), in which no cell is a formula.

A cell becomes a number or a date only if it loses nothing by that. So 007 is text, and so is an
identifier of more digits than the 15 that Excel keeps.
"""

import datetime
import re
import zipfile
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from ...common.errors import InputError
from .cells import as_bytes, as_text, blocks, joined

MOST_ROWS, LONGEST_CELL = 1_048_575, 32_767  # Excel's limits, less a row for the header
PLAIN_NUMBER = r"^-?((0|[1-9][0-9]{0,14})(\.[0-9]+)?|[1-9](\.[0-9]+)?[eE][-+]?[0-9]{1,2})$"
DATE = r"^(19|2[0-9])[0-9]{2}-[0-9]{2}-[0-9]{2}( [0-9]{2}:[0-9]{2}:[0-9]{2})?$"
NOT_XML = "[\x00-\x08\x0b-\x1f\ufffe\uffff]|_x[0-9A-Fa-f]{4}_"
DAY_ZERO = datetime.datetime(1899, 12, 30)

HOME = "http://schemas.openxmlformats.org"
MAIN = f'xmlns="{HOME}/spreadsheetml/2006/main"'
LINKS = f"{HOME}/officeDocument/2006/relationships"
TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml"
PARTS = {
    "[Content_Types].xml": (
        f'<Types xmlns="{HOME}/package/2006/content-types"><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        f'<Override PartName="/xl/workbook.xml" ContentType="{TYPE}.sheet.main+xml"/>'
        f'<Override PartName="/xl/worksheets/sheet1.xml" ContentType="{TYPE}.worksheet+xml"/>'
        f'<Override PartName="/xl/styles.xml" ContentType="{TYPE}.styles+xml"/></Types>'
    ),
    "_rels/.rels": (
        f'<Relationships xmlns="{HOME}/package/2006/relationships"><Relationship Id="rId1" '
        f'Type="{LINKS}/officeDocument" Target="xl/workbook.xml"/></Relationships>'
    ),
    "xl/workbook.xml": (
        f'<workbook {MAIN} xmlns:r="{LINKS}"><sheets>'
        '<sheet name="Predictions" sheetId="1" r:id="rId1"/></sheets></workbook>'
    ),
    "xl/_rels/workbook.xml.rels": (
        f'<Relationships xmlns="{HOME}/package/2006/relationships">'
        f'<Relationship Id="rId1" Type="{LINKS}/worksheet" Target="worksheets/sheet1.xml"/>'
        f'<Relationship Id="rId2" Type="{LINKS}/styles" Target="styles.xml"/></Relationships>'
    ),
    # Style 1 is a date, and style 2 a date with its time.
    "xl/styles.xml": (
        f'<styleSheet {MAIN}><fonts count="1"><font><sz val="11"/><name val="Calibri"/></font>'
        '</fonts><fills count="2"><fill><patternFill patternType="none"/></fill>'
        '<fill><patternFill patternType="gray125"/></fill></fills>'
        '<borders count="1"><border/></borders><cellStyleXfs count="1"><xf/></cellStyleXfs>'
        '<cellXfs count="3"><xf xfId="0"/><xf numFmtId="14" xfId="0" applyNumberFormat="1"/>'
        '<xf numFmtId="22" xfId="0" applyNumberFormat="1"/></cellXfs><cellStyles count="1">'
        '<cellStyle name="Normal" xfId="0" builtinId="0"/></cellStyles></styleSheet>'
    ),
}


def write_xlsx(table: pa.Table, decimal_mark: str, file: BinaryIO) -> None:
    """`decimal_mark` is that of the numbers which the table has as text."""
    if table.num_rows > MOST_ROWS:
        raise InputError(
            f"A sheet holds {MOST_ROWS:,} rows, and there are {table.num_rows:,}. "
            "Write a .csv or a .parquet file."
        )
    header = as_bytes(_words(pa.array(table.column_names, pa.string()))).decode()
    start = (
        f'<worksheet {MAIN}><dimension ref="A1:{_letters(table.num_columns)}{table.num_rows + 1}"/>'
        f'<cols><col min="1" max="{table.num_columns}" width="16" customWidth="1"/></cols>'
        f"<sheetData><row>{header}</row>"
    )
    may_be_huge = 200 * table.num_rows * table.num_columns + 6 * table.nbytes > zipfile.ZIP64_LIMIT
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        for name, content in PARTS.items():
            book.writestr(name, content)
        with book.open("xl/worksheets/sheet1.xml", "w", force_zip64=may_be_huge) as sheet:
            sheet.write(start.encode())
            for block in blocks(table):
                cells = (_cells(column, decimal_mark) for column in block.columns)
                sheet.write(as_bytes(joined("<row>", *cells, "</row>")))
            sheet.write(b"</sheetData></worksheet>")


def _cells(column: pa.Array, decimal_mark: str) -> pa.Array:
    encoded = as_text(column).dictionary_encode()
    text = digits = encoded.dictionary
    is_number = pa.scalar(True)
    if decimal_mark == "," and pa.types.is_string(column.type):  # 1.234 is then a thousand.
        is_number = pc.invert(pc.match_substring(text, "."))
        digits = pc.replace_substring(text, ",", ".")
    is_number = pc.and_(is_number, pc.match_substring_regex(digits, PLAIN_NUMBER))
    cells = joined("<c><v>", digits, "</v></c>")
    if not pc.all(is_number).as_py():
        cells = pc.if_else(is_number, cells, _words(text))
    if pc.any(is_date := pc.match_substring_regex(text, DATE)).as_py():
        dates = pa.array(map(_date, text.filter(is_date).to_pylist()), pa.string())
        cells = pc.replace_with_mask(cells, is_date, pc.coalesce(dates, cells.filter(is_date)))
    return cells.take(encoded.indices)


def _words(text: pa.Array) -> pa.Array:
    if pc.max(pc.utf8_length(text)).as_py() > LONGEST_CELL:
        raise InputError(
            f"A cell has more than the {LONGEST_CELL:,} letters that Excel holds. "
            "Write a .csv or a .parquet file."
        )
    if pc.any(pc.match_substring_regex(text, NOT_XML)).as_py():
        text = pa.array(re.sub(NOT_XML, _escaped, cell) for cell in text.to_pylist())
    for char, entity in ("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"):
        text = pc.replace_substring(text, char, entity)
    cells = joined('<c t="inlineStr"><is><t xml:space="preserve">', text, "</t></is></c>")
    return pc.if_else(pc.equal(text, ""), "<c/>", cells)


def _escaped(match: re.Match[str]) -> str:
    return f"_x{ord(match[0][0]):04X}_{match[0][1:]}"


def _date(text: str) -> str | None:
    try:
        days = (datetime.datetime.fromisoformat(text) - DAY_ZERO) / datetime.timedelta(1)
    except ValueError:
        return None
    # Excel has a 29 February 1900, so its earlier days are off by one.
    return f'<c s="{2 if days % 1 else 1}"><v>{days}</v></c>' if days > 60 else None


def _letters(column: int) -> str:
    before, last = divmod(column - 1, 26)
    return (_letters(before) if before else "") + chr(ord("A") + last)
