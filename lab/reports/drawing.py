"""What all pictures share: their size and style, and how a user's names fit into them.

All are narrow, so that their text is still 11 pixels high when a phone shows one at its own width.
"""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .fonts import can_draw

MOST_BARS = 100
MOST_NAMES = 20  # of classes, in one picture
WIDTH, HEIGHT, LINE = 5, 3.8, 0.25  # in inches: a figure, and a line of its text
LETTERS = 44  # that fit across a figure
STYLE: Any = {
    "font.size": 12,
    "axes.titlesize": 12,
    "legend.columnspacing": 1,
    "legend.handlelength": 1.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "text.parse_math": False,  # A class or a setting with a $ in its name stays text.
    "axes.formatter.use_mathtext": False,
}


def new_figure(title: str) -> Figure:
    figure = Figure(figsize=(WIDTH, HEIGHT), layout="constrained")
    figure.suptitle(textwrap.fill(title, LETTERS), x=0.02, ha="left", fontsize=13)
    return figure


def new_axes(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = new_figure(title)
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.xaxis.set_major_locator(whole_numbers())
    return figure, axes


def whole_numbers() -> MaxNLocator:
    return MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)


def class_label(name: str, number: int) -> str:
    return short(name) if can_draw(name) else f"class {number}"


def short(name: str) -> str:
    # Both ends are kept, since long names often begin alike.
    return name if len(name) <= 15 else f"{name[:8]}…{name[-6:]}"


def wrapped(label: str, letters: int) -> str:
    return textwrap.fill(label if can_draw(label) else ascii(label)[1:-1], letters)


def shard_label(name: str, shard: int) -> str:
    return f"{shard}: {short(name)}" if name and can_draw(name) else f"{shard}"
