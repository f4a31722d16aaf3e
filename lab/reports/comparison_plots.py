"""Plots that compare groups of runs, where the runs of a group differ only in their seed.

Each function returns a figure, or None if the runs lack the data. A single run is a group too.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from ...common.combination_checks import unused_settings
from ...common.deciding_metric import DecidingMetric
from ...common.metric_info import SOURCE_NAMES, MetricInfo, metric_info
from ...common.settings.methods import DEFAULT_ATTACK_SCALES
from ...common.short_names import shorten_names
from ...common.text import format_list
from ...server.monitoring.view import RunView
from . import charts
from .charts import HEIGHT, LINE_HEIGHT, LINE_LENGTH, Bar
from .labels import group_by_problem, varied_settings
from .runs import RunGroups, all_runs, completed, mean_and_std, shared_metric
from .scoring_data import group_by_scoring_data, shared_column

# Their numbers share no factor with each other, so the combinations repeat late.
DASHES = ("-", (0, (4, 1.5)), ":", "-.")
MARKERS = "os^Dvx+"
MAX_MARKERS = 6  # On one curve.
PANEL_HEIGHT = 2.6  # In inches, for each panel after the first.
LOG_SCALE_RATIO = 10  # A linear axis flattens a curve whose peak is this much below another's.
# The plot of aggregation rules against attacks has these settings on its axes.
RULE_AND_ATTACK = ("aggregator", "mixing", "attack", "attack_scale")

Styles = dict[str, dict[str, Any]]  # By label, the arguments with which a curve is drawn.
Panel = tuple[RunGroups, str]  # Runs, and the column of metrics.csv to draw for them.


def plot_mean_scores(groups: RunGroups, metric: str, condition: str = "") -> Figure | None:
    """Plot a score by round, with a panel for each data set that the runs were scored on.

    With `condition`, a heading from `group_by_problem`, only the runs in it are drawn.
    """
    styles = _line_styles(groups, condition)
    if condition:
        groups = group_by_problem(groups)[condition]
    panels = {
        scored_on: (part, shared_column(all_runs(part), metric))
        for scored_on, part in group_by_scoring_data(groups).items()
    }
    info = metric_info(metric)
    title = f"{info.title} by round" + (f"\nwith {condition}" if condition else "")
    return _plot_panels(groups, panels, info, title, styles)


def plot_training_metric(groups: RunGroups, metric: str) -> Figure | None:
    """Plot by round a metric that the clients measured while they trained."""
    info = metric_info(metric)
    panels = {SOURCE_NAMES["train"]: (groups, f"train_{metric}")}
    return _plot_panels(groups, panels, info, f"{info.title} by round")


def plot_client_drift(groups: RunGroups) -> Figure | None:
    """Plot by round how far the clients' trained models are from each other."""
    panels = {"": (groups, "client_drift")}
    return _plot_panels(groups, panels, metric_info("Distance between models"), "Client drift")


def plot_privacy_spent(groups: RunGroups) -> Figure | None:
    """Plot epsilon by round. The title warns of seeded noise, as the image may be shared alone."""
    title = "Privacy budget spent"
    if any(run.experiment.privacy.dp_seeded for run in all_runs(groups)):
        title += " (seeded noise guarantees nothing)"
    return _plot_panels(groups, {"": (groups, "epsilon")}, metric_info("Epsilon"), title)


