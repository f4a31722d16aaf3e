"""Write the report of one run, or compare several runs.

The report is a web page, report.html, with plots and tables.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from ..common.errors import InputError
from ..common.files import user_path
from ..common.settings import SettingsGroup
from ..common.text import replace_controls
from . import terminal
from .help_screens import CommandHelp

if TYPE_CHECKING:
    from ..lab.reports.summary import ResultsSummary
    from ..server.monitoring.view import RunView

GROUPS: list[type[SettingsGroup]] = []
HELP = CommandHelp(
    usage="RUN... [options]",
    examples=(
        "fedloom report runs/first",
        "fedloom report runs/first runs/second --out runs/both",
        "fedloom report runs/skew --target 0.6",
    ),
    main_arguments="RUN --out --target",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fedloom report`."""
    parser.add_argument(
        "runs",
        nargs="+",
        type=user_path,
        metavar="RUN",
        help="A run folder, or a folder of runs such as a sweep's.",
    )
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FOLDER",
        help="Folder for the report. By default it is the folder that you named, or "
        "runs/comparison if you named several.",
    )
    parser.add_argument(
        "--target",
        type=float,
        metavar="ACCURACY",
        help="Show the rounds needed to reach this accuracy. Give a number between 0 and 1. By "
        "default it is a sweep's report_target, or the runs' target_accuracy, if there is "
        "one.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Write the summary's files and report.html for the given runs, and print the summary."""
    from ..lab.reports.labels import runs_ended_early
    from ..lab.reports.report import write_page
    from ..lab.reports.report_folder import write_summary
    from ..lab.reports.runs import read_runs
    from ..lab.reports.summary import summarize
    from ..lab.reports.sweep_record import SweepRecord

    paths = arguments.runs
    target = arguments.target
    if target is not None and not 0 < target <= 1:
        raise InputError(f"--target is {target:g}, and should be a share of 1, such as 0.6.")
    runs = read_runs(paths)
    out = arguments.out or (paths[0] if len(paths) == 1 else Path("runs", "comparison"))
    targets = filter(None, (SweepRecord.read(path).report_target for path in paths))
    summary = summarize(runs, target or min(targets, default=None))
    write_summary(runs, summary, out, terminal.say)
    for label, outcome in runs_ended_early(runs):
        terminal.say(f"{label}: {outcome}", "yellow")
    print_summary(summary)
    if len(runs) == 1:
        _print_site_comparison(runs[0])
    terminal.say(f"The report is in {write_page(runs, summary, out, terminal.say)}")


def print_summary(summary: "ResultsSummary") -> None:
    """Print the tables of the runs' results, followed by the conclusion, notes and warnings."""
    from ..lab.reports.summary_table import format_summary
    from ..server.coordination.participation_record import describe_never_counted

    if summary.tuning:
        _print_table(*summary.tuning)
        terminal.say(summary.tuning_note)
    if summary.attack:
        terminal.say(summary.attack, "yellow")
    for table in summary.tables:
        if len(summary.tables) > 1:
            terminal.say(f"Scores on {table.scored_on}:")
        # The table of a single unfinished run would hold only dashes.
        if len(table.rows) > 1 or table.rows[0]["runs"]:
            _print_table(*format_summary(table))
    for note in *summary.conclusion, *summary.notes:
        terminal.say(note)
    for warning in summary.warnings:
        terminal.say(warning, "yellow")
    if summary.never_counted:
        terminal.say(describe_never_counted(dict(summary.never_counted)), "yellow")


def _print_table(header: list[str], *rows: list[str]) -> None:
    table = Table(box=None, header_style="bold", pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(replace_controls(name), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(replace_controls, row))
    terminal.print_table(table)


def _print_site_comparison(run: "RunView") -> None:
    from ..server.evaluation.site_verdict import TABLE_HEADING, table_lines

    if comparison := run.site_comparison:
        if run.comparison_rows:
            for line in TABLE_HEADING, *table_lines(run.comparison_rows), comparison.notes[0]:
                terminal.say(line)
        terminal.say(comparison.text, "cyan")
