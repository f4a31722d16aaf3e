"""Reading a user's small files, and writing files so that a crash leaves the old or the new one."""

import errno
import os
import stat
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
OWNER_ONLY = 0o600  # the permissions of a file that no other user may read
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
    path: Path, mode: int = 0o666, timeout: float = LOCK_TIMEOUT, *, is_secret: bool = False
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` once the block has ended and it is on disk.

    If `path` is a symbolic link, the file that it leads to is replaced, and the link stays. A file
    that exists keeps its permissions, and its owner and group as far as this user may set them.

    The temporary file has a fixed name, so killed writers leave at most one behind. In return, the
    caller must be the only writer of `path`.

    Args:
        path: The file to create or replace.
        mode: The permissions of a new file, before the umask is applied.
        timeout: The seconds to wait on Windows if another program has locked the file.
        is_secret: Whether only the owner may read the file, whatever its permissions were.
    """
    path = follow_links(path)
    temporary = path.with_name(f".{path.name}.tmp")
    old = _status_of_replaced_file(path)
    # Nobody else may open the temporary file before it has the old file's group and permissions.
    first_mode = OWNER_ONLY if old or is_secret else mode

    def create() -> BinaryIO:
        temporary.unlink(missing_ok=True)
        return open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, first_mode))

    try:
        with retry_while_locked(create, timeout) as file:
            if old and not is_secret:
                _copy_permissions(old, file.fileno())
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
    path: Path,
    content: bytes,
    mode: int = 0o666,
    timeout: float = LOCK_TIMEOUT,
    *,
    is_secret: bool = False,
) -> None:
    """Create or replace a file, so that a crash leaves either its old content or all of the new."""
    with atomic_writer(path, mode, timeout, is_secret=is_secret) as file:
        file.write(content)


def overwrite_durably(path: Path, content: bytes) -> None:
    """Write over the start of an existing file, and return once the content is on disk.

    Unlike `write_atomically`, this keeps the file's hard links, but a power cut may damage it.
    """
    with retry_while_locked(lambda: path.open("r+b")) as file:
        file.write(content)
        file.flush()
        _sync_to_disk(file.fileno())


def append_durably(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Append to a file, and return once the content is on disk. A crash may leave a part of it."""
    with retry_while_locked(partial(open_to_append, path, mode)) as file:
        file.write(content)
        file.flush()
        _sync_to_disk(file.fileno())


def open_to_append(path: Path, mode: int = 0o666) -> BinaryIO:
    """Open a file to read it and append to it. If it is new, it gets the permissions in `mode`."""
    if not path.exists():
        path.touch(mode)
    return path.open("ab+")


def follow_links(path: Path) -> Path:
    """Return the file that a symbolic link leads to, even if it does not exist, or else `path`."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _status_of_replaced_file(path: Path) -> os.stat_result | None:
    """Return a file's status, or None if there is none. Raise OSError for a device or a pipe."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not an ordinary file", str(path))
    return status


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    """Give an open file the owner, group and permissions of the file that it will replace."""
    if sys.platform == "win32":  # A file there has the permissions of its folder.
        return
    mode = old.st_mode & 0o777
    with suppress(OSError):  # Only root may give a file away.
        os.fchown(descriptor, old.st_uid, -1)
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # These permissions were meant for another group.
    with suppress(OSError):  # Some file systems, such as FAT, have no permissions.
        os.fchmod(descriptor, mode)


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
