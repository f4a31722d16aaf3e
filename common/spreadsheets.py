"""Writing CSV files, which people open in spreadsheets."""

import csv
import io
from collections.abc import Iterable, Sequence


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    return csv_lines([header, *rows])


def csv_lines(rows: Iterable[Sequence[object]]) -> bytes:
    def inert(cell: object) -> object:
        """A spreadsheet would run a class or a folder that is called =cmd() as a formula."""
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue().encode(errors="replace")
