"""Plots that compare groups of runs, where the runs of a group differ only in their seed.

Each function returns a figure, or None if the runs lack the data. A single run is a group too.
"""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from ...common.comparison import PERCENT_METRICS
from ...common.deciding_metric import DecidingMetric
from ...common.text import format_list, format_number
from ...server.evaluation.scores import column_title, metric_of, metric_title
from ...server.monitoring.view import RunView
from . import charts
from .charts import HEIGHT, LINE_HEIGHT, LINE_LENGTH, Bar
from .runs import RunGroups, completed, mean_and_std, shared_metric

# Their numbers share no factor with each other, so the combinations repeat late.
DASHES = ("-", (0, (4, 1.5)), ":", "-.")
MARKERS = "os^Dvx+"
MAX_MARKERS = 6  # On one curve.


def plot_mean_curves(groups: RunGroups, column: str, title: str = "") -> Figure | None:
    """Plot a metric's mean and standard deviation over seeds, at the rounds that all seeds have."""
    ylabel = charts.wrap_label(column_title(column), LINE_LENGTH)
    title = title or ylabel
    has_seeds = any(len(runs) > 1 for runs in groups.values())
    subtitle = ": mean ± deviation over seeds" if has_seeds else ""
    figure, axes = charts.new_chart(title + subtitle, ylabel=ylabel)
    as_percent = metric_of(column) in PERCENT_METRICS
    descriptions = []
    for index, (label, style) in enumerate(_line_styles(groups).items()):
        curves = [run.series(column) for run in groups[label]]
        if not (rounds := [n for n in curves[0] if all(n in curve for curve in curves)]):
            continue
        values = np.array([[curve[n] for n in rounds] for curve in curves])
        means = dict(zip(rounds, values.mean(0), strict=True))
        std = values.std(0, ddof=1) if len(curves) > 1 else None
        if len(groups) > 1:  # Each curve has its markers in other rounds.
            step = math.ceil(len(rounds) / MAX_MARKERS)
            style["markevery"] = index * max(1, step // len(groups)) % step, step
        charts.add_curve(axes, means, std, **style)
        description = charts.describe_curve(means, as_percent=as_percent)
        descriptions.append(f"{label}: {description}" if len(groups) > 1 else description)
    if not descriptions:
        return None
    if as_percent:
        charts.format_y_as_percent(axes)
    else:
        charts.start_y_at_zero(axes)
    if len(groups) > 1:
        _add_legend(figure, groups)
    figure.set_label(f"{title}, by round: {'; '.join(descriptions)}.")
    return figure


def plot_client_drift(groups: RunGroups) -> Figure | None:
    """Plot by round how far the clients' trained models are from each other."""
    return plot_mean_curves(groups, "client_drift", "Distance between the clients' models")


def plot_privacy_spent(groups: RunGroups) -> Figure | None:
    """Plot epsilon by round. The title warns of seeded noise, as the image may be shared alone."""
    title = "Privacy spent"
    if any(run.experiment.privacy.dp_seeded for run in _all_runs(groups)):
        title += " (seeded noise guarantees nothing)"
    return plot_mean_curves(groups, "epsilon", title)


def plot_score_by_time(groups: RunGroups) -> Figure | None:
    """Plot the metric that ranks the runs against simulated time, with a line for each run."""
    has_accuracy = any(run.score_series("accuracy") for run in _all_runs(groups))
    metric = "accuracy" if has_accuracy else "loss"
    if deciding := shared_metric(_all_runs(groups)):
        metric = deciding.name
    figure, axes = charts.new_chart(
        "Against the simulated clock", "time, in a typical client's epochs", metric
    )
    descriptions = []
    for label, style in _line_styles(groups).items():
        for run in groups[label]:
            if not run.series("clock"):
                continue
            times = {0: 0.0} | run.series("clock")
            scores = run.score_series(metric)
            style["markevery"] = max(1, len(scores) // MAX_MARKERS)
            axes.plot([times[number] for number in scores], list(scores.values()), **style)
            style["label"] = None  # The legend names each group once.
            descriptions.append(f"{label} ends at {times[max(times)]:.3g}")
    if not descriptions:
        return None
    if metric in PERCENT_METRICS:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if len(groups) > 1:
        _add_legend(figure, groups)
    figure.set_label(f"The {metric} against the simulated clock: {format_list(descriptions)}.")
    return figure


def plot_rounds_to_target(groups: RunGroups, target: float) -> Figure:
    """Plot how many rounds each group of runs needs to reach the accuracy `target`."""
    bars = []
    for label, style in _line_styles(groups).items():
        runs = groups[label]
        rounds = [number for run in runs if (number := run.rounds_to(target)) is not None]
        mean, std = mean_and_std(rounds)
        text = "not reached" if mean is None else f"{mean:.3g}"
        if 0 < len(rounds) < len(runs):
            text += f" ({len(rounds)} of {len(runs)} runs)"
        bars.append(Bar(label, mean, std, text, style["color"]))
    figure, axes = charts.bar_chart(f"Rounds to {target * 100:g}% accuracy", "rounds", bars)
    axes.set_xlim(0, 1.5 * max(axes.get_xlim()[1], 1))  # Leaves room for the text.
    return figure


def plot_personal_accuracy(groups: RunGroups) -> Figure | None:
    """Plot the clients' holdout score with personalized models, and with purely local training."""
    metric = _metric_or_accuracy(groups).name
    alone = {label: [run.score_alone(metric) for run in runs] for label, runs in groups.items()}
    alone = {label: values for label, values in alone.items() if math.isfinite(sum(values))}
    if not alone or not any(run.is_personal for run in _all_runs(groups)):
        return None
    scores = {label: [run.final_score(metric) for run in runs] for label, runs in groups.items()}
    is_same_for_all = len({tuple(values) for values in alone.values()}) == 1
    for label, values in alone.items():
        scores["alone" if is_same_for_all else f"alone ({label})"] = values
    bars = []
    for label, values in scores.items():
        mean, std = mean_and_std(values)
        text = f"{mean or 0:.1%}" if metric in PERCENT_METRICS else format_number(mean or 0)
        bars.append(Bar(label, mean, std, text, "C0" if label in groups else "C1"))
    figure, axes = charts.bar_chart(f"{metric_title(metric)} on the clients' holdouts", "", bars)
    low, high = axes.get_xlim()
    if metric in PERCENT_METRICS:
        axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
        low, high = 0, 1
    axes.set_xlim(low, low + 1.3 * (high - low))  # Leaves room for the text.
    return figure


def plot_aggregators_by_attack(groups: RunGroups) -> Figure | None:
    """Plot a table of the final score for each aggregator under each attack.

    `groups` holds the runs by label, with one run for each seed. The table is drawn only if the
    runs differ in nothing else. Failed runs are included, so that their entries can be marked.
    """
    cells = {}
    for runs in groups.values():
        experiment = runs[0].experiment
        aggregator: str = experiment.aggregation.aggregator
        if experiment.aggregation.mixing:
            aggregator += " + mixing"
        cells[aggregator, experiment.attack.attack] = runs
    aggregators = list(dict.fromkeys(aggregator for aggregator, _ in cells))
    attacks = list(dict.fromkeys(attack for _, attack in cells))
    if len(cells) < len(groups) or min(len(aggregators), len(attacks)) < 2:
        return None

    metric = _metric_or_accuracy(groups)
    is_percent = metric.name in PERCENT_METRICS
    title = f"Final {metric_title(metric.name, capitalize=False)}"
    unit = ", %" if is_percent else ""
    figure = charts.new_figure(f"{title} of each rule under each attack{unit}")
    figure.set_figheight(1.9 + 0.45 * len(aggregators))
    axes = figure.add_subplot()
    grid = np.full((len(aggregators), len(attacks)), math.nan)
    means = {
        cell: mean_and_std([run.final_score(metric.name) for run in completed(runs)])[0]
        for cell, runs in cells.items()
    }
    # The color scale covers at least 0 to 1, and a better score is brighter.
    known = [0, 1, *(mean for mean in means.values() if mean is not None)]
    worst, best = sorted((min(known), max(known)), reverse=not metric.higher_is_better)
    descriptions = []
    for (aggregator, attack), runs in cells.items():
        row = aggregators.index(aggregator)
        column = attacks.index(attack)
        text = "-"
        if (mean := means[aggregator, attack]) is not None:
            grid[row, column] = (mean - worst) / (best - worst)
            text = f"{100 * mean:.1f}" if is_percent else f"{mean:.3g}"
        if len(completed(runs)) < len(runs):
            text += "*"
            axes.set_xlabel("* without the runs that did not finish", fontsize=11)
        color = "white" if grid[row, column] < 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=11)
        descriptions.append(f"{aggregator} under {attack}: {text}")
    axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(attacks)), attacks, rotation=40, ha="right", rotation_mode="anchor")
    labels = [aggregator.replace(" +", "\n+") for aggregator in aggregators]
    axes.set_yticks(range(len(aggregators)), labels, fontsize=11)
    figure.set_label(f"{title}{unit}: {'; '.join(descriptions)}.")
    return figure


