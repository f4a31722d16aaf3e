"""Helpers that format counts, lists and durations for messages, and sanitize untrusted text."""

import difflib
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Sequence

# Control codes, line breaks, changes of writing direction, and bytes that could not be decoded.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known word closest to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def replace_controls(text: str) -> str:
    """Replace control characters with "?", so that the text is one line and is safe to print.

    A message may quote a file name, which could otherwise send escape codes to the terminal.
    """
    return CONTROL_CHARACTERS.sub("?", text)


def sanitize(text: str, limit: int = 400) -> str:
    """Cut untrusted text to `limit` characters, and replace each unprintable one with "?"."""
    return "".join(char if char.isprintable() else "?" for char in text[:limit])


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` items with commas, and end with "..." if there are more."""
    words = [str(item) for item in items]
    if len(words) > limit:
        words = [*words[:limit], "..."]
    return ", ".join(words)


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Join words as a sentence does: "a", "a and b" or "a, b and c"."""
    return f" {conjunction} ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def quote_argument(text: str) -> str:
    """Put a value in double quotes unless it is one plain word, for a flag that a hint suggests."""
    if re.fullmatch(r"[\w.,=+-]+", text):
        return text
    escaped = re.sub(r'["$`\\]', r"\\\g<0>", text)
    return f'"{escaped}"'


def format_command(words: Sequence[str]) -> str:
    """Join a command's words into a line that can be pasted into this system's shell."""
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row of a table, with the cells left-aligned in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def pluralize(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 row" or "2,000 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def format_number(value: float) -> str:
    """Format a number to four significant digits, or as a whole number from 1,000 up to 1e12."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def describe_moments(mean: float, sd: float) -> str:
    """Describe a column's mean and standard deviation, as in "about 54 (standard deviation 9)"."""
    if sd == 0:
        return f"always {mean:g}"
    return f"about {format_number(mean)} (standard deviation {format_number(float(f'{sd:.2g}'))})"


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever suits its length."""
    if seconds < 10:
        return f"{round(seconds, 1 if seconds >= 0.1 else 2):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
