"""The terminal: lines that stay, and below them one live display, or only lines when piped."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..common.compose import reworded
from ..common.text import printable

if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="replace")  # A client's name may not fit a Windows code page.

# With no markup, a client that is called "[red]" stays text.
console = Console(markup=False, emoji=False, highlight=False)
after_interrupt = ""  # what to tell a user who presses Ctrl-C now
_live: Live | None = None
_last_step = "", -1


def say(text: str, style: str = "") -> None:
    """One line. Whatever names it quotes, it cannot drive the terminal."""
    console.print(Text(printable(reworded(text)), style), soft_wrap=True)


def show(display: RenderableType) -> None:
    """Replace the live display. It does nothing when the output is piped."""
    global _live
    if console.is_interactive:
        if not _live:
            _live = Live(console=console, auto_refresh=False, transient=True)
            _live.start()
        _live.update(display, refresh=True)


def restore() -> None:
    global _live
    if _live:
        live, _live = _live, None
        live.stop()


@contextmanager
def live_display() -> Iterator[None]:
    try:
        yield
    finally:
        restore()


def bar(label: str, share: float, note: str) -> Table:
    line = Table.grid(padding=(0, 2))
    line.add_row(printable(label), ProgressBar(1, share, width=24), note)
    return line


def show_progress(step: str, done: int, total: int) -> None:
    """A bar for downloading and decoding; when piped, a line for each quarter."""
    global _last_step
    share = done / total if total else 0
    mark = step, int(share * (200 if console.is_interactive else 4))
    if not step or mark == _last_step:
        return
    _last_step = mark
    if not console.is_interactive:
        say(f"{step}: {share:.0%}")
    elif share < 1:
        show(bar(step, share, f"{share:.0%}"))
    else:
        restore()


def print_table(table: Table) -> None:
    """At its full width: a narrow terminal may wrap a line, but must not cut a number."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)
