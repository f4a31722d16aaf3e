"""What calamine does not tell of an .xlsx file: its errors, and its size before it is loaded.

It reads #DIV/0! as an empty cell, and one stray value in a far corner makes it ask for more memory
than there is, which ends the process. One search of each sheet's XML finds both.
"""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

from .spelling import NOT_CALCULATED
from .table import MAX_SHEET_CELLS, check_size

_CELL = rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"'
COLUMN = re.compile(rb' r="([A-Z]+)\d+"[^>]*+(?<!/)><(?!/)')  # of a cell that holds something
FILLED = re.compile(rb' r="[A-Z]+(\d+)"[^>]*+(?<!/)><(?!/)')
ERROR = re.compile(_CELL + rb'[^>]* t="e"[^>]*>(?:(?!c>).)*?v>([^<]+)<', re.DOTALL)
NO_RESULT = re.compile(
    _CELL + rb'(?![^>]* t="str")[^>]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)

Faults = dict[tuple[int, int], str]  # by row and column, from 0


def survey(path: Path) -> dict[str, Faults]:
    """The cells of each sheet that hold an error. A sheet past the limits is refused."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        faults = {}
        for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(
            ".//{*}sheet"
        ):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            part = posixpath.normpath(posixpath.join("/xl", targets.get(link, "")))[1:]
            if part in archive.namelist():
                with archive.open(part) as file:
                    faults[sheet.get("name", "")] = _survey_sheet(path, file)
        return faults


def _survey_sheet(path: Path, file: IO[bytes]) -> Faults:
    faults: Faults = {}
    width = 0
    for block in _whole_rows(file):
        if letters := set(COLUMN.findall(block)):
            width = max(width, *(_index(column) + 1 for column in letters))
            last = (FILLED.findall(block[-2000:]) or FILLED.findall(block))[-1]
            check_size(path, int(last), width, MAX_SHEET_CELLS)
        for column, row, error in ERROR.findall(block) if b' t="e"' in block else ():
            faults[int(row) - 1, _index(column)] = error.decode(errors="replace")
        for column, row in NO_RESULT.findall(block) if b"<f" in block else ():
            faults[int(row) - 1, _index(column)] = NOT_CALCULATED
    return faults


def _whole_rows(file: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while more := file.read(1 << 20):
        block, end, rest = (rest + more).rpartition(b"row>")
        yield block + end


def _index(letters: bytes) -> int:
    """A is 0 and AA is 26."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1
