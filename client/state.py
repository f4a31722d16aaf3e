"""A shard's state on a disk: the last version that counted, and those that may yet count.

A client cannot know whether its update went into the global model until its next request names the
last exchange that counted. So it stores each new state before it replies, in a file of its own:

    clients/RUN-SHARD/ROUND-EXCHANGE-CHECKSUM.safetensors
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from ..common.files import replace
from ..common.messages import Request, run_tag

CLIENTS = "clients"
NAME = re.compile(r"[0-9]+-\w{16}-\w{16}\.safetensors")


class StateStore:
    def __init__(self, root: Path, run: str, shard: int, key: int) -> None:
        """`key` stands for the data, so that no client with other data takes this state."""
        self.folder, self._key = root / f"{run_tag(run)}-{shard}", key
        self._unwritten: dict[str, bytes] = {}  # by name: empty states, and any that failed

    def recall(self, request: Request) -> bytes | None:
        """The state to go on from, which is empty at first. None if it is lost or damaged."""
        if not request.last_counted:
            return b""
        wanted = self._tag(request.last_counted)
        for name in [*self._unwritten, *self._files()]:
            with suppress(OSError):
                if name.split("-")[1] == wanted:
                    held = self._unwritten.get(name)
                    content = (self.folder / name).read_bytes() if held is None else held
                    if name.endswith(f"-{_digest(content)}.safetensors"):
                        return content
        return None

    def keep(self, request: Request, content: bytes) -> None:
        """Store the state that this request has led to. After an OSError, it is in memory only."""
        number, counted = request.round, self._tag(request.last_counted)

        def is_needed(name: str) -> bool:
            """Any try at this round may be the one that a checkpoint, or its spare, has counted."""
            made_in, exchange, _ = name.split("-")
            return int(made_in) >= number or exchange == counted

        name = f"{number}-{self._tag(request.exchange)}-{_digest(content)}.safetensors"
        self._unwritten = {n: held for n, held in self._unwritten.items() if is_needed(n)}
        self._unwritten[name] = content
        if content:
            self.keep_file(name, content)
            del self._unwritten[name]
        for old in self._files():
            if not is_needed(old):
                _delete(self.folder / old)

    def keep_file(self, name: str, content: bytes) -> None:
        for folder in self.folder.parent, self.folder:  # A deleted run folder stays deleted.
            folder.mkdir(0o700, exist_ok=True)
        for draft in self.folder.glob(".*.tmp"):  # of a client that was killed as it wrote
            _delete(draft)
        replace(self.folder / name, content, 0o600)

    def _files(self) -> list[str]:
        with suppress(OSError):
            return [path.name for path in self.folder.iterdir() if NAME.fullmatch(path.name)]
        return []

    def _tag(self, exchange: str) -> str:
        return _digest(f"{self._key} {exchange}".encode())


def _delete(path: Path) -> None:
    with suppress(OSError):  # A virus scanner may have it open. The next turn tries again.
        path.unlink()


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
