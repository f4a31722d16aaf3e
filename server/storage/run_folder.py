"""The run folder. The checkpoint is the truth, and the results are derived from it.

A round is complete once its checkpoint is on the disk. A results file that cannot be written then,
as when Excel has it open, is written at the next chance, or when the run is started again.
"""

import csv
import errno
import io
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from ...common.errors import FedloomError, InputError
from ...common.files import replace
from ...common.settings import Experiment
from ...common.updates.weights import encode
from ..coordination.events import Event
from ..evaluation.scores import Row, best_row
from .checkpoint import Checkpoint, read_checkpoint

CHECKPOINT, SPARE = "checkpoint.safetensors", "checkpoint.spare.safetensors"
RESULTS = ("config.toml", "metrics.csv", "partition.csv", "model.safetensors")
COLUMNS = (
    *("round", "test_accuracy", "test_loss", "train_loss", "participants", "dropped", "samples"),
    *("seconds", "bytes_up", "bytes_down", "model_sha256", "lr", "local_epochs", "fraction"),
    *("alpha", "seed", "partition_hash"),
)
DISK_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Create the folder if need be, and keep other servers out of it until `close`."""
        self.path = path
        self._unwritten: dict[str, bytes] = {}
        self._counts: dict[str, list[int]] = {}
        self._lines: list[str] = []
        self._appending = threading.Lock()
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(path / ".lock", thread_local=False)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another server is using {path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {path} as the run folder: {error.strerror}.") from error

    def close(self) -> None:
        self.flush_events()
        self._lock.release()

    def resume(self, experiment: Experiment, partition_hash: str) -> Checkpoint | None:
        """The run that is here, if it is this experiment's. None in a folder with no run."""
        if not (checkpoint := load_checkpoint(self.path)):
            if taken := [name for name in RESULTS if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} has a {taken[0]} and no checkpoint to resume from. "
                    "Choose another --out, so that it is not overwritten."
                )
            return None
        before, now = Experiment.pick(checkpoint.settings).flat(), experiment.flat()
        if changes := [
            f"{name} was {before.get(name, 'unset')} and is now {now.get(name, 'unset')}"
            for name in before | now
            if name != "rounds" and before.get(name) != now.get(name)
        ]:
            raise InputError(
                f"{self.path} holds another experiment: {'; '.join(changes)}. Choose another "
                f"--out, or resume it with --config {self.path / 'config.toml'}."
            )
        if checkpoint.partition_hash != partition_hash:
            raise InputError(
                f"{self.path} was trained on other data: partition_hash was "
                f"{checkpoint.partition_hash} and is now {partition_hash}. Check --data-dir."
            )
        return checkpoint

    def save(self, checkpoint: Checkpoint) -> None:
        # Twice, so that damage to one file costs no round.
        content = checkpoint.encode()
        for name in SPARE, CHECKPOINT:
            try:
                replace(self.path / name, content)
            except OSError as error:
                raise self._cannot_write(name, error) from error

    def publish(self, checkpoint: Checkpoint, keep_every: int | None) -> list[str]:
        """Write the results that change with each round. Returns the files that lag behind."""
        self._unwritten["metrics.csv"] = metrics_csv(checkpoint.metrics)
        if checkpoint.counts != self._counts:  # With private data they change as clients join.
            self._counts = checkpoint.counts
            self._unwritten["partition.csv"] = partition_csv(checkpoint.counts)
        names, number = ["model"], checkpoint.state.round
        if best_row(checkpoint.metrics).get("round") == number:
            names += ["models/best"]
        if keep_every and number % keep_every == 0:
            names += [f"models/round-{number:04}"]
        model = encode(checkpoint.state.weights)
        self._unwritten |= {f"{name}.safetensors": model for name in names}
        return self.catch_up()

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Add the settings to the next `publish`."""
        self._unwritten["config.toml"] = tomli_w.dumps(settings).encode()

    def catch_up(self) -> list[str]:
        for name in list(self._unwritten):
            try:
                (self.path / name).parent.mkdir(exist_ok=True)
                replace(self.path / name, self._unwritten[name])
                del self._unwritten[name]
            except OSError as error:
                if error.errno in DISK_FULL:
                    raise self._cannot_write(name, error) from error
        return sorted(self._unwritten)

    def record(self, event: Event) -> None:
        """Only queues the event, so it can be called on the event loop."""
        when = datetime.fromtimestamp(event.time, UTC).isoformat(timespec="milliseconds")
        line = {"time": when if event.time else None, "event": event.kind, "message": event.text}
        line |= event.facts
        self._lines.append(json.dumps(line) + "\n")

    def stored_events(self) -> Iterator[Event]:
        """The last few thousand, without any line that a crash has cut short."""
        with suppress(OSError), (self.path / "events.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - (1 << 20)))
            for line in file:
                with suppress(ValueError, KeyError, AttributeError):
                    facts = json.loads(line)
                    stamp = facts.pop("time")
                    when = datetime.fromisoformat(stamp).timestamp() if stamp else 0
                    yield Event(facts.pop("event"), facts.pop("message"), facts, when)

    def flush_events(self) -> None:
        with self._appending:
            if not (lines := self._lines[:]):
                return
            try:
                with (self.path / "events.jsonl").open("ab+", buffering=0) as file:
                    # A crash or a full disk may have left half a line.
                    file.seek(max(0, file.tell() - 1))
                    gap = b"" if file.read(1) in (b"", b"\n") else b"\n"
                    file.write(gap + "".join(lines).encode())
            except OSError:
                return  # They stay queued. It is the checkpoint that reports a full disk.
            del self._lines[: len(lines)]

    def _cannot_write(self, name: str, error: OSError) -> FedloomError:
        cure = "Free some space" if error.errno in DISK_FULL else "Put that right"
        return FedloomError(
            f"Cannot write {self.path / name}: {error.strerror}. No completed round is lost. "
            f"{cure}, and run the same command to resume."
        )


def has_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CHECKPOINT, SPARE))


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """A damaged checkpoint is reported and left as it is: the disk may be failing."""
    found = [folder / name for name in (CHECKPOINT, SPARE) if (folder / name).exists()]
    if not found:
        return None
    try:
        return read_checkpoint(found[0])
    except (ValueError, OSError) as error:
        try:
            number = read_checkpoint(found[1]).state.round
            cure = f"Delete it and run the same command: {SPARE} is intact, at round {number}."
        except (ValueError, OSError, IndexError):
            cure = "There is no intact spare. Restore it from a backup, or choose another --out."
        raise InputError(f"The checkpoint {found[0]} is damaged: {error}. {cure}") from error


def partition_csv(counts: Mapping[str, Sequence[int]]) -> bytes:
    rows = ([shard, *row] for shard, row in enumerate(zip(*counts.values(), strict=True)))
    return csv_bytes(["shard", *counts], rows)


def metrics_csv(rows: Sequence[Row]) -> bytes:
    columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    return csv_bytes(columns, ([row.get(name) for name in columns] for row in rows))


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    def inert(cell: object) -> object:
        """A spreadsheet would run a class or a folder that is called =cmd() as a formula."""
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in (header, *rows))
    return text.getvalue().encode(errors="replace")
