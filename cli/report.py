"""Draw the pictures of one run, or compare several."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from rich.table import Table

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import Group
from ..common.text import printable
from . import terminal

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
        help="Count the rounds to this share of 1. Unset: nine tenths of the median result.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..lab.reports.comparison import find_runs, write_summary
    from ..lab.reports.report import write_report

    given, target = arguments.runs, arguments.target
    if target is not None and not 0 < target <= 1:
        raise InputError(f"--target is {target:g}, and should be a share of 1, such as 0.6.")
    folders = find_runs(given)
    out = arguments.out or (given[0] if len(given) == 1 else Path("runs", "comparison"))
    print_summary(write_summary(folders, [], out, target))
    terminal.say(f"The pictures are in {write_report(folders, out, target)}")


def print_summary(rows: list[list[str]]) -> None:
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, header in enumerate(rows[0]):
        table.add_column(printable(header), justify="right" if index else "left")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    terminal.print_table(table)
