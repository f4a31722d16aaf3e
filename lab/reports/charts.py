"""The matplotlib style of reports, the chart types that plots share, and fonts for users' names.

Every figure is narrow, so that its text is still 11 pixels high when a phone shows it at full
width. A figure's label describes it in words, and becomes the alt text of its image.
"""

import io
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from ...common.metric_info import MetricInfo
from ...common.short_names import shorten_names

# Sizes are in inches.
WIDTH = 5
HEIGHT = 3.8
LINE_HEIGHT = 0.25

LINE_LENGTH = 44  # How many characters fit across a figure.
MAX_LABELS = 20  # How many classes, shards or sites one figure names.
MAX_NAME_LENGTH = 40  # A longer name is shortened, and may then still take two lines.
MAX_MARKED_POINTS = 30  # A curve with more points is drawn without markers.
DEFAULT_FONT = "DejaVu Sans"
STYLE: Any = {
    "font.size": 12,
    "axes.titlesize": 12,
    "legend.columnspacing": 1,
    "legend.handlelength": 2.4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "text.parse_math": False,  # A class or a setting with a $ in its name stays plain text.
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # TrueType. Many publishers refuse the default, Type 3.
}


@contextmanager
def report_style(names: Iterable[str]) -> Iterator[None]:
    """Apply the report's matplotlib style, with fonts that cover the characters in `names`."""
    with matplotlib.rc_context(STYLE | {"font.family": _font_families(names)}):
        yield


def to_png(figure: Figure) -> bytes:
    """Render a figure as a PNG file's content."""
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=180)
    figure.set_layout_engine("none")  # Another format then reuses the layout, which is slow.
    return file.getvalue()


def to_pdf(figure: Figure) -> bytes:
    """Render a figure as a PDF file's content. It has no date, so that it is reproducible."""
    file = io.BytesIO()
    figure.savefig(file, format="pdf", dpi=300, metadata={"CreationDate": None})
    return file.getvalue()


def new_figure(title: str) -> Figure:
    """Create an empty figure of the standard size, with a title."""
    figure = Figure(figsize=(WIDTH, HEIGHT), layout="constrained")
    lines = (wrap_label(line, LINE_LENGTH) for line in title.splitlines())
    figure.suptitle("\n".join(lines), x=0.02, ha="left", fontsize=13)
    return figure


