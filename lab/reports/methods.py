"""The pictures of the laboratory's methods: hostile clients, personal models and the clock."""

import math
import statistics
from collections.abc import Iterable

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ...common.text import count, listed
from ...server.aggregation.held import FAR
from ...server.coordination.events import Event
from . import page
from .comparison import StoredRun, mean_and_spread
from .drawing import LETTERS, LINE, MOST_BARS, new_axes, new_figure, whole_numbers, wrapped
from .plots import Groups, legend, styles

Distances = dict[int, dict[int, float]]  # by shard, and then by round


def distances_in(events: Iterable[Event], last_round: int) -> Distances:
    """A round that was run again after a crash counts as it was run last."""
    rounds = {e.facts["round"]: e.facts["distances"] for e in events if "distances" in e.facts}
    found: Distances = {}
    for number, pairs in sorted(rounds.items()):
        for shard, distance in pairs if number <= last_round else ():
            found.setdefault(shard, {})[number] = distance
    return dict(sorted(found.items()))


def distances(run: StoredRun, found: Distances) -> Figure | None:
    if not found:
        return None
    shards, rounds = min(run.experiment.data.clients, MOST_BARS), run.ending.round
    figure, axes = new_axes(
        "How far each update lay from the rest (usual: 1)", "round (grey: took no part)", "shard"
    )
    grid = [[found.get(s, {}).get(n + 1, math.nan) for n in range(rounds)] for s in range(shards)]
    edges = np.arange(rounds + 1) + 0.5, np.arange(shards + 1) - 0.5
    mesh = axes.pcolormesh(*edges, np.clip(grid, 0.1, 10), cmap="RdBu_r", norm=LogNorm(0.1, 10))
    axes.set_facecolor("#bbb")  # It did not take part.
    axes.yaxis.set_major_locator(whole_numbers())
    axes.invert_yaxis()
    figure.colorbar(mesh, ticks=[0.1, 0.3, 1, FAR, 10], format="{x:g}").minorticks_off()
    figure.set_label(
        f"Each update's distance by round. Far were shards: {listed(_far(found)) or 'none'}."
    )
    return figure


def far_section(run: StoredRun, found: Distances) -> list[str]:
    if not found:
        return []
    text = (
        f"An update is far if it lay more than {FAR} times as far from the others as was usual in "
        "its round. That proves no attack: much data, or unusual data, does it too. And an attack "
        "may keep close on purpose."
    )
    rows = [["shard", "far in", "median distance", "attacks in this study"]] + [
        [
            str(shard),
            f"{times} of {count(len(found[shard]), 'round')}",
            f"{statistics.median(found[shard].values()):.3g}",
            "yes" if run.experiment.attack.is_attacker(shard) else "no",
        ]
        for shard, times in list(_far(found).items())[:MOST_BARS]
    ]
    shown = [row[: 3 + (run.experiment.attack.attack != "none")] for row in rows]
    result = page.table(shown) if rows[1:] else page.paragraph("No update was far.")
    return [page.heading("Updates far from the rest"), page.paragraph(text), result]


def _far(found: Distances) -> dict[int, int]:
    times = {shard: sum(d > FAR for d in each.values()) for shard, each in found.items()}
    return {shard: number for shard, number in times.items() if number}


def rules_against_attacks(groups: Groups) -> Figure | None:
    """If the rule and the attack are all that tells the groups apart. They include failed runs."""
    cells = {}
    for runs in groups.values():
        rule, attack = runs[0].experiment.aggregation, runs[0].experiment.attack
        cells[rule.aggregator + " + mixing" * rule.mixing, attack.attack] = runs
    rules, attacks = (list(dict.fromkeys(cell[side] for cell in cells)) for side in (0, 1))
    if len(cells) < len(groups) or min(len(rules), len(attacks)) < 2:
        return None
    figure = new_figure("Final accuracy of each rule under each attack, %")
    figure.set_figheight(1.9 + 0.45 * len(rules))
    axes, grid, told = figure.add_subplot(), np.full((len(rules), len(attacks)), math.nan), []
    for (name, kind), runs in cells.items():
        y, x = rules.index(name), attacks.index(kind)
        mean = mean_and_spread([run.last("accuracy") for run in runs if run.ending.is_result])[0]
        mark = "*" * any(not run.ending.is_result for run in runs)
        text, grid[y, x] = ("-" if mean is None else f"{100 * mean:.1f}") + mark, mean or math.nan
        colour = "white" if mean and mean < 0.6 else "black"
        axes.text(x, y, text, ha="center", va="center", color=colour, fontsize=11)
        told.append(f"{name} under {kind}: {text}")
    axes.imshow(grid, vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(attacks)), attacks, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(rules)), [name.replace(" +", "\n+") for name in rules], fontsize=11)
    if any(each.endswith("*") for each in told):
        axes.set_xlabel("* without the runs that did not finish", fontsize=11)
    figure.set_label(f"Final accuracy, %: {'; '.join(told)}.")
    return figure


def by_clock(groups: Groups) -> Figure | None:
    """A line for each run, since each has its own times."""
    figure, axes = new_axes("Against the simulated clock", "time, in a typical client's epochs", "")
    runs, told = [run for group in groups.values() for run in group], []
    name = "accuracy" if any(run.series(run.column("accuracy")) for run in runs) else "loss"
    for label, style in styles(groups).items():
        for run in (run for run in groups[label] if run.series("clock")):
            clock, scores = {0: 0.0} | run.series("clock"), run.series(run.column(name))
            axes.plot([clock[n] for n in scores], list(scores.values()), **style)
            style = style | {"label": None}
            told.append(f"{label} ends at {clock[max(clock)]:.3g}")
    axes.set_ylabel(name)
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if told and len(groups) > 1:
        legend(figure, groups)
    figure.set_label(f"The {name} against the simulated clock: {listed(told)}.")
    return figure if told else None


def beside_alone(groups: Groups) -> Figure | None:
    runs = [run for group in groups.values() for run in group]
    bars = {label: [run.last("accuracy") for run in group] for label, group in groups.items()}
    alone = {label: [run.alone("accuracy") for run in group] for label, group in groups.items()}
    known = {label: values for label, values in alone.items() if math.isfinite(sum(values))}
    if not (known and any(run.experiment.is_personal for run in runs)):
        return None
    is_one = len({tuple(values) for values in known.values()}) == 1
    bars |= {"alone" + f" ({label})" * (not is_one): values for label, values in known.items()}
    names = [wrapped(label, LETTERS // 2) for label in bars]
    figure, axes = new_axes("Accuracy on the clients' holdouts", "", "")
    figure.set_figheight(1.2 + (0.25 + LINE * max(n.count("\n") + 1 for n in names)) * len(bars))
    told = []
    for place, (label, values) in enumerate(bars.items()):
        mean, spread = mean_and_spread(values)
        colour = "C0" if label in groups else "C1"
        drawn = axes.barh(place, mean or 0, xerr=spread, color=colour, ecolor="grey")
        axes.bar_label(drawn, [f"{mean or 0:.1%}"], padding=4)
        told.append(f"{label}: {mean or 0:.1%}")
    axes.set_yticks(range(len(bars)), names)
    axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
    axes.set_xlim(0, 1.3)
    axes.invert_yaxis()
    figure.set_label(f"Bars of the accuracy on the clients' holdouts: {'; '.join(told)}.")
    return figure
