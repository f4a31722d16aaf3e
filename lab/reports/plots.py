"""The pictures. Each is a function from results to a matplotlib figure.

A figure's label says in words what it shows, and becomes its alt text.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...common.comparison import SHARES
from ...common.tasks.table_scores import POOLED
from ...common.text import count, listed
from ...server.monitoring.dashboard.figures import column_title, title_of
from .comparison import CLASS_SCORE, StoredRun, mean_and_spread
from .drawing import (
    HEIGHT,
    LETTERS,
    LINE,
    MOST_BARS,
    MOST_NAMES,
    class_label,
    new_axes,
    new_figure,
    shard_label,
    whole_numbers,
    wrapped,
)
from .log import Attendance

Groups = Mapping[str, Sequence[StoredRun]]

UNITS = {"loss": ", standardised"} | dict.fromkeys(("mae", "rmse"), ", in the target's units")


def _is_share(column: str) -> bool:
    return column.partition("_")[2] in SHARES


def _course(column: str, series: Mapping[int, float]) -> str:
    """A curve in words: where it begins and ends."""
    form = ".1%" if _is_share(column) else ".3g"
    ends = (f"{series[n]:{form}} in round {n}" for n in sorted({min(series), max(series)}))
    return " to ".join(ends)


def _courses(run: StoredRun, *columns: str) -> str:
    told = (f"{column_title(c)} {_course(c, s)}" for c in columns if (s := run.series(c)))
    return "; ".join(told)


def _line(axes: Axes, series: Mapping[int, float], **style: Any) -> None:
    axes.plot(list(series), list(series.values()), marker="." if len(series) < 31 else "", **style)


def _from_zero(axes: Axes) -> None:
    low, high = axes.get_ylim()  # A user's own loss may be negative.
    axes.set_ylim(low if axes.dataLim.ymin < 0 else 0, max(1.05 * high, 0))


def _as_percent(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(axis="y", alpha=0.3)


def curves(run: StoredRun) -> Figure | None:
    drawn = {
        name: columns
        for name in ("accuracy", "loss")
        if (columns := [c for c in (run.column(name), f"train_{name}") if run.series(c)])
    }
    if not drawn:
        return None
    figure, axes = new_axes(" and ".join(drawn).capitalize(), "round", "")
    for name, columns in drawn.items():
        if axes.lines:
            axes = axes.twinx()
            axes.spines["right"].set_visible(True)
        look = {"color": "C0", "linewidth": 2} if name == "accuracy" else {"color": "C1"}
        for column in columns:
            dashes = ":" if column.startswith("train_") else "-"
            _line(axes, run.series(column), label=column.replace("_", " "), ls=dashes, **look)
        axes.set_ylabel(_axis(run, name))
        _scale(axes, name)
    figure.legend(loc="outside lower center", ncols=2)
    columns = [column for each in drawn.values() for column in each]
    figure.set_label(f"Curves by round: {_courses(run, *columns)}.")
    return figure


def _scale(axes: Axes, name: str) -> None:
    _from_zero(axes)
    if name in (*SHARES, "auc"):
        tops = (np.nanmax(np.asarray(line.get_ydata(), float), initial=1) for line in axes.lines)
        axes.set_ylim(0, 1.02 * max(tops, default=1))  # A band may reach further, and is cut off.
    if name in SHARES:
        _as_percent(axes)


def holdout(run: StoredRun) -> Figure | None:
    name = "accuracy" if run.series("holdout_accuracy") else "loss"
    if not run.series(f"holdout_{name}"):
        return None
    title = "On the clients' own data: mean ± deviation over clients"
    return _by_source(run, name, title, ("holdout", "test"))


def own_figure(run: StoredRun, name: str) -> Figure:
    title = wrapped(title_of(name), LETTERS)
    if run.figures[name] == [f"holdout_{name}"]:
        title += " of all holdouts pooled" if run.schema and name in POOLED else ": mean"
        title += " ± deviation over clients" * bool(run.series(f"holdout_{name}_std"))
    return _by_source(run, name, title, ("holdout", "test", "train"))


def _axis(run: StoredRun, name: str) -> str:
    units = UNITS.get(name, "") if run.schema and not run.schema.classes else ""
    return wrapped(title_of(name, capital=False), LETTERS // 2) + units


def _by_source(run: StoredRun, name: str, title: str, sources: Sequence[str]) -> Figure:
    looks: dict[str, dict[str, Any]] = {
        "holdout": {"label": "holdouts", "color": "C0", "linewidth": 2},
        "test": {"label": "the server's test set", "color": "black", "linestyle": "--"},
        "train": {"label": "training", "color": "C1", "linestyle": ":"},
    }
    figure, axes = new_axes(title, "round", _axis(run, name))
    for source in sources:
        if series := run.series(f"{source}_{name}"):
            _line(axes, series, **looks[source])
    if means := run.series(f"holdout_{name}"):
        spreads = run.series(f"holdout_{name}_std")
        mean, spread = np.array([(value, spreads.get(n, 0)) for n, value in means.items()]).T
        axes.fill_between(list(means), mean - spread, mean + spread, color="C0", alpha=0.15, lw=0)
    _scale(axes, name)
    figure.legend(loc="outside lower center", ncols=2)
    figure.set_label(f"{title}, by round: {_courses(run, *(f'{s}_{name}' for s in sources))}.")
    return figure


def class_distribution(counts: Mapping[str, Sequence[int]], sites: Sequence[str] = ()) -> Figure:
    shards = len(next(iter(counts.values())))
    shown = np.unique(np.linspace(0, shards - 1, min(shards, MOST_BARS)).round().astype(int))
    some = f" ({len(shown)} of {shards:,} shown)" if len(shown) < shards else ""
    what = "Classes" if len(counts) > 1 else "Samples"
    unit = "site" if any(sites) else "shard"
    figure, axes = new_axes(f"{what} by {unit}{some}", unit, "samples")
    bottom, width = np.zeros(len(shown)), 0.85 * shards / len(shown)
    colours = matplotlib.colormaps["tab10" if len(counts) <= 10 else "tab20"]
    for number, row in enumerate(counts.values()):
        heights = np.array(row)[shown]
        axes.bar(shown, heights, width, bottom=bottom, color=colours(number % colours.N))
        bottom += heights
    axes.set_ylim(0, 1.05 * bottom.max())
    if any(sites) and shards <= 12:
        ticks = [shard_label(name, shard) for shard, name in enumerate(sites)]
        axes.set_xticks(shown, ticks, rotation=50, ha="right", rotation_mode="anchor")
    elif shards <= 10:
        axes.set_xticks(shown)
    if 1 < len(counts) <= MOST_NAMES:
        bars = [container[0] for container in axes.containers]
        names = [class_label(name, number) for number, name in enumerate(counts)]
        figure.set_figheight(max(HEIGHT, 1 + 1.05 * LINE * len(names)))
        figure.legend(bars, names, loc="outside right center", reverse=True, handlelength=0.8)
    sizes = np.sum(list(counts.values()), axis=0)
    kind = f"Stacked bars of the classes {listed(counts)}" if len(counts) > 1 else "Bars of samples"
    figure.set_label(
        f"{kind} in {count(shards, unit)}, which hold "
        f"from {sizes.min():,} to {sizes.max():,} samples."
    )
    return figure


def class_accuracy(run: StoredRun) -> Figure | None:
    if not (columns := run.class_columns):
        return None
    figure, axes = new_axes("Accuracy by class", "round", "")
    rounds = np.array(list(run.series(columns[0])))
    scores = [list(run.series(name).values()) for name in columns]
    # Given only their centres, a lone round or class would have no width.
    across = [rounds[0] - 0.5, *(rounds[1:] + rounds[:-1]) / 2, rounds[-1] + 0.5]
    mesh = axes.pcolormesh(across, np.arange(len(columns) + 1) - 0.5, scores, vmin=0, vmax=1)
    last = {c.removeprefix(CLASS_SCORE): row[-1] for c, row in zip(columns, scores, strict=True)}
    numbers = {name: number for number, name in enumerate(run.classes)}
    names = [f"{class_label(name, numbers[name])} ({value:.0%})" for name, value in last.items()]
    figure.set_figheight(max(HEIGHT, 1.2 + LINE * min(len(names), MOST_NAMES)))
    worst, best = min(last, key=last.__getitem__), max(last, key=last.__getitem__)
    figure.set_label(
        f"Accuracy of each class by round. It ends between {last[worst]:.0%} for {worst} and "
        f"{last[best]:.0%} for {best}."
    )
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
    figure, axes = new_axes(
        "Participation", "round", f"clients, of {run.experiment.data.clients:,}"
    )
    edges, counted = np.arange(len(rows) + 1) + 0.5, np.array([row["participants"] for row in rows])
    sampled = counted + [row["dropped"] for row in rows]
    axes.stairs(sampled, edges, fill=True, color="C3", label="dropped")
    axes.stairs(counted, edges, fill=True, color="C0", label="counted")
    axes.yaxis.set_major_locator(whole_numbers())
    axes.set_ylim(0, 1.2 * max(sampled.max(), 1))
    figure.legend(loc="outside lower center", ncols=2, reverse=True)
    figure.set_label(
        f"Clients in each round: between {counted.min()} and {counted.max()} counted, and "
        f"{(sampled - counted).sum()} dropped in all."
    )
    return figure


def shards_by_round(run: StoredRun, who: Attendance) -> Figure | None:
    if not who.counted:
        return None
    shards, rounds = run.experiment.data.clients, run.ending.round
    shown = min(shards, MOST_BARS)
    some = f" (the first {shown} of {shards:,} shards)" if shown < shards else ""
    figure, axes = new_axes(f"Whose update counted{some}", "round", "shard")
    kinds = {"not counted": "#e8ebef", "counted": "C0", "not logged": "C1"}
    grid = np.full((shown, rounds), 2)
    for number, counted in who.counted.items():
        grid[:, number - 1] = [shard in counted for shard in range(shown)]
    edges = np.arange(rounds + 1) + 0.5, np.arange(shown + 1) - 0.5
    gaps: dict[str, Any] = {"edgecolors": "white", "lw": 0.5} if max(grid.shape) <= 60 else {}
    axes.pcolormesh(*edges, grid, cmap=ListedColormap([*kinds.values()]), vmin=0, vmax=2, **gaps)
    axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    names = run.site_names or [", ".join(who.holders.get(shard, ())) for shard in range(shown)]
    if shown <= MOST_NAMES and any(names):
        axes.set_yticks(range(shown), [shard_label(name, n) for n, name in enumerate(names)])
        figure.set_figheight(max(HEIGHT, 1.5 + LINE * shown))
    axes.invert_yaxis()
    keys = [Patch(color=colour, label=name) for name, colour in kinds.items()]
    figure.legend(handles=keys[: 2 + (grid == 2).any().item()], loc="outside lower center", ncols=3)
    figure.set_label(
        f"A grid of {count(shown, 'shard')} by {count(rounds, 'round')}, marked where an update "
        "counted. The table under Who took part lists them."
    )
    return figure


def styles(groups: Groups) -> dict[str, dict[str, Any]]:
    """One look for each label, in every picture. The first baseline is black."""
    looks: dict[str, dict[str, Any]] = {}
    baselines = [label for label, runs in groups.items() if runs[0].experiment.mode.centralised]
    for index, label in enumerate(groups):
        dashes = "--" if label in baselines else ("-", "-.", ":")[index // 10 % 3]
        color = "black" if baselines[:1] == [label] else f"C{index % 10}"
        looks[label] = {"color": color, "linestyle": dashes, "label": wrapped(label, LETTERS)}
    return looks


def legend(figure: Figure, groups: Groups) -> None:
    handles, names = figure.axes[0].get_legend_handles_labels()
    columns = max(1, min(len(groups), LETTERS // (max(map(len, groups)) + 5)))
    lines = sum(name.count("\n") + 1 for name in names)
    figure.set_figheight(figure.get_figheight() + LINE * math.ceil(lines / columns))
    figure.legend(handles, names, loc="outside lower center", ncols=columns)


def bands(groups: Groups, column: str, title: str = "") -> Figure | None:
    """The mean over seeds, within one standard deviation, at the rounds that all seeds have."""
    seeds = ": mean ± deviation over seeds" if any(len(r) > 1 for r in groups.values()) else ""
    name = wrapped(column_title(column), LETTERS)
    title = title or name
    figure, axes = new_axes(title + seeds, "round", name)
    told = []
    for label, style in styles(groups).items():
        series = [run.series(column) for run in groups[label]]
        if not (rounds := [n for n in series[0] if all(n in other for other in series)]):
            continue
        values = np.array([[each[n] for n in rounds] for each in series])
        mean = values.mean(0)
        _line(axes, means := dict(zip(rounds, mean, strict=True)), **style)
        told.append(f"{label}: " * (len(groups) > 1) + _course(column, means))
        if len(series) > 1:
            spread = values.std(0, ddof=1)
            axes.fill_between(
                rounds, mean - spread, mean + spread, color=style["color"], alpha=0.15, lw=0
            )
    if not told:
        return None
    if _is_share(column):
        _as_percent(axes)
    else:
        _from_zero(axes)
    if len(groups) > 1:
        legend(figure, groups)
    figure.set_label(f"{title}, by round: {'; '.join(told)}.")
    return figure


def privacy_spent(groups: Groups) -> Figure | None:
    """The picture travels without its page, so it carries the warning itself."""
    seeded = any(run.experiment.privacy.dp_seeded for runs in groups.values() for run in runs)
    return bands(groups, "epsilon", "Privacy spent" + " (seeded noise guarantees nothing)" * seeded)


def rounds_to_target(groups: Groups, target: float) -> Figure:
    figure, axes = new_axes(f"Rounds to {target * 100:g}% accuracy", "rounds", "")
    names, told = [wrapped(label, LETTERS // 2) for label in groups], []
    lines = max(name.count("\n") + 1 for name in names)
    figure.set_figheight(1.4 + (0.15 + LINE * lines) * len(groups))
    for place, (label, style) in enumerate(styles(groups).items()):
        runs = groups[label]
        reached = [n for run in runs if (n := run.rounds_to(target)) is not None]
        mean, spread = mean_and_spread(reached)
        note = "not reached" if mean is None else f"{mean:.3g}"
        note += f" ({len(reached)} of {len(runs)} runs)" if 0 < len(reached) < len(runs) else ""
        bars = axes.barh(place, mean or 0, xerr=spread, color=style["color"], ecolor="grey")
        axes.bar_label(bars, [note], padding=4)
        told.append(f"{label}: {note}")
    figure.set_label(f"Bars of the rounds to {target * 100:g}% accuracy: {'; '.join(told)}.")
    axes.set_yticks(range(len(groups)), names)
    axes.set_xlim(0, 1.5 * max(axes.get_xlim()[1], 1))
    axes.invert_yaxis()
    return figure


def layer_statistics(groups: Groups) -> Figure | None:
    runs = [run for group in groups.values() for run in group]
    if not (layers := list(dict.fromkeys(name for run in runs for name in run.layers))):
        return None
    figure = new_figure("Each layer's weights")
    figure.set_label(f"The mean and variance of the final weights in the layers {listed(layers)}.")
    many, step = len(layers) > 5, math.ceil(len(layers) / 15)
    names = [wrapped(name, 2 * LETTERS)[-22:] for name in layers[::step]]
    figure.set_figheight(HEIGHT + 0.6 + 0.1 * max(map(len, names)) * many)
    for index, title in enumerate(("mean", "variance")):
        axes = figure.add_subplot(2, 1, index + 1, ylabel=title)
        for label, style in styles(groups).items():
            values = [
                [run.layers.get(name, (math.nan, math.nan))[index] for name in layers]
                for run in groups[label]
            ]
            axes.plot(np.mean(values, axis=0), marker="o", markersize=4, **style)
        axes.set_xticks(range(0, len(layers), step), names, rotation=90 * many)
        axes.label_outer()
        axes.grid(axis="y", alpha=0.3)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(matplotlib.ticker.NullFormatter())
    legend(figure, groups)
    return figure
