"""A client's disk cache of frozen weights and pretrained models' configurations.

It saves the server from sending them again in a later run. Each file is named by its checksum, and
is checked against it when it is read. The transport looks into the cache before any training, so
this module does not import PyTorch.
"""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

import filelock

from ..common.files import write_atomically


class BaseModelCache:
    """The folder in which a client caches a base model's frozen weights and its configuration."""

    def __init__(self, cache_dir: Path) -> None:
        self._folder = cache_dir / "bases"

    def path(self, sha256: str, suffix: str) -> Path:
        """Return the path of a cached file. Raise ValueError if `sha256` is not a checksum."""
        # The checksum comes from the server, so it must not be able to name another folder.
        if not re.fullmatch("[0-9a-f]{64}", sha256):
            raise ValueError("it is no checksum")
        return self._folder / f"{sha256}{suffix}"

    def save(self, sha256: str, suffix: str, content: bytes) -> None:
        """Cache a file. A failure is ignored, since the server can send the content again."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._folder / f".{sha256}.lock", timeout=0):
                write_atomically(self.path(sha256, suffix), content)

    def configuration(self, sha256: str) -> bytes | None:
        """Return the cached configuration with this checksum, or None unless it is intact."""
        with suppress(OSError, ValueError):
            content = self.path(sha256, ".json").read_bytes()
            return content if hashlib.sha256(content).hexdigest() == sha256 else None
        return None

    def save_configuration(self, content: bytes) -> None:
        """Cache a pretrained model's configuration under its own checksum."""
        self.save(hashlib.sha256(content).hexdigest(), ".json", content)
