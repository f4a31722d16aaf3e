"""Simulate every combination of settings and seeds in a file, and summarise the results."""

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

if TYPE_CHECKING:
    from ..lab.simulation.pool import Pool
    from ..lab.studies.sweep import Cell, Sweep

GROUPS = simulate.GROUPS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", type=user_path, metavar="FILE.toml", help="Flags override its settings."
    )
    parser.add_argument("--dry-run", action="store_true", help="Only list and time the runs.")


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.data.catalog import Dataset
    from ..common.data.store import load_images
    from ..common.device import choose_device
    from ..lab.reports.summary import summarise, write_summary
    from ..lab.simulation.jobs import Setup
    from ..lab.simulation.workers import open_pool
    from ..lab.studies.sweep import Sweep, read_sweep
    from .report import print_summary

    output, machine = OutputSettings.pick(values), MachineSettings.pick(values)
    out = output.out or Path("runs", arguments.file.stem)
    experiments = read_sweep(arguments.file, values)
    sweep = Sweep(experiments, out, values)
    terminal.after_interrupt = "Run the same command to resume."
    if any(
        each.files.task or each.is_table or each.model.pretrained for each in experiments
    ):  # Threads would not survive a fork.
        values = {"start_method": "spawn"} | values
    with open_pool(WorkerSettings.pick(values), machine) as pool, terminal.live_display():
        choose_device(machine)
        for dataset in dict.fromkeys(Setup.of(each, machine).dataset for each in experiments):
            if isinstance(dataset, Dataset):
                load_images(dataset, "train", machine, terminal.show_progress)
                load_images(dataset, "test", machine, terminal.show_progress)
        asyncio.run(_run(sweep, pool, arguments.dry_run))
    if arguments.dry_run:
        return
    runs = [cell.stored() for cell in sweep.cells]
    write_summary(summary := summarise(runs), out)
    print_summary(summary)
    terminal.say(f"The table is in {out / 'summary.csv'}")
    if output.report:
        from ..lab.reports.report import write_page

        try:
            terminal.say(f"The pictures are in {write_page(runs, summary, out)}")
        except FedloomError as error:  # After training, that is a pity and not a failure.
            terminal.say(f"{error} Draw them later with `fedloom report`.", "yellow")
    if failed := sum(bool(cell.error) for cell in sweep.cells):
        raise FedloomError(f"{failed} of {pluralize(len(experiments), 'run')} failed; see above.")


async def _run(sweep: "Sweep", pool: "Pool", dry_run: bool) -> None:
    from ..lab.reports.comparison import labels

    await sweep.estimate(pool)
    cells, work = sweep.cells, sweep.work_left()
    estimate = f"about {format_duration(work / pool.size)} on {pluralize(pool.size, 'worker')}"
    is_known = any(cell.seconds_per_round for cell in cells)
    estimate = f": {estimate}, judging by a few batches" * is_known
    terminal.say(f"{pluralize(len(cells), 'run')}{estimate}.", "bold")
    names = labels([cell.experiment for cell in cells], with_seed=True)
    if dry_run:
        for cell in cells:
            terminal.say(f"  {names[cell.experiment]}: {pluralize(cell.done, 'round')} done")
        return
    began = time.monotonic()

    def on_change(cell: "Cell", result: str) -> None:
        done = 1 - sweep.work_left() / work if work else 1
        left = (
            f"about {format_duration((time.monotonic() - began) * (1 - done) / done)} left"
            if 0 < done < 1
            else ""
        )
        ended = f"{sum(cell.finished or bool(cell.error) for cell in cells)}/{len(cells)}"
        if result:
            line = f"[{ended}] {names[cell.experiment]}: {result}" + (left and f" ({left})")
            terminal.say(line, "yellow" if cell.error else "")
        terminal.show(terminal.bar(f"{ended} runs", done, left))

    await sweep.run(pool, on_change)
