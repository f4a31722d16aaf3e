"""Writing results, so that fedloom overwrites only what it wrote for the same run.

Every result goes through `OutputFolder.open`. The folder's file `.written` has a line of JSON for
each file that fedloom has written there: its name, its *owner*, which names the run and the kind of
result, and a fingerprint of its content. The last line for a name counts. A file is overwritten
only if it has the writer's owner and has not been edited. Any other file is first moved to a new
subfolder, such as `earlier-1`, together with the other files of its owner.

A name is recorded without a fingerprint before its file is written, and with one when the folder is
closed. So a file may change in every round at no cost, and a killed process still owns its files.
If `.written` is lost, files are moved aside needlessly, but none is overwritten.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO, Self

import filelock

from . import files
from .settings import DATASET_NAMES, Experiment
from .text import format_list

RECORD_FILE = ".written"
LOCK_FILE = ".lock"
REPORT_PAGE = "report.html"
EARLIER_PREFIX = "earlier-"
FINGERPRINT_BYTES = 16 << 20  # Of a larger file, only this much and its size are hashed.


def has_private_results(experiment: Experiment) -> bool:
    """Return whether a run's results come from any data but a built-in, public data set."""
    return experiment.data.dataset not in DATASET_NAMES or experiment.files.test_data is not None


def report_owner(out: Path, runs: Iterable[tuple[Path, Experiment]]) -> str:
    """Return the owner of a report in the folder `out`, given its runs' folders and settings.

    It stays the same if a run gets more rounds, or if the runs are inside `out` and that whole
    folder is moved.
    """
    names = []
    for folder, experiment in runs:
        place = folder.resolve()
        if place.is_relative_to(out.resolve()):
            place = place.relative_to(out.resolve())
        names.append(f"{os.fspath(place)} {experiment.folder_name()}")
    return f"report {sorted(names)}"


@dataclass(frozen=True)
class _Entry:
    """One line of the file `.written`, which lists the result files that fedloom has written."""

    name: str  # The path within the folder, with forward slashes.
    owner: str
    fingerprint: str = ""  # Empty while the file may still change, and for a subfolder.


