"""A sweep: many experiments from one TOML file, which share one pool of workers.

A *cell* is one combination of settings. Each cell is run once for each seed. The file has:

    seeds = [1, 2, 3]
    [settings]   # Settings for every cell.
    [grid]       # Lists of values. Each combination is a cell. A value may be a table of settings.
    [[cell]]     # One further cell. There may be any number of these.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.combination_checks import check_settings
from ...common.data.catalog import OnProgress
from ...common.errors import FedloomError, InputError
from ...common.settings import (
    BaselineSettings,
    Experiment,
    MachineSettings,
    OutputSettings,
    UpdateLimits,
    WorkerSettings,
    config,
    setting_names,
)
from ...common.tasks.data import LoadOptions
from ...common.tasks.images import ImageTask
from ...common.tasks.inferred_settings import resolve_settings
from ...common.tasks.registry import create_task
from ...common.text import did_you_mean
from ...server.coordination.sampling import participation
from ...server.monitoring import status
from ...server.monitoring.view import RunView
from ...server.setup import open_run
from ...server.storage.checkpoint import load_checkpoint
from ...server.storage.resume import keeps_first_defaults, stored_schema
from ..reports.runs import FAILURE_FILE, failed_run, read_run, record_failure
from ..run_setup import FIRST_DEFAULTS
from ..simulation.pool import Pool
from ..simulation.virtual_clients import simulation_limits
from ..simulation.work_items import SpeedProbe, WorkerSetup
from .baseline import run_simulation

MAX_RUNS = 10_000
SWEEPABLE_SETTINGS = frozenset(setting_names([*Experiment.groups(), BaselineSettings]))
SECTION_TYPES = {"seeds": list, "settings": dict, "grid": dict, "cell": list}


def read_sweep(path: Path, overrides: Mapping[str, Any]) -> list[Experiment]:
    """Return the distinct experiments that a sweep's file asks for, each of them checked.

    `overrides` holds the settings from flags and variables, which override those of the file.
    """
    file = config.read_toml(path)
    _check_sections(file, path)
    seeds = [{"seed": seed} for seed in file.get("seeds", ())] or [{}]
    grid = file.get("grid", {})
    listed_cells = file.get("cell", [])
    total = (math.prod(map(len, grid.values())) + len(listed_cells)) * len(seeds)
    if total > MAX_RUNS:
        raise InputError(f"{path} asks for {total:,} runs, and a sweep takes {MAX_RUNS:,}.")
    # An empty grid has one cell, the plain [settings]. It is not wanted beside listed cells.
    cells = listed_cells if listed_cells and not grid else _grid_cells(grid) + listed_cells

    experiments = []
    for cell, seed in itertools.product(cells, seeds):
        given = file.get("settings", {}) | seed | cell
        values = {
            name: config.check(name, value, f"{name} in {path}") for name, value in given.items()
        }
        if others := sorted(values.keys() - SWEEPABLE_SETTINGS):
            raise InputError(
                f"{others[0]} in {path} is no experiment setting. Use {config.flag(others[0])}."
            )
        values |= overrides
        check_settings(values, SWEEPABLE_SETTINGS)
        experiments.append(Experiment.from_values(resolve_settings(values, has_all_data=True)))
    return list(dict.fromkeys(experiments))


def _check_sections(file: Mapping[str, Any], path: Path) -> None:
    """Refuse a sweep's file that has an unknown section, or a section of the wrong type."""
    for key, value in file.items():
        if key not in SECTION_TYPES:
            if key in SWEEPABLE_SETTINGS:
                advice = " Put it under [settings]."
            else:
                advice = did_you_mean(key, SECTION_TYPES)
            sections = ", ".join(SECTION_TYPES)
            raise InputError(f"{path} has {key}, and a sweep has only {sections}.{advice}")
        has_right_type = isinstance(value, SECTION_TYPES[key])
        if not has_right_type or (key == "cell" and {*map(type, value)} != {dict}):
            raise InputError(f"In {path}, write seeds = [1, 2], [settings], [grid] and [[cell]].")

    lists = dict(file.get("grid", {}))
    if "seeds" in file:
        lists["seeds"] = file["seeds"]
    for name, values in lists.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"{name} in {path} should be a list of values, like [1, 2].")


