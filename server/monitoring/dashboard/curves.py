"""Turn a run's metrics into the dashboard's charts, and the latest value of each metric."""

import math
from collections.abc import Sequence
from typing import Any

from ....common.job import Row
from ....common.metric_info import metric_info
from ...evaluation.scores import (
    STANDARD_METRICS,
    columns_by_metric,
    coverage_note,
    extra_metrics,
    has_value,
    last_scored_row,
    source_of,
)
from ..view import RunView

MAX_POINTS = 400
OTHER_PLOTTED_COLUMNS = ("round", "epsilon", "bytes_up", "bytes_down")  # Besides the metrics.
LEGEND_LABELS = {
    "test": "test set",
    "holdout": "clients' holdouts",
    "validation": "validation",
    "train": "training",
}
TRAFFIC_CHART = {
    "key": "bytes",
    "title": "Traffic in a round",
    "explanation": "The bytes that the server received and sent in each round.",
    "unit": "bytes",
    "series": [("bytes_up", "to the server"), ("bytes_down", "to the clients")],
}


def curves(view: RunView) -> dict[str, Any]:
    """Return the dashboard's charts and their points, starting with the deciding metric.

    Long curves are reduced to fewer points.
    """
    rows = view.rows
    # Every round has epsilon and traffic, but only some have scores, so both sets are thinned.
    scored = rows[:: view.experiment.schedule.eval_every]
    thinned = {row["round"]: row for row in (*_thin_out(rows), *_thin_out(scored))}
    points = [row for _, row in sorted(thinned.items())]
    deciding = view.metric
    available = columns_by_metric(points, deciding)
    metrics = [name for name in STANDARD_METRICS if name in available] + extra_metrics(available)
    if deciding:
        metrics.sort(key=lambda name: name != deciding.name)
    # A pooled score is no mean of the clients' own scores, so their spread does not apply to it.
    pooled = view.live.pooled_metrics if view.live else ()
    columns = [
        *OTHER_PLOTTED_COLUMNS,
        *(column for metric in metrics for column in available[metric]),
        *(f"holdout_{metric}_std" for metric in metrics if metric not in pooled),
    ]
    # An exact fit has most of its scores only at the end, and one value is not a curve.
    min_points = 2 if view.experiment.fit.is_exact else 1
    charts = [
        _metric_chart(view, metric, available[metric])
        for metric in metrics
        if sum(any(has_value(row, c) for c in available[metric]) for row in points) >= min_points
    ]
    return {
        "metrics": metrics,
        "latest": [_latest_value(view, metric, available[metric][0]) for metric in metrics],
        "charts": [*charts, _epsilon_chart(view), TRAFFIC_CHART],
        "omitted_metrics": len(available) - len(metrics),
        "points": [{c: row[c] for c in columns if has_value(row, c)} for row in points],
    }


def _metric_chart(view: RunView, metric: str, columns: Sequence[str]) -> dict[str, Any]:
    info = metric_info(metric)
    labels = LEGEND_LABELS
    if view.live and metric in view.live.pooled_metrics:
        labels = labels | {"holdout": "all holdouts pooled"}
    return {
        "key": f"metric {metric}",  # A user's metric may have the name of another chart.
        "title": info.title + coverage_note(last_scored_row(view.rows), columns[0]),
        "explanation": info.explanation,
        "unit": info.kind,
        "series": [(column, labels[source_of(column)]) for column in columns],
    }


def _epsilon_chart(view: RunView) -> dict[str, Any]:
    privacy = view.experiment.privacy
    return {
        "key": "epsilon",
        "title": "Privacy spent",
        "explanation": "The privacy budget used so far. A lower epsilon is a stronger guarantee.",
        "unit": "number",
        "series": [
            ("epsilon", "epsilon, seeded: no guarantee" if privacy.dp_seeded else "epsilon")
        ],
        "limit": privacy.dp_epsilon,
    }


def _latest_value(view: RunView, metric: str, column: str) -> dict[str, str]:
    """Return a metric's label and its latest value.

    The label says so if the value is from training, from validation or from an earlier round.
    """
    info = metric_info(metric)
    row = next(row for row in reversed(view.rows) if has_value(row, column))
    label = info.title + coverage_note(row, column)
    if source_of(column) in ("validation", "train"):
        label += f" ({LEGEND_LABELS[source_of(column)]})"
    if row["round"] != view.snapshot.round:
        label += f" in round {row['round']}"
    value = info.format(row[column])
    return {"column": column, "label": label, "value": value, "explanation": info.explanation}


def _thin_out(rows: Sequence[Row]) -> Sequence[Row]:
    """Return the metrics of at most MAX_POINTS evenly spaced rounds, ending with the last."""
    step = max(math.ceil(len(rows) / MAX_POINTS), 1)
    return rows[::-step]
