"""Reading stored runs, and setting them side by side: seeds pooled, named by what differs."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...common.errors import FedloomError, InputError
from ...common.files import replace
from ...common.settings import Experiment, StrategySettings
from ...common.settings.combinations import has_effect
from ...server.evaluation.scores import score
from ...server.state import Row
from ...server.storage.checkpoint import has_run, load_checkpoint
from .effective import effective_settings
from .ending import Ending, ending_of
from .log import read_events

FAILURE = "failure.json"  # in the folder of a sweep's run that failed before its first checkpoint
CLASS_SCORE = "test_accuracy_"  # and then the class's name, as a column


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    experiment: Experiment
    ending: Ending
    rows: tuple[Row, ...] = ()
    # The mean and variance of each layer's weights.
    layers: dict[str, tuple[float, float]] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)  # by class, then by shard

    @property
    def outcome(self) -> str:
        return self.ending.describe(self.experiment.schedule.rounds)

    @property
    def classes(self) -> list[str]:
        columns = [name for row in self.rows[:1] for name in row if name.startswith(CLASS_SCORE)]
        return list(dict.fromkeys([*self.counts, *(n.removeprefix(CLASS_SCORE) for n in columns)]))

    def series(self, column: str) -> dict[int, float]:
        return {row["round"]: row[column] for row in self.rows if column in row}

    def column(self, name: str) -> str:
        """The column that speaks for a score: the test set's, or else the holdouts'."""
        return f"test_{name}" if self.series("test_loss") else f"holdout_{name}"

    def last(self, name: str) -> float:
        return next(reversed(self.series(self.column(name)).values()), math.nan)

    @property
    def upload_bytes(self) -> float:
        """What the server received for each update that counted."""
        updates, sent = (sum(self.series(name).values()) for name in ("participants", "bytes_up"))
        return sent / updates if sent and updates else math.nan

    def rounds_to(self, target: float) -> int | None:
        return next((r["round"] for r in self.rows if (score(r, "accuracy") or 0) >= target), None)


def find_runs(paths: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        files = [*path.glob("checkpoint.*")] or sorted(path.glob("*/checkpoint.*"))
        if not files:
            raise InputError(f"{path} holds no run: there is no checkpoint in it or just below it.")
        found |= {file.parent.resolve(): file.parent for file in files}
    return list(found.values())


def read_run(folder: Path) -> StoredRun:
    """From the checkpoint, which no spreadsheet has saved in its own way."""
    if not (checkpoint := load_checkpoint(folder)):
        raise InputError(f"{folder} holds no run: there is no checkpoint in it.")
    layers = {
        name.removesuffix(".weight"): (tensor.double().mean().item(), tensor.double().var().item())
        for name, tensor in checkpoint.state.weights.items()
        if name.endswith("weight") and tensor.ndim > 1 and tensor.numel() > 1
    }
    experiment = Experiment.pick(checkpoint.settings)
    ending = ending_of(experiment, checkpoint.metrics, read_events(folder))
    return StoredRun(folder, experiment, ending, checkpoint.metrics, layers, checkpoint.counts)


def read_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """The runs in or just below `paths`, with those that failed before they had a checkpoint."""
    runs: dict[Path, StoredRun] = {}
    for path in paths:
        notes = [*path.glob(FAILURE)] or sorted(path.glob(f"*/{FAILURE}"))
        notes = [note for note in notes if not has_run(note.parent)]
        if not notes or any(path.glob("*/checkpoint.*")):
            runs |= {folder.resolve(): read_run(folder) for folder in find_runs([path])}
        runs |= {note.parent.resolve(): _read_failure(note) for note in notes}
    return list(runs.values())


def note_failure(folder: Path, experiment: Experiment, error: str) -> None:
    """Without a checkpoint, nothing else would tell a later report that this run was tried."""
    with suppress(OSError):  # The failure itself may be that the folder cannot be written.
        if not has_run(folder):
            folder.mkdir(parents=True, exist_ok=True)
            note = {"settings": experiment.flat(), "error": error}
            replace(folder / FAILURE, json.dumps(note).encode())


def _read_failure(path: Path) -> StoredRun:
    try:
        note = json.loads(path.read_bytes())
        ending = Ending("failed", 0, str(note["error"]))
        return StoredRun(path.parent, Experiment.pick(note["settings"]), ending)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Delete it, or run the sweep again.") from error


def labels(experiments: Sequence[Experiment], *, with_seed: bool = False) -> dict[Experiment, str]:
    """Name each by the settings that differ. A baseline shows only what sets it apart."""
    flats = {experiment: experiment.flat() for experiment in experiments}
    keys = dict.fromkeys(key for flat in flats.values() for key in flat)

    def values(key: str, centralised: bool) -> set[Any]:
        return {flat.get(key) for flat in flats.values() if flat["centralised"] == centralised}

    def differs(key: str, centralised: bool) -> bool:
        own, other = values(key, centralised), values(key, not centralised)
        if key in ("seed", "centralised") or (centralised and key in StrategySettings.model_fields):
            return False
        return len(own) > 1 or bool(other and not own & other)

    varied = {side: [key for key in keys if differs(key, side)] for side in (False, True)}

    def name(experiment: Experiment, used: Container[str]) -> str:
        flat = flats[experiment]
        shown = [k for k in varied[flat["centralised"]] if k in used and has_effect(k, flat)]
        parts = ["centralised"] * flat["centralised"] + [_setting(k, flat[k]) for k in shown]
        return ", ".join(parts or ["federated"])

    short = {experiment: name(experiment, effective_settings(experiment)) for experiment in flats}
    full = {experiment: name(experiment, flat) for experiment, flat in flats.items()}
    # Runs that differ only in an unused setting are copies, and must not be pooled as seeds.
    meanings = Counter(label for label, _ in {(short[each], full[each]) for each in flats})
    return {
        each: (short if meanings[short[each]] == 1 else full)[each]
        + f", seed {each.schedule.seed}" * with_seed
        for each in flats
    }


def _setting(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return key if value else f"no {key}"
    if key in ("strategy", "partition", "model", "dataset", "activation"):
        return str(value)
    return f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"


def by_label(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    names = labels([run.experiment for run in runs])
    groups: dict[str, list[StoredRun]] = {name: [] for name in names.values()}
    for run in runs:
        groups[names[run.experiment]].append(run)
    return groups


def early_endings(runs: Sequence[StoredRun]) -> list[tuple[str, str]]:
    """Each run that has fewer rounds than were planned: its name, and what happened."""
    names = labels([run.experiment for run in runs], with_seed=True)
    return [(names[run.experiment], run.outcome) for run in runs if run.ending.kind != "finished"]


def mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation, which one value does not have."""
    values = [value for value in values if math.isfinite(value)]
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        where = error.filename2 or error.filename or folder
        raise FedloomError(f"Cannot write {where}: {error.strerror}.") from error
