"""The report's section on training alone: the answer, each site's two scores, and the table."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...common.comparison import SHARES, WAYS, metrics_in, with_interval
from ...server.monitoring.dashboard.figures import title_of
from ...server.monitoring.dashboard.together import MOST_SITES, QUESTION, Answer, chosen, judges
from ...server.state import Row
from . import page
from .drawing import LETTERS, MOST_NAMES, new_figure, short, wrapped
from .fonts import can_draw

# The shapes differ too, for a reader who cannot tell the colours apart.
LOOKS: dict[str, dict[str, Any]] = {
    "together": {"color": "C0", "marker": "o"},
    "alone": {"color": "C1", "marker": "s"},
}
OFFSET = {"together": -0.17, "alone": 0.17}  # from a site's line
BETTER = {"accuracy": ": higher is better", "mae": ": lower is better", "loss": ": lower is better"}


def picture(sites: Sequence[Row]) -> Figure | None:
    """By the metric that decides."""
    if not (metric := next(iter(judges(sites) or metrics_in(sites)), "")):
        return None
    in_table = chosen(sites, MOST_SITES)
    shown = chosen(in_table, MOST_NAMES)
    some = f", at {len(shown)} of {len(sites):,} sites" * (len(shown) < len(sites))
    figure = new_figure(f"Together and alone, with 95% intervals{some}")
    figure.set_figheight(1.7 + 0.42 * len(shown))
    axes = figure.add_subplot(xlabel=wrapped(title_of(metric) + BETTER.get(metric, ""), LETTERS))
    for way in WAYS:
        places, values = [], []
        for place, row in enumerate(shown):
            value, low, high = (row.get(f"{metric}_{way}{end}") for end in ("", "_low", "_high"))
            if value is None:
                continue
            places.append(place + OFFSET[way])
            values.append(value)
            if low is not None and high is not None:
                axes.hlines(places[-1], low, high, color=LOOKS[way]["color"], linewidth=2)
        axes.plot(values, places, linestyle="", label=way, **LOOKS[way])

    # The browser may have a font for a name that the picture can only point to in the table.
    names = [
        short(row["site"]) if can_draw(row["site"]) else f"table row {in_table.index(row) + 1}"
        for row in shown
    ]
    axes.set_yticks(range(len(shown)), names)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if metric in SHARES:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    told = (
        f"{row['site']}: " + ", ".join(f"{with_interval(row, metric, w)} {w}" for w in WAYS)
        for row in shown
    )
    figure.set_label(f"{title_of(metric)} by site{some}. {'; '.join(told)}.")
    return figure


def section(answer: Answer | None, drawn: page.Picture | None) -> list[str]:
    if not answer:
        return []
    words = [page.paragraph(answer.text)]
    words += [page.paragraph(answer.warning, warning=True)] * bool(answer.warning)
    words += map(page.paragraph, answer.notes)
    return [
        page.heading(QUESTION),
        *([page.beside(words, drawn)] if drawn else words),
        *([page.sites_table(answer)] if answer.rows else []),
    ]
