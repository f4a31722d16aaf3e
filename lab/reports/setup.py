"""The report's sections on how runs were set up: a table's columns, and the settings."""

from collections.abc import Sequence

from ...server.monitoring.dashboard.columns import MOST_WARNINGS, in_short
from . import page
from .comparison import StoredRun
from .effective import in_doubt

IN_DOUBT = (
    "Your own optimizer ignores momentum and weight_decay, your own fit uses only the settings "
    "that it reads, and data that comes as sites is not split. A run does not record which it had."
)


def columns(runs: Sequence[StoredRun]) -> list[str]:
    """Of several runs, what they have in common."""
    if not (each := [in_short(run.schema) for run in runs if run.schema]):
        return []
    shared = [pair for pair in each[0] if all(pair in other for other in each)]
    parts = [page.heading("Columns"), page.terms(shared)]
    if any(len(pairs) > len(shared) for pairs in each):
        parts += [page.paragraph("The runs' columns differ. Each one's schema.toml has its own.")]
    warnings = list(dict.fromkeys(text for run in runs for text in run.schema_warnings))
    return parts + [page.paragraph(text, warning=True) for text in warnings[:MOST_WARNINGS]]


def settings(runs: Sequence[StoredRun]) -> list[str]:
    flats = [run.experiment.flat() for run in runs]
    used = {name for run in runs for name in run.settings}
    shared = [
        (name, value)
        for name, value in flats[0].items()
        if name in used and all(flat.get(name) == value for flat in flats)
    ]
    rows = [("rounds planned" if name == "rounds" else name, value) for name, value in shared]
    unsure, header = (
        {name for run in runs for name in in_doubt(run.experiment)},
        ("setting", "value"),
    )
    title = "Settings" if len(runs) == 1 else "Settings that all share"
    parts = [page.heading(title), page.table([header, *(r for r in rows if r[0] not in unsure)])]
    if rows := [row for row in rows if row[0] in unsure]:
        title = "Settings that may have had no effect"
        parts += [page.heading(title), page.paragraph(IN_DOUBT), page.table([header, *rows])]
    return parts
