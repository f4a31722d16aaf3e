"""Describe a round's scores in words. Each score names the data that it was measured on."""

import math
from collections.abc import Iterator

from ...common.deciding_metric import DecidingMetric
from ...common.job import Row
from ...common.metric_info import METRICS, SOURCE_NAMES, describe_cases, metric_info
from ...common.settings import Experiment
from ...common.tasks.table_metrics import POOLED_METRICS
from ...common.text import align_columns, format_duration, pluralize
from .scores import (
    SCORE_SOURCES,
    STANDARD_METRICS,
    column_title,
    coverage_note,
    metric_of,
    score_columns,
    source_of,
)

SCORES_IN_ROUND_LINE = 2
SCORES_IN_SENTENCE = 3
MAX_OWN_METRICS = 3


def describe_score(row: Row, column: str) -> str:
    """Return a phrase such as "test accuracy 91.2%" or "holdout AUC 0.870 (over 3 of 4 sites)"."""
    value = metric_info(metric_of(column)).format(row[column])
    return f"{column_title(column)} {value}{coverage_note(row, column)}"


def describe_scores(
    row: Row, deciding: DecidingMetric | None = None, limit: int = SCORES_IN_SENTENCE
) -> list[str]:
    """Return a phrase for each of a round's `limit` main scores, and for the user's own metrics."""
    return [describe_score(row, column) for column in main_columns(row, deciding, limit)]


def main_columns(row: Row, deciding: DecidingMetric | None, limit: int) -> list[str]:
    """Choose the scores of a round to show where there is room for only `limit` of them.

    The metric that picks the best round comes first: on the test set, the holdouts and the
    validation sets. Up to three of the user's own metrics are shown even beyond the limit.
    """
    columns = _ordered_columns(row, deciding)
    if not columns:
        return []
    first = columns[0]
    same_metric = [column for column in columns if metric_of(column) == metric_of(first)]
    others = [c for c in columns if c not in same_metric and source_of(c) == source_of(first)]
    own = [column for column in others if metric_of(column) not in METRICS][:MAX_OWN_METRICS]
    if metric_of(first) != "loss" and source_of(first) == "holdout":
        others = [column for column in others if column != "holdout_loss"]
    # The validation score has priority over a second source, since it chooses the best round.
    ranked = dict.fromkeys([first, *own, *reversed(same_metric), *others])
    chosen = list(ranked)[: max(limit, 1 + len(own))]
    return sorted(chosen, key=columns.index)


def _ordered_columns(row: Row, deciding: DecidingMetric | None) -> list[str]:
    """Return a round's finite scores, ordered by their source and then by their metric."""
    order = [deciding.name, *METRICS] if deciding else [*METRICS]

    def position(column: str) -> tuple[int, int]:
        metric = metric_of(column)
        rank = order.index(metric) if metric in order else len(order)
        return SCORE_SOURCES.index(source_of(column)), rank

    return sorted((c for c in score_columns(row) if math.isfinite(row[c])), key=position)


def describe_round(row: Row, experiment: Experiment, deciding: DecidingMetric | None) -> str:
    """Return the line that the terminal prints after a round, or an iteration of a regression."""
    phrases = describe_scores(row, deciding, SCORES_IN_ROUND_LINE)
    if "train_loss" in row:
        phrases.append(describe_score(row, "train_loss"))
    if "epsilon" in row:
        phrases.append(f"epsilon {row['epsilon']:,.3f}")
    if row["round"] and "participants" in row:
        noun = "site" if experiment.fit.is_exact else "client"
        if not experiment.baseline.centralised:
            phrases.append(pluralize(row["participants"], noun))
        if row["dropped"]:
            phrases.append(f"{row['dropped']} dropped")
        if "staleness" in row:
            phrases.append(f"staleness {row['staleness']:.1f}")
        if "clock" in row:
            phrases.append(f"clock {row['clock']:,.1f}")
        phrases.append(format_duration(row["seconds"]))
    step = f"Round {row['round']}/{experiment.schedule.rounds}"
    if experiment.is_regression:
        step = f"Iteration {row['round']}"
    return f"{step}: {', '.join(phrases) or 'no scores yet'}"


def final_score_tables(
    row: Row, deciding: DecidingMetric | None, positive_class: str = ""
) -> Iterator[tuple[str, list[str]]]:
    """Yield a heading and a table with all the scores on the test set, and on the holdouts.

    A table is left out if it would only repeat the run's closing line.
    """
    columns = _ordered_columns(row, deciding)
    in_closing_line = main_columns(row, deciding, SCORES_IN_SENTENCE)
    for source in "test", "holdout":
        scores = [column for column in columns if source_of(column) == source]
        table = [_table_row(row, column, positive_class) for column in scores]
        if all(column in in_closing_line for column in scores) and not any(r[2] for r in table):
            continue
        lines = align_columns(table)
        if (metric := metric_of(scores[0])) in METRICS and metric not in STANDARD_METRICS:
            lines.append(f"{metric_info(metric).title}: {metric_info(metric).explanation}")
        yield f"Final scores on {SOURCE_NAMES[source]}:", [f"  {line}" for line in lines]


def _table_row(row: Row, column: str, positive_class: str) -> list[str]:
    """Return a score's name, its value, and its spread or the number of sites that it covers."""
    info = metric_info(metric_of(column))
    notes = [describe_cases(info.key, positive_class), coverage_note(row, column).strip(" ()")]
    # A pooled metric is no mean of the sites' values, so their spread does not belong to it.
    if f"{column}_std" in row and info.key not in POOLED_METRICS:
        spread = info.format_difference(row[f"{column}_std"])
        notes.append(f"standard deviation between sites: {spread}")
    return [info.label, info.format(row[column]), "; ".join(filter(None, notes))]
