"""The checkpoint: everything that is needed to resume a run, and its format on disk.

A checkpoint is split over three files, so that a round has little to write again:

    checkpoint.safetensors      `weights/NAME` for the non-frozen tensors, `strategy/NAME`, any
                                `earlier/ROUND/NAME`, and `run`, which is UTF-8 JSON. The file's
                                metadata has the format number and a checksum
    history.jsonl               every row of metrics but the last, which may still change and is
                                stored in `run`
    frozen-SHA256.safetensors   the frozen tensors, if there are any

`run` holds the checksums of the other two files. The first two files each have a spare copy, so
damage to one file costs no round. A damaged file is reported and not repaired, because the disk may
be failing.

To change the format, raise `FORMAT` and add a step to `migration.py`.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from ...common import files
from ...common.errors import InputError
from ...common.job import GlobalState, LastAcceptedUpdate, Row
from ...common.threshold import latest_threshold
from ...common.updates.weights import FrozenTensors, Weights, checksum, select_by_prefix
from . import migration

FORMAT = 2
CHECKPOINT = "checkpoint.safetensors"
SPARE_CHECKPOINT = "checkpoint.spare.safetensors"
HISTORY = "history.jsonl"
SPARE_HISTORY = "history.spare.jsonl"
STAGES_LEFT_NOTE = "stages_left"  # Set until the stages besides training are done.
MODEL = "model.safetensors"

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """The state of a run after its last complete round.

    The names of the fields are the keys of the stored JSON, so renaming one changes the format.
    Until the sites of a run on private tables have agreed on a schema, there are no weights.
    """

    run: str  # the run's ID, which stays the same across restarts
    settings: dict[str, Any]
    partition_hash: str
    state: GlobalState
    metrics: tuple[Row, ...] = ()  # one row for each round, from round 0
    leases: dict[str, int] = field(default_factory=dict)  # from a lease's hash to its shard
    counts: dict[str, list[int]] = field(default_factory=dict)  # samples by class, then by shard
    classes: list[str] = field(default_factory=list)  # of images, in the order of their labels
    notes: dict[str, Any] = field(default_factory=dict)  # see `WriteAheadNotes`
    frozen: FrozenTensors = field(default_factory=FrozenTensors)
    # The tensors that enter `model_sha256` as a single precomputed hash: those that were frozen
    # when the run began, or none if it began in format 1.
    hashed_apart: list[str] = field(default_factory=list)

    @property
    def sites(self) -> list[Row]:
        """Return each site's scores with the global model and with a model of its own.

        The list is empty if more rounds have run since the sites were compared.
        """
        comparison = self.notes.get("compared", {})
        return list(comparison["rows"]) if comparison.get("round") == self.state.round else []

    @property
    def threshold(self) -> float | None:
        """Return the probability threshold chosen for predicting a rare class, if there is one."""
        return latest_threshold(self.metrics) if "schema" in self.notes else None

    @property
    def unseen_sites(self) -> list[Row]:
        """Return each site's leave-one-site-out scores, or [] if more rounds have run since."""
        unseen = self.notes.get("unseen", {})
        return list(unseen["rows"]) if unseen.get("round") == self.state.round else []

    @property
    def tables(self) -> dict[str, list[Row]]:
        """Return the rows of the run's result tables, such as coefficients.csv, by file name."""
        return {name: rows for name, rows in self.notes.items() if name.endswith(".csv")}

    def checksum(self, weights: Weights) -> str:
        """Return the SHA-256 checksum of a model's weights, including its frozen tensors."""
        if self.frozen.names == set(self.hashed_apart):
            return self.frozen.checksum(weights)
        return FrozenTensors.of(weights, self.hashed_apart).checksum(weights)


class WriteAheadNotes:
    """Notes that are saved in the checkpoint before the action that they describe is taken.

    A round that is lost in a crash is simply run again, but whatever it revealed stays revealed.
    So privacy spending, for example, is written ahead with `write`. A change that is made directly
    to `notes` is saved with the next checkpoint.
    """

    def __init__(self, notes: Mapping[str, Any], save: Callable[[], Awaitable[None]]) -> None:
        self.notes = dict(notes)
        self._save = save

    async def write(self, **notes: Any) -> None:
        """Add or replace notes in the checkpoint, such as privacy spending, and save them."""
        self.notes = self.notes | notes
        await self._save()


