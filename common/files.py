"""Reading a user's small files, and writing files so that a crash leaves the old or the new one."""

import errno
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from .errors import InputError

MAX_SMALL_FILE_BYTES = 1 << 20
WINDOWS = sys.platform == "win32"
LOCK_TIMEOUT = 10.0  # seconds to wait for a file that another program has locked
LOCK_RETRY_INTERVAL = 0.05  # seconds

T = TypeVar("T")


def user_path(text: str | Path) -> Path:
    """Convert a path that a user wrote to a `Path`, or raise InputError if it cannot be one.

    A leading ~ is expanded, because no shell has done that for a path in a config file.
    """
    try:
        path = Path(text).expanduser()
        path.stat()
    except RuntimeError:
        raise InputError(f"{text} begins with the home folder of an unknown user.") from None
    except ValueError:
        raise InputError(f"{text} has a character that no path can have.") from None
    except OSError as error:  # The code that opens the path explains any other error.
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"The path {str(text)[:60]}... is too long.") from None
    return path


def read_small_file(path: Path) -> bytes:
    """Read a file of settings or secrets, and raise OSError if it is larger than 1 MiB.

    The limit keeps an archive or a model that was named by mistake from being read into memory.
    """
    with path.open("rb") as file:
        content = file.read(MAX_SMALL_FILE_BYTES + 1)
    if len(content) > MAX_SMALL_FILE_BYTES:
        raise OSError(errno.EFBIG, "it is larger than 1 MiB, so it is some other kind of file")
    return content


def retry_while_locked(action: Callable[[], T], timeout: float = LOCK_TIMEOUT) -> T:
    """Run a file operation, and retry for `timeout` seconds if Windows says the file is in use.

    Virus scanners and indexers open each new file for a moment, and meanwhile it cannot be renamed,
    deleted or written. On other systems a PermissionError is permanent, so there is no retry.
    """
    retries = round(timeout / LOCK_RETRY_INTERVAL) if WINDOWS else 0
    for _ in range(retries):
        with suppress(PermissionError):
            return action()
        time.sleep(LOCK_RETRY_INTERVAL)
    return action()


@contextmanager
def atomic_writer(
    path: Path, mode: int = 0o666, timeout: float = LOCK_TIMEOUT
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once the block has ended and it is on disk.

    The temporary file has a fixed name, so killed writers leave at most one behind. In return, the
    caller must be the only writer of `path`. The new file gets the permissions in `mode`. The last
    argument is the number of seconds to wait on Windows if another program has locked the file.
    """
    temporary = path.with_name(f".{path.name}.tmp")

    def create() -> BinaryIO:
        temporary.unlink(missing_ok=True)
        return open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode))

    try:
        with retry_while_locked(create, timeout) as file:
            yield file
            file.flush()
            _sync_to_disk(file.fileno())
        retry_while_locked(partial(temporary.replace, path), timeout)
    finally:
        with suppress(OSError):  # If the temporary file is locked, the next writer removes it.
            temporary.unlink()
    if os.name == "posix":  # A rename changes the folder, which has to reach the disk too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            _sync_to_disk(folder)
        finally:
            os.close(folder)


def write_atomically(
    path: Path, content: bytes, mode: int = 0o666, timeout: float = LOCK_TIMEOUT
) -> None:
    """Create or replace a file, so that a crash leaves either its old content or all of the new."""
    with atomic_writer(path, mode, timeout) as file:
        file.write(content)


def append_durably(path: Path, content: bytes) -> None:
    """Append to a file, and return once the content is on disk. A crash may leave a part of it."""
    with retry_while_locked(lambda: path.open("ab")) as file:
        file.write(content)
        file.flush()
        _sync_to_disk(file.fileno())


def _sync_to_disk(descriptor: int) -> None:
    """Block until everything written to a file descriptor would survive a power cut."""
    if sys.platform == "darwin":  # On macOS, fsync leaves the data in the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # Some file systems, such as network shares, have only fsync.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)
