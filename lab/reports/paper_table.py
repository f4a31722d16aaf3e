"""The content of the result tables for a paper. `table_formats.py` writes them to files.

The runs are divided into *blocks*, one for each experimental condition, such as how unevenly the
data is split. Methods are compared only within a block, and a clear winner is shown in bold.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...common.deciding_metric import DecidingMetric
from ...common.metric_info import metric_info
from ...server.evaluation.scores import WORST_TENTH_PREFIX, column_title, metric_of
from ...server.monitoring.view import RunView
from .labels import group_by_problem, labels_by_condition
from .runs import RunGroups, bytes_to_target, completed, deciding_metrics, mean_and_std
from .scoring_data import shared_column
from .summary import ResultsSummary, ScoreTable, worst_tenth_columns

SIGNIFICANCE = 0.05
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
    """Build a paper's tables: the results for each data scored on, and any tuned settings."""
    tables = [_results_table(table, summary) for table in summary.tables]
    if summary.tuning:
        names, *chosen = summary.tuning
        header = [("Method", ""), *((name, "") for name in names[1:])]
        block = [[TableCell(text) for text in row] for row in chosen]
        tables.append(PaperTable(summary.tuning_note, header, {"": block}))
    return tables


def _results_table(table: ScoreTable, summary: ResultsSummary) -> PaperTable:
    columns = _columns(completed(table.runs), table)
    blocks = group_by_problem(table.groups)
    may_rank = len(deciding_metrics(table.runs)) == 1
    rows = {heading: _rows(groups, columns, may_rank) for heading, groups in blocks.items()}
    header = [("Method", ""), *(column.title for column in columns)]
    sentences = [*_caption(table, columns), *summary.warnings]
    if len(summary.tables) > 1:
        sentences.insert(0, f"Scored on {table.scored_on}.")
    entries = (entry for block in rows.values() for row in block for entry in row[1:])
    if any(" of " in entry.text for entry in entries):
        sentences.append("A count in parentheses says how many of the runs have that value.")
    return PaperTable(" ".join(sentences), header, rows)


def paired_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of the paired t-test, given each pair's difference."""
    from scipy.special import stdtr

    if len(differences) < 2 or not any(differences):
        return 1.0
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    t = abs(statistics.fmean(differences)) / error if error else math.inf
    return float(2 * stdtr(len(differences) - 1, -t))


def _clear_winner(groups: RunGroups, column: Column) -> str | None:
    """Return the label of the method that clearly beats every other method, or None.

    Methods that faced different conditions, such as data splits, have no winner.

    The method with the best mean in `column` is compared with each other method by a paired t-test,
    which asks whether its lead could be chance. Runs with the same seed form a pair, because they
    have the same shards and initial weights. The method must pass every test, so making several
    tests does not raise the risk of a false winner, and needs no correction.
    """
    scores = {
        label: {
            run.experiment.schedule.seed: column.sign * value
            for run in completed(runs)
            if math.isfinite(value := column.value(run))
        }
        for label, runs in groups.items()
        if not runs[0].is_centralized
    }
    scores = {label: by_seed for label, by_seed in scores.items() if by_seed}
    if len(scores) < 2 or len(labels_by_condition({k: groups[k] for k in scores})) > 1:
        return None
    best = max(scores, key=lambda label: statistics.fmean(scores[label].values()))
    leader = scores.pop(best)
    if len(leader) < len(groups[best]):  # Its mean leaves out the seeds on which it failed.
        return None
    for other in scores.values():
        leads = [leader[seed] - other[seed] for seed in leader if seed in other]
        if sum(leads) <= 0 or paired_p_value(leads) >= SIGNIFICANCE:
            return None
    return best


def _rows(groups: RunGroups, columns: Sequence[Column], may_rank: bool) -> list[list[TableCell]]:
    winners = [_clear_winner(groups, column) if may_rank else None for column in columns]
    return [
        [
            TableCell(label),
            *(
                TableCell(_format_entry(runs, column), is_bold=label == winner)
                for column, winner in zip(columns, winners, strict=True)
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


def _caption(table: ScoreTable, columns: Sequence[Column]) -> list[str]:
    seeds = len({run.experiment.schedule.seed for run in table.runs})
    sentences = ["Results with one seed, so differences may be chance."]
    if seeds > 1:
        sentences = [
            f"Mean ± sample standard deviation over {seeds} seeds.",
            "A score is bold if it is better than every other for the same problem, by a two-sided "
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
