"""Read run folders for a report, and answer simple questions about the runs."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.deciding_metric import DecidingMetric
from ...common.errors import InputError
from ...common.output_folder import OutputFolder, has_private_results
from ...common.settings import Experiment
from ...common.settings.data import IMAGE_SETTINGS, PARTITION_SETTINGS
from ...common.updates.weights import Weights
from ...server.coordination.participation_record import ParticipationRecord
from ...server.monitoring.outcome import RunOutcome
from ...server.monitoring.view import RunView
from ...server.storage.checkpoint import has_run
from ...server.storage.event_log import read_events
from ...server.storage.run_folder import FIRST_SETTINGS
from ..inference.load import find_runs, load
from .effective_settings import (
    comes_as_sites,
    effective_settings,
)
from .sweep_record import SweepRecord

# A sweep writes this file into the folder of a run that failed before its first checkpoint.
FAILURE_FILE = "failure.json"

RunGroups = Mapping[str, Sequence[RunView]]  # By label, runs that differ only in their seed.


def read_run(folder: Path, *, has_ended: bool = False) -> RunView:
    """Read a stored run's settings, metrics and state for a report.

    A run whose folder is locked is still running, unless the caller knows that it `has_ended`.
    """
    has_begun = (folder / FIRST_SETTINGS).exists() and not has_run(folder)
    view = _read_without_checkpoint(folder) if has_begun else _read_checkpoint(folder)
    files = OutputFolder(folder, "run", is_private=has_private_results(view.experiment))
    if has_ended or view.outcome.is_complete or not files.is_locked():
        return view
    return replace(view, outcome=RunOutcome("interrupted", view.outcome.round, is_running=True))


def _read_without_checkpoint(folder: Path) -> RunView:
    """Read a run that has not saved a checkpoint, such as one whose sites have not all joined."""
    path = folder / FIRST_SETTINGS
    try:
        experiment = Experiment.from_values(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged or cannot be read. Start the run again.") from error
    events = ParticipationRecord.replay(experiment.data.clients, read_events(folder))
    outcome = RunOutcome.of(experiment, (), events, has_stages_left=True)
    return RunView(folder, experiment, outcome, events=events, has_images=False).redact()


def _read_checkpoint(folder: Path) -> RunView:
    """Read a run from its checkpoint, since a spreadsheet may have rewritten metrics.csv."""
    saved = load(folder)
    if not saved.checkpoint:
        raise InputError(f"{folder} holds no run: there is no checkpoint in it.")
    experiment = saved.experiment
    view = RunView.build(
        folder,
        experiment,
        saved.checkpoint,
        ParticipationRecord.replay(experiment.data.clients, read_events(folder)),
        schema=saved.schema,
        has_sites=comes_as_sites(experiment),
    )
    return replace(view, layer_statistics=_layer_statistics(saved.weights))


def _layer_statistics(weights: Weights) -> dict[str, tuple[float, float]]:
    return {
        name.removesuffix(".weight"): (tensor.double().mean().item(), tensor.double().var().item())
        for name, tensor in weights.items()
        if name.endswith("weight") and tensor.ndim > 1 and tensor.numel() > 1
    }


def read_runs(paths: Sequence[Path]) -> list[RunView]:
    """Read the runs in or just below `paths`, including those that failed without a checkpoint.

    Of a folder with a sweep.json, only the runs that it lists are read.
    """
    runs = [run for path in paths for run in _read_listed(path) or _read_all(path)]
    return list({(run.folder.resolve(), run.label): run for run in runs}.values())


def _read_all(path: Path) -> list[RunView]:
    def without_checkpoint(name: str) -> list[Path]:
        files = [*path.glob(name)] or ([] if has_run(path) else sorted(path.glob(f"*/{name}")))
        return [file.parent for file in files if not has_run(file.parent)]

    failed = without_checkpoint(FAILURE_FILE)
    folders = [folder for folder in without_checkpoint(FIRST_SETTINGS) if folder not in failed]
    if not (failed or folders) or any(path.glob("*/checkpoint.*")):
        folders = find_runs([path]) + folders
    return [*map(read_run, folders), *(_read_failure(each / FAILURE_FILE) for each in failed)]


def _read_listed(path: Path) -> list[RunView]:
    """Read the started runs that a folder's sweep.json lists, with labels and tuned values."""
    return [
        replace(run, label=entry.label, tuned=entry.tuned)
        for entry in SweepRecord.read(path).runs
        if has_run(folder := path / entry.folder) or (folder / FAILURE_FILE).exists()
        for run in _read_all(folder)
    ]


def failed_run(folder: Path, experiment: Experiment, error: str, rounds_done: int = 0) -> RunView:
    """Describe a failed run for a report, without reading its folder."""
    return RunView(folder, experiment, RunOutcome("failed", rounds_done, error))


def record_failure(folder: Path, experiment: Experiment, error: str) -> None:
    """Write failure.json for a run without a checkpoint, so that later reports list the run."""
    with suppress(OSError):  # The failure itself may be that the folder cannot be written.
        if not has_run(folder):
            failure = {"settings": experiment.to_dict(), "error": error}
            is_private = has_private_results(experiment)
            with OutputFolder(folder, "failure", is_private=is_private) as files:
                files.write(FAILURE_FILE, json.dumps(failure).encode())


def _read_failure(path: Path) -> RunView:
    try:
        failure = json.loads(path.read_bytes())
        return failed_run(
            path.parent, Experiment.from_values(failure["settings"]), str(failure["error"])
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, or run the sweep again.") from error


def used_settings(run: RunView) -> dict[str, Any]:
    """Return the settings that had an effect on a stored run, by name.

    Unlike `effective_settings`, this also looks at the kind of data that the run used. For example,
    the image settings are left out for tabular data.
    """
    unused = set() if run.has_images else set(IMAGE_SETTINGS)
    if run.schema and not run.schema.classes:  # Without classes, the partition is always IID.
        unused |= set(PARTITION_SETTINGS) - {"min_samples"}
    settings = effective_settings(run.experiment)
    return {name: value for name, value in settings.items() if name not in unused}


def bytes_to_target(run: RunView, target: float) -> float:
    """Return the bytes that all clients uploaded until the accuracy reached `target`, or NaN."""
    last = run.rounds_to(target)
    if last is None or run.is_centralized:
        return math.nan
    return sum(size for number, size in run.series("bytes_up").items() if number <= last)


def all_runs(groups: RunGroups) -> list[RunView]:
    """Return the runs of all the groups in one list."""
    return [run for runs in groups.values() for run in runs]


def completed(runs: Sequence[RunView]) -> list[RunView]:
    """Return the runs that finished or stopped early, and not those that failed or were killed."""
    return [run for run in runs if run.outcome.is_complete]


def deciding_metrics(runs: Sequence[RunView]) -> set[DecidingMetric | None]:
    """Return the set of metrics that the finished runs use to pick their best round.

    Centralized baselines, which train on all data in one place, are ignored unless no federated run
    has finished.
    """
    return {run.metric for run in completed(runs) if not run.is_centralized} or {
        run.metric for run in completed(runs)
    }


def shared_metric(runs: Sequence[RunView]) -> DecidingMetric | None:
    """Return the metric by which all finished runs pick their best round, if it is the same one."""
    metrics = deciding_metrics(runs)
    return metrics.pop() if len(metrics) == 1 else None


def mean_and_std(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and sample standard deviation of the finite values, or None if undefined."""
    finite = [value for value in values if math.isfinite(value)]
    mean = statistics.fmean(finite) if finite else None
    std = statistics.stdev(finite) if len(finite) > 1 else None
    return mean, std
