"""Reading a user's small files, and writing so that a crash leaves the old content or the new."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

SMALL_BYTES = 1 << 20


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


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once it is whole and on the disk.

    The draft has a fixed name, so killed writers leave at most one behind. In return, the caller
    must be the only writer of `path`.
    """
    draft = path.with_name(f".{path.name}.tmp")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":  # The rename lives in the folder, which has to reach the disk too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def replace(path: Path, content: bytes, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.write(content)
