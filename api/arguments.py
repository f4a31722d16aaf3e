"""Checking the arguments of the Python functions, and turning them into settings and code."""

import itertools
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from .common.errors import InputError
from .common.settings import OWN, PRIVATE, Experiment, Group, config
from .common.settings.combinations import refuse_combinations
from .common.settings.experiment import compares_alone
from .common.tasks.own_code import OwnCode
from .common.tasks.own_settings import (
    refuse_beside_built_in,
    refuse_unused,
    with_own_rate,
    with_sites,
    with_task,
)
from .common.tasks.task_file import servers_code
from .common.text import nearest
from .server.storage.checkpoint import has_run

Model = nn.Module | Callable[[], nn.Module] | str


def check_settings(
    groups: Iterable[type[Group]], given: Mapping[str, Any], code: OwnCode
) -> dict[str, Any]:
    """A program says what it means: variables and config files are for the commands."""
    known = [name for group in groups for name in group.model_fields]
    if unknown := [name for name in given if name not in known]:
        raise InputError(f"{unknown[0]} is not a setting here.{nearest(unknown[0], known)}")
    if given.get("task") and code.is_given:
        raise InputError("Both a task and a model, data or functions are given. Leave one out.")
    values = {n: config.check(n, value, n) for n, value in given.items() if value is not None}
    refuse_combinations(values, known)
    return values


def describe(
    groups: Iterable[type[Group]], settings: Mapping[str, Any], code: OwnCode, *, deals: bool
) -> tuple[dict[str, Any], OwnCode]:
    """The settings of a run that has this code, and that code or else its task's."""
    given = dict(settings)
    given |= {"model": OWN} if code.build_model else {}
    given |= {"strategy": OWN} if code.own_strategy else {}
    if given.get("task"):
        values = with_task(check_settings(groups, given, code), deals=deals)
        return values, servers_code(Experiment.pick(values))
    if given.get("target") or given.get("schema") or given.get("pretrained"):
        refuse_beside_built_in(code)
        if not (deals or "dataset" in given):
            given["dataset"] = PRIVATE
        refuse_unused(given, code)
        return with_own_rate(
            with_task(check_settings(groups, given, code), deals=deals), code
        ), code
    if code.train or not (deals or "dataset" in given):
        if given.setdefault("dataset", PRIVATE) != PRIVATE:
            raise InputError("Both train and dataset are given. Leave one out.")
        if code.test and not compares_alone(given):
            given.setdefault("holdout", 0)
    refuse_unused(given, code)
    return with_own_rate(check_settings(groups, with_sites(given, code), code), code), code


@contextmanager
def in_folder(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The settings with `out`. None of them can tell that a model or a data set has changed, so
    without `out` each call starts afresh."""
    if "out" in values:
        yield dict(values)
        return
    name = Experiment.pick(values).folder_name()
    for number in itertools.count(1):
        try:  # Making it is what keeps another call from taking it too.
            (folder := Path("runs", f"{name}_{number}")).mkdir(parents=True)
            break
        except OSError as error:
            if not folder.exists():
                raise InputError(f"Cannot make {folder}: {error.strerror}.") from error
    try:
        yield {**values, "out": folder}
    finally:
        if not has_run(folder):  # It was refused before it began.
            with suppress(OSError):
                shutil.rmtree(folder)