def _plot_panels(
    groups: RunGroups,
    panels: Mapping[str, Panel],
    metric: MetricInfo,
    title: str,
    styles: Styles | None = None,
) -> Figure | None:
    """Plot the mean and standard deviation over seeds, at the rounds that all seeds have.

    `panels` are by the name of their data. The legend says which of `groups` have no curve.
    """
    panels = {
        name: (part, column)
        for name, (part, column) in panels.items()
        if any(_shared_rounds(runs, column) for runs in part.values())
    }
    if not panels:
        return None
    has_seeds = any(len(runs) > 1 for runs in groups.values())
    ylabel = metric.title + ("\n(mean ± SD over seeds)" if has_seeds else "")
    figure, all_axes = _new_panels(title, list(panels), "Round", ylabel)
    styles = styles or _line_styles(groups)
    descriptions = {}
    for axes, (part, column) in zip(all_axes, panels.values(), strict=True):
        axes.xaxis.set_major_locator(charts.integer_ticks())
        for index, (label, runs) in enumerate(part.items()):
            if not (rounds := _shared_rounds(runs, column)):
                continue
            curves = [run.series(column) for run in runs]
            values = np.array([[curve[n] for n in rounds] for curve in curves])
            means = dict(zip(rounds, values.mean(0), strict=True))
            std = values.std(0, ddof=1) if len(curves) > 1 else None
            style = dict(styles[label])
            if len(groups) > 1:  # Each curve has its markers in other rounds.
                step = math.ceil(len(rounds) / MAX_MARKERS)
                style["markevery"] = index * max(1, step // len(part)) % step, step
            charts.add_curve(axes, means, std, **style)
            description = charts.describe_curve(means, metric)
            descriptions[label] = f"{label}: {description}" if len(groups) > 1 else description
        if metric.is_percent:
            charts.format_y_as_percent(axes)
        else:
            _scale_y_axis(axes)
    if len(groups) > 1:
        _add_legend(figure, styles, drawn=list(descriptions))
    figure.set_label(f"{' '.join(title.split())}: {'; '.join(descriptions.values())}.")
    return figure


def _scale_y_axis(axes: Axes) -> None:
    """Choose a y axis on which each curve can be read, even if another one has diverged."""
    curves = [np.asarray(line.get_ydata()) for line in axes.lines]
    lowest = min(curve.min() for curve in curves)
    peaks = [curve.max() for curve in curves]
    if lowest > 0 and max(peaks) > LOG_SCALE_RATIO * min(peaks):
        axes.set_yscale("log")
        axes.set_ylim(lowest / 2, 3 * max(peaks))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        return
    charts.start_y_at_zero(axes)
    if lowest >= 0:  # Only a band of one standard deviation can reach below zero.
        axes.set_ylim(bottom=0)


def _shared_rounds(runs: Sequence[RunView], column: str) -> list[int]:
    curves = [run.series(column) for run in runs]
    return [number for number in curves[0] if all(number in curve for curve in curves)]


def _new_panels(
    title: str, scored_on: Sequence[str], xlabel: str, ylabel: str
) -> tuple[Figure, list[Axes]]:
    """Create a figure with a pair of axes for each data set, one below the other."""
    if len(scored_on) == 1 and scored_on[0]:  # A single panel needs no title of its own.
        first_line, *other_lines = title.splitlines()
        title = "\n".join(
            [f"{first_line.removesuffix(' by round')} on {scored_on[0]}", *other_lines]
        )
        scored_on = [""]
    ylabel = "\n".join(charts.wrap_label(line, 28) for line in ylabel.splitlines())
    figure = charts.new_figure(title)
    figure.set_figheight(HEIGHT + PANEL_HEIGHT * (len(scored_on) - 1))
    all_axes = list(figure.subplots(len(scored_on), squeeze=False)[:, 0])
    for axes, name in zip(all_axes, scored_on, strict=True):
        axes.set(xlabel=xlabel, ylabel=ylabel)
        if name:
            axes.set_title(charts.wrap_label(f"On {name}", LINE_LENGTH - 4), fontsize=11)
    return figure, all_axes


def plot_score_by_time(groups: RunGroups) -> Figure | None:
    """Plot the metric that ranks the runs against simulated time, with a line for each run."""
    timed = {label: runs for label, runs in groups.items() if runs[0].series("clock")}
    if not timed:
        return None
    has_accuracy = any(run.score_series("accuracy") for run in all_runs(groups))
    metric = metric_info("accuracy" if has_accuracy else "loss")
    if deciding := shared_metric(all_runs(groups)):
        metric = metric_info(deciding.name)
    title = f"{metric.title} by simulated time"
    by_data = group_by_scoring_data(timed) if len(groups) > 1 else {"": timed}
    xlabel = "Time, in epochs of a typical client"
    figure, all_axes = _new_panels(title, list(by_data), xlabel, metric.title)
    styles = _line_styles(groups)
    descriptions = []
    for axes, part in zip(all_axes, by_data.values(), strict=True):
        for label, runs in part.items():
            for run in runs:
                times = {0: 0.0} | run.series("clock")
                scores = run.score_series(metric.key)
                style = dict(styles[label])
                style["markevery"] = max(1, len(scores) // MAX_MARKERS)
                axes.plot([times[number] for number in scores], list(scores.values()), **style)
                descriptions.append(f"{label} ends at {times[max(times)]:.3g}")
        if metric.is_percent:
            charts.format_y_as_percent(axes)
    if len(groups) > 1:
        _add_legend(figure, styles, drawn=list(timed))
    figure.set_label(f"{title}: {format_list(descriptions)}.")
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
    title = f"Rounds to {target * 100:g}% accuracy"
    figure, axes = charts.bar_chart(title, "Rounds", "Run", bars)
    axes.set_xlim(0, 1.5 * max(axes.get_xlim()[1], 1))  # Leaves room for the text.
    return figure


def plot_personal_accuracy(groups: RunGroups) -> Figure | None:
    """Plot the clients' holdout score with personalized models, and with purely local training."""
    info = metric_info(_metric_or_accuracy(groups).name)
    metric = info.key
    alone = {label: [run.score_alone(metric) for run in runs] for label, runs in groups.items()}
    alone = {label: values for label, values in alone.items() if math.isfinite(sum(values))}
    if not alone or not any(run.is_personal for run in all_runs(groups)):
        return None
    scores = {label: [run.final_score(metric) for run in runs] for label, runs in groups.items()}
    is_same_for_all = len({tuple(values) for values in alone.values()}) == 1
    for label, values in alone.items():
        scores["alone" if is_same_for_all else f"alone ({label})"] = values
    bars = []
    for label, values in scores.items():
        mean, std = mean_and_std(values)
        text = "not measured" if mean is None else info.format(mean)
        bars.append(Bar(label, mean, std, text, "C0" if label in groups else "C1"))
    title = f"{info.title} on the clients' holdouts"
    figure, axes = charts.bar_chart(title, info.title, "Run", bars)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(MaxNLocator(3))
    if info.is_percent:
        axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
        low, high = 0, 1
    axes.set_xlim(low, low + 1.3 * (high - low))  # Leaves room for the text.
    return figure


def plot_aggregators_by_attack(groups: RunGroups) -> Figure | None:
    """Plot a table of the final score for each aggregator under each attack.

    `groups` holds the runs by label, with one run for each seed. The table is drawn only if the
    runs differ in nothing else. Failed runs are included, so that their entries can be marked.
    """
    groups = {label: runs for label, runs in groups.items() if not runs[0].is_centralized}
    if not _differ_only_in_rule_and_attack(all_runs(groups)):
        return None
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
    info = metric_info(metric.name)
    title = f"Final {info.label} (%)" if info.is_percent else f"Final {info.label}"
    figure = charts.new_figure(f"{title} by aggregation rule and attack")
    figure.set_figheight(2.3 + 0.45 * len(aggregators))
    axes = figure.add_subplot(xlabel="Attack", ylabel="Aggregation rule")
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
            text = info.digits(mean)
        if len(completed(runs)) < len(runs):
            text += "*"
            axes.set_xlabel("Attack (* without unfinished runs)")
        color = "white" if grid[row, column] < 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=11)
        descriptions.append(f"{aggregator} under {attack}: {text}")
    axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(attacks)), attacks, rotation=40, ha="right", rotation_mode="anchor")
    labels = [aggregator.replace(" +", "\n+") for aggregator in aggregators]
    axes.set_yticks(range(len(aggregators)), labels, fontsize=11)
    figure.set_label(f"{title}: {'; '.join(descriptions)}.")
    return figure


