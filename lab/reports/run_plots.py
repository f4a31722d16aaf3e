"""Plots of a single run. Each function returns a figure, or None if the run lacks the data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...common.comparison import (
    PERCENT_METRICS,
    TRAINING_MODES,
    UNIT_METRICS,
    compared_metrics,
    format_both_scores,
)
from ...common.deciding_metric import HIGHER_IS_BETTER
from ...common.job import Row
from ...common.tasks.table_metrics import POOLED_METRICS
from ...common.text import format_list, pluralize
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.evaluation.scores import (
    CLASS_ACCURACY_PREFIX,
    STANDARD_METRICS,
    column_title,
    coverage_note,
    last_scored_row,
    metric_of,
    metric_title,
    source_of,
)
from ...server.monitoring.site_comparison import MAX_TABLE_SITES, deciding_metrics, select_sites
from ...server.monitoring.view import OUTLIER_DISTANCE, RunView
from . import charts
from .charts import HEIGHT, LINE_HEIGHT, LINE_LENGTH, MAX_LABELS

REGRESSION_UNITS = {
    "loss": ", standardised",
    "mae": ", in the target's units",
    "rmse": ", in the target's units",
}
BETTER_DIRECTION = {
    metric: ": higher is better" if higher else ": lower is better"
    for metric, higher in HIGHER_IS_BETTER.items()
}
SOURCE_STYLES: dict[str, dict[str, Any]] = {
    "holdout": {"label": "holdouts", "color": "C0", "linewidth": 2},
    "test": {"label": "the server's test set", "color": "black", "linestyle": "--"},
    "validation": {"label": "validation sets", "color": "C2", "linestyle": "-."},
    "train": {"label": "training", "color": "C1", "linestyle": ":"},
}
# The markers differ too, for a reader who cannot tell the colors apart.
COMPARISON_STYLES: dict[str, dict[str, Any]] = {
    "together": {"color": "C0", "marker": "o"},
    "alone": {"color": "C1", "marker": "s"},
}
COMPARISON_OFFSETS = {"together": -0.17, "alone": 0.17}  # From the middle of a site's row.


def plot_learning_curves(run: RunView) -> Figure | None:
    """Plot accuracy and loss by round, each on its own y axis."""
    drawn = {}
    for metric in STANDARD_METRICS:
        candidates = run.score_column(metric), f"validation_{metric}", f"train_{metric}"
        if columns := [column for column in dict.fromkeys(candidates) if run.series(column)]:
            drawn[metric] = columns
    if not drawn:
        return None
    figure, axes = charts.new_chart(" and ".join(drawn).capitalize())
    for metric, columns in drawn.items():
        if axes.lines:
            axes = axes.twinx()
            axes.spines["right"].set_visible(True)
        for column in columns:
            style: dict[str, Any] = {
                "label": column.replace("_", " "),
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
    title = "On the clients' own data: mean ± deviation over clients"
    return _plot_sources(run, metric, title, ("holdout", "test"))


def plot_metric(run: RunView, metric: str) -> Figure:
    """Plot a metric other than accuracy and loss by round, on each set that has scored it."""
    title = charts.wrap_label(metric_title(metric), LINE_LENGTH)
    if [c for c in run.metrics[metric] if source_of(c) != "validation"] == [f"holdout_{metric}"]:
        is_partial = coverage_note(last_scored_row(run.rows), f"holdout_{metric}")
        pooled = f" of {'some' if is_partial else 'all'} holdouts pooled"
        title += pooled if run.schema and metric in POOLED_METRICS else ": mean"
        if run.series(f"holdout_{metric}_std"):
            title += " ± deviation over clients"
    return _plot_sources(run, metric, title, ("holdout", "test", "validation", "train"))


def _plot_sources(run: RunView, metric: str, title: str, sources: Sequence[str]) -> Figure:
    if note := coverage_note(last_scored_row(run.rows), f"holdout_{metric}"):
        title += f"\nHoldouts{note}"
    figure, axes = charts.new_chart(title, ylabel=_axis_label(run, metric))
    for source in sources:
        if series := run.series(f"{source}_{metric}"):
            std = None
            if source == "holdout":
                deviations = run.series(f"holdout_{metric}_std")
                std = [deviations.get(number, 0) for number in series]
            charts.add_curve(axes, series, std, **SOURCE_STYLES[source])
    _scale_y_axis(axes, metric)
    figure.legend(loc="outside lower center", ncols=2)
    columns = [f"{source}_{metric}" for source in sources]
    figure.set_label(f"{title}, by round: {_describe_curves(run, columns)}.")
    return figure


def _axis_label(run: RunView, metric: str) -> str:
    label = charts.wrap_label(metric_title(metric, capitalize=False), LINE_LENGTH // 2)
    is_regression = run.schema and not run.schema.target.categories
    return label + REGRESSION_UNITS.get(metric, "") if is_regression else label


def _scale_y_axis(axes: Axes, metric: str) -> None:
    charts.start_y_at_zero(axes)
    if metric in UNIT_METRICS:
        tops = (np.nanmax(np.asarray(line.get_ydata(), float), initial=1) for line in axes.lines)
        axes.set_ylim(0, 1.02 * max(tops, default=1))  # A band may reach further, and is cut off.
    if metric in PERCENT_METRICS:
        charts.format_y_as_percent(axes)


def _describe_curves(run: RunView, columns: Sequence[str]) -> str:
    return "; ".join(
        f"{column_title(column)} "
        + charts.describe_curve(series, as_percent=metric_of(column) in PERCENT_METRICS)
        for column in columns
        if (series := run.series(column))
    )


def plot_partition(counts: Mapping[str, Sequence[int]], site_names: Sequence[str] = ()) -> Figure:
    """Plot each shard's samples as a bar, stacked by class. `counts` is by class, then by shard."""
    shards = len(next(iter(counts.values())))
    evenly_spaced = np.linspace(0, shards - 1, min(shards, MAX_SHARDS_SHOWN))
    shown = np.unique(evenly_spaced.round().astype(int))
    has_classes = len(counts) > 1
    unit = "site" if any(site_names) else "shard"
    title = f"Classes by {unit}" if has_classes else f"Samples by {unit}"
    if len(shown) < shards:
        title += f" ({len(shown)} of {shards:,} shown)"
    figure, axes = charts.new_chart(title, unit, "samples")

    bottom = np.zeros(len(shown))
    width = 0.85 * shards / len(shown)
    colors = matplotlib.colormaps["tab10" if len(counts) <= 10 else "tab20"]
    for index, class_counts in enumerate(counts.values()):
        heights = np.array(class_counts)[shown]
        axes.bar(shown, heights, width, bottom=bottom, color=colors(index % colors.N))
        bottom += heights
    axes.set_ylim(0, 1.05 * bottom.max())
    if any(site_names) and shards <= 12:
        ticks = [charts.shard_label(name, shard) for shard, name in enumerate(site_names)]
        axes.set_xticks(shown, ticks, rotation=50, ha="right", rotation_mode="anchor")
    elif shards <= 10:
        axes.set_xticks(shown)
    if has_classes and len(counts) <= MAX_LABELS:
        bars = [container[0] for container in axes.containers]
        labels = [charts.class_label(name, index) for index, name in enumerate(counts)]
        figure.set_figheight(max(HEIGHT, 1 + 1.05 * LINE_HEIGHT * len(labels)))
        figure.legend(bars, labels, loc="outside right center", reverse=True, handlelength=0.8)

    sizes = np.sum(list(counts.values()), axis=0)
    kind = (
        f"Stacked bars of the classes {format_list(counts)}" if has_classes else "Bars of samples"
    )
    figure.set_label(
        f"{kind} in {pluralize(shards, unit)}, which hold "
        f"from {sizes.min():,} to {sizes.max():,} samples."
    )
    return figure