class MetricsHistoryWriter:
    """Appends each past round's metrics as a line to history.jsonl and to its backup copy.

    A crash may leave a line beyond the size that the checkpoint records. Such a line is never read.
    """

    def __init__(self, folder: Path, mode: int = 0o666) -> None:
        self._folder = folder
        self._mode = mode  # the permissions of a new file
        self._lines: list[bytes] = []
        self._digest = hashlib.sha256()
        self._size = 0
        self._written_sizes: dict[str, int] = {}  # by file name, as this process left them

    def write(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Append new rounds' metrics to history.jsonl, and return its `size` and `sha256`."""
        new_lines = [json.dumps(row).encode() + b"\n" for row in rows[len(self._lines) :]]
        appended = b"".join(new_lines)
        old_size = self._size
        self._lines += new_lines
        self._digest.update(appended)
        self._size += len(appended)
        for name in HISTORY, SPARE_HISTORY:
            path = self._folder / name
            size_on_disk = path.stat().st_size if path.exists() else None
            if not (size_on_disk == self._written_sizes.get(name) == old_size):
                files.write_atomically(path, b"".join(self._lines), self._mode)
            elif appended:
                files.append_durably(path, appended)
            self._written_sizes[name] = self._size
        return {"size": self._size, "sha256": self._digest.hexdigest()}


def encode_checkpoint(checkpoint: Checkpoint, history: dict[str, Any]) -> bytes:
    """Return the content of checkpoint.safetensors, which refers to the saved metrics history."""
    state = checkpoint.state
    frozen = checkpoint.frozen
    fields = vars(checkpoint) | {
        "state": {"round": state.round, "counted": state.counted, "schedule": state.schedule},
        "metrics": checkpoint.metrics[-1:],
        "history": history,
        "frozen": {"names": sorted(frozen.names), "sha256": frozen.sha256},
    }
    # The counts are encoded separately, so that their JSON can be cached, and then spliced in.
    del fields["counts"]
    counts = _encode_counts(tuple((name, tuple(row)) for name, row in checkpoint.counts.items()))
    text = f'{{"counts": {counts}, {json.dumps(fields)[1:]}'

    tensors = {"run": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    for name, tensor in state.weights.items():
        if name not in frozen.names:
            tensors[f"weights/{name}"] = tensor
    for name, tensor in state.strategy.items():
        tensors[f"strategy/{name}"] = tensor
    for round_number, weights in state.earlier.items():
        for name, tensor in weights.items():
            # Copy the tensor, because safetensors refuses two names for the same memory.
            tensors[f"earlier/{round_number}/{name}"] = tensor.clone()
    return safetensors.torch.save(tensors, {"format": str(FORMAT), "sha256": checksum(tensors)})


@lru_cache(maxsize=1)
def _encode_counts(counts: tuple[tuple[str, tuple[int, ...]], ...]) -> str:
    """Encode the sample counts as JSON. They rarely change, and with many shards are slow."""
    return json.dumps(dict(counts))


def frozen_file_name(frozen: FrozenTensors) -> str:
    """Return the name of the file that holds the given frozen tensors."""
    return f"frozen-{frozen.sha256[:16]}.safetensors"


def has_run(folder: Path) -> bool:
    """Return whether a folder holds a checkpoint, without reading the checkpoint."""
    return (folder / CHECKPOINT).exists() or (folder / SPARE_CHECKPOINT).exists()


def peek_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the run in a folder, or {} if it has none that has begun.

    No weights are read, so this is quick, and starts no thread before a fork. Nor is the checksum
    verified: `load_checkpoint` reports any damage.
    """
    for name in CHECKPOINT, SPARE_CHECKPOINT:
        with (
            suppress(OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError),
            safetensors.safe_open(folder / name, "np") as file,
        ):
            fields = json.loads(file.get_tensor("run").tobytes())
            has_begun = fields["metrics"] or "schema" in fields.get("notes", {})
            return migration.upgrade_settings(fields["settings"]) if has_begun else {}
    return {}


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """Read the checkpoint in a run folder, or return None if the folder has none.

    A checkpoint of an older format is converted in memory only. Its files are replaced when the run
    next saves. Raises InputError if a file is missing or damaged, or of a newer format.
    """
    if not has_run(folder):
        return None
    fields, tensors = _read_with_spare(
        folder,
        CHECKPOINT,
        SPARE_CHECKPOINT,
        _read_main_file,
        describe=lambda content: f", at round {content[0]['state']['round']}",
    )

    rows = fields["metrics"]
    history = fields.pop("history")
    if history["size"]:
        read_history = partial(_read_history, **history)
        rows = _read_with_spare(folder, HISTORY, SPARE_HISTORY, read_history) + rows

    weights = select_by_prefix(tensors, "weights/")
    frozen = FrozenTensors(frozenset(fields["frozen"]["names"]), fields["frozen"]["sha256"])
    if frozen.names:  # model.safetensors is their spare. A language model's base is stored once.
        spare = None if fields["settings"].get("chat") else MODEL
        read_frozen = partial(_read_frozen, frozen)
        weights |= _read_with_spare(folder, frozen_file_name(frozen), spare, read_frozen)

    earlier_rounds = {name.split("/")[0] for name in select_by_prefix(tensors, "earlier/")}
    state = GlobalState(
        round=fields["state"]["round"],
        weights=weights,
        strategy=select_by_prefix(tensors, "strategy/"),
        counted={
            int(shard): LastAcceptedUpdate(*last)
            for shard, last in fields["state"]["counted"].items()
        },
        schedule=fields["state"].get("schedule", {}),
        earlier={int(n): select_by_prefix(tensors, f"earlier/{n}/") for n in earlier_rounds},
    )
    fields.update(state=state, metrics=tuple(rows), frozen=frozen)
    return Checkpoint(**fields)


def _read_with_spare(
    folder: Path,
    name: str,
    spare_name: str | None,
    read: Callable[[Path], T],
    describe: Callable[[T], str] = lambda _: "",
) -> T:
    """Read one file of a checkpoint, or its backup (spare) copy if the file is missing.

    `read` raises ValueError for a damaged file. The InputError that follows says whether the spare
    is intact, and adds what `describe` returns for the spare's content.
    """
    existing = [folder / each for each in (name, spare_name) if each and (folder / each).exists()]
    if not existing:
        raise InputError(
            f"{folder / name} is missing, and it is part of the checkpoint. Restore it from a "
            "backup, or choose another --out."
        )
    try:
        return read(existing[0])
    except (ValueError, OSError) as error:
        try:
            detail = describe(read(existing[1]))
            advice = f"Delete it and run the same command: {spare_name} is intact{detail}."
        except (ValueError, OSError, IndexError):
            advice = "There is no intact spare. Restore it from a backup, or choose another --out."
        raise InputError(
            f"The checkpoint's file {existing[0]} is damaged: {error}. {advice}"
        ) from error


def _read_main_file(path: Path) -> tuple[dict[str, Any], Weights]:
    """Return the JSON fields of checkpoint.safetensors in the current format, and its tensors."""
    metadata, tensors = _read_tensors(path)
    version = int(metadata.get("format", 0))
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this fedloom reads up to {FORMAT}. Upgrade fedloom."
        )
    if metadata.get("sha256") != checksum(tensors):
        raise ValueError("its checksum is wrong")
    fields = json.loads(tensors["run"].numpy().tobytes())
    return migration.upgrade_fields(fields, version), tensors


def _read_history(path: Path, size: int, sha256: str) -> list[Row]:
    """Return the metrics in the first `size` bytes of history.jsonl, after checking their hash."""
    with path.open("rb") as file:
        content = file.read(size)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError("its checksum is wrong")
    return [json.loads(line) for line in content.splitlines()]


def _read_frozen(frozen: FrozenTensors, path: Path) -> Weights:
    """Return the frozen tensors in a safetensors file, after checking their hash."""
    _, tensors = _read_tensors(path)
    tensors = {name: tensor for name, tensor in tensors.items() if name in frozen.names}
    if checksum(tensors) != frozen.sha256:
        raise ValueError("its checksum is wrong")
    return tensors


def _read_tensors(path: Path) -> tuple[dict[str, str], Weights]:
    """Return the metadata and the tensors of a safetensors file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            # Copy the tensors, because Windows cannot replace a file that is mapped into memory.
            return file.metadata() or {}, {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError("it is cut short or garbled") from error
