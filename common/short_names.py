"""Shorten long names for a plot or a table, so that different names still look different."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

ELLIPSIS = "..."


def shorten_names(names: Sequence[str], limit: int) -> list[str]:
    """Shorten each name to `limit` characters, keeping the part that tells it from the others.

    Different names that would still look the same are returned whole.
    """
    shortened = {name: _shorten(name, names, limit) for name in names}
    uses = Counter(shortened.values())
    return [shortened[name] if uses[shortened[name]] == 1 else name for name in names]


def _shorten(name: str, names: Sequence[str], limit: int) -> str:
    """Keep a name's beginning, and the part where it first differs from the most similar name."""
    if len(name) <= limit:
        return name
    shared = max((_shared_length(name, other) for other in names if other != name), default=0)
    head = limit // 4
    if shared > 2 * head:
        word_start = name.rfind(" ", 0, shared) + 1
        start = max(word_start, shared - head)
        name = name[:head].rstrip() + ELLIPSIS + name[start:]
    return name if len(name) <= limit else name[: limit - len(ELLIPSIS)].rstrip() + ELLIPSIS


def _shared_length(first: str, second: str) -> int:
    """Return how many characters two names have in common at their beginning."""
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))
