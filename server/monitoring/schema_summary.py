"""Summarize a table's columns for the dashboard and the report."""

from ...common.tables.schema import Schema, columns_by_reason
from ...common.text import format_list

MAX_SCHEMA_NAMES = 50
MAX_SCHEMA_REASONS = 20
MAX_SCHEMA_WARNINGS = 20


def describe_schema(schema: Schema) -> list[tuple[str, str]]:
    """Summarize a table's columns as pairs of a heading and a text. Long lists are shortened."""
    if schema.time:
        target = (
            f"the event, which has happened if {schema.event}. {schema.time.name} is the time to "
            "the event, or to the end of follow-up."
        )
    elif schema.classes:
        target = f"one of {len(schema.classes)} classes: {format_list(schema.classes)}"
    else:
        target = "a number. MAE and RMSE are in its units, and the loss is in standardised ones."
    entries = [("Target", f"{schema.target.name}, {target}")]

    numbers = [column.name for column in schema.columns if column.kind == "number"]
    categories = [
        f"{column.name} ({format_list(column.categories, 4)})"
        for column in schema.columns
        if column.kind == "category"
    ]
    for kind, names in ("Numbers", numbers), ("Categories", categories):
        if names:
            entries.append((f"{kind} ({len(names):,})", format_list(names, MAX_SCHEMA_NAMES)))

    for heading, reasons in ("Left out", schema.left_out), ("Pooled", schema.pooled):
        for reason, names in list(columns_by_reason(reasons).items())[:MAX_SCHEMA_REASONS]:
            text = f"{format_list(names, MAX_SCHEMA_NAMES)}: {reason}"
            entries.append((f"{heading} ({len(names):,})", text))
    return entries