def new_chart(title: str, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    """Create a figure with one pair of axes, whose x ticks are integers."""
    figure = new_figure(title)
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(integer_ticks())
    return figure, axes


def integer_ticks() -> MaxNLocator:
    """Return a tick locator that puts up to six ticks on round integers."""
    return MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def add_curve(
    axes: Axes, series: Mapping[int, float], std: ArrayLike | None = None, **style: Any
) -> None:
    """Draw values by round as a line, inside a band of one standard deviation if `std` is given."""
    rounds = list(series)
    values = np.array(list(series.values()))
    if len(rounds) == 1:  # There is no line whose style could tell this point from another curve's.
        style.setdefault("marker", "D")
    style.setdefault("marker", "." if len(rounds) <= MAX_MARKED_POINTS else "")
    axes.plot(rounds, values, **style)
    if std is not None:
        low, high = values - np.asarray(std), values + np.asarray(std)
        axes.fill_between(rounds, low, high, color=style["color"], alpha=0.15, linewidth=0)


def add_heatmap(
    axes: Axes, rounds: Sequence[int], values: Sequence[Sequence[float]], **style: Any
) -> QuadMesh:
    """Draw a grid with a column for each round, and a row for each entry of `values`, top down."""
    centers = np.array(rounds)
    # The edges are explicit, because a single round or row would otherwise have no width.
    x_edges = [centers[0] - 0.5, *(centers[1:] + centers[:-1]) / 2, centers[-1] + 0.5]
    y_edges = np.arange(len(values) + 1) - 0.5
    mesh = axes.pcolormesh(x_edges, y_edges, values, rasterized=True, **style)
    axes.invert_yaxis()
    return mesh


@dataclass(frozen=True)
class Bar:
    """One bar of a horizontal bar chart, with its error bar and the text at its end."""

    label: str
    mean: float | None
    std: float | None
    text: str
    color: str


def bar_chart(title: str, xlabel: str, ylabel: str, bars: Sequence[Bar]) -> tuple[Figure, Axes]:
    """Create a horizontal bar chart that is as tall as its labels need."""
    figure, axes = new_chart(title, xlabel, ylabel)
    for index, bar in enumerate(bars):
        drawn = axes.barh(index, bar.mean or 0, xerr=bar.std, color=bar.color, ecolor="grey")
        axes.bar_label(drawn, [bar.text], padding=4)
    label_rows(figure, axes, shorten_names([bar.label for bar in bars], 2 * MAX_NAME_LENGTH))
    summary = "; ".join(f"{bar.label}: {bar.text}" for bar in bars)
    figure.set_label(f"{title}, as bars: {summary}.")
    return figure, axes


def label_rows(
    figure: Figure,
    axes: Axes,
    labels: Sequence[str],
    *,
    row_height: float = LINE_HEIGHT,
    limit: int | None = None,
) -> None:
    """Name the rows of a plot from the top down, and make the figure as tall as the names need.

    With more than `limit` rows, only evenly spaced ones are named.
    """
    step = math.ceil(len(labels) / limit) if limit else 1
    shown = [wrap_label(label, LINE_LENGTH // 2) for label in labels[::step]]
    axes.set_yticks(range(0, len(labels), step), shown, fontsize=11)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    lines = max(label.count("\n") + 1 for label in shown)
    figure.set_figheight(max(2.8, 1.7 + max(row_height, 0.05 + 0.19 * lines) * len(shown)))


def start_y_at_zero(axes: Axes) -> None:
    """Start the y axis at zero, unless a value is negative, as a user's loss may be."""
    low, high = axes.get_ylim()
    axes.set_ylim(low if axes.dataLim.ymin < 0 else 0, max(1.05 * high, 0))


def percent_tick(value: float, position: float | None = None) -> str:
    """Format a tick as a percentage, with just the decimals that it needs."""
    return f"{round(100 * value, 8) + 0:.10g}%"


def format_y_as_percent(axes: Axes) -> None:
    """Label the y axis in percent, and add horizontal grid lines."""
    axes.yaxis.set_major_formatter(percent_tick)
    axes.grid(axis="y", alpha=0.3)


def describe_curve(series: Mapping[int, float], metric: MetricInfo) -> str:
    """Describe a curve by its two ends, as in "10.0% in round 0 to 91.2% in round 20"."""
    ends = sorted({min(series), max(series)})
    return " to ".join(f"{metric.format(series[number])} in round {number}" for number in ends)


def wrap_label(label: str, width: int) -> str:
    """Wrap a label to `width` characters, with escape codes if the fonts cannot draw it."""
    return textwrap.fill(label if can_draw(label) else ascii(label)[1:-1], width)


def class_labels(names: Sequence[str]) -> list[str]:
    """Return each class's shortened name, or its number if the fonts cannot draw the name."""
    shortened = shorten_names(names, LINE_LENGTH // 2)
    return [name if can_draw(name) else f"class {index}" for index, name in enumerate(shortened)]


def can_draw(text: str) -> bool:
    """Return whether matplotlib's current fonts have every character of `text`."""
    return not _missing_characters(text, matplotlib.rcParams["font.family"])


def _font_families(texts: Iterable[str]) -> list[str]:
    """Return the default font, plus installed fonts for characters it lacks, such as Chinese."""
    families = [DEFAULT_FONT]
    if not (missing := _missing_characters("".join(texts), families)):
        return families
    # Matplotlib's own list of fonts is cached, and so lacks any that was installed since.
    for path in sorted(font_manager.findSystemFonts(), key=_regular_sans_first):
        with suppress(OSError, RuntimeError, ValueError):  # An unusable font is skipped.
            font = FT2Font(path)
            covered = {char for char in missing if font.get_char_index(ord(char))}
            # The font "Last Resort" claims every character, and draws a box for each.
            is_placeholder = "lastresort" in font.family_name.replace(" ", "").lower()
            if covered and font.scalable and not is_placeholder:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
        if not missing:
            break
    return families


def _regular_sans_first(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    has_special_weight = any(word in name for word in ("bold", "black", "light", "thin"))
    return has_special_weight, "serif" in name, name


def _missing_characters(text: str, families: Iterable[str]) -> set[str]:
    missing = {char for char in text if not (char.isascii() and char.isprintable())}
    for family in families:
        if missing:
            path = font_manager.findfont(font_manager.FontProperties(family=[family]))
            font = font_manager.get_font(path)
            missing = {char for char in missing if not font.get_char_index(ord(char))}
    return missing
