"""Read the rows of metrics.csv: find a score, pick the best round, and decide on early stopping.

A metric's column is named SOURCE_METRIC, as in `test_accuracy`. The source is the server's test
set (`test`), the clients' holdouts (`holdout`), their validation sets (`validation`) or local
training (`train`). When a metric has several sources, they are shown in that order of preference.
If a run has validation sets, only those choose its best round and stop it early.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from ...common.deciding_metric import DecidingMetric
from ...common.job import Row
from ...common.metric_info import METRICS, metric_info
from ...common.settings import RoundSettings
from ...common.text import pluralize

SCORE_SOURCES = ("test", "holdout", "validation")
SOURCES = (*SCORE_SOURCES, "train")
VALIDATION_SAMPLES = "validation_samples"  # With --validation, every scored round has this column.
STANDARD_METRICS = ("accuracy", "loss")
FALLBACK_METRIC = DecidingMetric.parse("loss")  # It decides if the run's own metric has no value.
MAX_EXTRA_METRICS = 8  # How many metrics a page shows besides the standard ones.
CLASS_ACCURACY_PREFIX = "test_accuracy_"  # The name of the class follows it.
WORST_TENTH_PREFIX = "worst_tenth_"  # The name of a metric on the clients' holdouts follows it.
# Only a round in which a holdout score leaves out sites has these columns: the number of sites with
# a holdout, and for each such metric, whose name follows the prefix, the number that it covers.
SITES_SCORED = "sites_scored"
SITES_IN_PREFIX = "sites_in_"
# The columns that are copied into the fields of a round's event.
EVENT_COLUMNS = (
    *("round", "test_accuracy", "test_loss", "holdout_accuracy", "holdout_loss", "train_loss"),
    *("epsilon", "participants", "dropped", "seconds", "staleness", "clock"),
)


def source_of(column: str) -> str:
    """Return the data that a metric column was measured on: "test" for "test_accuracy"."""
    return column.partition("_")[0]


def metric_of(column: str) -> str:
    """Return the metric in a column's name: "balanced_accuracy" for "test_balanced_accuracy"."""
    return column.partition("_")[2]


def column_title(column: str) -> str:
    """Return a column's display name: "holdout AUC" for "holdout_auc"."""
    return f"{source_of(column)} {metric_info(metric_of(column)).label}".strip()


def coverage_note(row: Mapping[str, Any], column: str) -> str:
    """Return " (over 1 of 3 sites)" for a holdout score that leaves out sites, or else ""."""
    covered = row.get(SITES_IN_PREFIX + metric_of(column))
    if source_of(column) != "holdout" or not covered:
        return ""
    return f" (over {covered:,.0f} of {row[SITES_SCORED]:,.0f} sites)"


def without_single_site_scores(row: Row) -> Row:
    """Return a round's metrics without the holdout scores that would reveal one site's own score.

    A holdout score normally combines the held-out data of all sites. It is removed if the run has
    several sites and only one of them contributed to it.
    """
    return {
        column: value
        for column, value in row.items()
        if source_of(column) != "holdout" or row.get(SITES_IN_PREFIX + metric_of(column)) != 1
    }


def has_value(row: Row, column: str) -> bool:
    """Return whether a metric value can be plotted: it exists, is not NaN, and fits on an axis."""
    return bool(abs(row.get(column, math.nan)) < 1e100)


def has_class_accuracies(row: Row) -> bool:
    """Return whether a round's metrics include the test accuracy of each class.

    Those accuracies are in columns named `test_accuracy_CLASS`. Callers use this to avoid taking a
    user's metric, such as `test_accuracy_top5`, for the accuracy of a class.
    """
    return "test_classes_never_predicted" in row


def score(row: Mapping[str, Any], metric: str) -> float | None:
    """Return a metric's value on the test set, the holdouts or the validation sets, or None."""
    source = score_source(row, metric)
    return row[f"{source}_{metric}"] if source else None


def score_source(row: Mapping[str, Any], metric: str) -> str:
    """Return the data on which `score` finds a metric, such as "test", or "" if it has no value."""
    values = {source: row.get(f"{source}_{metric}", math.nan) for source in SCORE_SOURCES}
    return next((source for source, value in values.items() if not math.isnan(value)), "")


def score_columns(row: Mapping[str, Any]) -> list[str]:
    """Return the names of a round's test, holdout and validation scores, such as `test_accuracy`.

    Standard deviations, counts and per-class values are left out.
    """
    columns = (column for column in row if source_of(column) in SCORE_SOURCES)
    details = (
        CLASS_ACCURACY_PREFIX,
        "test_classes_never_predicted",
        "holdout_clients",
        VALIDATION_SAMPLES,
    )
    deviations = {f"{column}_std" for column in row if column.startswith("holdout_")}
    return [c for c in columns if not c.startswith(details) and c not in deviations]


