"""Reading a user's small files, and writing so that a crash leaves the old content or the new."""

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

SMALL_BYTES = 1 << 20
WINDOWS = sys.platform == "win32"
LOCK_SECONDS, LOCK_PAUSE = 10.0, 0.05  # how long a locked file is waited for, and between tries

T = TypeVar("T")


def user_path(text: str | Path) -> Path:
    """A path as a user wrote it. No shell has expanded a ~ that stands in a config file."""
    try:
        path = Path(text).expanduser()
        path.stat()
    except RuntimeError:
        raise InputError(f"{text} begins with the home folder of an unknown user.") from None
    except ValueError:
        raise InputError(f"{text} has a character that no path can have.") from None
    except OSError as error:  # Any other trouble is for the code that opens it to explain.
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"The path {str(text)[:60]}... is too long.") from None
    return path


def read_small(path: Path) -> bytes:
    """A file of settings or secrets. An archive or a model that is named by mistake is not read."""
    with path.open("rb") as file:
        content = file.read(SMALL_BYTES + 1)
    if len(content) > SMALL_BYTES:
        raise OSError(errno.EFBIG, "it is larger than 1 MiB, so it is some other kind of file")
    return content


def when_unlocked(action: Callable[[], T], patience: float = LOCK_SECONDS) -> T:
    """Do something to a file, waiting up to `patience` seconds if Windows says that it is in use.

    Virus scanners and indexers open each new file for a moment, and meanwhile it cannot be renamed,
    deleted or written. On other systems a PermissionError does not pass with time.
    """
    for _ in range(round(patience / LOCK_PAUSE) if WINDOWS else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(LOCK_PAUSE)
    return action()


def sync(descriptor: int) -> None:
    """Return once what was written would survive a power cut."""
    if sys.platform == "darwin":  # There, fsync leaves it in the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # Some file systems, such as network shares, have only fsync.
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


@contextmanager
def replacing(path: Path, mode: int = 0o666, patience: float = LOCK_SECONDS) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole and on the disk.

    The draft has a fixed name, so killed writers leave at most one behind. In return, the caller
    must be the only writer of `path`.
    """
    draft = path.with_name(f".{path.name}.tmp")

    def create() -> BinaryIO:
        draft.unlink(missing_ok=True)
        return open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode))

    try:
        with when_unlocked(create, patience) as file:
            yield file
            file.flush()
            sync(file.fileno())
        when_unlocked(partial(draft.replace, path), patience)
    finally:
        with suppress(OSError):  # If it is locked, the next writer removes it.
            draft.unlink()
    if os.name == "posix":  # The rename lives in the folder, which has to reach the disk too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            sync(folder)
        finally:
            os.close(folder)


def replace(path: Path, content: bytes, mode: int = 0o666, patience: float = LOCK_SECONDS) -> None:
    with replacing(path, mode, patience) as file:
        file.write(content)


def append(path: Path, content: bytes) -> None:
    """It is on the disk once this returns. A crash may leave a part of it."""
    with when_unlocked(lambda: path.open("ab")) as file:
        file.write(content)
        file.flush()
        sync(file.fileno())
