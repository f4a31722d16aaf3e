"""The rows of past rounds, as lines of JSON. A round appends one, whatever came before.

A crash may leave a line beyond those that the checkpoint vouches for. It is never read.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...common.files import append, replace
from ..state import Row

HISTORIES = "history.jsonl", "history.spare.jsonl"


class History:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lines: list[bytes] = []
        self._digest, self._size = hashlib.sha256(), 0
        self._sizes: dict[str, int] = {}  # of the files, as this process has left them

    def extend_to(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Put those that are new on the disk. Returns the arguments for `read_history`."""
        lines = [json.dumps(row).encode() + b"\n" for row in rows[len(self._lines) :]]
        new, before = b"".join(lines), self._size
        self._lines += lines
        self._digest.update(new)
        self._size += len(new)
        for name in HISTORIES:
            path = self._folder / name
            if not (path.exists() and self._sizes.get(name) == path.stat().st_size == before):
                replace(path, b"".join(self._lines))
            elif new:
                append(path, new)
            self._sizes[name] = self._size
        return {"size": self._size, "sha256": self._digest.hexdigest()}


def read_history(path: Path, size: int, sha256: str) -> list[Row]:
    """Raises ValueError if the file is damaged."""
    with path.open("rb") as file:
        content = file.read(size)
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError("its checksum is wrong")
    return [json.loads(line) for line in content.splitlines()]
