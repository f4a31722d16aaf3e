"""A file that tells clients who come too late that the run has finished.

It is stored beside the file with the server's invite, from which those clients read its address.
"""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from .files import read_small_file, write_atomically
from .messages import Finished


def write_finished_marker(invite_file: Path, finished: Finished) -> None:
    """Write a file saying that the run has finished, for clients that come too late.

    If that fails, such clients give up after `reconnect_timeout`.
    """
    with suppress(OSError):
        write_atomically(
            _path(invite_file), json.dumps(dataclasses.asdict(finished)).encode(), 0o600
        )


def remove_finished_marker(invite_file: Path) -> None:
    """Remove the file saying that an earlier run has finished, if there is one."""
    with suppress(OSError):
        _path(invite_file).unlink()


def read_finished_marker(invite_file: Path) -> Finished | None:
    """Return the message in the file that marks a run as finished, or None if none is valid."""
    with suppress(OSError, ValueError):
        return TypeAdapter(Finished).validate_json(read_small_file(_path(invite_file)))
    return None


def _path(invite_file: Path) -> Path:
    return Path(f"{invite_file}.finished")