def plot_layer_statistics(groups: RunGroups) -> Figure | None:
    """Plot the mean and the variance of the final weights in each layer."""
    layers = list(dict.fromkeys(name for run in _all_runs(groups) for name in run.layer_statistics))
    if not layers:
        return None
    figure = charts.new_figure("Each layer's weights")
    step = math.ceil(len(layers) / 15)
    labels = [charts.wrap_label(name, 2 * LINE_LENGTH)[-22:] for name in layers[::step]]
    has_vertical_labels = len(layers) > 5
    label_height = 0.1 * max(map(len, labels)) if has_vertical_labels else 0
    figure.set_figheight(HEIGHT + 0.6 + label_height)
    missing = math.nan, math.nan
    for index, statistic in enumerate(("mean", "variance")):
        axes = figure.add_subplot(2, 1, index + 1, ylabel=statistic)
        for label, style in _line_styles(groups).items():
            values = [
                [run.layer_statistics.get(layer, missing)[index] for layer in layers]
                for run in groups[label]
            ]
            axes.plot(np.mean(values, axis=0), **{"marker": "o", **style})
        rotation = 90 if has_vertical_labels else 0
        axes.set_xticks(range(0, len(layers), step), labels, rotation=rotation)
        axes.label_outer()
        axes.grid(axis="y", alpha=0.3)
        if statistic == "variance":
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
    _add_legend(figure, groups)
    figure.set_label(
        f"The mean and variance of the final weights in the layers {format_list(layers)}."
    )
    return figure


