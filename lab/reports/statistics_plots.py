"""The forest plot of a regression's coefficients, and the plot of a survival curve."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from ...common.job import Row
from ...common.short_names import shorten_names
from ...server.evaluation.result_tables import (
    RATIO_NAMES,
    format_effect,
    format_estimate,
    in_readable_units,
    is_intercept,
    on_display_scale,
)
from ...server.monitoring.view import RunView
from . import charts
from .charts import LINE_HEIGHT, LINE_LENGTH, MAX_NAME_LENGTH

MAX_TERMS = 40
MAX_RATIO = 100  # The axis ends here, so that one very wide interval does not squeeze the others.
FOREST_WIDTH = 7.5  # In inches. It has room for the intervals as text.
RISK_TABLE_COLUMNS = 6


def plot_forest(run: RunView) -> Figure | None:
    """Draw a forest plot of a regression's coefficients and their 95% confidence intervals.

    The intercept is left out. Coefficients are shown as ratios, such as odds ratios, where that
    applies.
    """
    rows = [r for r in run.results.get("coefficients.csv", ()) if not is_intercept(r["term"])]
    if not rows:
        return None
    fit = run.results["fit"]
    family = fit["family"]
    rows = in_readable_units(rows, fit)
    name = RATIO_NAMES.get(family, "coefficient")
    shown = _strongest(rows)
    values, lows, highs = np.array([on_display_scale(row, family) for row in shown]).T
    title = f"{name.capitalize()}s"
    if outcome := fit.get("outcome"):
        title += f" for {charts.wrap_label(outcome[:100], 1000)}"
    if not np.isnan(lows).all():
        title += ", with 95% intervals"
    if len(shown) < len(rows):
        title += f": {len(shown)} of {len(rows):,} terms"

    figure = charts.new_figure(title)
    axes = figure.add_subplot(xlabel=name.capitalize(), ylabel="Term")
    references = [fit.get("references", {}).get(row["term"]) for row in shown]
    names = shorten_names([row["term"] for row in shown], 2 * MAX_NAME_LENGTH)
    labels = list(map(_label, names, references))
    heights = np.array([0.25 + 0.75 * (label.count("\n") + 1) for label in labels])
    positions = heights.cumsum() - heights / 2
    figure.set_size_inches(FOREST_WIDTH, 1.3 + LINE_HEIGHT * max(heights.sum(), 3))

    no_effect = 1 if family in RATIO_NAMES else 0
    drawn = np.array([values, lows, highs])
    if no_effect:
        drawn = drawn.clip(1 / MAX_RATIO, MAX_RATIO)
        axes.set_xscale("log")
        decades = math.log10(np.nanmax(drawn, initial=1) / np.nanmin(drawn, initial=1))
        steps = (1,) if decades > 3 else (1, 3) if decades > 1.5 else (1, 2, 5)
        few = MaxNLocator(6, steps=[1, 2, 5, 10])
        axes.xaxis.set_major_locator(LogLocator(subs=steps) if decades > 0.7 else few)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        for ends, is_cut, marker in (
            (drawn[1], np.fmin(lows, values) < 1 / MAX_RATIO, "<"),
            (drawn[2], np.fmax(highs, values) > MAX_RATIO, ">"),
        ):
            ends = np.where(np.isnan(ends), drawn[0], ends)
            axes.plot(ends[is_cut], positions[is_cut], marker, color="C0")
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.axvline(no_effect, color="grey", linewidth=1)
    axes.hlines(positions, drawn[1], drawn[2], color="C0", linewidth=1.5)
    is_inside = drawn[0] == values
    solid, hollow = is_inside & ~np.isnan(lows), is_inside & np.isnan(lows)
    axes.plot(values[solid], positions[solid], "s", color="C0", markersize=4.5)
    axes.plot(values[hollow], positions[hollow], "s", color="grey", markersize=4.5, mfc="none")
    axes.set_yticks(positions, labels, fontsize=11)
    axes.set_ylim(heights.sum() + 0.2, -0.2)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelsize=11)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="y", alpha=0.2)
    numbers = axes.secondary_yaxis("right")
    numbers.set_yticks(positions, [format_effect(row, family) for row in shown], fontsize=11)
    numbers.tick_params(length=0)
    numbers.spines["right"].set_visible(False)

    terms = (f"{row['term']} {format_estimate(v)}" for row, v in zip(shown, values, strict=True))
    figure.set_label(f"Forest plot of the {name}s: {'; '.join(terms)}.")
    return figure


def _label(term: str, reference: str | None) -> str:
    """Return a coefficient's label for a plot, with its reference category if it has one."""
    against = f" vs {reference.partition('=')[2][:40]}" if reference else ""
    return charts.wrap_label(term + against, LINE_LENGTH * 2 // 3)


def _strongest(rows: Sequence[Row]) -> list[Row]:
    """Choose the regression coefficients to plot: those with the smallest p-values, in order.

    Without p-values, the largest estimates are chosen.
    """
    ranked = sorted(rows, key=lambda row: (row["p_value"] or 0, -abs(row["estimate"] or 0)))
    chosen = {row["term"] for row in ranked[:MAX_TERMS]}
    return [row for row in rows if row["term"] in chosen]


def plot_survival(run: RunView) -> Figure | None:
    """Plot a survival curve, with its 95% confidence interval and the numbers at risk."""
    if not (rows := run.results.get("survival.csv")):
        return None
    time_name = run.results["survival"]["time"]
    xlabel = f"{charts.wrap_label(time_name, LINE_LENGTH)} (second line: number at risk)"
    figure = charts.new_figure("Kaplan-Meier curve, with its 95% interval")
    axes = figure.add_subplot(xlabel=xlabel, ylabel="Share without the event")
    times = [0, *(row["time"] for row in rows)]
    survival, low, high = ([1, *(row[c] for row in rows)] for c in ("survival", "low", "high"))
    # The events fall anywhere within an interval, so the points are joined by lines and not steps.
    axes.plot(times, survival, color="C0", marker=".")
    axes.fill_between(times, low, high, color="C0", alpha=0.15, linewidth=0)
    axes.set_ylim(0, 1.02)
    charts.format_y_as_percent(axes)

    ticks: dict[float, int] = {}
    at_risk = [*(row["at_risk"] for row in rows), run.results["survival"]["remaining"]]
    for time, count in zip(times, at_risk, strict=True):
        if not ticks or time - max(ticks) >= times[-1] / RISK_TABLE_COLUMNS:
            ticks[time] = count
    axes.set_xticks(list(ticks), [f"{time:.10g}\n{count:,}" for time, count in ticks.items()])
    figure.set_label(
        f"Survival falls from 100% to {survival[-1]:.0%} at {time_name} {times[-1]:g}."
    )
    return figure
