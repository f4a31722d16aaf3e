"""Plots of a run's clients or sites. Each function returns None if the run lacks the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator

from ...common.comparison import TRAINING_MODES, format_both_scores
from ...common.metric_info import metric_info
from ...common.privacy.small_counts import WITHHELD_CLASS
from ...common.short_names import shorten_names
from ...common.text import format_list, pluralize
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.evaluation.site_verdict import main_metrics, select_sites
from ...server.monitoring.site_comparison import MAX_TABLE_SITES
from ...server.monitoring.view import OUTLIER_DISTANCE, RunView
from . import charts
from .attack import ATTACKER_MARK, attackers, describe_distances, is_attacker
from .charts import LINE_HEIGHT, LINE_LENGTH, MAX_LABELS, MAX_NAME_LENGTH
from .participants import attendance, format_ranges, vacant_rounds

# The markers differ too, for a reader who cannot tell the colors apart.
COMPARISON_STYLES: dict[str, dict[str, Any]] = {
    "together": {"color": "C0", "marker": "o"},
    "alone": {"color": "C1", "marker": "s"},
}
COMPARISON_OFFSETS = {"together": -0.17, "alone": 0.17}  # From the middle of a site's row.
HONEST_STYLE: dict[str, Any] = {"color": "C0", "marker": "o", "markerfacecolor": "none"}
ATTACKER_STYLE: dict[str, Any] = {"color": "C3", "marker": "x"}
WITHHELD_STYLE: dict[str, Any] = {"facecolor": "#e8ebef", "edgecolor": "#777", "hatch": "//"}
DISTANCE_RANGE = 0.1, 1000  # A distance beyond these is drawn at the edge.


def plot_partition(
    counts: Mapping[str, Sequence[int]],
    site_names: Sequence[str] = (),
    hostile: range = range(0),
    client_names: Mapping[int, Sequence[str]] | None = None,
) -> Figure:
    """Plot each shard's samples as a bar, stacked by class.

    `counts` is by class, then by shard. `hostile` has the shards of attackers. A shard that is
    not a site is labeled with its `client_names`.
    """
    sizes = np.sum(list(counts.values()), axis=0)
    evenly_spaced = np.linspace(0, len(sizes) - 1, min(len(sizes), MAX_SHARDS_SHOWN))
    shown = np.unique(evenly_spaced.round().astype(int))
    classes = [name for name in counts if name != WITHHELD_CLASS]
    unit = "site" if any(site_names) else "client"
    has_classes = len(classes) > 1 and any(any(counts[name]) for name in classes)
    title = f"Classes by {unit}" if has_classes else f"Samples by {unit}"
    if len(shown) < len(sizes):
        title += f" ({len(shown)} of {len(sizes):,} shown)"
    figure, axes = charts.new_chart(title, "Samples", "")

    rows = np.arange(len(shown))
    left = np.zeros(len(shown))
    # Ten dark colors and then ten light ones, as on the dashboard.
    colors = ListedColormap(matplotlib.colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)]))
    legend = []
    for index, (name, label) in enumerate(zip(classes, charts.class_labels(classes), strict=True)):
        widths = np.array(counts[name])[shown]
        axes.barh(rows, widths, left=left, color=colors(index % colors.N))
        left += widths
        if 1 < len(classes) <= MAX_LABELS and widths.any():
            legend.append(Patch(color=colors(index % colors.N), label=label))
    if any(withheld := counts.get(WITHHELD_CLASS, ())):
        axes.barh(rows, np.array(withheld)[shown], left=left, **WITHHELD_STYLE)
        legend.append(Patch(label="training samples, classes withheld", **WITHHELD_STYLE))
    # Every shard has samples, so a total of zero means that the server was not told.
    for row in rows[sizes[shown] == 0] if len(shown) <= MAX_LABELS else ():
        axes.text(0, row, " withheld or not reported", va="center", color="#555", fontsize=11)
    axes.set_xlim(0, 1.05 * sizes.max())
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    holders = client_names or {}
    names = [
        site_names[shard] if site_names else ", ".join(holders.get(shard, ())) for shard in shown
    ]
    _label_clients(figure, axes, shown.tolist(), names, unit, hostile)
    if legend:
        columns = max(1, LINE_LENGTH // (max(len(str(each.get_label())) for each in legend) + 6))
        figure.legend(handles=legend, loc="outside lower center", ncols=columns, handlelength=1.2)
        figure.set_figheight(figure.get_figheight() + LINE_HEIGHT * (len(legend) // columns))

    kind = "Bars of samples"
    if has_classes:
        kind = f"Stacked bars of the classes {format_list(classes)}"
    known = sizes[sizes > 0]
    text = (
        f"{kind} in {pluralize(len(sizes), unit)}, which hold from {known.min():,} to "
        f"{known.max():,} samples."
    )
    if hidden := np.count_nonzero(withheld) + len(sizes) - len(known):
        text += f" The counts of {pluralize(int(hidden), unit)} are withheld or were not reported."
    figure.set_label(text)
    return figure


def plot_participant_counts(run: RunView) -> Figure | None:
    """Plot by round how many clients' updates went into the model, and how many dropped out."""
    rows = run.rows[1:]
    if run.is_centralized or not rows or "participants" not in rows[0]:
        return None
    ylabel = f"Clients (of {run.experiment.data.clients:,})"
    figure, axes = charts.new_chart("Clients in each round", "Round", ylabel)
    edges = np.arange(len(rows) + 1) + 0.5
    counted = np.array([row["participants"] for row in rows])
    dropped = np.array([row["dropped"] for row in rows])
    if dropped.any():
        axes.stairs(counted + dropped, edges, fill=True, color="C1", label="dropped out")
    axes.stairs(counted, edges, fill=True, color="C0", label="update used")
    axes.yaxis.set_major_locator(charts.integer_ticks())
    axes.set_ylim(0, 1.2 * max((counted + dropped).max(), 1))
    figure.legend(loc="outside lower center", ncols=2, reverse=True)
    figure.set_label(
        f"Clients in each round: between {counted.min()} and {counted.max()} updates were used, "
        f"and {dropped.sum()} were dropped in all."
    )
    return figure


