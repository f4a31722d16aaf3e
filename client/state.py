"""Storing a client's state on its disk, and finding it again after a restart.

A client learns whether its update went into the global model only from its next request, which
names the last exchange in which an update of its shard was accepted. So before it replies, it
stores each new state in a file of its own, and it keeps the previous one to roll back to:

    clients/RUN-SHARD/ROUND-EXCHANGE-CHECKSUM.safetensors

`StateStore` manages the files of one shard, and `StateDir` manages the folder around them. The
content of a file is a `ClientState`. This module does not import PyTorch, since a client looks for
its earlier shards before it connects.
"""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from ..common.files import read_small_file, write_atomically
from ..common.fingerprints.parts import FingerprintPart
from ..common.messages import MAX_CLAIMS, Request, ShardClaim, Welcome, run_tag
from ..common.settings import ClientFiles
from .membership import JOINED_FOLDER, Memberships

CLIENTS_FOLDER = "clients"
SHARD_FOLDER_NAME = re.compile(r"[0-9a-f]{16}-[0-9]{1,9}")
STATE_FILE_NAME = re.compile(r"[0-9]+-\w{16}-\w{16}\.safetensors")
LOCK_TIMEOUT = 2  # The seconds to wait for another client on this machine, which may be frozen.


class StateStore:
    """Saves what one client keeps between rounds, such as a strategy's state, on its disk.

    It holds the state after the last update that the server accepted, and any newer ones that the
    server may yet accept.

    Args:
        root: The folder that holds a subfolder for each shard.
        run: The run's id.
        shard: The shard's number.
        key: A number that identifies the data, so that a client with other data finds no state.
    """

    def __init__(self, root: Path, run: str, shard: int, key: int) -> None:
        self.folder = root / f"{run_tag(run)}-{shard}"
        self._key = key
        # By file name: the states that are empty, or that could not be written.
        self._in_memory: dict[str, bytes] = {}

    def load(self, request: Request) -> bytes | None:
        """Return the client's state from the last round in which the server accepted its update.

        The request identifies that update. The state is empty in the client's first round, and None
        if it is lost or damaged.
        """
        if not request.last_counted:
            return b""
        wanted_tag = self._exchange_tag(request.last_counted)
        for name in [*self._in_memory, *self._file_names()]:
            if name.split("-")[1] != wanted_tag:
                continue
            with suppress(OSError):
                content = self._in_memory.get(name)
                if content is None:
                    content = (self.folder / name).read_bytes()
                if name.endswith(f"-{_short_hash(content)}.safetensors"):
                    return content
        return None

    def save(self, request: Request, content: bytes) -> None:
        """Store the state that a training request has led to, and delete the obsolete states.

        If writing raises an OSError, the state is still held in memory.
        """
        accepted_tag = self._exchange_tag(request.last_counted)

        def is_needed(name: str) -> bool:
            # The server's checkpoint, or its backup, may have accepted any attempt at this round.
            round_number, exchange_tag, _ = name.split("-")
            return int(round_number) >= request.round or exchange_tag == accepted_tag

        new_tag = self._exchange_tag(request.exchange)
        new_name = f"{request.round}-{new_tag}-{_short_hash(content)}.safetensors"
        self._in_memory = {name: old for name, old in self._in_memory.items() if is_needed(name)}
        self._in_memory[new_name] = content
        if content:
            self.save_file(new_name, content)
            del self._in_memory[new_name]
        for name in self._file_names():
            if not is_needed(name):
                _try_to_delete(self.folder / name)

    def save_file(self, name: str, content: bytes) -> None:
        """Write a file to the shard's folder, so that only this user can read it."""
        # No further parents are created, so that a run folder that was deleted stays deleted.
        self.folder.parent.mkdir(0o700, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        for leftover in self.folder.glob(".*.tmp"):  # From a client that was killed as it wrote.
            _try_to_delete(leftover)
        write_atomically(self.folder / name, content, 0o600)

    def _file_names(self) -> list[str]:
        with suppress(OSError):
            names = [path.name for path in self.folder.iterdir()]
            return [name for name in names if STATE_FILE_NAME.fullmatch(name)]
        return []

    def _exchange_tag(self, exchange: str) -> str:
        """Return a hash for a state file's name, from a request's ID and the ID of the data.

        The request's ID (`exchange`) tells apart repeated attempts at the same round.
        """
        return _short_hash(f"{self._key} {exchange}".encode())


class RunStateDir:
    """The folder for client state inside a run folder, as the clients of `fedloom run` use it.

    It only holds state. The subclass `StateDir` also lets a restarted client reclaim its shard.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.memberships = Memberships()
        self._secret = secrets.token_bytes(32)

    def join(self, welcome: Welcome, fingerprint: Sequence[FingerprintPart], key: int) -> int:
        """Register the client in a run, and find the folder with any state that it saved earlier.

        The client's data and code must be the same as when it last trained in the run. Returns the
        number under which its state is saved. That is `key`, a number derived from the client's
        data, unless the rows had another order when the client first joined.
        """
        membership = self.memberships.join(welcome, fingerprint, self.root.name, key)
        self.root = self.root.with_name(membership.state_folder)
        return membership.state_key

    def claims(self) -> list[ShardClaim]:
        """Return the shard numbers to ask the server for after a restart. Here there are none."""
        return []

    def lock_shard(self, folder: Path) -> None:
        """Mark a shard's folder as in use by this process. This class needs no lock."""

    def close(self) -> None:
        """Release the lock on the shard's folder, if there is one."""

    def site_id(self, run: str, key: int) -> str:
        """Return an anonymous name for this site, derived from `key`, which identifies its data.

        The name reveals nothing about the data.
        """
        return hashlib.sha256(self._secret + f"{key} {run}".encode()).hexdigest()[:32]


class StateDir(RunStateDir):
    """The folder in which a standalone client stores its state and finds its earlier shards.

    The clients on one machine share the folder. Each locks the subfolder of the shard that it
    holds, so a new process claims only the shards of clients that have ended. A client that cannot
    write to the disk claims nothing.

    Args:
        parent: The folder that `--state-dir` names.
        files: The client's own files. Each path to private data gets a separate folder.
        data_key: Identifies private data that a Python program has passed, in place of a path.
    """

    def __init__(self, parent: Path, files: ClientFiles, data_key: int | None = None) -> None:
        if data_key is not None:
            name = f"{CLIENTS_FOLDER}-{_short_hash(str(data_key).encode())}"
        elif files.local_data:
            name = f"{CLIENTS_FOLDER}-{_short_hash(os.fsencode(files.local_data.resolve()))}"
        else:
            name = CLIENTS_FOLDER
        super().__init__(parent / name)
        self.memberships = Memberships(parent / JOINED_FOLDER, files.local_data)
        self._shard_lock: filelock.BaseFileLock | None = None

    def claims(self) -> list[ShardClaim]:
        """Return the shard numbers that a restarted client can ask the server to give back.

        These are the shards that clients on this machine have held and no running client holds, the
        latest first. Folders that are too old to be claimed are deleted, unless they hold any
        state.
        """
        claims = []
        with suppress(OSError), self._root_locked():
            folders = [p for p in self.root.iterdir() if SHARD_FOLDER_NAME.fullmatch(p.name)]
            folders.sort(key=lambda folder: -folder.stat().st_mtime)
            for rank, folder in enumerate(folders):
                with suppress(OSError):
                    _acquire_shard_lock(folder).release()
                    if rank < MAX_CLAIMS:
                        run, shard = folder.name.split("-")
                        claims.append(ShardClaim(run=run, shard=int(shard)))
                    elif not any(folder.glob("*.safetensors")):
                        shutil.rmtree(folder)
                        folder.with_suffix(".lock").unlink(missing_ok=True)
        return claims + self.memberships.moved_claims()

    def lock_shard(self, folder: Path) -> None:
        """Create and lock a shard's folder, in place of any that this process has locked before.

        This also loads the stored secret that keeps `site_id` the same across restarts.
        """
        self.close()
        with suppress(OSError), self._root_locked():
            secret_file = self.root / "secret"
            if not secret_file.exists():
                write_atomically(secret_file, self._secret, 0o600)
            self._secret = read_small_file(secret_file)
            folder.mkdir(0o700, exist_ok=True)
            os.utime(folder)
            self._shard_lock = _acquire_shard_lock(folder)

    def close(self) -> None:
        """Release the lock on the shard's folder, so that another client can claim the shard."""
        if self._shard_lock:
            self._shard_lock.release()
        self._shard_lock = None

    @contextmanager
    def _root_locked(self) -> Iterator[None]:
        """Let one client at a time take or test the locks on shards.

        Testing a shard's lock takes it for a moment, which another client must not mistake for use.
        """
        self.root.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.root.mkdir(0o700, exist_ok=True)
        with filelock.FileLock(self.root / "lock", timeout=LOCK_TIMEOUT):
            yield


def _acquire_shard_lock(folder: Path) -> filelock.BaseFileLock:
    """Lock a shard's folder, or raise an OSError if a live client has locked it."""
    # A lock file inside the folder would change its modification time, which orders the claims.
    lock = filelock.FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire(blocking=False)
    return lock


def _try_to_delete(path: Path) -> None:
    with suppress(OSError):  # A virus scanner may have the file open. The next round tries again.
        path.unlink()


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
