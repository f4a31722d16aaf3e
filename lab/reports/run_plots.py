"""Plots of a single run's scores by round. Each function returns None if the run lacks the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from ...common.metric_info import SOURCE_NAMES, metric_info
from ...common.tasks.table_metrics import POOLED_METRICS
from ...server.evaluation.scores import (
    CLASS_ACCURACY_PREFIX,
    SOURCES,
    STANDARD_METRICS,
    column_title,
    coverage_note,
    last_scored_row,
    metric_of,
    source_of,
)
from ...server.monitoring.view import RunView
from . import charts
from .charts import LINE_LENGTH, MAX_LABELS

REGRESSION_UNITS = {
    "loss": ", standardized",
    "mae": ", in the target's units",
    "rmse": ", in the target's units",
}
SOURCE_STYLES: dict[str, dict[str, Any]] = {
    "holdout": {"label": "holdouts", "color": "C0", "linewidth": 2},
    "test": {"label": "test set", "color": "black", "linestyle": "--"},
    "validation": {"label": "validation sets", "color": "C2", "linestyle": "-."},
    "train": {"label": "training data", "color": "C1", "linestyle": ":"},
}


def plot_learning_curves(run: RunView) -> Figure | None:
    """Plot accuracy and loss by round, each on its own y axis."""
    drawn = {}
    for metric in STANDARD_METRICS:
        candidates = run.score_column(metric), f"validation_{metric}", f"train_{metric}"
        if columns := [column for column in dict.fromkeys(candidates) if run.series(column)]:
            drawn[metric] = columns
    if not drawn:
        return None
    step = run.experiment.step_noun
    title = f"{' and '.join(drawn).capitalize()} by {step}"
    figure, axes = charts.new_chart(title, step.capitalize(), "")
    for metric, columns in drawn.items():
        if axes.lines:
            axes = axes.twinx()
            axes.spines["right"].set_visible(True)
        for column in columns:
            style: dict[str, Any] = {
                "label": column_title(column),
                "linestyle": {"train": ":", "validation": "-."}.get(source_of(column), "-"),
            }
            style |= {"color": "C0", "linewidth": 2} if metric == "accuracy" else {"color": "C1"}
            charts.add_curve(axes, run.series(column), **style)
        axes.set_ylabel(_axis_label(run, metric))
        _scale_y_axis(axes, metric)
    figure.legend(loc="outside lower center", ncols=2)
    all_columns = [column for columns in drawn.values() for column in columns]
    figure.set_label(f"Curves by round: {_describe_curves(run, all_columns)}.")
    return figure


def plot_holdout_score(run: RunView) -> Figure | None:
    """Plot the accuracy, or else the loss, on the clients' holdouts and on the test set."""
    metric = "accuracy" if run.series("holdout_accuracy") else "loss"
    if not run.series(f"holdout_{metric}"):
        return None
    return _plot_sources(run, metric, ("holdout", "test"))


def plot_metric(run: RunView, metric: str) -> Figure:
    """Plot a metric other than accuracy and loss by round, on each set that has scored it."""
    return _plot_sources(run, metric, SOURCES)


def _plot_sources(run: RunView, metric: str, sources: Sequence[str]) -> Figure:
    # A pooled score, such as R², is not the mean of the sites' own values, and some sites have a
    # part in only one of the two. So the spread of those values is no band around it.
    is_pooled = bool(run.schema) and metric in POOLED_METRICS
    deviations = {} if is_pooled else run.series(f"holdout_{metric}_std")
    curves = {source: series for source in sources if (series := run.series(f"{source}_{metric}"))}
    title = f"{metric_info(metric).title} by round"
    if len(curves) == 1:
        title = f"{metric_info(metric).title} on {SOURCE_NAMES[next(iter(curves))]}"
    figure, axes = charts.new_chart(title, "Round", _axis_label(run, metric))
    for source, series in curves.items():
        style = dict(SOURCE_STYLES[source])
        std = None
        if source == "holdout":
            style["label"] += ", pooled" if is_pooled else ", mean"
            style["label"] += coverage_note(last_scored_row(run.rows), f"holdout_{metric}")
            if deviations:
                std = [deviations.get(number, np.nan) for number in series]
                between = "sites" if run.has_sites else "clients"
                style["label"] += f"\n± standard deviation between {between}"
        charts.add_curve(axes, series, std, **style)
    _scale_y_axis(axes, metric)
    longest = max(len(str(line.get_label())) for line in axes.lines)
    figure.legend(loc="outside lower center", ncols=1 if longest > LINE_LENGTH // 2 else 2)
    figure.set_label(f"{title}: {_describe_curves(run, [f'{s}_{metric}' for s in curves])}.")
    return figure


def _axis_label(run: RunView, metric: str) -> str:
    label = charts.wrap_label(metric_info(metric).title, LINE_LENGTH // 2)
    is_regression = run.schema and not run.schema.target.categories
    return label + REGRESSION_UNITS.get(metric, "") if is_regression else label


def _scale_y_axis(axes: Axes, metric: str) -> None:
    charts.start_y_at_zero(axes)
    if metric_info(metric).is_between_0_and_1:
        tops = (np.nanmax(np.asarray(line.get_ydata(), float), initial=1) for line in axes.lines)
        axes.set_ylim(0, 1.02 * max(tops, default=1))  # A band may reach further, and is cut off.
    if metric_info(metric).is_percent:
        charts.format_y_as_percent(axes)


def _describe_curves(run: RunView, columns: Sequence[str]) -> str:
    return "; ".join(
        f"{column_title(column)} " + charts.describe_curve(series, metric_info(metric_of(column)))
        for column in columns
        if (series := run.series(column))
    )


def plot_class_accuracy(run: RunView) -> Figure | None:
    """Plot a heatmap of each class's test accuracy by round."""
    if not (columns := run.class_columns):
        return None
    figure, axes = charts.new_chart("Test accuracy by class", "Round", "Class (final accuracy)")
    accuracies = [list(run.series(column).values()) for column in columns]
    mesh = charts.add_heatmap(axes, list(run.series(columns[0])), accuracies, vmin=0, vmax=1)
    figure.colorbar(mesh, format=FuncFormatter(charts.percent_tick), label="Accuracy")

    names = [column.removeprefix(CLASS_ACCURACY_PREFIX) for column in columns]
    final = {name: row[-1] for name, row in zip(names, accuracies, strict=True)}
    label_of = dict(zip(run.classes, charts.class_labels(run.classes), strict=True))
    labels = [f"{label_of[name]} ({final[name]:.0%})" for name in names]
    charts.label_rows(figure, axes, labels, limit=MAX_LABELS)

    worst = min(names, key=final.__getitem__)
    best = max(names, key=final.__getitem__)
    figure.set_label(
        f"Accuracy of each class by round. It ends between {final[worst]:.0%} for {worst} and "
        f"{final[best]:.0%} for {best}."
    )
    return figure
