"""The run folder: holding it against other servers, and putting a checkpoint on its disk.

A lock keeps others out only while the folder exists. If it is deleted, another run may take its
place. So a server also leaves a token in it, and writes only while that token is there.
"""

import errno
import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import filelock

from ...common.errors import FedloomError, InputError
from ...common.files import replace, when_unlocked
from ...common.updates.weights import encode
from .checkpoint import CHECKPOINT, SPARE, Checkpoint, frozen_file
from .history import HISTORIES, History

DISK_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Create the folder if need be, and keep other servers out of it until `close`."""
        self.path, self._token = path, secrets.token_bytes(16)
        self._history, self._frozen = History(path), ""
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = filelock.FileLock(path / ".lock", thread_local=False)
            self._lock.acquire(blocking=False)
            (path / ".owner").write_bytes(self._token)
        except filelock.Timeout:
            raise InputError(
                f"Another server is using {path}. Stop it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {path} as the run folder: {error.strerror}.") from error

    def close(self) -> None:
        self._lock.release()

    def is_ours(self) -> bool:
        try:
            return (self.path / ".owner").read_bytes() == self._token
        except OSError as error:  # Any other error is for the write that follows to report.
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def check(self) -> None:
        """Raises FedloomError if the folder is no longer this run's."""
        if not self.is_ours():
            raise FedloomError(
                f"The run folder {self.path} has been deleted or moved, and this run's rounds with "
                "it. Stopping, so as not to overwrite another run. If it was moved, resume with "
                "--out and its new place."
            )

    def new_run_id(self, settings: Mapping[str, Any]) -> str:
        """Clients may join before the first checkpoint, and must know the run after a crash too."""
        with self.writing(".begun") as path:
            if not path.exists():
                replace(path, secrets.token_bytes(16))
            identity = path.read_bytes() + json.dumps(dict(settings, rounds=0)).encode()
        return hashlib.sha256(identity).hexdigest()[:16]

    def save(self, checkpoint: Checkpoint) -> None:
        """A round is complete once this returns. What the checkpoint names is written first."""
        frozen, blob = checkpoint.frozen, frozen_file(checkpoint.frozen)
        with self.writing(blob) as path:
            if frozen.names and not path.exists():
                replace(path, encode(frozen.among(checkpoint.state.weights)))
        with self.writing(HISTORIES[0]):
            content = checkpoint.encode(self._history.extend_to(checkpoint.metrics[:-1]))
        for name in SPARE, CHECKPOINT:
            with self.writing(name) as path:
                replace(path, content)
        if self._frozen != blob:  # once, after the first save
            self._frozen = blob
            with self.writing(".begun") as path:
                for stale in path, *self.path.glob(f"frozen-{'[0-9a-f]' * 16}.safetensors"):
                    if stale.name != blob:
                        when_unlocked(partial(stale.unlink, missing_ok=True))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """The path of a file that the run cannot go on without. An OSError is explained."""
        self.check()
        try:
            yield self.path / name
        except OSError as error:
            raise self.cannot_write(name, error) from error

    def cannot_write(self, name: str, error: OSError) -> FedloomError:
        self.check()
        cure = "Free some space" if error.errno in DISK_FULL else "Put that right"
        return FedloomError(
            f"Cannot write {self.path / name}: {error.strerror}. No completed round is lost. "
            f"{cure}, and run the same command to resume."
        )
