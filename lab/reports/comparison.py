"""Reading stored runs, and setting them side by side: seeds pooled, named by what differs."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from dataclasses import replace as replace_in
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common.errors import FedloomError, InputError
from ...common.files import replace
from ...common.settings import DATASET_NAMES, Experiment, StrategySettings, implied
from ...common.settings.combinations import has_effect
from ...common.tables.schema import Schema
from ...server.evaluation.scores import describe_scores, names_in, score
from ...server.monitoring.dashboard.figures import figures_in, has_value, is_by_class
from ...server.monitoring.dashboard.together import sites_in
from ...server.state import Row
from ...server.storage.checkpoint import has_run, load_checkpoint
from .effective import OF_IMAGES, SPLIT, effective_settings, has_own_sites
from .ending import Ending, ending_of
from .log import attendance, never_counted, read_events, schema_warnings, warnings_in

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
    warnings: dict[str, str] = field(default_factory=dict)  # about its scores, by symptom
    never_counted: dict[str, str] = field(default_factory=dict)  # each such site's cause
    of_images: bool = True  # whether fedloom has read its data as images
    schema: Schema | None = None
    schema_warnings: Sequence[str] = ()
    sites: Sequence[Row] | None = None  # the rows of sites.csv, once the sites have been asked
    statement: Sequence[tuple[str, list[str]]] = ()  # of its privacy

    @property
    def settings(self) -> dict[str, Any]:
        """Those that had an effect. What the run has stored rules out more than settings can."""
        unused = set() if self.of_images else set(OF_IMAGES)
        if self.schema and not self.schema.classes:  # Without classes, shards are IID.
            unused |= set(SPLIT) - {"min_samples"}
        return {n: v for n, v in effective_settings(self.experiment).items() if n not in unused}

    @cached_property
    def site_names(self) -> list[str]:
        """By shard, if the data came as sites. A name that the run does not know is empty."""
        if not has_own_sites(self.experiment):
            return []
        shards = self.experiment.data.clients
        if self.sites and len(self.sites) == shards:
            return [row["site"] for row in self.sites]
        who = attendance(read_events(self.folder), self.ending.round)
        return [who.name_of(shard) for shard in range(shards)]

    @property
    def outcome(self) -> str:
        return self.ending.describe(self.experiment.schedule.rounds)

    @property
    def last_word(self) -> str:
        """Its last scores, for a run that has no final ones."""
        for row in reversed(self.rows):
            values = {name: row[name] for name in row if name.startswith(("test_", "holdout_"))}
            if scores := describe_scores({n: v for n, v in values.items() if has_value(row, n)}):
                return f"Last scored in round {row['round']}: {', '.join(scores)}."
        return ""

    @property
    def doubts(self) -> list[str]:
        """What makes its scores less than they seem."""
        sources = {columns[0].partition("_")[0] for columns in self.figures.values()}
        is_scored = sources - {"train"} or any(map(names_in, self.rows)) or not self.rows
        unscored = {} if is_scored else {"unscored": "Nobody has scored the model for the server."}
        return list((unscored | self.warnings).values())

    @cached_property
    def figures(self) -> dict[str, list[str]]:
        return figures_in(self.rows)

    @property
    def class_columns(self) -> list[str]:
        first = self.rows[0] if self.rows and is_by_class(self.rows[0]) else {}
        return [name for name in first if name.startswith(CLASS_SCORE)]

    @property
    def classes(self) -> list[str]:
        scored = (name.removeprefix(CLASS_SCORE) for name in self.class_columns)
        return list(dict.fromkeys([*self.counts, *scored]))

    def series(self, column: str) -> dict[int, float]:
        return {row["round"]: row[column] for row in self.rows if has_value(row, column)}

    def column(self, name: str) -> str:
        """The column that speaks for a score: the test set's, or else the holdouts'."""
        has_test = self.series(f"test_{name}") and not self.experiment.is_personal
        return f"test_{name}" if has_test else f"holdout_{name}"

    def last(self, name: str) -> float:
        return self.final(self.column(name))

    def final(self, column: str) -> float:
        """NaN if it had no value when it was last measured: an earlier one is no result."""
        row = next((row for row in reversed(self.rows) if column in row), {})
        return row[column] if has_value(row, column) else math.nan

    def alone(self, name: str) -> float:
        """This score of the models that the sites have trained alone, over all their holdouts."""
        pairs = [(s["holdout_samples"], s.get(f"{name}_alone")) for s in self.sites or ()]
        total = sum(n for n, value in pairs if value is not None)
        return math.fsum(n * value for n, value in pairs if value) / total if total else math.nan

    @property
    def upload_bytes(self) -> float:
        """What the server received for each update that counted."""
        updates, sent = (sum(self.series(name).values()) for name in ("participants", "bytes_up"))
        return sent / updates if sent and updates else math.nan

    def rounds_to(self, target: float) -> int | None:
        return next((r["round"] for r in self.rows if (score(r, "accuracy") or 0) >= target), None)


def on_equal_terms(runs: Sequence[StoredRun]) -> Sequence[StoredRun]:
    """A personal model is scored only on its client's holdout, which is easier than a test set.
    So beside one, no run goes by its test set."""
    if len(runs) == 1 or not any(run.experiment.is_personal for run in runs):
        return runs

    def held_out(row: Row) -> Row:
        return {name: value for name, value in row.items() if not name.startswith("test_")}

    return [replace_in(run, rows=tuple(map(held_out, run.rows))) for run in runs]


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
    return StoredRun(
        folder,
        experiment,
        ending,
        checkpoint.metrics,
        layers,
        checkpoint.counts,
        warnings_in(read_events(folder)),
        never_counted(read_events(folder), experiment.data.clients, ending.round),
        of_images=experiment.data.dataset in DATASET_NAMES or bool(checkpoint.classes),
        schema=Schema.parse(text) if (text := checkpoint.notes.get("schema")) else None,
        schema_warnings=schema_warnings(read_events(folder)),
        sites=sites_in(checkpoint),
        statement=checkpoint.notes.get("statement", ()),
    )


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

    # Comparing changes no score, so it names only runs that nothing else tells apart.
    if len({json.dumps(flat | {"compare_alone": False}) for flat in flats.values()}) == len(flats):
        keys.pop("compare_alone", None)

    if all(flat["min_clients"] == implied(flat)["min_clients"] for flat in flats.values()):
        keys.pop("min_clients", None)  # It only follows from the settings that do.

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
        unset = [
            f"no {k}" for k in ("buffer",) if k in varied[flat["centralised"]] and k not in flat
        ]
        parts = ["centralised"] * flat["centralised"] + [_setting(k, flat[k]) for k in shown]
        return ", ".join(parts + unset or ["federated"])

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
    if key in ("strategy", "partition", "model", "dataset", "activation", "aggregator"):
        return str(value)
    return f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"


def names_of(runs: Sequence[StoredRun], *, with_seed: bool = False) -> list[str]:
    """By settings, or else by folder. Runs with equal settings and seed may differ in their code,
    which is not stored, so they are not pooled."""
    if len(runs) == 1:
        return [runs[0].folder.resolve().name]
    experiments = [run.experiment for run in runs]
    names, times = labels(experiments, with_seed=with_seed), Counter(experiments)
    return [names[r.experiment] if times[r.experiment] == 1 else str(r.folder) for r in runs]


def by_label(runs: Sequence[StoredRun]) -> dict[str, list[StoredRun]]:
    groups: dict[str, list[StoredRun]] = {}
    for name, run in zip(names_of(runs), runs, strict=True):
        groups.setdefault(name, []).append(run)
    return groups


def early_endings(runs: Sequence[StoredRun]) -> list[tuple[str, str]]:
    """Each run that has fewer rounds than were planned: its name, and what happened."""
    named = zip(names_of(runs, with_seed=True), runs, strict=True)
    return [(name, run.outcome) for name, run in named if run.ending.kind != "finished"]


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
