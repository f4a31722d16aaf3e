"""Locking and writing the file in which a client records its privacy spending (its ledger).

A symbolic link, a linked folder and a hard link are all other names of the same file. If each name
had its own lock, or got its own copy at the first write, each could spend the whole budget.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from ...common.files import OWNER_ONLY, follow_links, overwrite_durably, write_atomically

# A lock on Windows also blocks reading, so it covers one byte far beyond the end of the file.
WINDOWS_LOCK_OFFSET = 1 << 30


@contextmanager
def lock_ledger(path: Path) -> Iterator[None]:
    """Lock a file of privacy spending against other clients, even those that use a link to it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    real_path = follow_links(path)
    real_path.parent.stat()  # A link to a drive that is not mounted must not start a new count.
    with ExitStack() as locks:
        locks.enter_context(filelock.FileLock(f"{real_path}.lock"))
        if _has_hard_links(real_path):  # Its other names have other lock files.
            locks.enter_context(_lock_file_itself(real_path))
        yield


def write_ledger(path: Path, text: str) -> None:
    """Write a file of privacy spending so that every link to it shows the new JSON text.

    The caller holds the lock.
    """
    if _has_hard_links(path):
        # Replacing the file would leave the old count under its other names. Spaces cover the end
        # of a longer old text, so that a single write leaves valid JSON.
        overwrite_durably(path, text.encode().ljust(path.stat().st_size))
    else:
        write_atomically(path, text.encode(), OWNER_ONLY)


def _has_hard_links(path: Path) -> bool:
    return path.is_file() and path.stat().st_nlink > 1


@contextmanager
def _lock_file_itself(path: Path) -> Iterator[None]:
    """Lock an existing file directly, since the `filelock` library would erase its content."""
    with path.open("r+b", buffering=0) as file:
        if sys.platform == "win32":
            import msvcrt

            file.seek(WINDOWS_LOCK_OFFSET)
            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
            try:
                yield
            finally:
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)  # Closing the file releases it.
            yield
