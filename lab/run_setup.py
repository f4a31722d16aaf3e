"""From a user's settings to an open run. The commands and the Python functions both use this."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..common.data.catalog import OnProgress
from ..common.device import choose_device
from ..common.errors import InputError
from ..common.settings import (
    Experiment,
    MachineSettings,
    OutputSettings,
    ServerLimits,
    implied_defaults,
)
from ..common.settings.defaults import has_first_defaults
from ..common.strategies.fedavg import FedAvg
from ..common.tables.schema import Schema
from ..common.tasks.data import LoadOptions, ServerData
from ..common.tasks.inferred_settings import resolve_settings
from ..common.tasks.registry import create_task
from ..common.tasks.task import Task
from ..common.tasks.user_code import UserCode
from ..server.run import Run
from ..server.setup import open_run
from ..server.storage.checkpoint import load_checkpoint
from ..server.storage.resume import keeps_first_defaults, stored_schema

RUNS = Path("runs")
FIRST_DEFAULTS = {"defaults_version": 1}


@dataclass(frozen=True)
class PreparedRun:
    """A run with checked settings and loaded data, whose folder is not yet open."""

    task: Task
    strategy: FedAvg
    data: ServerData
    machine: MachineSettings
    on_progress: OnProgress

    def open(
        self, output: OutputSettings, limits: ServerLimits, *, keep_leases: bool = True
    ) -> AbstractContextManager[Run]:
        """Open and lock the run's folder, to start the run or to resume it."""
        return open_run(
            self.task,
            self.data,
            limits,
            self.machine,
            output,
            self.strategy,
            on_progress=self.on_progress,
            keep_leases=keep_leases,
        )


def resolve_command_settings(
    values: Mapping[str, Any], *, has_all_data: bool, earlier: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Fill in the default values of the settings that the user has not given.

    Some defaults have changed since fedloom's first release, whose defaults are called
    `defaults_version` 1. If the command resumes a run that began with those older defaults, they
    are used again.

    Args:
        values: The settings that the user has given, already validated.
        has_all_data: Whether this machine holds all training data, as in a simulation.
        earlier: Old defaults that were specific to this command. They apply only to such a run.
    """
    resolve = partial(resolve_settings, has_all_data=has_all_data)
    as_released = {**FIRST_DEFAULTS, **(earlier or {}), **values}
    if "defaults_version" in values:
        return resolve(as_released if has_first_defaults(values) else values)
    if "out" in values:
        return resolve(as_released if keeps_first_defaults(values["out"]) else values)

    # The folder is named after the settings, so the name may differ between the versions.
    if RUNS.is_dir():
        with suppress(InputError):  # Then no run was ever stored with these settings.
            resolved = resolve(as_released)
            if _names_run_with_first_defaults(resolved):
                return resolved
    resolved = resolve(values)
    if _names_run_with_first_defaults(resolved):  # Its command spelled out today's defaults.
        return implied_defaults(resolved) | resolved | FIRST_DEFAULTS
    return resolved


def _names_run_with_first_defaults(values: Mapping[str, Any]) -> bool:
    return keeps_first_defaults(RUNS / Experiment.from_values(values).folder_name())


def schema_to_resume(values: Mapping[str, Any]) -> Schema | None:
    """Return the saved table schema if these settings resume a run from an older release.

    The schema lists a table's columns and how each is encoded. Older releases derived it by other
    rules, so their runs must keep the saved one. For any other run, the result is None.
    """
    experiment = Experiment.from_values(values)
    folder = OutputSettings.from_values(values).out or RUNS / experiment.folder_name()
    return stored_schema(folder, experiment)


def prepare_run(
    values: Mapping[str, Any],
    code: UserCode | None = None,
    on_progress: OnProgress = lambda *_: None,
) -> PreparedRun:
    """Build a run's `Task` and strategy, check that they are compatible, and load its data.

    The `Task` defines the model, the loss and how the data is read.

    Args:
        values: The run's settings, as `resolve_settings` returns them.
        code: The code that a Python program has passed. A task file is found through `values`.
        on_progress: Shows the progress of downloads and other slow work.
    """
    machine = MachineSettings.from_values(values)
    # A wrong device or strategy should be reported before a download, and not after it.
    choose_device(machine)
    task = create_task(Experiment.from_values(values), code, schema_to_resume(values))
    strategy = task.build_strategy()
    # Only the partition of a user's own Dataset can depend on how the run was begun.
    saved = load_checkpoint(values["out"]) if task.code.train and "out" in values else None
    known_hash = saved.partition_hash if saved else ""
    data = task.load_server_data(LoadOptions(machine, on_progress), known_hash)
    return PreparedRun(task, strategy, data, machine, on_progress)