def plot_class_accuracy(run: RunView) -> Figure | None:
    """Plot a heatmap of each class's test accuracy by round."""
    if not (columns := run.class_columns):
        return None
    figure, axes = charts.new_chart("Accuracy by class", ylabel="class, and its last accuracy")
    accuracies = [list(run.series(column).values()) for column in columns]
    mesh = charts.add_heatmap(axes, list(run.series(columns[0])), accuracies, vmin=0, vmax=1)
    figure.colorbar(mesh, format=PercentFormatter(1))

    names = [column.removeprefix(CLASS_ACCURACY_PREFIX) for column in columns]
    final = {name: row[-1] for name, row in zip(names, accuracies, strict=True)}
    indices = {name: index for index, name in enumerate(run.classes)}
    labels = [f"{charts.class_label(name, indices[name])} ({final[name]:.0%})" for name in names]
    step = math.ceil(len(labels) / MAX_LABELS)
    axes.set_yticks(range(0, len(labels), step), labels[::step])
    figure.set_figheight(max(HEIGHT, 1.2 + LINE_HEIGHT * min(len(labels), MAX_LABELS)))

    worst = min(names, key=final.__getitem__)
    best = max(names, key=final.__getitem__)
    figure.set_label(
        f"Accuracy of each class by round. It ends between {final[worst]:.0%} for {worst} and "
        f"{final[best]:.0%} for {best}."
    )
    return figure


