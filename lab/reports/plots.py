"""The pictures. Each is a function from results to a matplotlib figure."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .comparison import StoredRun, mean_and_spread

Groups = Mapping[str, Sequence[StoredRun]]

MOST_BARS = 100
MOST_NAMES = 20  # of classes, in one picture
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "text.parse_math": False,  # A class or a setting with a $ in its name stays text.
    "axes.formatter.use_mathtext": False,
}


def _axes(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return figure, axes


def _line(axes: Axes, series: Mapping[int, float], **style: Any) -> None:
    axes.plot(list(series), list(series.values()), marker="." if len(series) < 31 else "", **style)


def _from_zero(axes: Axes) -> None:
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])


def _as_percent(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", alpha=0.3)


def curves(run: StoredRun) -> Figure:
    accuracy, loss = run.column("accuracy"), run.column("loss")
    figure, right = _axes("Accuracy and loss" if run.series(accuracy) else "Loss", "round", "")
    if scores := run.series(accuracy):
        left, right = right, right.twinx()
        _line(left, scores, label=accuracy.replace("_", " "), color="C0", linewidth=2)
        left.set(ylim=(0, 1), ylabel="accuracy")
        _as_percent(left)
        right.spines["right"].set_visible(True)
    for column, dashes in (loss, "-"), ("train_loss", ":"):
        if losses := run.series(column):
            _line(right, losses, label=column.replace("_", " "), color="C1", linestyle=dashes)
    right.set_ylabel("loss")
    _from_zero(right)
    if right.lines:
        figure.legend(loc="outside lower center", ncols=3)
    return figure


def holdout(run: StoredRun) -> Figure | None:
    name = "accuracy" if run.series("holdout_accuracy") else "loss"
    if not (means := run.series(f"holdout_{name}")):
        return None
    figure, axes = _axes("On the clients' own data: mean ± deviation over clients", "round", name)
    mean, spread = (np.array([*s.values()]) for s in (means, run.series(f"holdout_{name}_std")))
    _line(axes, means, label="holdouts", color="C0", linewidth=2)
    axes.fill_between(list(means), mean - spread, mean + spread, color="C0", alpha=0.15, lw=0)
    if test := run.series(f"test_{name}"):
        _line(axes, test, label="the server's test set", color="black", linestyle="--")
        figure.legend(loc="outside lower center", ncols=2)
    if name == "accuracy":
        axes.set_ylim(0, 1.02)
        _as_percent(axes)
    return figure


def class_distribution(counts: Mapping[str, Sequence[int]]) -> Figure:
    shards = len(next(iter(counts.values())))
    shown = np.unique(np.linspace(0, shards - 1, min(shards, MOST_BARS)).round().astype(int))
    some = f" ({len(shown)} of {shards:,} shown)" if len(shown) < shards else ""
    figure, axes = _axes(f"Classes by shard{some}", "shard", "samples")
    bottom, width = np.zeros(len(shown)), 0.85 * shards / len(shown)
    for row in counts.values():
        heights = np.array(row)[shown]
        axes.bar(shown, heights, width, bottom=bottom)
        bottom += heights
    axes.set_ylim(0, 1.05 * bottom.max())
    if shards <= 20:
        axes.set_xticks(shown)
    if 1 < len(counts) <= MOST_NAMES:
        bars = [container[0] for container in axes.containers]
        figure.legend(bars, list(counts), loc="outside right center", reverse=True)
    return figure


def class_accuracy(run: StoredRun) -> Figure | None:
    prefix, rounds = "test_accuracy_", list(run.series("test_accuracy"))
    if not (columns := [name for name in run.rows[0] if name.startswith(prefix)]):
        return None
    figure, axes = _axes("Accuracy by class", "round", "")
    scores = [list(run.series(name).values()) for name in columns]
    mesh = axes.pcolormesh(rounds, range(len(columns)), scores, vmin=0, vmax=1, shading="nearest")
    names = [
        f"{n.removeprefix(prefix)} ({row[-1]:.0%})" for n, row in zip(columns, scores, strict=True)
    ]
    step = math.ceil(len(names) / MOST_NAMES)
    axes.set_yticks(range(0, len(names), step), names[::step])
    axes.set_ylabel("class, and its last accuracy")
    axes.invert_yaxis()
    figure.colorbar(mesh, format=PercentFormatter(1))
    return figure


def participation(run: StoredRun) -> Figure | None:
    rows = run.rows[1:]
    if run.experiment.mode.centralised or not rows or "participants" not in rows[0]:
        return None
    figure, axes = _axes("Participation", "round", f"clients, of {run.experiment.data.clients:,}")
    edges, counted = np.arange(len(rows) + 1) + 0.5, np.array([row["participants"] for row in rows])
    sampled = counted + [row["dropped"] for row in rows]
    axes.stairs(sampled, edges, fill=True, color="C3", label="dropped")
    axes.stairs(counted, edges, fill=True, color="C0", label="counted")
    axes.yaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5, 10], integer=True))
    axes.set_ylim(0, 1.2 * sampled.max())
    figure.legend(loc="outside lower center", ncols=2, reverse=True)
    return figure


def _styles(groups: Groups) -> dict[str, dict[str, Any]]:
    """One look for each label, in every picture. The first baseline is black."""
    styles: dict[str, dict[str, Any]] = {}
    baselines = [label for label, runs in groups.items() if runs[0].experiment.mode.centralised]
    for index, label in enumerate(groups):
        dashes = "--" if label in baselines else ("-", "-.", ":")[index // 10 % 3]
        color = "black" if baselines[:1] == [label] else f"C{index % 10}"
        styles[label] = {"color": color, "linestyle": dashes, "label": label}
    return styles


def _legend(figure: Figure, groups: Groups) -> None:
    columns = max(1, min(len(groups), 85 // (max(map(len, groups)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(groups) / columns))
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=columns
    )


def bands(groups: Groups, column: str, title: str) -> Figure | None:
    """The mean over seeds, within one standard deviation, at the rounds that all seeds have."""
    if not any(run.series(column) for runs in groups.values() for run in runs):
        return None
    seeds = ": mean ± deviation over seeds" if any(len(r) > 1 for r in groups.values()) else ""
    figure, axes = _axes(title + seeds, "round", column.replace("_", " "))
    for label, style in _styles(groups).items():
        series = [run.series(column) for run in groups[label]]
        if not (rounds := [n for n in series[0] if all(n in other for other in series)]):
            continue
        values = np.array([[each[n] for n in rounds] for each in series])
        mean = values.mean(0)
        _line(axes, dict(zip(rounds, mean, strict=True)), **style)
        if len(series) > 1:
            spread = values.std(0, ddof=1)
            axes.fill_between(
                rounds, mean - spread, mean + spread, color=style["color"], alpha=0.15, lw=0
            )
    if column.endswith("_accuracy"):
        _as_percent(axes)
    else:
        _from_zero(axes)
    if len(groups) > 1:
        _legend(figure, groups)
    return figure


def rounds_to_target(groups: Groups, target: float) -> Figure:
    figure, axes = _axes(f"Rounds to {target * 100:g}% accuracy", "rounds", "")
    figure.set_figheight(1.4 + 0.4 * len(groups))
    for place, (label, style) in enumerate(_styles(groups).items()):
        runs = groups[label]
        reached = [n for run in runs if (n := run.rounds_to(target)) is not None]
        mean, spread = mean_and_spread(reached)
        note = "not reached" if mean is None else f"{mean:.3g}"
        note += f" ({len(reached)} of {len(runs)} runs)" if 0 < len(reached) < len(runs) else ""
        bars = axes.barh(place, mean or 0, xerr=spread, color=style["color"], ecolor="grey")
        axes.bar_label(bars, [note], padding=4)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_xlim(0, 1.25 * max(axes.get_xlim()[1], 1))
    axes.invert_yaxis()
    return figure


def layer_statistics(groups: Groups) -> Figure | None:
    runs = [run for group in groups.values() for run in group]
    if not (layers := list(dict.fromkeys(name for run in runs for name in run.layers))):
        return None
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    for index, title in enumerate(("Mean of each layer's weights", "Their variance")):
        axes = figure.add_subplot(1, 2, index + 1, title=title)
        for label, style in _styles(groups).items():
            values = [
                [run.layers.get(name, (math.nan, math.nan))[index] for name in layers]
                for run in groups[label]
            ]
            axes.plot(np.mean(values, axis=0), marker="o", markersize=4, **style)
        many = len(layers) > 6
        axes.set_xticks(range(len(layers)), layers, rotation=90 * many, fontsize=7 if many else 10)
        axes.grid(axis="y", alpha=0.3)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
    _legend(figure, groups)
    return figure
