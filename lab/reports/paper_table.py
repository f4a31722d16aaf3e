"""The content of the result tables for a paper. `table_formats.py` writes them to files.

The runs are divided into *blocks*, one for each experimental condition, such as how unevenly the
data is split. Methods are compared only within a block, and a significant lead is shown in bold.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.deciding_metric import DecidingMetric
from ...common.metric_info import metric_info
from ...common.settings import CUSTOM
from ...common.text import format_list
from ...server.evaluation.scores import WORST_TENTH_PREFIX, column_title, metric_of
from ...server.monitoring.view import RunView
from .labels import group_by_problem
from .runs import RunGroups, bytes_to_target, completed, deciding_metrics, mean_and_std
from .scoring_data import shared_column
from .significance import SIGNIFICANCE, significant_leader
from .summary import ResultsSummary, ScoreTable, worst_tenth_columns

MAX_OWN_METRICS = 3  # How many of a user's metrics are shown if none of them decides.
MISSING = "-"


@dataclass(frozen=True)
class TableCell:
    """One cell of a table."""

    text: str
    is_bold: bool = False


@dataclass(frozen=True)
class PaperTable:
    """A table as plain text, in no particular format."""

    name: str  # "results" or "tuning", with a number if there are several.
    caption: str
    header: Sequence[tuple[str, str]]  # The two lines of each column's title.
    blocks: Mapping[
        str, Sequence[Sequence[TableCell]]
    ]  # The rows under each heading, which may be "".


@dataclass(frozen=True)
class Column:
    """A column of the results: its title, how a run's value is found, and how it is shown."""

    title: tuple[str, str]
    value: Callable[[RunView], float]  # NaN if the run has none.
    spec: str
    scale: float = 1
    sign: int = 0  # 1 if higher is better and -1 if lower is. With 0, no entry is bold.
    missing: str = MISSING  # What a row says if none of its runs has a value.


def paper_tables(summary: ResultsSummary) -> list[PaperTable]:
    """Build a paper's tables: the results on each data set, and any tuned settings."""
    tables = [
        results_table(table, summary, f"results-{number}" if number > 1 else "results")
        for number, table in enumerate(summary.tables, 1)
    ]
    if summary.tuning:
        names, *chosen = summary.tuning
        header = [("Method", ""), *((name, "") for name in names[1:])]
        block = [[TableCell(text) for text in row] for row in chosen]
        tables.append(PaperTable("tuning", summary.tuning_note, header, {"": block}))
    return tables


def results_table(table: ScoreTable, summary: ResultsSummary, name: str = "results") -> PaperTable:
    """Build the table of the runs that were scored on the same data, in blocks by condition."""
    columns = _columns(completed(table.runs), table)
    blocks = group_by_problem(table.groups)
    may_rank = len(deciding_metrics(table.runs)) == 1
    rows = {heading: _rows(groups, columns, may_rank) for heading, groups in blocks.items()}
    header = [("Method", ""), *(column.title for column in columns)]
    sentences = [_describe_setup(table), *_caption(table, columns), *summary.warnings]
    entries = (entry for block in rows.values() for row in block for entry in row[1:])
    if any(" of " in entry.text for entry in entries):
        sentences.append("A count in parentheses says how many of the runs have that value.")
    return PaperTable(name, " ".join(sentences), header, rows)


def _rows(groups: RunGroups, columns: Sequence[Column], may_rank: bool) -> list[list[TableCell]]:
    leaders = [significant_leader(groups, c.value, c.sign) if may_rank else None for c in columns]
    return [
        [
            TableCell(label),
            *(
                TableCell(_format_entry(runs, column), is_bold=label == leader)
                for column, leader in zip(columns, leaders, strict=True)
            ),
        ]
        for label, runs in groups.items()
    ]


def _format_entry(runs: Sequence[RunView], column: Column) -> str:
    """Format a result's mean and standard deviation over seeds, noting any runs left out."""
    values = [value for run in completed(runs) if math.isfinite(value := column.value(run))]
    if not values:
        return column.missing if completed(runs) else "no result"
    numbers = (number * column.scale for number in mean_and_std(values) if number is not None)
    text = " ± ".join(f"{number:{column.spec}}" for number in numbers)
    return text if len(values) == len(runs) else f"{text} ({len(values)} of {len(runs)})"