def plot_participant_counts(run: RunView) -> Figure | None:
    """Plot by round how many clients' updates went into the model, and how many dropped out."""
    rows = run.rows[1:]
    if run.is_centralized or not rows or "participants" not in rows[0]:
        return None
    ylabel = f"clients, of {run.experiment.data.clients:,}"
    figure, axes = charts.new_chart("Participation", ylabel=ylabel)
    edges = np.arange(len(rows) + 1) + 0.5
    counted = np.array([row["participants"] for row in rows])
    dropped = np.array([row["dropped"] for row in rows])
    axes.stairs(counted + dropped, edges, fill=True, color="C3", label="dropped")
    axes.stairs(counted, edges, fill=True, color="C0", label="counted")
    axes.yaxis.set_major_locator(charts.integer_ticks())
    axes.set_ylim(0, 1.2 * max((counted + dropped).max(), 1))
    figure.legend(loc="outside lower center", ncols=2, reverse=True)
    figure.set_label(
        f"Clients in each round: between {counted.min()} and {counted.max()} counted, and "
        f"{dropped.sum()} dropped in all."
    )
    return figure


def plot_counted_shards(run: RunView) -> Figure | None:
    """Plot a grid of shards by rounds that marks whose update went into the global model."""
    if not run.counted_by_round:
        return None
    shards = run.experiment.data.clients
    rounds = run.outcome.round
    shown = min(shards, MAX_SHARDS_SHOWN)
    title = "Whose update counted"
    if shown < shards:
        title += f" (the first {shown} of {shards:,} shards)"
    figure, axes = charts.new_chart(title, ylabel="shard")

    # A cell of the grid is an index into this table.
    colors = {"not counted": "#e8ebef", "counted": "C0", "not logged": "C1"}
    not_logged = 2
    grid = np.full((shown, rounds), not_logged)
    for number, counted in run.counted_by_round.items():
        grid[:, number - 1] = [shard in counted for shard in range(shown)]
    style: dict[str, Any] = {"cmap": ListedColormap([*colors.values()]), "vmin": 0, "vmax": 2}
    if max(grid.shape) <= 60:
        style |= {"edgecolors": "white", "linewidth": 0.5}
    charts.add_heatmap(axes, range(1, rounds + 1), grid.tolist(), **style)

    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    client_names = run.events.client_names
    names = run.site_names or [", ".join(client_names.get(shard, ())) for shard in range(shown)]
    if shown <= MAX_LABELS and any(names):
        labels = [charts.shard_label(name, shard) for shard, name in enumerate(names)]
        axes.set_yticks(range(shown), labels)
        figure.set_figheight(max(HEIGHT, 1.5 + LINE_HEIGHT * shown))
    handles = [Patch(color=color, label=label) for label, color in colors.items()]
    if not (grid == not_logged).any():
        del handles[not_logged]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    figure.set_label(
        f"A grid of {pluralize(shown, 'shard')} by {pluralize(rounds, 'round')}, marked where an "
        "update counted. The table under Who took part lists them."
    )
    return figure


