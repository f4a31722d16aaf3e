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
        """Save the client's state after a training request, and delete states no longer needed.

        The state from the last update that the server accepted is kept, in case it rejects this
        one. If writing raises an OSError, the new state is still held in memory.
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
        """Return the part of a state file's name that says which request produced the state.

        It is a hash of the request's ID (`exchange`) and of the number that identifies the client's
        data. Repeated attempts at one round have different IDs, and so get different files.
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

        The client's data and code must be the same as when it last trained in the run.

        Returns the number under which the state is saved. Normally that is `key`, which is derived
        from the client's data. Reordering the rows changes `key`, so a client that has joined
        before keeps its first number.
        """
        membership = self.memberships.join(welcome, fingerprint, self.root.name, key)
        self.root = self.root.with_name(membership.state_folder)
        return membership.state_key

    def claims(self) -> list[ShardClaim]:
        """Return an empty list, since a client of `fedloom run` does not ask for an old shard.

        The subclass `StateDir` returns the shard numbers that a restarted client can ask to get
        back.
        """
        return []

    def lock_shard(self, folder: Path) -> None:
        """Do nothing, since the clients of `fedloom run` need not lock their shard's folder.

        The subclass `StateDir` locks the folder, to show other clients that it is in use.
        """

    def close(self) -> None:
        """Release the lock on the shard's folder, if there is one."""

    def site_id(self, run: str, key: int) -> str:
        """Return an anonymous name for this site in one run.

        The name is a hash of the run's id, a random secret, and `key`, a number that identifies the
        site's data. Because of the secret, it reveals nothing about the data.
        """
        return hashlib.sha256(self._secret + f"{key} {run}".encode()).hexdigest()[:32]


class StateDir(RunStateDir):
    """The folder in which a separately started client saves its state, to survive a restart.

    The clients on one machine share this folder, which has a subfolder for each shard (one client's
    share of the data). A running client locks its shard's subfolder. So a new process asks the
    server to give back only shards whose clients have ended. A client that cannot write to the disk
    asks for none.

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
        """Create and lock a shard's folder, to show other clients that it is in use.

        Any lock that this process held before is released. This also loads the random secret from
        which `site_id` derives the site's anonymous name, so that the name survives a restart.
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
        """Hold a lock on the whole state folder, while one shard's lock is taken or tested.

        Testing whether a shard is locked takes its lock for a moment. Without this outer lock,
        another client could see that and conclude that the shard is in use.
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
