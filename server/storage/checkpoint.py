"""The checkpoint's format: one safetensors file with all that resuming needs.

Its tensors are `weights/NAME`, `strategy/NAME` and `run`, which is UTF-8 JSON. Its metadata holds
the format's version and a checksum of all the tensors.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ...common.errors import InputError
from ...common.updates.weights import Weights, checksum
from ..evaluation.scores import Row
from ..round import GlobalState

FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    run: str  # an id, which stays the same across restarts
    settings: dict[str, Any]
    partition_hash: str
    state: GlobalState
    metrics: tuple[Row, ...]
    leases: dict[str, int]  # the hash of each lease's secret, and its shard
    counts: dict[str, list[int]] = field(default_factory=dict)  # by class, then by shard
    classes: list[str] = field(default_factory=list)  # of images, in the order of their labels
    notes: dict[str, Any] = field(default_factory=dict)  # the journal's

    def encode(self) -> bytes:
        record = vars(self) | {"state": {"round": self.state.round, "counted": self.state.counted}}
        tensors = {
            "run": torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8),
            **{f"weights/{name}": tensor for name, tensor in self.state.weights.items()},
            **{f"strategy/{name}": tensor for name, tensor in self.state.strategy.items()},
        }
        return safetensors.torch.save(tensors, {"format": str(FORMAT), "sha256": checksum(tensors)})


def read_checkpoint(path: Path) -> Checkpoint:
    """Raises ValueError if the file is damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            # Copies, since a file that is mapped cannot be replaced on Windows.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except safetensors.SafetensorError as error:
        raise ValueError("it is cut short or garbled") from error
    if int(metadata.get("format", 0)) > FORMAT:
        raise InputError(
            f"{path} has format {metadata['format']}, and this fedloom reads up to {FORMAT}. "
            "Upgrade fedloom."
        )
    if metadata.get("sha256") != checksum(tensors):
        raise ValueError("its checksum is wrong")

    def below(prefix: str) -> Weights:
        return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}

    record = json.loads(tensors["run"].numpy().tobytes())
    counted = {int(shard): exchange for shard, exchange in record["state"]["counted"].items()}
    state = GlobalState(record["state"]["round"], below("weights/"), below("strategy/"), counted)
    return Checkpoint(**record | {"state": state, "metrics": tuple(record["metrics"])})
