"""A sweep: many experiments from one file, sharing one pool of workers.

seeds = [1, 2, 3]
[settings]                  # for every cell
[grid]                      # lists, of which every combination is a cell; a value may be a table
[[cell]]                    # further cells, one by one
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.compatibility import check_settings
from ...common.errors import FedloomError, InputError
from ...common.settings import (
    BaselineSettings,
    Experiment,
    MachineSettings,
    OutputSettings,
    UpdateLimits,
    config,
)
from ...common.tasks.own_settings import with_task
from ...common.tasks.problem import load_problem
from ...common.text import did_you_mean
from ...server.coordination.sampling import participation
from ...server.monitoring import status
from ...server.setup import open_run
from ...server.storage.checkpoint import load_checkpoint
from ..reports.comparison import FAILURE, StoredRun, note_failure, read_run
from ..reports.ending import Ending
from ..simulation.jobs import Setup, Stopwatch
from ..simulation.pool import Pool
from ..simulation.virtual_clients import patient
from .baseline import simulate_or_centralise

MOST_RUNS = 10_000
SWEPT = {name for group in Experiment.groups() for name in group.model_fields} | {
    *BaselineSettings.model_fields
}


def read_sweep(path: Path, overrides: Mapping[str, Any]) -> list[Experiment]:
    """Each run that the file asks for, once. `overrides`, from flags and variables, beat it."""
    file = config.read_toml(path)
    kinds = {"seeds": list, "settings": dict, "grid": dict, "cell": list}
    for key, value in file.items():
        if key not in kinds:
            cure = " Put it under [settings]." if key in SWEPT else did_you_mean(key, kinds)
            raise InputError(f"{path} has {key}, and a sweep has only {', '.join(kinds)}.{cure}")
        if not isinstance(value, kinds[key]) or (key == "cell" and {*map(type, value)} != {dict}):
            raise InputError(f"In {path}, write seeds = [1, 2], [settings], [grid] and [[cell]].")

    grid, seeds = file.get("grid", {}), file.get("seeds")
    for name, values in (grid | ({} if seeds is None else {"seeds": seeds})).items():
        if not (isinstance(values, list) and values):
            raise InputError(f"{name} in {path} should be a list of values, like [1, 2].")
    extra = file.get("cell", [])
    if (total := (math.prod(map(len, grid.values())) + len(extra)) * len(seeds or "-")) > MOST_RUNS:
        raise InputError(f"{path} asks for {total:,} runs, and a sweep takes {MOST_RUNS:,}.")
    axes = ([v if isinstance(v, dict) else {name: v} for v in grid[name]] for name in grid)
    cells = [
        {n: v for part in parts for n, v in part.items()} for parts in itertools.product(*axes)
    ]
    cells = (cells if grid or not extra else []) + extra

    experiments = []
    for cell, seed in itertools.product(cells, [{"seed": seed} for seed in seeds or ()] or [{}]):
        given = file.get("settings", {}) | seed | cell
        values = {name: config.check(name, v, f"{name} in {path}") for name, v in given.items()}
        if local := sorted(values.keys() - SWEPT):
            raise InputError(
                f"{local[0]} in {path} is no experiment setting. Use {config.flag(local[0])}."
            )
        values |= overrides
        check_settings(values, SWEPT)
        experiments.append(Experiment.pick(with_task(values, deals=True)))
    return list(dict.fromkeys(experiments))


@dataclass
class Cell:
    experiment: Experiment
    folder: Path
    done: int = 0  # rounds
    seconds_per_round: float = 0.0  # on one worker, estimated
    error: str = ""
    finished: bool = False

    def stored(self) -> StoredRun:
        """For the report. The folder of a cell that has failed may be unreadable, or another's."""
        if self.error:
            return StoredRun(self.folder, self.experiment, Ending("failed", self.done, self.error))
        return read_run(self.folder)


class Sweep:
    def __init__(self, experiments: list[Experiment], out: Path, values: Mapping[str, Any]) -> None:
        self.values, self.machine = values, MachineSettings.pick(values)
        # Cells that differ only in rounds must not share a folder.
        several = len({experiment.schedule.rounds for experiment in experiments}) > 1
        self.cells = [
            Cell(e, out / (e.folder_name() + (f"_r{e.schedule.rounds}" if several else "")))
            for e in experiments
        ]

    async def estimate(self, pool: Pool) -> None:
        """Time a few batches of each model, and see how far each cell has come."""
        rates: dict[object, tuple[float, float]] = {}
        for cell in self.cells:
            experiment, training = cell.experiment, cell.experiment.training
            try:
                saved = load_checkpoint(cell.folder)
                cell.done = saved.state.round if saved else 0
                setup = Setup.of(experiment, self.machine)
                code = experiment.model, experiment.files.task
                kind = (
                    setup.dataset,
                    code,
                    training.batch_size,
                    training.augments,
                    training.precision,
                )
                if kind not in rates:
                    rates[kind] = await pool.run(Stopwatch(setup))
                size = len(setup.material().source)
            except Exception:
                continue  # The cell itself reports it.
            share = participation(experiment.schedule.rounds // 2, experiment)
            # A test set is about a fifth of the size, and a forward pass a third of the work.
            passes = share * training.local_epochs + 1 / 15 / experiment.schedule.eval_every
            per_sample, per_update = rates[kind]
            updates = share * experiment.data.clients
            cell.seconds_per_round = per_sample * size * passes + per_update * updates

    def work_left(self) -> float:
        """In seconds of one worker."""
        return sum(
            max(cell.experiment.schedule.rounds - cell.done, 0) * cell.seconds_per_round
            for cell in self.cells
            if not (cell.finished or cell.error)
        )

    async def run(self, pool: Pool, on_change: Callable[[Cell, str], None]) -> None:
        """Several cells run at once, so that workers stay busy while one cell waits."""
        room = asyncio.Semaphore(max(2, pool.size))

        async def attempt(cell: Cell) -> None:
            async with room:
                try:
                    result = await self._run(cell, pool, on_change)
                    cell.finished = True
                except Exception as error:  # One cell's failure is a result like any other.
                    cell.error = str(error) if isinstance(error, FedloomError) else repr(error)
                    result = f"Failed: {cell.error}"
                    note_failure(cell.folder, cell.experiment, cell.error)
                on_change(cell, result)

        await asyncio.gather(*map(attempt, self.cells))

    async def _run(self, cell: Cell, pool: Pool, on_change: Callable[[Cell, str], None]) -> str:
        setup = Setup.of(cell.experiment, self.machine)
        problem = load_problem(cell.experiment, self.machine)
        output, limits = (
            OutputSettings.pick({**self.values, "out": cell.folder}),
            patient(UpdateLimits.pick(self.values)),
        )
        settings = cell.experiment, problem, limits, self.machine, output
        with open_run(*settings, keep_leases=False) as run:
            (cell.folder / FAILURE).unlink(missing_ok=True)

            def on_event(event: Any) -> None:
                cell.done = run.checkpoint.state.round
                on_change(cell, "")

            run.events.listeners.append(on_event)
            await simulate_or_centralise(run, pool, setup)
            return status.result(run)