def plot_update_distances(run: RunView) -> Figure | None:
    """Plot a heatmap of how far each shard's update was from the others in each round."""
    if not (distances := run.update_distances):
        return None
    shards = range(min(run.experiment.data.clients, MAX_SHARDS_SHOWN))
    rounds = range(1, run.outcome.round + 1)
    figure, axes = charts.new_chart(
        "How far each update lay from the rest (usual: 1)", "round (grey: took no part)", "shard"
    )
    grid = [[distances.get(shard, {}).get(n, math.nan) for n in rounds] for shard in shards]
    clipped = np.clip(grid, 0.1, 10).tolist()
    mesh = charts.add_heatmap(axes, rounds, clipped, cmap="RdBu_r", norm=LogNorm(0.1, 10))
    axes.set_facecolor("#bbb")  # It shows through where a shard did not take part.
    axes.yaxis.set_major_locator(charts.integer_ticks())
    figure.colorbar(
        mesh, ticks=[0.1, 0.3, 1, OUTLIER_DISTANCE, 10], format="{x:g}"
    ).minorticks_off()
    outliers = format_list(run.outlier_counts) or "none"
    figure.set_label(f"Each update's distance by round. Far were shards: {outliers}.")
    return figure


def plot_site_comparison(sites: Sequence[Row]) -> Figure | None:
    """Plot each site's score with the global model and with training alone, from sites.csv.

    Each score has its 95% confidence interval.
    """
    metrics = deciding_metrics(sites)
    if not (metrics or any(row.get("withheld") for row in sites)):
        metrics = compared_metrics(sites)
    if not metrics or all(row.get(f"{metrics[0]}_together") is None for row in sites):
        return None
    metric = metrics[0]
    in_table = select_sites(sites, MAX_TABLE_SITES)
    shown = select_sites(in_table, MAX_LABELS)
    subset = f", at {len(shown)} of {len(sites):,} sites" if len(shown) < len(sites) else ""
    figure = charts.new_figure(f"Together and alone, with 95% intervals{subset}")
    figure.set_figheight(1.7 + 0.42 * len(shown))
    xlabel = metric_title(metric) + BETTER_DIRECTION.get(metric, "")
    axes = figure.add_subplot(xlabel=charts.wrap_label(xlabel, LINE_LENGTH))
    for mode in TRAINING_MODES:
        style = COMPARISON_STYLES[mode]
        scores_by_position = {}
        for index, row in enumerate(shown):
            value, low, high = (row.get(f"{metric}_{mode}{end}") for end in ("", "_low", "_high"))
            if value is None:
                continue
            position = index + COMPARISON_OFFSETS[mode]
            scores_by_position[position] = value
            if low is not None and high is not None:
                axes.hlines(position, low, high, color=style["color"], linewidth=2)
        scores = list(scores_by_position.values())
        axes.plot(scores, list(scores_by_position), linestyle="", label=mode, **style)

    # A name that matplotlib cannot draw points to the table, for which the browser may have a font.
    labels = [
        charts.shorten(row["site"])
        if charts.can_draw(row["site"])
        else f"table row {in_table.index(row) + 1}"
        for row in shown
    ]
    axes.set_yticks(range(len(shown)), labels)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if metric in PERCENT_METRICS:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    descriptions = (f"{row['site']}: " + format_both_scores(row, metric) for row in shown)
    figure.set_label(f"{metric_title(metric)} by site{subset}. {'; '.join(descriptions)}.")
    return figure
