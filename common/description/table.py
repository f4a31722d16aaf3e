"""Build the rows of description.csv, the file of summary statistics that `--describe` writes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..tables.schema import ColumnSchema, Schema
from .summary import CELLS, MOMENTS, Summary

FILE = "description.csv"
ALL_SITES = "all"  # The site of the pooled rows.
OTHER_LEVEL = "(other)"  # The level of the values that are none of the schema's categories.
MAX_OUTCOMES = 10

Row = dict[str, Any]


def described_columns(schema: Schema) -> list[ColumnSchema]:
    """Return the table's columns that get summary statistics, beginning with the target column."""
    return [schema.target, *filter(None, [schema.time]), *schema.columns]


def outcomes(schema: Schema) -> Sequence[str]:
    """Return the target's classes, for each of which `--describe` also summarizes the columns.

    The result is empty if the target is a number or has more than `MAX_OUTCOMES` classes.
    """
    classes = schema.target.categories
    return classes if len(classes) <= MAX_OUTCOMES else ()


def description_rows(column: ColumnSchema, shown: Summary, sizes: Mapping[str, int]) -> list[Row]:
    """Return one column's summary statistics as rows of description.csv.

    `sizes` gives the name and the number of rows of each group, such as a site. A group's first row
    counts the cells with a value and without. A row for each category follows. A figure that is
    hidden for privacy, or does not apply, is None.
    """
    rows = []
    levels = list(column.categories)
    if levels and (shown[:, len(levels)] != 0).any():
        levels.append(OTHER_LEVEL)
    for (group, size), entries in zip(sizes.items(), shown, strict=True):
        *counts, missing = (None if math.isnan(n) else round(n) for n in entries[CELLS])
        # The 13th decimal of a site's figure is an error of its fixed-point encoding.
        mean, sd = (None if math.isnan(x) else round(float(x), 12) for x in entries[MOMENTS])
        present = None if missing is None else size - missing
        first = {"column": column.name, "level": "", "site": group}
        rows.append(first | {"count": present, "missing": missing, "mean": mean, "sd": sd})
        for level, count in zip(levels, counts, strict=False):
            figures = {"count": count, "missing": None, "mean": None, "sd": None}
            rows.append(first | {"level": level} | figures)
    return rows
