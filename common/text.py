"""Words for people: counts, durations, and text that came from another machine."""

import difflib
import re
from collections.abc import Iterable

# Control codes, line breaks, changes of writing direction, and bytes that were no text.
CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def nearest(word: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def printable(text: str) -> str:
    """One line that cannot drive a terminal, whatever names it quotes."""
    return CONTROLS.sub("?", text)


def plain(text: str, limit: int = 400) -> str:
    """A peer's text, as one line of bounded length with nothing invisible in it."""
    return "".join(char if char.isprintable() else "?" for char in text[:limit])


def listed(items: Iterable[object], most: int = 10) -> str:
    words = list(map(str, items))
    return ", ".join(words[:most]) + (", ..." if len(words) > most else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
