"""Reading stored runs, and setting them side by side: seeds pooled, named by what differs."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.errors import FedloomError, InputError
from ...common.files import replace
from ...common.settings import Experiment, StrategySettings
from ...common.settings.combinations import has_effect
from ...server.evaluation.scores import best_row, score
from ...server.state import Row
from ...server.storage.checkpoint import load_checkpoint
from ...server.storage.tables import csv_bytes


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    experiment: Experiment
    rows: tuple[Row, ...]
    layers: dict[str, tuple[float, float]]  # the mean and variance of each layer's weights
    counts: dict[str, list[int]]  # by class, then by shard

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
    return StoredRun(folder, experiment, checkpoint.metrics, layers, checkpoint.counts)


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
    names = {}
    for experiment, flat in flats.items():
        parts = ["centralised"] * flat["centralised"]
        shown = [k for k in varied[flat["centralised"]] if k in flat and has_effect(k, flat)]
        parts += [_setting(key, flat[key]) for key in shown]
        seed = [f"seed {flat['seed']}"] * with_seed
        names[experiment] = ", ".join((parts or ["federated"]) + seed)
    return names


def _setting(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return key if value else f"no {key}"
    if key in ("strategy", "partition", "model", "dataset", "activation"):
        return str(value)
    return f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"


def by_label(
    runs: Sequence[StoredRun], failed: Sequence[Experiment] = ()
) -> dict[str, list[StoredRun]]:
    names = labels([*(run.experiment for run in runs), *failed])
    groups: dict[str, list[StoredRun]] = {name: [] for name in names.values()}
    for run in runs:
        groups[names[run.experiment]].append(run)
    return groups


def default_target(runs: Sequence[StoredRun]) -> float:
    finals = [final for run in runs if math.isfinite(final := run.last("accuracy"))]
    return math.floor(90 * statistics.median(finals or [1])) / 100


def mean_and_spread(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation, which one value does not have."""
    values = [value for value in values if math.isfinite(value)]
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def summarise(runs: Sequence[StoredRun], failed: Sequence[Experiment], target: float) -> list[Row]:
    names = labels([*(run.experiment for run in runs), *failed])
    rows = []
    for label, group in by_label(runs, failed).items():
        row: Row = {"settings": label, "runs": len(group)}
        row["failed"] = sum(names[experiment] == label for experiment in failed)
        reached = [n for run in group if (n := run.rounds_to(target)) is not None]
        for name, values in {
            "accuracy": [run.last("accuracy") for run in group],
            "best_accuracy": [
                best_row(run.rows).get(run.column("accuracy"), math.nan) for run in group
            ],
            "loss": [run.last("loss") for run in group],
            "rounds_to_target": reached,
            "epsilon": [run.rows[-1].get("epsilon", math.nan) for run in group],
            "upload_bytes": [run.upload_bytes for run in group],
        }.items():
            row[f"{name}_mean"], row[f"{name}_std"] = mean_and_spread(values)
        rows.append(row | {"target": target, "reached_target": len(reached)})
    return rows


def readable(summary: Sequence[Row]) -> list[list[str]]:
    """The summary as people read it, with its header."""

    def figure(row: Row, name: str, scale: int, digits: int) -> str:
        values = row[f"{name}_mean"], row[f"{name}_std"]
        return " ± ".join(f"{v * scale:.{digits}f}" for v in values if v is not None) or "-"

    target = f"rounds to {summary[0]['target'] * 100:g}%"
    table = [["settings", "runs", "accuracy, %", "best, %", "loss", target]]
    for row in summary:
        runs = f"{row['runs']}" + (f", {row['failed']} failed" if row["failed"] else "")
        rounds = figure(row, "rounds_to_target", 1, 1)
        if 0 < row["reached_target"] < row["runs"]:
            rounds += f" ({row['reached_target']} of {row['runs']})"
        scores = [figure(row, name, 100, 1) for name in ("accuracy", "best_accuracy")]
        table.append([row["settings"], runs, *scores, figure(row, "loss", 1, 3), rounds])
    for name, title, scale in ("epsilon", "epsilon", 1), ("upload_bytes", "upload, kB", 1e-3):
        means = [row[f"{name}_mean"] for row in summary]
        known = [mean for mean in means if mean is not None]
        if known and (name == "epsilon" or max(known) > 1.5 * min(known)):
            cells = ["-" if mean is None else f"{mean * scale:,.2f}" for mean in means]
            table = [[*line, cell] for line, cell in zip(table, [title, *cells], strict=True)]
    return table


def write_summary(
    folders: Sequence[Path], failed: Sequence[Experiment], out: Path, target: float | None = None
) -> list[list[str]]:
    runs = [read_run(folder) for folder in folders]
    summary = summarise(runs, failed, target or default_target(runs))
    with writing_to(out):
        replace(out / "summary.csv", csv_bytes(list(summary[0]), ([*r.values()] for r in summary)))
    return readable(summary)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        where = error.filename2 or error.filename or folder
        raise FedloomError(f"Cannot write {where}: {error.strerror}.") from error
