"""The weights of one round, from a server's run folder or from the folder that a site has kept."""

import csv
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import InputError
from ...common.pretrained import base
from ...common.pretrained.base import Tuning
from ...common.settings import Experiment
from ...common.tables import schema
from ...common.tables.schema import Schema
from ...common.updates.frozen import Frozen
from ...common.updates.weights import Weights, decode
from ...server.evaluation.scores import best_row
from ...server.storage.checkpoint import MODEL, Checkpoint, load_checkpoint
from .comparison import find_runs
from .personal import weights_of_client


@dataclass(frozen=True)
class Stored:
    folder: Path
    round: int | None  # None if a site's folder does not say
    weights: Weights
    schema: Schema | None  # of a run on a table
    checkpoint: Checkpoint | None  # A site has none.
    tuning: Tuning | None = None  # of a pretrained model

    @property
    def experiment(self) -> Experiment | None:
        return Experiment.pick(self.checkpoint.settings) if self.checkpoint else None

    def __str__(self) -> str:
        return "the model" if self.round is None else f"the model of round {self.round}"


def open_stored(path: Path, which: str, client: int | None = None) -> Stored:
    """`which` is last, best or a round. With `client`, the model is that client's own."""
    if _is_a_sites(path):
        if client is not None:
            raise InputError(f"{path} is one site's folder, with its model. Leave out --client.")
        return _of_a_site(path, which)
    folder, *others = find_runs([path])
    if others or not (checkpoint := load_checkpoint(folder)):
        raise InputError(f"{path} is not one run's folder. Name one, such as {folder}.")
    text = checkpoint.notes.get("schema")
    if checkpoint.settings.get("target") and not text:
        raise InputError(f"{folder} has no model yet: its sites have not joined. Resume the run.")
    number, weights = _weights(folder, checkpoint, which)
    if client is not None:
        if number != checkpoint.state.round:
            raise InputError("A client keeps only its last model. Leave out --round.")
        weights = weights_of_client(folder, checkpoint, client)
    elif patterns := checkpoint.settings.get("personal"):
        raise InputError(
            f"In {folder} each client has its own {patterns}, and the global model has none that "
            "is trained. Name a client, as in --client 0."
        )
    tuning = _tuning(folder) if checkpoint.settings.get("pretrained") else None
    return Stored(folder, number, weights, Schema.parse(text) if text else None, checkpoint, tuning)


def _is_a_sites(path: Path) -> bool:
    try:
        if not (path / MODEL).is_file() or any(path.glob("checkpoint.*")):
            return False
        return (path / schema.FILE).exists() or not any(path.glob("*/checkpoint.*"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _of_a_site(folder: Path, which: str) -> Stored:
    if which not in ("last", str(number := _last_round(folder))):
        raise InputError(
            f"--round is {which[:40]}, and a site's folder such as {folder} keeps only the last "
            "model. Leave out --round, or name the server's folder."
        )
    try:
        weights = decode((folder / MODEL).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / MODEL} is damaged or cannot be read. Restore it.") from error
    file = folder / schema.FILE
    table = Schema.read(file) if file.exists() else None
    is_tuned = table.is_text if table else (folder / base.FILE).exists()
    return Stored(folder, number, weights, table, None, _tuning(folder) if is_tuned else None)


def _tuning(folder: Path) -> Tuning:
    """With no source for the base: the run has all the weights."""
    file = folder / base.FILE
    try:
        tuning = Tuning.decode(file.read_bytes(), str(file))
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. Restore it, or copy it from another folder of "
            "this run."
        ) from error
    if tuning.base.tokenizer and not (folder / schema.FILE).exists() and _is_a_sites(folder):
        raise InputError(f"{folder} lacks {schema.FILE}, which names its columns. Restore it.")
    return tuning.model_copy(update={"base": tuning.base.model_copy(update={"source": None})})


def _last_round(folder: Path) -> int | None:
    """A spreadsheet may have saved metrics.csv in its own way, and the model is no worse for it."""
    try:
        with (folder / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
            return max(int(row["round"]) for row in csv.DictReader(file))
    except (OSError, ValueError, KeyError, TypeError, csv.Error):
        return None


def _weights(folder: Path, checkpoint: Checkpoint, which: str) -> tuple[int, Weights]:
    last = checkpoint.state.round
    if which in ("last", str(last)):
        return last, checkpoint.state.weights
    best = best_row(checkpoint.metrics).get("round")
    files = {best: folder / "models/best.safetensors"} if best is not None else {}
    files |= {int(p.stem[6:]): p for p in folder.glob("models/round-*") if p.stem[6:].isdecimal()}
    is_number = which.isdecimal() and len(which) < 20
    number = best if which == "best" else int(which) if is_number else None
    if number is None or number not in files or number > last:
        kept = ", ".join(map(str, sorted({*files, last})))
        raise InputError(
            f"--round is {which[:40]}, and {folder} has kept round {kept}. --keep-every keeps more."
        )
    try:
        weights = checkpoint.frozen.among(checkpoint.state.weights) | decode(
            files[number].read_bytes()
        )
        if (
            Frozen.of(weights, checkpoint.hashed_apart).checksum(weights)
            != checkpoint.metrics[number]["model_sha256"]
        ):
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{files[number]} is missing or damaged. Restore it, or use --round last."
        ) from error
    return number, weights
