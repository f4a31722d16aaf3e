"""Plots that help to judge a table's model: its calibration, and each column's importance."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...common.intervals import wilson_interval
from ...common.metric_info import SOURCE_NAMES
from ...server.monitoring.view import RunView
from . import charts


def plot_calibration(run: RunView) -> Figure | None:
    """Plot a calibration curve: the observed against the predicted mean, in bins of rows."""
    if not (run.schema and run.diagnostics and (points := run.diagnostics.calibration)):
        return None
    rows, predicted, observed = (
        np.array([point[name] for point in points]) for name in ("rows", "predicted", "observed")
    )
    classes = run.schema.classes
    if len(classes) == 2:
        name = charts.class_labels(classes)[1]
        labels = f"Predicted probability of {name}", f"Observed share of {name}"
    elif classes:
        labels = "Probability of the predicted class", "Share of correct predictions"
    else:
        labels = "Mean prediction", "Mean observed value"
    of_all = f" of {run.diagnostics.rows:,}" if rows.sum() < run.diagnostics.rows else ""
    source = SOURCE_NAMES[run.diagnostics.source]
    title = f"Calibration on {source}, {rows.sum():,}{of_all} rows"
    figure, axes = charts.new_chart(title, *labels)
    figure.set_figheight(charts.WIDTH)

    low = high = observed
    if classes:
        low, high = np.array([*map(wilson_interval, observed, rows)]).T
    errors = np.maximum([observed - low, high - observed], 0) if classes else None
    label = "model, 95% interval" if classes else "model"
    axes.errorbar(predicted, observed, errors, marker="o", label=label, clip_on=False)
    ends = np.array([min(*predicted, *low), max(*predicted, *high)])
    ends += np.array([-0.05, 0.05]) * (np.ptp(ends) or 1)
    if classes:
        ends = np.array([0, min(ends[1], 1)])
    axes.plot(ends, ends, color="grey", linestyle="--", label="perfect")
    axes.set(xlim=ends, ylim=ends)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(5 if classes else 4, steps=[1, 2, 5, 10]))
        if classes:
            axis.set_major_formatter(charts.percent_tick)
    figure.legend(loc="outside lower center", ncols=2)
    pairs = "; ".join(f"{x:.3g} and {y:.3g}" for x, y in zip(predicted, observed, strict=True))
    figure.set_label(f"{title}. Predicted and observed: {pairs}.")
    return figure


def plot_importance(run: RunView) -> Figure | None:
    """Plot how much the loss rises when each column is shuffled, for the most important ones."""
    if not (run.diagnostics and (rows := run.diagnostics.importance)):
        return None
    bars = [
        charts.Bar(row["column"], max(row["importance"], 0), None, f"{row['importance']:.2g}", "C0")
        for row in rows[: charts.MAX_LABELS]
    ]
    title = f"Importance of the columns on {SOURCE_NAMES[run.diagnostics.source]}"
    if len(bars) < len(rows):
        title += f": the first {len(bars)} of {len(rows):,}"
    figure, axes = charts.bar_chart(title, "Rise in loss if shuffled", "Column", bars)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.margins(x=0.3)
    return figure
