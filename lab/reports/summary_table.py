"""Format a table of results as text, for the terminal and the report page."""

from dataclasses import dataclass

from ...common.comparison import TRAINING_MODES
from ...common.job import Row
from ...common.metric_info import metric_info
from ...server.evaluation.scores import (
    MAX_EXTRA_METRICS,
    STANDARD_METRICS,
    column_title,
    metric_of,
)
from .scoring_data import shared_column
from .summary import ScoreTable

MISSING = "-"
EPSILON_EXPLANATION = (
    "The privacy budget that differential privacy has spent. Lower means stronger privacy."
)
CLOCK_UNIT = "in units of the time that a typical client needs for one epoch"


@dataclass(frozen=True)
class ResultColumn:
    """One result of each group of runs, such as its final accuracy, as text."""

    title: str
    cells: list[str]
    explanation: str
    term: str = ""  # What the explanation defines, if that is only a part of the title.


def format_summary(table: ScoreTable) -> list[list[str]]:
    """Return a table of results as rows of text, header first."""
    rows = table.rows
    best = table.best_means()
    mark = " (highest final mean)" if table.ranking.higher_is_better else " (lowest final mean)"
    columns = {
        "settings": [r["settings"] + (mark if r["settings"] in best else "") for r in rows],
        "runs": [_format_runs(row) for row in rows],
        "rounds": [_format_rounds(row) for row in rows],
        **{column.title: column.cells for column in result_columns(table)},
    }
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def result_columns(table: ScoreTable) -> list[ResultColumn]:
    """Return a table's scores and costs, without the columns in which no run has a value."""
    columns = _score_columns(table) + _other_columns(table)
    return [column for column in columns if set(column.cells) != {MISSING}]


def _score_columns(table: ScoreTable) -> list[ResultColumn]:
    """Return a column for each metric. The metric that ranks the runs comes first."""

    def column(key: str, metric: str, title: str, explanation: str = "") -> ResultColumn:
        info = metric_info(metric)
        values = ((row[f"{key}_mean"], row[f"{key}_std"]) for row in table.rows)
        cells = [" ± ".join(info.digits(v) for v in pair if v is not None) for pair in values]
        return ResultColumn(
            title=f"{title} (%)" if info.is_percent else title,
            cells=[cell or MISSING for cell in cells],
            explanation=explanation or info.explanation,
            term="" if explanation else info.label,
        )

    # For each column of metrics.csv, how the names of its results in a row of the table begin.
    keys = {table.deciding_column: "metric"} if table.deciding_column else {}
    for metric in STANDARD_METRICS:
        keys.setdefault(shared_column(table.runs, metric), metric)
    for name in table.extra_columns[:MAX_EXTRA_METRICS]:
        keys.setdefault(name, name)
    columns = [column(key, metric_of(name), column_title(name)) for name, key in keys.items()]

    key = metric = "accuracy"
    if table.deciding_column:
        key, metric = "metric", metric_of(table.deciding_column)
    beside_first = []
    if table.has_best_round:
        label = metric_info(metric).label
        explanation = f"The {label} in the round that scored best on the validation sets."
        beside_first.append(column(f"best_{key}", metric, f"best-round {label}", explanation))
    if f"{key}_alone_mean" in table.rows[0]:
        if key == "accuracy" and all(row["accuracy_mean"] is None for row in table.rows):
            key = metric = "loss"
        label = metric_info(metric).label
        explanation = f"The {label} when each client trains only on its own data."
        beside_first.append(column(f"{key}_alone", metric, f"{label} alone", explanation))
    return [columns[0], *beside_first, *columns[1:]]


def _other_columns(table: ScoreTable) -> list[ResultColumn]:
    """Return the columns for the site comparison, and for the time, privacy and traffic spent."""
    rows = table.rows
    columns = []

    def add(title: str, key: str, spec: str, explanation: str) -> None:
        if f"{key}_mean" in rows[0]:
            cells = [_format_mean(row, key, spec) for row in rows]
            columns.append(ResultColumn(title, cells, explanation))

    for mode, model in zip(TRAINING_MODES, ("the shared model", "their own model"), strict=True):
        explanation = f"The number of sites that scored better with {model}."
        add(f"sites better {mode}", f"sites_better_{mode}", ".3g", explanation)
    add("simulated time", "clock", ",.1f", f"The length of the run, {CLOCK_UNIT}.")
    if table.target:
        percent = f"{table.target * 100:g}%"
        until = f"until the accuracy first reached {percent}"
        cells = [_format_rounds_to_target(row) for row in rows]
        columns.append(ResultColumn(f"rounds to {percent}", cells, f"The rounds {until}."))
        add(f"time to {percent}", "clock_to_target", ",.1f", f"The simulated time {until}.")
    columns.append(ResultColumn("epsilon", [*map(_format_epsilon, rows)], EPSILON_EXPLANATION))
    sizes = [row["upload_bytes_mean"] for row in rows]
    known_sizes = [size for size in sizes if size]
    if known_sizes and max(known_sizes) > 1.5 * min(known_sizes):
        cells = [f"{size / 1000:,.2f}" if size else MISSING for size in sizes]
        columns.append(ResultColumn("upload (kB)", cells, "The mean size of one client's update."))
    return columns


def _format_mean(row: Row, name: str, spec: str) -> str:
    """Format a value as "mean ± deviation", as the mean alone for one run, or as "-" for none."""
    values = row[f"{name}_mean"], row[f"{name}_std"]
    return " ± ".join(f"{value:{spec}}" for value in values if value is not None) or MISSING


def _format_runs(row: Row) -> str:
    incomplete = [f"{row[kind]} {kind}" for kind in ("failed", "interrupted") if row[kind]]
    return ", ".join([str(row["runs"]), *incomplete])


def _format_rounds(row: Row) -> str:
    if row["rounds_std"]:
        return _format_mean(row, "rounds", ".1f")
    return f"{row['rounds_mean']:.0f}" if row["runs"] else MISSING


def _format_rounds_to_target(row: Row) -> str:
    if row["runs"] and not row["reached_target"]:
        return "not reached"
    text = _format_mean(row, "rounds_to_target", ".1f")
    if row["reached_target"] < row["runs"]:
        text += f" ({row['reached_target']} of {row['runs']})"
    return text


def _format_epsilon(row: Row) -> str:
    if row["epsilon_mean"] is None:
        return MISSING
    text = f"{row['epsilon_mean']:,.2f}"
    return f"{text} (no guarantee)" if row["dp_seeded"] else text
