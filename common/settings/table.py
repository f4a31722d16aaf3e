"""Settings of a table: what to predict, and how to take its columns."""

import csv
import io
from typing import Annotated

from pydantic import BeforeValidator, Field, StringConstraints

from .group import Group

TABLE_MODELS = ("linear", "mlp")


def names_in(text: str | None) -> list[str]:
    """Commas separate them. One that has a comma itself stands in double quotes."""
    cells = next(csv.reader([" ".join((text or "").split())], skipinitialspace=True), [])
    return [name for cell in cells if (name := cell.strip())]


def _names(given: object) -> str:
    text = io.StringIO()
    is_list = isinstance(given, list | tuple)
    csv.writer(text).writerow(given if is_list else names_in(str(given)[:100_000]))  # type: ignore[arg-type]
    return text.getvalue().strip()


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Names = Annotated[str, BeforeValidator(_names), Field(min_length=1, max_length=50_000)]


class TableSettings(Group):
    """Tables"""

    target: Name | None = None
    """The column to predict. The data is then a table: a CSV, Excel or Parquet file. Without
    `dataset`, each client brings its own."""
    text: Name | None = None
    """The one column to predict from, which holds texts. It needs `pretrained`."""
    site_column: Name | None = None
    """Split the one file in `dataset` into a site for each value of this column."""
    ignore: Names | None = None
    """Columns to leave out, as in name,address."""
    categorical: Names | None = None
    """Columns whose values are categories, even if they are numbers or look like identifiers."""
    columns: Names | None = None
    """The names of the columns, in order, for files that have no header."""
