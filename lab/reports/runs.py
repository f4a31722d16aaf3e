"""Read run folders, and name runs by the settings in which they differ.

Runs that differ only in their seed get the same name, and a report averages over them.
"""

import json
import math
import statistics
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.combination_checks import ignored_settings
from ...common.deciding_metric import DecidingMetric
from ...common.errors import InputError
from ...common.job import Row
from ...common.output_folder import OutputFolder, has_private_results
from ...common.settings import Experiment, StrategySettings, implied_defaults
from ...common.settings.data import IMAGE_SETTINGS, PARTITION_SETTINGS
from ...common.strategies import hyperparameters
from ...common.updates.weights import Weights
from ...server.coordination.participation_record import ParticipationRecord
from ...server.monitoring.view import RunOutcome, RunView
from ...server.storage.checkpoint import has_run
from ...server.storage.event_log import read_events
from ...server.storage.run_folder import FIRST_SETTINGS
from ..inference.load import find_runs, load
from .effective_settings import (
    OPTION_PREFIX,
    PROBLEM_SETTINGS,
    comes_as_sites,
    display_name,
    effective_settings,
    separate_options,
)
from .sweep_record import SweepRecord

# A sweep writes this file into the folder of a run that failed before its first checkpoint.
FAILURE_FILE = "failure.json"
# The value of these settings is clear without the name: "fedprox", not "strategy fedprox".
SELF_EXPLANATORY = ("strategy", "partition", "model", "dataset", "activation", "aggregator")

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


def make_comparable(runs: Sequence[RunView]) -> Sequence[RunView]:
    """Return the runs with scores that can be compared fairly in one report.

    A run in which each client has a personalized model is scored only on the clients' own held-out
    data. That is easier than the server's test set. So if any run is personalized, the test scores
    of all runs are removed.
    """
    if len(runs) == 1 or not any(run.is_personal for run in runs):
        return runs

    def without_test_scores(row: Row) -> Row:
        return {column: value for column, value in row.items() if not column.startswith("test_")}

    return [replace(run, rows=tuple(map(without_test_scores, run.rows))) for run in runs]


def experiment_labels(
    experiments: Sequence[Experiment],
    *,
    with_seed: bool = False,
    given: str = "",
    hidden: Container[str] = (),
) -> dict[Experiment, str]:
    """Label each experiment with the settings in which it differs from the others.

    A centralized baseline is compared only with other baselines, and a federated experiment only
    with other federated ones.

    Args:
        experiments: The experiments to tell apart.
        with_seed: Whether each label ends with the seed.
        given: The user's own label, with which all labels begin.
        hidden: Settings that are named only if the others do not tell the experiments apart.
    """
    settings = {experiment: separate_options(experiment.to_dict()) for experiment in experiments}
    varied = {side: _varied_settings(list(settings.values()), side) for side in (False, True)}

    def label(experiment: Experiment, used: Container[str]) -> str:
        values = settings[experiment]
        names = varied[values["centralised"]]
        ignored = ignored_settings(experiment)
        parts = [given] if given else ["centralised"] if values["centralised"] else []
        parts += [
            format_setting(name, values[name])
            for name in names
            if name in used and name not in ignored
        ]
        if "buffer" in names and "buffer" not in values:
            parts.append("no buffer")
        return ", ".join(parts) or "federated"

    effective = {experiment: set(effective_settings(experiment)) for experiment in settings}
    # A user's strategy that is given `mu` in one run also reads its default in the others.
    read: dict[str, set[str]] = {}
    for experiment, names in effective.items():
        read.setdefault(experiment.strategy.strategy, set()).update(names & hyperparameters())
    short = {}
    for experiment, names in effective.items():
        used = names | read[experiment.strategy.strategy]
        short[experiment] = label(experiment, {name for name in used if name not in hidden})
    full = {experiment: label(experiment, values) for experiment, values in settings.items()}
    # Runs that differ only in an unused setting are copies, and must not be averaged like seeds.
    # They would share a short label, so they get the full one.
    distinct = {(short[experiment], full[experiment]) for experiment in settings}
    uses = Counter(short_label for short_label, _ in distinct)
    labels = {}
    for experiment in settings:
        text = short[experiment] if uses[short[experiment]] == 1 else full[experiment]
        labels[experiment] = f"{text}, seed {experiment.schedule.seed}" if with_seed else text
    return labels


