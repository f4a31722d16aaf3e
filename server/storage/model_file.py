"""A safetensors file of the whole model, kept current without writing frozen tensors again.

The moving tensors of each width lie together, and are overwritten in place with one write.
Replacing the file would be safer still, but would cost each round the whole base.
"""

import itertools
from pathlib import Path

from ...common.files import replacing, sync
from ...common.updates.in_place import Encoded
from ...common.updates.weights import Weights, bytes_of

WORTH_IT = 1 << 20  # frozen bytes


class ModelFile:
    def __init__(self, path: Path, frozen: frozenset[str]) -> None:
        self._path, self._frozen = path, frozen
        self._stretches: list[tuple[int, list[str]]] = []  # where moving tensors lie, and which
        self._stamp: object = None  # of the file as it was left

    def write(self, weights: Weights) -> None:
        """Raises OSError."""
        still = sum(weights[name].nbytes for name in self._frozen)
        stamp, self._stamp = self._stamp, None  # If this fails, the next call starts afresh.
        pays = still >= WORTH_IT and 2 * still >= sum(t.nbytes for t in weights.values())
        if pays and stamp and self._path.exists() and stamp == self._look():
            self._overwrite(weights)
        else:
            self._write_whole(weights)
        self._stamp = self._look()

    def _overwrite(self, weights: Weights) -> None:
        parts = [
            (at, b"".join(bytes_of(weights[n]) for n in names)) for at, names in self._stretches
        ]
        with self._path.open("r+b") as file:
            for offset, content in parts:
                file.seek(offset)
                file.write(content)
            file.flush()
            sync(file.fileno())

    def _write_whole(self, weights: Weights) -> None:
        def group(name: str) -> tuple[int, bool]:  # The widest come first, so that all are aligned.
            return -weights[name].itemsize, name in self._frozen

        encoded = Encoded(weights, order := sorted(sorted(weights), key=group))
        with replacing(self._path, patience=0) as file:
            file.writelines(encoded.pieces)
        moving = (list(names) for key, names in itertools.groupby(order, group) if not key[1])
        self._stretches = [(encoded.offsets[names[0]], names) for names in moving]

    def _look(self) -> object:
        found = self._path.stat()  # A further link to it may be someone's backup.
        return found.st_size, found.st_mtime_ns, found.st_ino, found.st_nlink
