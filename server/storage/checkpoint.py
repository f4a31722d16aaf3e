"""The checkpoint's format: all that resuming needs, with little that a round must write again.

    checkpoint.safetensors      `weights/NAME` for the moving tensors, `strategy/NAME`, any
                                `earlier/ROUND/NAME`, and `run`, which is UTF-8 JSON. Its metadata
                                has the format and a checksum
    history.jsonl               every row but the last, which may still change and is in `run`
    frozen-SHA256.safetensors   the frozen parameters, if there are any

`run` names the other two by their checksums. The first two have a spare, so damage to one file
costs no round. A damaged file is reported and left as it is: the disk may be failing.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch

from ...common.errors import InputError
from ...common.updates.frozen import Frozen
from ...common.updates.weights import Weights, checksum
from ..state import Counted, GlobalState, Row
from .history import HISTORIES, read_history
from .migration import from_format_1

FORMAT = 2
CHECKPOINT, SPARE = "checkpoint.safetensors", "checkpoint.spare.safetensors"
MODEL = "model.safetensors"

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """A run after its last complete round."""

    run: str  # an id, which stays the same across restarts
    settings: dict[str, Any]
    partition_hash: str
    state: GlobalState
    metrics: tuple[Row, ...] = ()
    leases: dict[str, int] = field(default_factory=dict)  # the hash of each secret, and its shard
    counts: dict[str, list[int]] = field(default_factory=dict)  # by class, then by shard
    classes: list[str] = field(default_factory=list)  # of images, in the order of their labels
    notes: dict[str, Any] = field(default_factory=dict)  # the journal's
    frozen: Frozen = field(default_factory=Frozen)
    # The tensors for which one hash stands in `model_sha256`: those that were frozen when the run
    # began, and none if it began in format 1.
    hashed_apart: list[str] = field(default_factory=list)

    @property
    def sites(self) -> list[Row]:
        """The rows of sites.csv, unless the run has gone on since they were made."""
        compared = self.notes.get("compared", {})
        return list(compared["rows"]) if compared.get("round") == self.state.round else []

    def checksum(self, weights: Weights) -> str:
        """The `model_sha256` of a model that has this run's frozen parameters."""
        if self.frozen.names == set(self.hashed_apart):
            return self.frozen.checksum(weights)
        return Frozen.of(weights, self.hashed_apart).checksum(weights)

    def encode(self, history: dict[str, Any]) -> bytes:
        """`history` says how much of the history's file is valid."""
        state, frozen = self.state, self.frozen
        record = vars(self) | {
            "state": {"round": state.round, "counted": state.counted, "schedule": state.schedule},
            "metrics": self.metrics[-1:],
            "history": history,
            "frozen": {"names": sorted(frozen.names), "sha256": frozen.sha256},
        }
        counts = _as_json(tuple((name, tuple(row)) for name, row in self.counts.items()))
        del record["counts"]
        text = f'{{"counts": {counts}, {json.dumps(record)[1:]}'
        tensors = {
            "run": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8),
            **{f"weights/{n}": t for n, t in state.weights.items() if n not in frozen.names},
            **{f"strategy/{name}": tensor for name, tensor in state.strategy.items()},
            # Copies, since safetensors refuses two names for the same memory.
            **{
                f"earlier/{number}/{name}": tensor.clone()
                for number, weights in state.earlier.items()
                for name, tensor in weights.items()
            },
        }
        return safetensors.torch.save(tensors, {"format": str(FORMAT), "sha256": checksum(tensors)})


@lru_cache(maxsize=1)
def _as_json(counts: tuple[tuple[str, tuple[int, ...]], ...]) -> str:
    """They hardly ever change, and with many shards are most of the work."""
    return json.dumps(dict(counts))


def frozen_file(frozen: Frozen) -> str:
    return f"frozen-{frozen.sha256[:16]}.safetensors"


def has_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINT, SPARE))


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """Of any format. Nothing is written: an older one is replaced when the run next saves."""
    if not has_run(folder):
        return None
    record, tensors = _first_of(folder, (CHECKPOINT, SPARE), _read_main, _at_round)

    def below(prefix: str) -> Weights:
        return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

    weights, rows = below("weights/"), record["metrics"]
    if (history := record.pop("history"))["size"]:
        rows = _first_of(folder, HISTORIES, partial(read_history, **history)) + rows
    frozen = Frozen(frozenset(record["frozen"]["names"]), record["frozen"]["sha256"])
    if frozen.names:  # The model's file holds them too, and so serves as their spare.
        weights |= _first_of(folder, (frozen_file(frozen), MODEL), partial(_read_frozen, frozen))
    counted = {int(shard): Counted(*last) for shard, last in record["state"]["counted"].items()}
    earlier = {int(n): below(f"earlier/{n}/") for n in {n.split("/")[0] for n in below("earlier/")}}
    number, schedule = record["state"]["round"], record["state"].get("schedule", {})
    state = GlobalState(number, weights, below("strategy/"), counted, schedule, earlier)
    record.update(state=state, metrics=tuple(rows), frozen=frozen)
    return Checkpoint(**record)


def _first_of(
    folder: Path,
    names: Sequence[str],
    read: Callable[[Path], T],
    describe: Callable[[T], str] = lambda _: "",
) -> T:
    """Read a file, or its spare if it is gone. `read` raises ValueError for a damaged one."""
    if not (found := [folder / name for name in names if (folder / name).exists()]):
        raise InputError(
            f"{folder / names[0]} is missing, and it is part of the checkpoint. Restore it from a "
            "backup, or choose another --out."
        )
    try:
        return read(found[0])
    except (ValueError, OSError) as error:
        try:
            about = describe(read(found[1]))
            cure = f"Delete it and run the same command: {names[1]} is intact{about}."
        except (ValueError, OSError, IndexError):
            cure = "There is no intact spare. Restore it from a backup, or choose another --out."
        raise InputError(f"The checkpoint's file {found[0]} is damaged: {error}. {cure}") from error


def _read_main(path: Path) -> tuple[dict[str, Any], Weights]:
    metadata, tensors = _read_tensors(path)
    if (version := int(metadata.get("format", 0))) > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this fedloom reads up to {FORMAT}. Upgrade fedloom."
        )
    if metadata.get("sha256") != checksum(tensors):
        raise ValueError("its checksum is wrong")
    record = json.loads(tensors["run"].numpy().tobytes())
    if version != (2 if "history" in record else 1):  # The checksum does not cover the number.
        raise ValueError("its format is wrong")
    return from_format_1(record) if version == 1 else record, tensors


def _at_round(content: tuple[dict[str, Any], Weights]) -> str:
    return f", at round {content[0]['state']['round']}"


def _read_frozen(frozen: Frozen, path: Path) -> Weights:
    tensors = {name: t for name, t in _read_tensors(path)[1].items() if name in frozen.names}
    if checksum(tensors) != frozen.sha256:
        raise ValueError("its checksum is wrong")
    return tensors


def _read_tensors(path: Path) -> tuple[dict[str, str], Weights]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            # Copies, since a file that is mapped cannot be replaced on Windows.
            return metadata, {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError("it is cut short or garbled") from error