def _differ_only_in_rule_and_attack(runs: Sequence[RunView]) -> bool:
    """Return whether the runs agree in every other setting that they use, apart from the seed.

    Each attack may have its own scale, but that must be the same under every rule.
    """
    settings = [run.experiment.to_dict() for run in runs]
    unused = [unused_settings(run.experiment) for run in runs]
    for name in {*varied_settings(settings, centralized=False)} - {*RULE_AND_ATTACK}:
        # A setting such as `attackers` has no effect on some runs, which may then have any value.
        pairs = zip(settings, unused, strict=True)
        if len({values.get(name) for values, names in pairs if name not in names}) > 1:
            return False
    attacks = (run.experiment.attack for run in runs)
    scales = {(a.attack, a.scale) for a in attacks if a.attack in DEFAULT_ATTACK_SCALES}
    return len(scales) == len(dict(scales))


def plot_layer_statistics(groups: RunGroups) -> Figure | None:
    """Plot the mean and the variance of the final weights in each layer."""
    layers = list(dict.fromkeys(name for run in all_runs(groups) for name in run.layer_statistics))
    if not layers:
        return None
    figure = charts.new_figure("Final weights by layer")
    step = math.ceil(len(layers) / 15)
    names = shorten_names(layers[::step], LINE_LENGTH // 2)
    labels = [charts.wrap_label(name, 2 * LINE_LENGTH) for name in names]
    has_vertical_labels = len(layers) > 5
    label_height = 0.1 * max(map(len, labels)) if has_vertical_labels else 0
    figure.set_figheight(HEIGHT + 0.6 + label_height)
    missing = math.nan, math.nan
    for index, statistic in enumerate(("mean", "variance")):
        axes = figure.add_subplot(2, 1, index + 1, xlabel="Layer", ylabel=statistic.capitalize())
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
            low, high = axes.get_ylim()
            if high < 100 * low:  # There may be no power of ten to label.
                steps = LogLocator(subs=(1, 2, 5)) if high > 5 * low else MaxNLocator(3)
                axes.yaxis.set_major_locator(steps)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
    figure.align_ylabels()
    figure.set_layout_engine("constrained", w_pad=0.12)  # Keeps those labels clear of the edge.
    _add_legend(figure, _line_styles(groups), drawn=list(groups))
    figure.set_label(
        f"The mean and variance of the final weights in the layers {format_list(layers)}."
    )
    return figure


def _metric_or_accuracy(groups: RunGroups) -> DecidingMetric:
    return shared_metric(all_runs(groups)) or DecidingMetric.parse("accuracy")


def _line_styles(groups: RunGroups, condition: str = "") -> Styles:
    """Choose a color, dashes and a marker for each curve. A method has one color in every plot.

    If a plot has several conditions, such as data splits, the dashes tell them apart. `condition`
    selects the curves of only one. The markers are hollow, so that curves which overlap can be told
    apart, also in grey. Baselines are dashed, and the first is black.
    """
    blocks = group_by_problem(groups)
    methods = list(dict.fromkeys(name for block in blocks.values() for name in block))
    positions = {
        id(run): (number, methods.index(name))
        for number, block in enumerate(blocks.values())
        for name, runs in block.items()
        for run in runs
    }
    if condition:
        groups = blocks[condition]
    baselines = [label for label, runs in groups.items() if runs[0].is_centralized]
    styles: Styles = {}
    for label, runs in groups.items():
        number, method = positions[id(runs[0])]
        dashes, marker = method, method
        if len(blocks) > 1 and not condition:
            dashes, marker = number, method + number // len(DASHES)
        styles[label] = {
            "color": "black" if baselines[:1] == [label] else f"C{method % 10}",
            "linestyle": "--" if label in baselines else DASHES[dashes % len(DASHES)],
            "label": _legend_label(label),
        }
        if len(groups) > 1:
            styles[label] |= {"marker": MARKERS[marker % len(MARKERS)], "markerfacecolor": "none"}
    return styles


def _add_legend(figure: Figure, styles: Styles, drawn: Sequence[str]) -> None:
    """Add a legend below the plot, and make the figure taller by the legend's height.

    It also names the groups that are not among those `drawn`, so that none is missing unnoticed.
    """
    handles = [
        Line2D([], [], **styles[label])
        if label in drawn
        else Line2D([], [], linestyle="", label=_legend_label(f"{label} (not measured)"))
        for label in styles
    ]
    labels = [str(handle.get_label()) for handle in handles]
    columns = max(1, min(len(styles), LINE_LENGTH // (max(map(len, labels)) + 6)))
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * math.ceil(lines / columns))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def _legend_label(label: str) -> str:
    return charts.wrap_label(label, LINE_LENGTH)
