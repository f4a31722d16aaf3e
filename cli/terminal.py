"""Write to the terminal: permanent lines, and below them one live display that is redrawn.

When the output is piped, there is no live display.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..common.docker_compose import flags_to_variables
from ..common.text import replace_controls

if isinstance(sys.stdout, io.TextIOWrapper):
    sys.stdout.reconfigure(errors="replace")  # A client's name may not fit a Windows code page.

# Markup is off, so that a client called "[red]" is printed as plain text.
console = Console(markup=False, emoji=False, highlight=False)
after_interrupt = ""  # The advice to print if the user presses Ctrl-C now.
_live: Live | None = None
_last_progress = "", -1  # The step and the position that `show_progress` last showed.


def say(text: str, style: str = "") -> None:
    """Print one line, with control characters replaced so that no text can control the terminal."""
    console.print(Text(replace_controls(flags_to_variables(text)), style), soft_wrap=True)


def warn(text: str) -> None:
    """Print one line in the color of a warning."""
    say(text, "yellow")


def print_table(table: Table) -> None:
    """Print a table at its full width, so that a narrow terminal wraps lines but cuts no number."""
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table, crop=False)


def show(display: RenderableType) -> None:
    """Replace the content of the live display. This does nothing when the output is piped."""
    global _live
    if console.is_interactive:
        if not _live:
            _live = Live(console=console, auto_refresh=False, transient=True)
            _live.start()
        _live.update(display, refresh=True)


def restore() -> None:
    """Remove the live display, if there is one, and show the cursor again."""
    global _live
    if live := _live:
        _live = None
        live.stop()


@contextmanager
def live_display() -> Iterator[None]:
    """Remove any live display when the block ends."""
    try:
        yield
    finally:
        restore()


def bar(label: str, share: float, note: str) -> Table:
    """Return a progress bar filled to the fraction `share`, between a label and a note."""
    line = Table.grid(padding=(0, 2))
    line.add_row(replace_controls(label), ProgressBar(1, share, width=24), note)
    return line


def show_progress(step: str, done: int, total: int) -> None:
    """Show a progress bar for a step such as a download. When piped, print a line per quarter."""
    global _last_progress
    share = done / total if total else 0
    progress = step, int(share * (200 if console.is_interactive else 4))
    if not step or progress == _last_progress:
        return
    _last_progress = progress
    if not console.is_interactive:
        say(f"{step}: {share:.0%}")
    elif share < 1:
        show(bar(step, share, f"{share:.0%}"))
    else:
        restore()