def _columns(runs: Sequence[RunView], table: ScoreTable) -> list[Column]:
    """Return the results table's columns, such as accuracy, for which any run has a value."""

    def score_column(name: str, title: str, detail: str, sign: int, is_last: bool) -> Column:
        is_percent = metric_info(metric_of(name.removeprefix("worst_"))).is_percent
        value = RunView.final_value if is_last else RunView.chosen_value
        return Column(
            title=(title[0].upper() + title[1:], f"{detail} (%)".strip() if is_percent else detail),
            value=lambda run: value(run, name),
            spec=".1f" if is_percent else ".4g",
            scale=100 if is_percent else 1,
            sign=sign,
        )

    metric = table.ranking
    name = shared_column(runs, metric.name)
    title = column_title(name)
    columns = []
    if table.has_best_round:
        columns.append(score_column(name, title, "best round", metric.sign, is_last=False))
    detail = "last round" if table.has_best_round else ""
    columns.append(score_column(name, title, detail, metric.sign, is_last=True))
    if not any(run.score_series(metric.name) for run in runs):
        for name in table.extra_columns[:MAX_OWN_METRICS]:
            columns.append(score_column(name, column_title(name), "", sign=0, is_last=True))
    for name in worst_tenth_columns(runs):
        tail = DecidingMetric.parse(name.removeprefix(WORST_TENTH_PREFIX))
        sign = metric.sign if tail.name == metric.name else tail.sign
        detail = metric_info(tail.name).label
        columns.append(score_column(name, "worst tenth", detail, sign, is_last=False))
    columns.append(Column(("Epsilon", ""), lambda run: run.final_value("epsilon"), ".2f"))
    columns = [c for c in columns if any(math.isfinite(c.value(run)) for run in runs)]
    return columns + (_target_columns(runs, table.target) if table.target else [])


def _target_columns(runs: Sequence[RunView], target: float) -> list[Column]:
    """Return the columns for the rounds and the uploaded bytes until the accuracy is `target`."""

    def rounds(run: RunView) -> float:
        return math.nan if (number := run.rounds_to(target)) is None else number

    def uploaded(run: RunView) -> float:
        return bytes_to_target(run, target)

    smallest = min(filter(math.isfinite, map(uploaded, runs)), default=1e6)
    unit, scale = ("MB", 1e-6) if smallest >= 1e6 else ("kB", 1e-3)
    detail = f"to {100 * target:g}%"
    return [
        Column(("Rounds", detail), rounds, ".1f", missing="not reached"),
        Column((f"Upload ({unit})", detail), uploaded, ".1f", scale),
    ]


def _describe_setup(table: ScoreTable) -> str:
    """Return the sentence of a caption that names the data and the models."""
    if not completed(table.runs):
        return "No run has finished."
    settings = (run.experiment.model for run in table.runs)
    models = dict.fromkeys(each.pretrained or each.model for each in settings)
    names = [Path(model).name for model in models if model and model != CUSTOM]
    if len(names) < len(models):  # A model from a Python program has no name.
        return f"Scored on {table.scored_on}."
    noun = "models" if len(names) > 1 else "model"
    return f"Scored on {table.scored_on}, with the {noun} {format_list(names)}."


def _caption(table: ScoreTable, columns: Sequence[Column]) -> list[str]:
    seeds = len({run.experiment.schedule.seed for run in table.runs})
    sentences = ["Results with one seed, so differences may be chance."]
    if seeds > 1:
        sentences = [
            f"Mean ± sample standard deviation over {seeds} seeds.",
            "A score is bold if it is better than every other in its block, by a two-sided "
            f"paired t-test over the seeds at the {SIGNIFICANCE:.0%} level.",
        ]
    if table.has_best_round:
        sentences.append("The best round is chosen on validation data.")
    if any(column.title[0] == "Worst tenth" for column in columns):
        which = "the best" if table.has_best_round else "the last"
        sentences.append(
            "The worst tenth is the mean over the 10% of clients that score worst on their own "
            f"holdouts, in {which} round."
        )
    return sentences
