"""Running a sweep: many experiments from one TOML file, which share one pool of workers."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...common.data.catalog import OnProgress
from ...common.errors import FedloomError, InputError
from ...common.output_folder import REPORT_PAGE
from ...common.settings import (
    Experiment,
    MachineSettings,
    OutputSettings,
    UpdateLimits,
    WorkerSettings,
)
from ...common.tasks.data import LoadOptions
from ...common.tasks.images import ImageTask
from ...common.tasks.registry import create_task
from ...server.coordination.sampling import participation
from ...server.coordination.schedule import TooFewUpdates
from ...server.monitoring import status
from ...server.monitoring.view import RunView
from ...server.run import Run
from ...server.setup import open_run
from ...server.storage.checkpoint import load_checkpoint
from ...server.storage.resume import keeps_first_defaults, stored_schema
from ..reports.labels import experiment_labels, format_setting
from ..reports.report_folder import SUMMARY_FILE, Notify, report_files, writing_to
from ..reports.runs import FAILURE_FILE, failed_run, read_run, record_failure
from ..reports.sweep_record import SweepEntry, SweepRecord
from ..run_report import record_interruption
from ..run_setup import FIRST_DEFAULTS
from ..simulation.pool import Pool
from ..simulation.virtual_clients import simulation_limits
from ..simulation.work_items import SpeedProbe, WorkerSetup
from .baseline import run_simulation
from .sweep_file import Cell, SweepFile
from .tuning import best_trial, describe_choice, describe_trial


@dataclass
class SweepRun:
    """One run in a sweep of experiments: its settings with one seed, and its progress."""

    experiment: Experiment
    folder: Path
    rounds_done: int = 0
    seconds_per_round: float = 0.0  # An estimate for one worker, or 0 if there is none.
    error: str = ""
    finished: bool = False
    is_trial: bool = False  # Whether it tries hyperparameter values that are yet to be chosen.

    @property
    def has_ended(self) -> bool:
        """Return whether the run has finished or failed."""
        return self.finished or bool(self.error)

    def describe_failure(self, error: Exception) -> str:
        """Return the line of progress for this run, given the error with which it has ended."""
        if not self.is_trial:
            return f"Failed: {self.error}"
        if isinstance(error, TooFewUpdates) and error.has_diverged:
            return f"Diverged in round {self.rounds_done + 1}, so these values will not be chosen."
        return f"Failed, so these values will not be chosen: {self.error}"

    def read_result(self) -> RunView:
        """Read the run for the report.

        A failed run's folder is not read, since it may be damaged or belong to another run.
        """
        if self.error:
            return failed_run(self.folder, self.experiment, self.error, self.rounds_done)
        return read_run(self.folder)


class Sweep:
    """Runs all experiments of a sweep's TOML file on one pool of workers, each in its own folder.

    At first, `runs` holds the trials that try hyperparameter values, and the experiments that need
    no tuning. When those have ended, `choose` replaces them by the runs for the final results.
    """

    def __init__(self, file: SweepFile, out: Path, values: Mapping[str, Any]) -> None:
        """Set up a sweep with the command's settings, such as those of machine and output."""
        self.file = file
        self.out = out
        self.values = values
        self.machine = MachineSettings.from_values(values)
        experiments = file.first_experiments()
        # A folder's name ignores `rounds`, but runs that differ only in that need a folder each.
        self._rounds_vary = len({experiment.schedule.rounds for experiment in experiments}) > 1
        self._known: dict[Experiment, SweepRun] = {}
        self.runs = [self._run_of(experiment) for experiment in experiments]
        for cell in self.tuned_cells:
            for choice in cell.choices():
                self._run_of(cell.trial(choice)).is_trial = True
        self.record = SweepRecord(report_target=file.report_target)
        self._has_discarded_report = False
        self._open_runs: dict[Path, Run] = {}

    @property
    def tuned_cells(self) -> list[Cell]:
        """Return the sweep's combinations of settings that have hyperparameters to tune."""
        cells = (cell for cell in self.file.cells if cell.ranges)
        return list({repr(cell): cell for cell in cells}.values())  # A flag can make two alike.

    @property
    def repeated_cells(self) -> int:
        """Return how many combinations of settings have the very same runs as an earlier one."""
        cells = self.file.cells
        runs = {tuple(e for c in cell.choices() for e in cell.experiments(c)) for cell in cells}
        return len(cells) - len(runs)

    def given_labels(self) -> dict[Experiment, str]:
        """Return a name for each run of a combination that the file has given a label.

        It is the name of the run's row in the results, followed by any tuned values and the seed.
        """
        labels = {}
        for label in dict.fromkeys(cell.label for cell in self.file.cells if cell.label):
            cells = [cell for cell in self.file.cells if cell.label == label]
            examples = [cell.experiments(cell.choices()[0])[0] for cell in cells]
            hidden = {name for cell in cells for name in cell.ranges}
            rows = experiment_labels(examples, given=label, hidden=hidden)
            for cell, example in zip(cells, examples, strict=True):
                for choice in cell.choices():
                    tuned = [format_setting(name, value) for name, value in choice.items()]
                    for experiment in *cell.experiments(choice), cell.trial(choice):
                        seed = f"seed {experiment.schedule.seed}"
                        labels[experiment] = ", ".join([rows[example], *tuned, seed])
        return labels

    def choose(self) -> None:
        """Pick the best hyperparameters for each tuned experiment, and list the final runs.

        The final runs, one for each combination of settings and each seed, are those in the report.
        """
        entries: dict[tuple[str, Experiment], SweepEntry] = {}
        for cell in self.file.cells:
            choices = cell.choices()
            trials = [self._run_of(cell.trial(choice)) for choice in choices if choice]
            best = best_trial([trial.read_result() for trial in trials]) if trials else 0
            choice = choices[best or 0]
            tuned = () if best is None else describe_choice(cell, choice)
            for experiment in cell.experiments(choice):
                run = self._run_of(experiment)
                run.is_trial = False
                if best is None:
                    cause = trials[0].error or "The validation sets are too small."
                    run.error = f"No trial has a score on validation data. {cause}"
                entry = SweepEntry(folder=run.folder.name, label=cell.label, tuned=tuned)
                entries.setdefault((cell.label, experiment), entry)
        self.runs = [self._known[each] for each in dict.fromkeys(each for _, each in entries)]
        self.record.runs = list(entries.values())

    def read_results(self) -> list[RunView]:
        """Read the sweep's final runs for the report, with their labels and tuned values."""
        views = {run.folder.name: run.read_result() for run in self.runs}
        return [
            replace(views[entry.folder], label=entry.label, tuned=entry.tuned)
            for entry in self.record.runs
        ]

    def _run_of(self, experiment: Experiment) -> SweepRun:
        suffix = f"_r{experiment.schedule.rounds}" if self._rounds_vary else ""
        run = SweepRun(experiment, self.out / (experiment.folder_name() + suffix))
        return self._known.setdefault(experiment, run)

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

    def seconds_after_tuning(self) -> float:
        """Return the estimated time that one worker needs for the other seeds of tuned settings."""
        seconds = 0.0
        for cell in self.tuned_cells:
            trial = self._run_of(cell.trial(cell.choices()[0]))
            rounds = trial.experiment.schedule.rounds * (len(cell.values_by_seed) - 1)
            seconds += rounds * trial.seconds_per_round
        return seconds

    async def run_all(
        self, pool: Pool, on_progress: Callable[[SweepRun, str], None], notify: Notify
    ) -> None:
        """Simulate all runs, several at once, so that the workers stay busy while one run waits.

        `on_progress` is called with a run and its result when it ends, and with an empty string
        after each of its events before that. `notify` is told of files that are moved aside.
        """
        slots = asyncio.Semaphore(max(2, pool.size))

        async def attempt(run: SweepRun) -> None:
            async with slots:
                try:
                    result = await self._simulate(run, pool, on_progress, notify)
                    run.finished = True
                except Exception as error:  # One run's failure must not stop the others.
                    run.error = str(error) if isinstance(error, FedloomError) else repr(error)
                    result = run.describe_failure(error)
                    record_failure(run.folder, run.experiment, run.error)
                on_progress(run, result)

        await asyncio.gather(*(attempt(run) for run in self.runs if not run.has_ended))

    async def interrupt(self, signal_name: str) -> None:
        """Record an interruption, such as Ctrl-C, in the event log of every run in progress."""
        for run in self._open_runs.values():
            record_interruption(run, signal_name)

    def _worker_setup(self, run: SweepRun) -> WorkerSetup:
        """Return what the workers need to know of one of the sweep's runs."""
        schema = stored_schema(run.folder, run.experiment)
        return WorkerSetup.of(run.experiment, self.machine, schema=schema)

    async def _simulate(
        self,
        sweep_run: SweepRun,
        pool: Pool,
        on_progress: Callable[[SweepRun, str], None],
        notify: Notify,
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
            if not (run.finished or self._has_discarded_report):
                self._discard_report(notify)

            def on_event(event: Any) -> None:
                sweep_run.rounds_done = run.checkpoint.state.round
                on_progress(sweep_run, "")

            run.events.listeners.append(on_event)
            engine = WorkerSettings.from_values(self.values).engine
            self._open_runs[sweep_run.folder] = run
            try:
                await run_simulation(run, pool, setup, engine)
            finally:
                del self._open_runs[sweep_run.folder]
            if sweep_run.is_trial:
                return describe_trial(status.view_of(run, with_clients=False))
            return status.result(run)

    def _discard_report(self, notify: Notify) -> None:
        """Delete the sweep's report, plots and summaries, which more training makes out of date.

        A report that was edited, or is about other runs, is moved aside instead.
        """
        self._has_discarded_report = True
        if not (names := [n for n in (REPORT_PAGE, SUMMARY_FILE) if (self.out / n).exists()]):
            return
        runs = self._listed_runs() or self.runs
        report = report_files(self.out, [(run.folder, run.experiment) for run in runs], notify)
        try:
            with writing_to(report):
                report.claim(names)
                report.remove(report.own_names())
        except FedloomError as error:
            notify(f"{error} The report in {self.out} is out of date.")

    def _listed_runs(self) -> list[SweepRun]:
        """Return the runs that sweep.json lists from the previous start of this sweep, if any.

        While tuning is under way, only that file says which runs were chosen the last time.
        """
        try:
            entries = SweepRecord.read(self.out).runs
        except InputError:  # It is written again when tuning has ended.
            return []
        cells = self.file.cells if entries else []
        experiments = (e for cell in cells for c in cell.choices() for e in cell.experiments(c))
        by_folder = {run.folder.name: run for run in map(self._run_of, experiments)}
        return [by_folder[entry.folder] for entry in entries if entry.folder in by_folder]


def open_sweep(
    path: Path, out: Path, values: Mapping[str, Any], earlier: Mapping[str, Any]
) -> Sweep:
    """Read the sweep of experiments in the TOML file `path`, whose runs are stored in `out`.

    If `out` has runs that began with the default settings of fedloom's first release
    (`defaults_version` 1), the whole sweep uses those defaults. New runs can then be compared with
    the stored ones. `earlier` holds old defaults that were specific to this command, and applies
    only in that case.
    """
    if out.is_dir() and "defaults_version" not in values:
        with suppress(InputError):  # Then no sweep was ever stored with these settings.
            file = SweepFile.read(path, {**FIRST_DEFAULTS, **earlier, **values})
            sweep = Sweep(file, out, values)
            if any(keeps_first_defaults(run.folder) for run in sweep.runs):
                return sweep
    return Sweep(SweepFile.read(path, values), out, values)
