"""Draw the pictures of one run, or compare several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Group
from ..common.text import printable
from . import terminal

if TYPE_CHECKING:
    from ..lab.reports.comparison import StoredRun
    from ..lab.reports.summary import Summary

GROUPS: list[type[Group]] = []


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=user_path, metavar="RUN", help="A run folder, or a folder of them."
    )
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FOLDER",
        help="Unset: the one folder given, or runs/comparison for several.",
    )
    parser.add_argument(
        "--target",
        type=float,
        metavar="ACCURACY",
        help="Count the rounds to this share of 1. Unset: the runs' target_accuracy, if any.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..lab.reports.comparison import early_endings, read_runs
    from ..lab.reports.report import write_page
    from ..lab.reports.summary import summarise, write_summary

    given, target = arguments.runs, arguments.target
    if target is not None and not 0 < target <= 1:
        raise InputError(f"--target is {target:g}, and should be a share of 1, such as 0.6.")
    runs = read_runs(given)
    out = arguments.out or (given[0] if len(given) == 1 else Path("runs", "comparison"))
    write_summary(summary := summarise(runs, target), out)
    for name, outcome in early_endings(runs):
        terminal.say(printable(f"{name}: {outcome}"), "yellow")
    print_summary(summary)
    if len(runs) == 1:
        _print_sites(runs[0])
    terminal.say(f"The pictures are in {write_page(runs, summary, out)}")


def _print_sites(run: "StoredRun") -> None:
    from ..common.comparison import describe
    from ..server.alone import MOST_LINES
    from ..server.monitoring.dashboard.together import answer, chosen

    if found := answer(run.experiment, run.sites):
        lines = map(describe, chosen(run.sites or (), MOST_LINES))
        for line in *lines, found.text, *found.notes[:1]:
            terminal.say(printable(line), "cyan")


def print_summary(summary: "Summary") -> None:
    from ..lab.reports.summary import readable
    from ..server.coordination.absentees import describe

    rows = readable(summary)
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, header in enumerate(rows[0]):
        table.add_column(printable(header), justify="right" if index else "left")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    if len(summary.rows) > 1 or summary.rows[0]["runs"]:  # or else it would hold only dashes
        terminal.print_table(table)
    for note in summary.notes:
        terminal.say(printable(note))
    for doubt in summary.doubts:
        terminal.say(printable(doubt), "yellow")
    if summary.never_counted:
        terminal.say(printable(describe(dict(summary.never_counted))), "yellow")
