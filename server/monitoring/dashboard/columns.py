"""A table's schema in short, as the dashboard and the report both give it."""

from ....common.tables.schema import Schema
from ....common.text import listed

MOST_NAMES, MOST_REASONS, MOST_WARNINGS = 50, 20, 20
UNITS = "MAE and RMSE are in its units, and the loss is in standardised ones."


def in_short(schema: Schema) -> list[tuple[str, str]]:
    """Terms, each with its text. Long lists are cut, and schema.toml has them whole."""
    name, classes = schema.target.name, schema.classes
    what = f"one of {len(classes)} classes: {listed(classes)}" if classes else f"a number. {UNITS}"
    groups = {
        "Numbers": [field.name for field in schema.columns if field.kind == "number"],
        "Categories": [
            f"{field.name} ({listed(field.categories, 4)})"
            for field in schema.columns
            if field.kind == "category"
        ],
    }
    lines = [("Target", f"{name}, {what}")]
    lines += [
        (f"{kind} ({len(names):,})", listed(names, MOST_NAMES))
        for kind, names in groups.items()
        if names
    ]

    by_reason: dict[str, list[str]] = {}
    for column, reason in schema.left_out:
        by_reason.setdefault(reason, []).append(column)
    return lines + [
        (f"Left out ({len(names):,})", f"{listed(names, MOST_NAMES)}: {reason}")
        for reason, names in list(by_reason.items())[:MOST_REASONS]
    ]