def _varied_settings(settings: Sequence[dict[str, Any]], centralized: bool) -> list[str]:
    """Return the names of the settings whose values differ between the runs.

    Centralized runs are compared only with each other, and so are federated ones.
    """
    ignored = {"seed", "centralised"}
    if centralized:
        ignored |= StrategySettings.model_fields.keys()
        ignored |= {name for values in settings for name in values if OPTION_PREFIX in name}
    # compare_alone changes no score, so it labels only runs that nothing else tells apart.
    if len({json.dumps(values | {"compare_alone": False}) for values in settings}) == len(settings):
        ignored.add("compare_alone")
    if all(values["min_clients"] == implied_defaults(values)["min_clients"] for values in settings):
        ignored.add("min_clients")  # It only follows from other settings.

    def differs(name: str) -> bool:
        these = {values.get(name) for values in settings if values["centralised"] == centralized}
        others = {values.get(name) for values in settings if values["centralised"] != centralized}
        return len(these) > 1 or bool(others and not these & others)

    names = dict.fromkeys(name for values in settings for name in values)
    return [name for name in names if name not in ignored and differs(name)]


def format_value(value: Any) -> str:
    """Format a setting's value for a label or a table."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def format_setting(name: str, value: Any) -> str:
    """Format a setting for a label, as in "alpha 0.1", "fedprox" or "no augment"."""
    if isinstance(value, bool):
        return name if value else f"no {name}"
    if name in SELF_EXPLANATORY:
        return str(value)
    return f"{display_name(name)} {format_value(value)}"


def run_labels(runs: Sequence[RunView], *, with_seed: bool = False) -> list[str]:
    """Label each run by the user's label and its settings, or by its folder if that is ambiguous.

    Runs with equal settings and seed may differ in the user's code, so they are not averaged.
    """
    if len(runs) == 1:
        return [runs[0].label or runs[0].name]
    labels = {}
    for given in {run.label for run in runs}:
        # The user's label needs to be told apart only from other cells that have it too.
        peers = [run for run in runs if run.label == given or not given]
        labels[given] = experiment_labels(
            [run.experiment for run in peers],
            given=given,
            hidden={setting.name for run in peers for setting in run.tuned} if given else (),
        )
    keys = [(labels[run.label][run.experiment], run.experiment.schedule.seed) for run in runs]
    copies = Counter(keys)
    return [
        str(run.folder) if copies[text, seed] > 1 else f"{text}, seed {seed}" if with_seed else text
        for run, (text, seed) in zip(runs, keys, strict=True)
    ]


def group_by_label(runs: Sequence[RunView]) -> dict[str, list[RunView]]:
    """Group the runs that differ only in their seed, by their common label."""
    groups: dict[str, list[RunView]] = {}
    for label, run in zip(run_labels(runs), runs, strict=True):
        groups.setdefault(label, []).append(run)
    return groups


def group_by_problem(runs: Sequence[RunView]) -> dict[str, RunGroups]:
    """Group runs by experimental condition, such as the data split "alpha 0.1", and then by label.

    The result maps a heading for each condition to that condition's runs by label. Runs with the
    same label differ only in their seed.

    Grouping by condition is useless if there is only one condition, or if each condition has only
    one label. All runs are then returned under the heading "".
    """
    groups = group_by_label(runs)
    problems = {
        label: {n: v for n, v in used_settings(group[0]).items() if n in PROBLEM_SETTINGS}
        for label, group in groups.items()
        if not group[0].is_centralized
    }
    labels_by_heading: dict[str, list[str]] = {}
    for label, values in problems.items():
        varied = [n for n in values if any(values[n] != each.get(n) for each in problems.values())]
        heading = ", ".join(format_setting(name, values[name]) for name in varied)
        labels_by_heading.setdefault(heading, []).append(label)
    if len(labels_by_heading) in (1, len(problems)):
        return {"": groups}
    if baselines := [label for label in groups if label not in problems]:
        labels_by_heading["centralised"] = baselines

    blocks: dict[str, RunGroups] = {}
    for heading, labels in labels_by_heading.items():
        blocks[heading] = {label: groups[label] for label in labels}
        if len(labels) > 1:
            blocks[heading] = group_by_label([run for label in labels for run in groups[label]])
    return blocks


def bytes_to_target(run: RunView, target: float) -> float:
    """Return the bytes that all clients uploaded until the accuracy reached `target`, or NaN."""
    last = run.rounds_to(target)
    if last is None or run.is_centralized:
        return math.nan
    return sum(size for number, size in run.series("bytes_up").items() if number <= last)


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


def runs_ended_early(runs: Sequence[RunView]) -> list[tuple[str, str]]:
    """Return the label of each run with fewer rounds than planned, and what happened to it."""
    labeled = zip(run_labels(runs, with_seed=True), runs, strict=True)
    return [
        (label, run.describe_outcome()) for label, run in labeled if run.outcome.kind != "finished"
    ]


def mean_and_std(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Return the mean and sample standard deviation of the finite values, or None if undefined."""
    finite = [value for value in values if math.isfinite(value)]
    mean = statistics.fmean(finite) if finite else None
    std = statistics.stdev(finite) if len(finite) > 1 else None
    return mean, std