def columns_by_metric(
    rows: Iterable[Row], deciding: DecidingMetric | None = None
) -> dict[str, list[str]]:
    """Map each measured metric to its columns in metrics.csv, in the order of `SOURCES`.

    The metric that picks the best round comes first, and then the built-in ones. Among a user's
    metrics, scores come before training metrics.
    """
    found: dict[str, None] = {}
    for row in rows:
        prefixes = ("train_",) if has_class_accuracies(row) else ("train_", CLASS_ACCURACY_PREFIX)
        columns = *score_columns(row), *(column for column in row if column.startswith(prefixes))
        found |= {column: None for column in columns if has_value(row, column)}
    first = [deciding.name] if deciding else []
    by_metric: dict[str, list[str]] = {metric: [] for metric in (*first, *METRICS)}
    for column in sorted(found, key=lambda column: SOURCES.index(source_of(column))):
        by_metric.setdefault(metric_of(column), []).append(column)
    return {metric: columns for metric, columns in by_metric.items() if columns}


def extra_metrics(metrics: Iterable[str]) -> list[str]:
    """Return the metrics other than accuracy and loss, as many as a page has room for."""
    return [metric for metric in metrics if metric not in STANDARD_METRICS][:MAX_EXTRA_METRICS]


def last_scored_row(rows: Sequence[Row]) -> Row:
    """Return the metrics of the last round that has been scored, or an empty dict."""
    return next((row for row in reversed(rows) if score_columns(row)), {})


def quality(row: Mapping[str, Any], metric: DecidingMetric | None) -> float | None:
    """Return a number by which to rank a round (larger is better), or None if it has no score.

    If no metric was chosen for ranking, that is the accuracy, or else the negative loss.
    """
    if metric:
        value = score(row, metric.name)
        return None if value is None else metric.sign * value
    accuracy = score(row, "accuracy")
    return quality(row, FALLBACK_METRIC) if accuracy is None else accuracy


def can_rank(row: Mapping[str, Any], metric: DecidingMetric | None = None) -> bool:
    """Return whether a round's metrics include the score that picks the best round."""
    return quality(row, metric) is not None


def usable_metric(
    rows: Sequence[Mapping[str, Any]], metric: DecidingMetric | None
) -> DecidingMetric | None:
    """Return the metric that ranks these rounds: `metric`, or the loss if it never has a value.

    For example, a test set of one class has no AUC, and a site with very few rows of a class does
    not send its own.
    """
    if metric and not any(can_rank(row, metric) for row in reversed(rows)):
        return FALLBACK_METRIC
    return metric


def is_validated(rows: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the best round is picked on the clients' validation data, not on test data."""
    return any(VALIDATION_SAMPLES in row for row in (*rows[:1], *rows[-1:]))


def is_exact_fit(rows: Sequence[Row]) -> bool:
    """Return whether these metrics are from a regression or boosted trees, and not from SGD.

    Such a model is fitted from sums over the sites, by an algorithm that itself decides when to
    stop.
    """
    return bool(rows) and "fit_done" in rows[-1]


def validation_scores(row: Mapping[str, Any]) -> Row:
    """Return a round's number and its scores on the validation sets."""
    return {c: value for c, value in row.items() if source_of(c) in ("round", "validation")}


def best_row(rows: Sequence[Row], metric: DecidingMetric | None = None) -> Row:
    """Return the metrics of the best round (the earliest in a tie), or {} if none has a score.

    The last round counts as the best for a model that is fitted without SGD, such as a regression,
    and for a run whose validation sets have given no score.
    """
    if is_exact_fit(rows):
        return rows[-1]
    judged = [*map(validation_scores, rows)] if is_validated(rows) else rows
    metric = usable_metric(judged, metric)
    qualities = {index: quality(row, metric) for index, row in enumerate(judged)}
    ranked = {index: value for index, value in qualities.items() if value is not None}
    if not ranked:
        return rows[-1] if is_validated(rows) else {}
    return rows[max(ranked, key=ranked.__getitem__)]


def early_stop_reason(
    schedule: RoundSettings, rows: Sequence[Row], metric: DecidingMetric | None = None
) -> str:
    """Return why `target_accuracy` or `patience` ends the run after these rows, or "" if not.

    The reason is a phrase that can follow "Finished 5 rounds, ".
    """
    target = schedule.target_accuracy
    if target and rows and (score(rows[-1], "accuracy") or 0) >= target:
        return "at the target accuracy"
    if (patience := schedule.patience) and not is_exact_fit(rows):
        if is_validated(rows):
            validated = (validation_scores(row) for row in reversed(rows))
            rows = [*islice(filter(score_columns, validated), patience + 1)][::-1]
        metric = usable_metric(rows, metric)
        # The best row of all is among the latest, or the run would have stopped before.
        ranked = (row for row in reversed(rows) if can_rank(row, metric))
        latest = list(islice(ranked, patience + 1))[::-1]
        if len(latest) > patience and best_row(latest, metric) is latest[0]:
            evaluations = pluralize(patience, "evaluation")
            return f"with no gain on round {latest[0]['round']} in {evaluations}"
    return ""


def callback_requests_stop(on_round: Callable[[Row], object], row: Row) -> bool:
    """Pass a copy of a round's metrics to `on_round`, and return whether it returned True.

    Other truthy values do not stop the run, because a call to a logger may return a handle.
    A NumPy or PyTorch boolean counts like Python's.
    """
    result = on_round(dict(row))
    return getattr(result, "tolist", lambda: result)() is True


def event_fields(row: Row) -> Row:
    """Return a round's main metrics for the event log, without NaN and infinity (not in JSON)."""
    return {name: row[name] for name in EVENT_COLUMNS if math.isfinite(row.get(name, math.nan))}