def _grid_cells(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    """Return the settings of every combination of the grid's values."""
    axes = [
        [value if isinstance(value, dict) else {name: value} for value in values]
        for name, values in grid.items()
    ]
    return [
        {name: value for settings in combination for name, value in settings.items()}
        for combination in itertools.product(*axes)
    ]


@dataclass
class SweepRun:
    """One run of a sweep, which is one cell with one seed, and how far it has come."""

    experiment: Experiment
    folder: Path
    rounds_done: int = 0
    seconds_per_round: float = 0.0  # An estimate for one worker, or 0 if there is none.
    error: str = ""
    finished: bool = False

    @property
    def has_ended(self) -> bool:
        """Return whether the run has finished or failed."""
        return self.finished or bool(self.error)

    def read_result(self) -> RunView:
        """Read the run for the report.

        A failed run's folder is not read, since it may be damaged or belong to another run.
        """
        if self.error:
            return failed_run(self.folder, self.experiment, self.error, self.rounds_done)
        return read_run(self.folder)


class Sweep:
    """Simulates a list of experiments on one pool of workers, each in its own run folder."""

    def __init__(self, experiments: list[Experiment], out: Path, values: Mapping[str, Any]) -> None:
        """Set up a sweep with the command's settings, such as those of machine and output."""
        self.values = values
        self.machine = MachineSettings.from_values(values)
        # A folder's name ignores `rounds`, but runs that differ only in that need a folder each.
        rounds_vary = len({experiment.schedule.rounds for experiment in experiments}) > 1
        self.runs = []
        for experiment in experiments:
            suffix = f"_r{experiment.schedule.rounds}" if rounds_vary else ""
            self.runs.append(SweepRun(experiment, out / (experiment.folder_name() + suffix)))

    def fetch_images(self, on_progress: OnProgress) -> None:
        """Download and decode each image data set now, since the workers can show no progress."""
        setups = {setup.data_key: setup for setup in map(self._worker_setup, self.runs)}
        options = LoadOptions(self.machine, on_progress)
        for setup in setups.values():
            experiment = setup.experiment
            task = create_task(experiment, schema=setup.schema)
            if isinstance(task, ImageTask):
                task.load_train(experiment.data.dataset, options)
                task.load_test(None, options)

    async def estimate(self, pool: Pool) -> None:
        """Read how many rounds each run has done, and estimate its speed from a few batches."""
        timings: dict[object, tuple[float, float]] = {}
        for run in self.runs:
            experiment = run.experiment
            training = experiment.training
            try:
                checkpoint = load_checkpoint(run.folder)
                run.rounds_done = checkpoint.state.round if checkpoint else 0
                setup = self._worker_setup(run)
                # Runs that agree in all of this train at the same speed.
                key = (
                    setup.data_key,
                    experiment.model,
                    experiment.files.task,
                    training.batch_size,
                    training.augments,
                    training.precision,
                )
                if key not in timings:
                    timings[key] = await pool.run(SpeedProbe(setup))
                samples = len(setup.load_data().source)
            except Exception:
                continue  # The same error is reported when this run starts.
            share = participation(experiment.schedule.rounds // 2, experiment)
            # A test set is about a fifth of the size, and a forward pass a third of the work.
            passes = share * training.local_epochs + 1 / 15 / experiment.schedule.eval_every
            updates = share * experiment.data.clients
            per_sample, per_update = timings[key]
            run.seconds_per_round = per_sample * samples * passes + per_update * updates

    def seconds_left(self) -> float:
        """Return the estimated time that one worker would need for all remaining rounds."""
        return sum(
            max(run.experiment.schedule.rounds - run.rounds_done, 0) * run.seconds_per_round
            for run in self.runs
            if not run.has_ended
        )

    async def run_all(self, pool: Pool, on_progress: Callable[[SweepRun, str], None]) -> None:
        """Simulate all runs, several at once, so that the workers stay busy while one run waits.

        `on_progress` is called with a run and its result when it ends, and with an empty string
        after each of its events before that.
        """
        slots = asyncio.Semaphore(max(2, pool.size))

        async def attempt(run: SweepRun) -> None:
            async with slots:
                try:
                    result = await self._simulate(run, pool, on_progress)
                    run.finished = True
                except Exception as error:  # One run's failure must not stop the others.
                    run.error = str(error) if isinstance(error, FedloomError) else repr(error)
                    result = f"Failed: {run.error}"
                    record_failure(run.folder, run.experiment, run.error)
                on_progress(run, result)

        await asyncio.gather(*map(attempt, self.runs))

    def _worker_setup(self, run: SweepRun) -> WorkerSetup:
        """Return what the workers need to know of one of the sweep's runs."""
        schema = stored_schema(run.folder, run.experiment)
        return WorkerSetup.of(run.experiment, self.machine, schema=schema)

    async def _simulate(
        self, sweep_run: SweepRun, pool: Pool, on_progress: Callable[[SweepRun, str], None]
    ) -> str:
        """Simulate or resume one run, and return its result as a line of text."""
        experiment = sweep_run.experiment
        setup = self._worker_setup(sweep_run)
        task = create_task(experiment, schema=setup.schema)
        data = task.load_server_data(LoadOptions(self.machine))
        output = OutputSettings.from_values({**self.values, "out": sweep_run.folder})
        limits = simulation_limits(UpdateLimits.from_values(self.values))
        with open_run(task, data, limits, self.machine, output, keep_leases=False) as run:
            (sweep_run.folder / FAILURE_FILE).unlink(missing_ok=True)

            def on_event(event: Any) -> None:
                sweep_run.rounds_done = run.checkpoint.state.round
                on_progress(sweep_run, "")

            run.events.listeners.append(on_event)
            await run_simulation(run, pool, setup, WorkerSettings.from_values(self.values).engine)
            return status.result(run)


def open_sweep(
    path: Path, out: Path, values: Mapping[str, Any], earlier: Mapping[str, Any]
) -> Sweep:
    """Return the sweep that a file describes, with the defaults of its stored runs in `out`.

    Runs that are added to a stored sweep get its defaults too, so that all can be compared.
    `earlier` holds further settings that the same command implied under `defaults_version` 1.
    """
    if out.is_dir() and "defaults_version" not in values:
        with suppress(InputError):  # Then no sweep was ever stored with these settings.
            sweep = Sweep(read_sweep(path, {**FIRST_DEFAULTS, **earlier, **values}), out, values)
            if any(keeps_first_defaults(run.folder) for run in sweep.runs):
                return sweep
    return Sweep(read_sweep(path, values), out, values)