def plot_counted_shards(run: RunView) -> Figure | None:
    """Plot a grid of clients by rounds that marks whose update went into the global model."""
    if not run.counted_by_round:
        return None
    entries = attendance(run)
    rounds = range(1, run.outcome.round + 1)
    title = "Whose update was used"
    if (shards := run.experiment.data.clients) > MAX_SHARDS_SHOWN:
        title += f" (the first {MAX_SHARDS_SHOWN} of {shards:,} shards)"
    figure, axes = charts.new_chart(title, "Round", "")

    # A cell of the grid is an index into this table.
    colors = {"not used": "#e8ebef", "used": "C0", "not logged": "C1", "not ready": "#555"}
    not_logged, not_ready = 2, 3
    vacant = vacant_rounds(run)
    grid = np.full((len(entries), len(rounds)), not_logged)
    grid[:, [number - 1 for number in run.counted_by_round]] = 0
    for row, entry in zip(grid, entries, strict=True):
        row[[number - 1 for number in vacant.get(entry.shard, ())]] = not_ready
        row[[number - 1 for number in entry.rounds]] = 1
    style: dict[str, Any] = {"cmap": ListedColormap([*colors.values()]), "vmin": 0, "vmax": 3}
    if max(grid.shape) <= 60:
        style |= {"edgecolors": "white", "linewidth": 0.5}
    charts.add_heatmap(axes, rounds, grid.tolist(), **style)

    names = [entry.client or _site_name(run, entry.shard) for entry in entries]
    _label_clients(figure, axes, [e.shard for e in entries], names, _unit(run), attackers(run))
    handles = [
        Patch(color=color, label=label)
        for index, (label, color) in enumerate(colors.items())
        if index < not_logged or (grid == index).any()
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    figure.set_label(
        f"A grid of {pluralize(len(entries), 'client')} by {pluralize(len(rounds), 'round')}, "
        "marked where an update was used. The table under Who took part lists them."
    )
    return figure


def plot_update_distances(run: RunView) -> Figure | None:
    """Plot how far each update was from the others of its round, in a row for each client."""
    shards = range(min(run.experiment.data.clients, MAX_SHARDS_SHOWN))
    points = [
        (distance, shard)
        for shard in shards
        for distance in run.update_distances.get(shard, {}).values()
    ]
    if not points:
        return None
    figure = charts.new_figure("Distance of each update from the others")
    axes = figure.add_subplot(xlabel="Distance (1 is typical)", xscale="log")
    hostile = attackers(run)
    distances = np.clip([distance for distance, _ in points], *DISTANCE_RANGE)
    rows = np.array([shard for _, shard in points])
    is_hostile = rows < len(hostile)
    label = "honest" if hostile else "update"
    axes.plot(distances[~is_hostile], rows[~is_hostile], linestyle="", label=label, **HONEST_STYLE)
    if hostile:
        attacks = distances[is_hostile], rows[is_hostile]
        axes.plot(*attacks, linestyle="", label="attacker", **ATTACKER_STYLE)
    axes.axvline(OUTLIER_DISTANCE, color="grey", linestyle="--", label="far")
    low, high = min(distances.min(), 0.5) / 1.2, max(distances.max(), 5) * 1.2
    axes.set_xlim(low, high)
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    names = [_site_name(run, shard) for shard in shards]
    _label_clients(figure, axes, shards, names, _unit(run), hostile)
    figure.legend(loc="outside lower center", ncols=3)
    figure.set_label(f"Each update's distance, by client. {' '.join(describe_distances(run))}")
    return figure


def plot_site_comparison(run: RunView) -> Figure | None:
    """Plot each site's score with the global model and with training alone, from sites.csv.

    Each score has its 95% confidence interval.
    """
    sites = run.comparison_rows or ()
    metrics = main_metrics(sites)
    if not metrics or all(row.get(f"{metrics[0]}_together") is None for row in sites):
        return None
    metric = metrics[0]
    info = metric_info(metric)
    in_table = select_sites(sites, MAX_TABLE_SITES)
    shown = select_sites(in_table, MAX_LABELS)
    subset = f", at {len(shown)} of {len(sites):,} sites" if len(shown) < len(sites) else ""
    figure = charts.new_figure(f"Together and alone, with 95% intervals{subset}")
    xlabel = f"{info.title} ({info.direction})" if info.direction else info.title
    axes = figure.add_subplot(xlabel=charts.wrap_label(xlabel, 28), ylabel="Site")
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
    for index, row in enumerate(shown):
        if all(row.get(f"{metric}_{mode}") is None for mode in TRAINING_MODES):
            text = "withheld" if metric in row.get("withheld", "").split() else "no score"
            place = axes.get_yaxis_transform()
            axes.text(0.5, index, text, transform=place, ha="center", va="center", color="#555")

    labels = []
    names = shorten_names([row["site"] for row in shown], MAX_NAME_LENGTH)
    for row, name in zip(shown, names, strict=True):
        # The browser may have a font for a name that matplotlib cannot draw.
        label = name if charts.can_draw(name) else f"site {in_table.index(row) + 1} of the page"
        labels.append(label + ATTACKER_MARK if is_attacker(run, row["site"]) else label)
    charts.label_rows(figure, axes, labels, row_height=0.42)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="x", useOffset=False)
    if info.is_percent:
        axes.xaxis.set_major_formatter(charts.percent_tick)
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    descriptions = (f"{row['site']}: " + format_both_scores(row, metric) for row in shown)
    figure.set_label(f"{info.title} by site{subset}. {'; '.join(descriptions)}.")
    return figure


def _unit(run: RunView) -> str:
    return "site" if run.has_sites else "client"


def _site_name(run: RunView, shard: int) -> str:
    return run.site_names[shard] if run.site_names else ""


def _label_clients(
    figure: Figure,
    axes: Axes,
    shards: Sequence[int],
    names: Sequence[str],
    unit: str,
    hostile: range,
) -> None:
    """Label a plot's rows with their shards and their names, and mark those of attackers."""
    labels = []
    for shard, name in zip(shards, shorten_names(names, MAX_NAME_LENGTH), strict=True):
        label = f"{shard}: {name}" if name and charts.can_draw(name) else str(shard)
        labels.append(label + ATTACKER_MARK if shard in hostile else label)
    charts.label_rows(figure, axes, labels, limit=MAX_LABELS)
    axes.set_ylabel(unit.capitalize())
    if hostile and len(labels) > MAX_LABELS:  # Not every row has a label.
        axes.set_ylabel(f"{unit.capitalize()} (attackers: {format_ranges(hostile)})")