class OutputFolder:
    """A folder for a run's results, which protects the files of other runs and of the user.

    Use it in a `with` block, or call `close` last. Every method may raise OSError.

    Args:
        path: The folder. It is created by the first write.
        owner: Any text that is the same exactly when results may replace each other.
        is_private: Whether new files and subfolders are for this user alone.
        notify: Tells the user, in one line, which files have been moved aside.
    """

    def __init__(
        self,
        path: Path,
        owner: str,
        *,
        is_private: bool,
        notify: Callable[[str], None] = lambda line: None,
    ) -> None:
        self.path = path
        self.file_mode = files.OWNER_ONLY if is_private else 0o666
        self.folder_mode = 0o700 if is_private else 0o777
        self._is_private = is_private
        self._owner = hashlib.sha256(owner.encode(errors="replace")).hexdigest()[:16]
        self._notify = notify
        self._claimed: set[str] = set()
        self._earlier_modes: dict[str, int] = {}  # By name, of the files that were moved aside.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Record a hash of each written file, so that a later edit by the user is noticed."""
        with suppress(OSError):
            self._record(
                _Entry(name, self._owner, _fingerprint(self.path / name))
                for name in sorted(self._claimed)
            )
        self._claimed.clear()

    # Writing

    def create(self) -> None:
        """Create the folder if it does not exist. One that does keeps its permissions."""
        self.path.mkdir(self.folder_mode, parents=True, exist_ok=True)

    def lock(self) -> filelock.BaseFileLock:
        """Return a lock that keeps other servers and clients out, or raise filelock.Timeout."""
        mode = self.file_mode & 0o644
        lock = filelock.FileLock(self.path / LOCK_FILE, mode=mode, thread_local=False)
        lock.acquire(blocking=False)
        return lock

    def is_locked(self) -> bool:
        """Return whether a running server or client holds the folder's lock."""
        try:
            if (self.path / LOCK_FILE).exists():
                self.lock().release()
        except OSError as error:  # The folder may be read-only.
            return isinstance(error, filelock.Timeout)
        return False

    @contextmanager
    def open(self, name: str, timeout: float = files.LOCK_TIMEOUT) -> Iterator[BinaryIO]:
        """Yield a file that becomes the result `name` when the block ends without an error.

        Links are followed and permissions are kept, as `files.atomic_writer` describes.
        """
        path = self.path / name
        if not self._claimed:  # A folder that is deleted while it is in use stays deleted.
            self.create()
        if path.parent != self.path:
            path.parent.mkdir(self.folder_mode, exist_ok=True)
        mode = self._earlier_modes.get(name, 0o666) & self.file_mode
        with files.atomic_writer(path, mode, timeout) as file:
            yield file
            self.claim([name])

    def write(self, name: str, content: bytes, timeout: float = files.LOCK_TIMEOUT) -> None:
        """Write a result file called `name` in this folder."""
        with self.open(name, timeout) as file:
            file.write(content)

    def empty_subfolder(self, name: str) -> Path:
        """Create the subfolder `name` for a library to fill, or empty it if this run made it."""
        path = files.follow_links(self.path / name)
        if name in self.own_names():
            shutil.rmtree(path, ignore_errors=True)
        elif path.is_file() or (path.is_dir() and any(path.iterdir())):
            self._move_aside([name])
        self._record([_Entry(name, self._owner)])
        path.mkdir(self.folder_mode, exist_ok=True)
        return self.path / name

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the named files that this run has written, and leave any others."""
        for name in self.own_names().intersection(names):
            files.follow_links(self.path / name).unlink(missing_ok=True)

    # Ownership

    def claim(self, names: Iterable[str]) -> None:
        """Reserve file names for this run, and move other files with those names to a subfolder.

        `open` does this for its own file. Claim a set of results first, so that a crash cannot
        leave them mixed with those of another run.
        """
        new_names = sorted(set(names) - self._claimed)
        if not new_names:
            return
        if not self._claimed:
            self.create()
        if foreign := self.foreign_names(new_names):
            entries = self._read_record()
            owners = {entries[name].owner for name in foreign if name in entries} - {self._owner}
            companions = [
                name
                for name, entry in entries.items()
                if entry.owner in owners and (self.path / name).is_file() and self._matches(entry)
            ]
            self._move_aside(sorted({*foreign, *companions}))
        self._record(_Entry(name, self._owner) for name in new_names)
        self._claimed.update(new_names)

    def adopt(self, names: Iterable[str]) -> None:
        """Mark existing result files as this run's, so that it may overwrite them.

        This is for files from a release of fedloom that did not yet list what it wrote.
        """
        present = [name for name in names if (self.path / name).exists()]
        self._record(_Entry(name, self._owner, _fingerprint(self.path / name)) for name in present)
        for name in present if self._is_private else ():
            path = self.path / name
            with suppress(OSError):  # Those versions let every user read them.
                path.chmod(path.stat().st_mode & 0o700)

    def own_names(self) -> set[str]:
        """Return the names of the files that this run has written, and nobody has edited."""
        entries = self._read_record().values()
        return {each.name for each in entries if each.owner == self._owner and self._matches(each)}

    def recorded_names(self) -> set[str]:
        """Return the name of every file that fedloom has written in this folder, for any run."""
        return set(self._read_record())

    def foreign_names(self, names: Iterable[str]) -> list[str]:
        """Return the names of those files that exist, and that this run must not overwrite."""
        paths = {name: self.path / name for name in names}
        present = [name for name, path in paths.items() if path.is_file() and path.stat().st_size]
        entries = self._read_record() if present else {}

        def is_own(entry: _Entry | None) -> bool:
            return entry is not None and entry.owner == self._owner and self._matches(entry)

        return [name for name in present if not is_own(entries.get(name))]

    def _matches(self, entry: _Entry) -> bool:
        return not entry.fingerprint or entry.fingerprint == _fingerprint(self.path / entry.name)

    def _move_aside(self, names: list[str]) -> None:
        """Move earlier result files to a new subfolder, so that they are not overwritten.

        For a symbolic link, the file that it points to is moved, and the link stays in place.
        """
        for number in itertools.count(1):
            subfolder = self.path / f"{EARLIER_PREFIX}{number}"
            with suppress(FileExistsError):
                subfolder.mkdir(self.folder_mode)
                break
        try:
            for name in names:
                source = files.follow_links(self.path / name)
                self._earlier_modes[name] = source.stat().st_mode
                (subfolder / name).parent.mkdir(self.folder_mode, parents=True, exist_ok=True)
                if source.stat().st_dev == subfolder.stat().st_dev:
                    source.rename(subfolder / name)  # shutil would copy a file that is locked.
                else:
                    shutil.move(source, subfolder / name)
                if Path(name).parent.name:
                    with suppress(OSError):  # This succeeds only if the folder is now empty.
                        (self.path / name).parent.rmdir()
        finally:
            with suppress(OSError):  # This succeeds only if nothing could be moved.
                subfolder.rmdir()
        self._notify(f"Moved the earlier {format_list(names)} to {subfolder}.")

    # The record

    def _read_record(self) -> dict[str, _Entry]:
        entries = {}
        with suppress(OSError), (self.path / RECORD_FILE).open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError):  # A crash may have cut the line short.
                    entry = _Entry(**json.loads(line))
                    # A folder may come from someone else, and must not name files outside itself.
                    path = Path(entry.name)
                    if path.parts and not (path.anchor or ".." in path.parts):
                        entries[entry.name] = entry
        return entries

    def _record(self, entries: Iterable[_Entry]) -> None:
        """Append entries to the folder's list of written files, `.written`.

        Appending needs no lock, even if processes share the folder.
        """
        if lines := "".join(f"\n{json.dumps(asdict(entry))}" for entry in entries):
            with suppress(PermissionError):  # In a shared folder, it may be another user's.
                files.append_durably(self.path / RECORD_FILE, lines.encode(), self.file_mode)


def _fingerprint(path: Path) -> str:
    """Return a hash of a file's content, "absent" if there is no file, or "" for a folder."""
    if not path.is_file():
        return "" if path.is_dir() else "absent"
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(FINGERPRINT_BYTES))
    return f"{path.stat().st_size}-{digest.hexdigest()[:32]}"
