"""A real client's folder, from which it knows after a restart which shards it has held.

Clients on one machine share it. Each locks the folder of the shard that it holds, so a new process
claims only what a dead one has left. Without a disk to write to, a client claims nothing.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..common.files import read_small, replace
from ..common.messages import MAX_CLAIMS, Claim
from ..common.settings import ClientFiles
from .state import CLIENTS

SHARD = re.compile(r"([0-9a-f]{16})-([0-9]{1,9})")
PATIENCE = 2  # seconds to wait for another client, which may be frozen


class Lodging:
    """A place for state only. The clients of `fedloom run` have one, in the run's folder."""

    def __init__(self, root: Path) -> None:
        self.root, self._secret = root, secrets.token_bytes(32)

    def claims(self) -> list[Claim]:
        """The shards that clients here have held, and that none holds now, the latest first."""
        return []

    def occupy(self, folder: Path) -> None:
        """Mark a shard's folder as this process's, in place of any earlier one."""

    def close(self) -> None:
        """Give up the shard."""

    def site(self, run: str, key: int) -> str:
        """A name for the data that `key` stands for, which tells nothing of it."""
        return hashlib.sha256(self._secret + f"{key} {run}".encode()).hexdigest()[:32]


class Home(Lodging):
    def __init__(self, state_dir: Path, own: ClientFiles, data_key: int | None = None) -> None:
        """Each set of private data has a home of its own. `data_key` stands for one in Python."""
        owner = os.fsencode(own.local_data.resolve()) if own.local_data else b""
        owner = owner if data_key is None else str(data_key).encode()
        name = f"{CLIENTS}-{hashlib.sha256(owner).hexdigest()[:16]}" if owner else CLIENTS
        super().__init__(state_dir / name)
        self._held: filelock.BaseFileLock | None = None

    def claims(self) -> list[Claim]:
        found = []
        with suppress(OSError), self._turn():
            folders = [path for path in self.root.iterdir() if SHARD.fullmatch(path.name)]
            for place, folder in enumerate(sorted(folders, key=lambda f: -f.stat().st_mtime)):
                with suppress(OSError):
                    _lock(folder).release()
                    if place < MAX_CLAIMS:
                        run, shard = folder.name.split("-")
                        found.append(Claim(run=run, shard=int(shard)))
                    elif not any(folder.glob("*.safetensors")):
                        shutil.rmtree(folder)
                        folder.with_suffix(".lock").unlink(missing_ok=True)
        return found

    def occupy(self, folder: Path) -> None:
        self.close()
        with suppress(OSError), self._turn():
            if not (secret := self.root / "secret").exists():
                replace(secret, self._secret, 0o600)
            self._secret = read_small(secret)
            folder.mkdir(0o700, exist_ok=True)
            os.utime(folder)
            self._held = _lock(folder)

    def close(self) -> None:
        if self._held:
            self._held.release()
        self._held = None

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """To try a shard's lock is to take it for a moment, which must not mislead another."""
        self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)
        with filelock.FileLock(self.root / "lock", timeout=PATIENCE):
            yield


def _lock(folder: Path) -> filelock.BaseFileLock:
    """Raises an OSError if a live client holds it. The lock lies beside the folder, whose time
    of last change it would otherwise move."""
    lock = filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire(blocking=False)
    return lock
