"""Checking the arguments of the Python functions, and turning them into a run's settings."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from .common.combination_checks import check_settings
from .common.errors import InputError
from .common.output_folder import has_private_results
from .common.settings import CUSTOM, Experiment, OutputSettings, SettingsGroup, config
from .common.tasks.inferred_settings import apply_program_code, resolve_settings
from .common.tasks.task_file import load_server_code
from .common.tasks.user_code import UserCode
from .common.text import did_you_mean
from .lab.run_setup import FIRST_DEFAULTS
from .server.storage.checkpoint import has_run
from .server.storage.resume import keeps_first_defaults

Model = nn.Module | Callable[[], nn.Module] | str


def client_settings(
    groups: Sequence[type[SettingsGroup]], given: Mapping[str, Any], code: UserCode
) -> dict[str, Any]:
    """Validate the keyword arguments of `join`, and return them as settings."""
    values = _validate(groups, given, code)
    check_settings(values, _setting_names(groups))
    return values


def run_settings(
    groups: Sequence[type[SettingsGroup]],
    given: Mapping[str, Any],
    code: UserCode,
    *,
    has_all_data: bool,
) -> tuple[dict[str, Any], UserCode]:
    """Validate and complete the keyword arguments of `simulate` or `serve`.

    Returns:
        The run's settings, and the user's code. That is the task file's code if one is named.
    """
    given = dict(given)
    if code.build_model:
        given["model"] = CUSTOM
    if code.strategy:
        given["strategy"] = CUSTOM
    values = _validate(groups, given, code)
    if "out" in values and keeps_first_defaults(values["out"]):
        values = FIRST_DEFAULTS | values
    has_task_file = "task" in values
    if not has_task_file:
        values = apply_program_code(values, code, has_all_data=has_all_data)
    check_settings(values, _setting_names(groups))
    values = resolve_settings(values, code, has_all_data=has_all_data)
    return values, load_server_code(Experiment.from_values(values)) if has_task_file else code


@contextmanager
def output_folder(values: Mapping[str, Any]) -> Iterator[OutputSettings]:
    """Yield the settings that say where a run started from Python writes its results.

    If `out` names no folder, a new numbered one is created under runs/. Such a call never resumes
    an earlier run, because the settings cannot show that a program's model or data has changed.
    """
    if "out" in values:
        yield OutputSettings.from_values(values)
        return
    experiment = Experiment.from_values(values)
    name = experiment.folder_name()
    mode = 0o700 if has_private_results(experiment) else 0o777
    for number in itertools.count(1):
        folder = Path("runs", f"{name}_{number}")
        try:
            # Creating it keeps a concurrent call from taking it too.
            folder.mkdir(mode, parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise InputError(f"Cannot make {folder}: {error.strerror}.") from error
    try:
        yield OutputSettings.from_values({**values, "out": folder})
    finally:
        if not has_run(folder):  # The run was refused before it began.
            with suppress(OSError):
                shutil.rmtree(folder)


def _validate(
    groups: Sequence[type[SettingsGroup]], given: Mapping[str, Any], code: UserCode
) -> dict[str, Any]:
    """Check the name and type of each setting, and drop those that are None.

    Environment variables and config files apply only to the commands, and are not read here.
    """
    names = _setting_names(groups)
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"{unknown[0]} is not a setting here.{did_you_mean(unknown[0], names)}")
    if given.get("task") and code.is_given:
        raise InputError("Both a task and a model, data or functions are given. Leave one out.")
    return {
        name: config.check(name, value, name) for name, value in given.items() if value is not None
    }


def _setting_names(groups: Sequence[type[SettingsGroup]]) -> list[str]:
    """Return the names of all settings in the given groups."""
    return [name for group in groups for name in group.model_fields]
