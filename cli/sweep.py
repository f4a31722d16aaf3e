"""Simulate a grid of settings and seeds, and compare the results.

Repeat the command to resume a sweep that was interrupted.
"""

import asyncio
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import FedloomError
from ..common.files import user_path
from ..common.settings import MachineSettings, OutputSettings, WorkerSettings
from ..common.text import format_duration, pluralize
from . import simulate, terminal
from .exiting import on_interrupt
from .help_screens import CommandHelp

if TYPE_CHECKING:
    from ..lab.simulation.pool import Pool
    from ..lab.studies.sweep import Sweep, SweepRun

GROUPS = simulate.GROUPS
HELP = CommandHelp(
    usage="FILE.toml [options]",
    examples=(
        "fedloom sweep examples/skew.toml --dry-run",
        "fedloom sweep examples/method.toml",
        "fedloom sweep examples/skew.toml --seed 42 --rounds 5 --out runs/skew-short",
    ),
    main_arguments=(
        "FILE.toml --dry-run --out --workers --threads --device --dataset --clients --model "
        "--rounds --seed --data-dir"
    ),
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of this command that are not settings."""
    parser.add_argument(
        "file",
        type=user_path,
        metavar="FILE.toml",
        help="File that lists the settings and seeds to try. Flags override the settings in it.",
    )
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="List the runs and estimate their time, without training.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Run or resume the sweep, and then write its summary and its report."""
    from ..common.device import choose_device
    from ..lab.reports.report_folder import check_report_folder, write_summary
    from ..lab.reports.summary import summarize
    from ..lab.simulation.workers import open_pool
    from ..lab.studies.sweep import open_sweep
    from .report import print_summary

    output = OutputSettings.from_values(values)
    machine = MachineSettings.from_values(values)
    out = output.out or Path("runs", arguments.file.stem)
    sweep = open_sweep(arguments.file, out, values, earlier=arguments.superseded)
    experiments = [run.experiment for run in sweep.runs]
    check_report_folder(out, [(run.folder, run.experiment) for run in sweep.runs])
    terminal.after_interrupt = "Run the same command to resume."
    if any(each.files.task or each.is_table or each.model.pretrained for each in experiments):
        # Reading these has started threads, which would not survive a fork.
        values = {"start_method": "spawn"} | values
    with open_pool(WorkerSettings.from_values(values), machine) as pool, terminal.live_display():
        choose_device(machine)
        sweep.fetch_images(terminal.show_progress)
        asyncio.run(_tune_and_run(sweep, pool, arguments.dry_run))
    if arguments.dry_run:
        return
    runs = sweep.read_results()
    summary = summarize(runs, sweep.file.report_target)
    write_summary(runs, summary, out, terminal.say)
    print_summary(summary)
    terminal.say(f"The table is in {out / 'summary.csv'}, and in summary.tex and summary.md")
    if output.report:
        from ..lab.reports.report import write_page

        try:
            terminal.say(f"The report is in {write_page(runs, summary, out, terminal.say)}")
        except FedloomError as error:  # The results are saved, so this is only a warning.
            terminal.warn(f"{error} Write it later with `fedloom report`.")
    if failed := sum(bool(run.error) for run in sweep.runs):
        raise FedloomError(f"{failed} of {pluralize(len(sweep.runs), 'run')} failed; see above.")


async def _tune_and_run(sweep: "Sweep", pool: "Pool", dry_run: bool) -> None:
    """Run a sweep: first any runs that try hyperparameter values, and then the final runs."""
    from ..common.output_folder import has_private_results
    from ..lab.reports.report_folder import write_sweep_record

    if repeats := sweep.repeated_cells:
        terminal.say(
            f"{repeats:,} of the {len(sweep.file.cells):,} combinations in the file have the same "
            "settings as an earlier one, so they share its runs."
        )
    if cells := sweep.tuned_cells:
        later = pluralize(sum(len(cell.values_by_seed) - 1 for cell in cells), "more run")
        tuning = f"Tuning {pluralize(len(cells), 'combination')} on validation data, with one seed"
        terminal.say(f"{tuning}. The other seeds then take {later}.")
        await _run_with_progress(sweep, pool, dry_run, is_tuning=True)
        if dry_run:
            return
    sweep.choose()
    if not dry_run:
        is_private = any(has_private_results(run.experiment) for run in sweep.runs)
        write_sweep_record(sweep.record, sweep.out, is_private, terminal.say)
    await _run_with_progress(sweep, pool, dry_run)


async def _run_with_progress(
    sweep: "Sweep", pool: "Pool", dry_run: bool, is_tuning: bool = False
) -> None:
    """Print the estimated time, and run the sweep with a progress bar. A dry run only lists it."""
    from ..lab.reports.labels import experiment_labels

    await sweep.estimate(pool)
    runs = sweep.runs
    total_seconds = sweep.seconds_left()
    heading = pluralize(len(runs), "run")
    if done := sum(run.finished and not run.error for run in runs):
        heading += f", {done:,} of them done while tuning"
    if failed := sum(bool(run.error) for run in runs):
        heading += f", {failed:,} failed"
    if any(run.seconds_per_round for run in runs if not run.has_ended):
        duration = format_duration(total_seconds / pool.size)
        workers = pluralize(pool.size, "worker")
        heading += f": about {duration} of training on {workers}, estimated from a few batches"
    terminal.say(f"{heading}.", "bold")
    if is_tuning and total_seconds and (later := sweep.seconds_after_tuning()):
        duration = format_duration((total_seconds + later) / pool.size)
        terminal.say(f"With the other seeds, training takes about {duration} in all.")

    names = experiment_labels([run.experiment for run in runs], with_seed=True)
    names |= sweep.given_labels()
    if dry_run:
        for run in runs:
            terminal.say(f"  {names[run.experiment]}: {pluralize(run.rounds_done, 'round')} done")
        return
    start_time = time.monotonic()

    def show_progress(run: "SweepRun", result: str) -> None:
        share_done = 1 - sweep.seconds_left() / total_seconds if total_seconds else 1
        time_left = ""
        if 0 < share_done < 1:
            elapsed = time.monotonic() - start_time
            time_left = f"about {format_duration(elapsed * (1 - share_done) / share_done)} left"
        count = f"{sum(each.has_ended for each in runs)}/{len(runs)}"
        if result:
            line = f"[{count}] {names[run.experiment]}: {result}"
            if time_left:
                line += f" ({time_left})"
            terminal.say(line, "yellow" if run.error else "")
        terminal.show(terminal.bar(f"{count} runs", share_done, time_left))

    with on_interrupt(sweep.interrupt):
        await sweep.run_all(pool, show_progress, terminal.say)