def _all_runs(groups: RunGroups) -> list[RunView]:
    return [run for runs in groups.values() for run in runs]


def _metric_or_accuracy(groups: RunGroups) -> DecidingMetric:
    return shared_metric(_all_runs(groups)) or DecidingMetric.parse("accuracy")


def _line_styles(groups: RunGroups) -> dict[str, dict[str, Any]]:
    """Choose a color, dashes and a marker for each experiment's curve, the same in every plot.

    The markers are hollow, so that curves which overlap can be told apart, also in grey. Baselines
    are dashed, and the first is black.
    """
    baselines = [label for label, runs in groups.items() if runs[0].is_centralized]
    styles: dict[str, dict[str, Any]] = {}
    for index, label in enumerate(groups):
        styles[label] = {
            "color": "black" if baselines[:1] == [label] else f"C{index % 10}",
            "linestyle": "--" if label in baselines else DASHES[index % len(DASHES)],
            "label": charts.wrap_label(label, LINE_LENGTH),
        }
        if len(groups) > 1:
            styles[label] |= {"marker": MARKERS[index % len(MARKERS)], "markerfacecolor": "none"}
    return styles


def _add_legend(figure: Figure, groups: RunGroups) -> None:
    """Add a legend below the plot, and make the figure taller by the legend's height."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = max(1, min(len(groups), LINE_LENGTH // (max(map(len, groups)) + 6)))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * math.ceil(lines / columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)
