"""The folder of a client's bases. The stream looks into it, and so it imports no PyTorch."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import filelock

from ..common.files import replace


class Shelf:
    def __init__(self, cache: Path) -> None:
        self._folder = cache / "bases"

    def file(self, sha256: str, suffix: str) -> Path:
        """Raises ValueError if a server has sent something else for a checksum."""
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise ValueError("it is no checksum")
        return self._folder / f"{sha256}{suffix}"

    def keep(self, sha256: str, suffix: str, content: bytes) -> None:
        """Without a disk to write to, the next run only has to send it again."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._folder / f".{sha256}.lock", timeout=0):
                replace(self.file(sha256, suffix), content)

    def configuration(self, sha256: str) -> bytes | None:
        with suppress(OSError, ValueError):
            content = self.file(sha256, ".json").read_bytes()
            return content if hashlib.sha256(content).hexdigest() == sha256 else None
        return None

    def keep_configuration(self, content: bytes) -> None:
        self.keep(hashlib.sha256(content).hexdigest(), ".json", content)
