"""A safetensors file of the whole model, kept current without writing frozen tensors again.

The moving tensors of each width lie together, and are overwritten in place with one write.
Replacing the file would be safer still, but would cost each round the whole base.
"""

import itertools
import json
from pathlib import Path

import torch

from ...common.files import replace, replacing, sync
from ...common.updates.weights import Weights, encode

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
        if still < WORTH_IT or 2 * still < sum(tensor.nbytes for tensor in weights.values()):
            replace(self._path, encode(weights), patience=0)
        elif stamp and self._path.exists() and stamp == self._look():
            self._overwrite(weights)
        else:
            self._write_whole(weights)
        self._stamp = self._look()

    def _overwrite(self, weights: Weights) -> None:
        parts = [(at, b"".join(_bytes(weights[n]) for n in names)) for at, names in self._stretches]
        with self._path.open("r+b") as file:
            for offset, content in parts:
                file.seek(offset)
                file.write(content)
            file.flush()
            sync(file.fileno())

    def _write_whole(self, weights: Weights) -> None:
        def group(name: str) -> tuple[int, bool]:  # The widest come first, so that all are aligned.
            return -weights[name].itemsize, name in self._frozen

        order = sorted(sorted(weights), key=group)
        ends = itertools.accumulate(weights[name].nbytes for name in order)
        spans = {n: [end - weights[n].nbytes, end] for n, end in zip(order, ends, strict=True)}
        types = {dtype: _type_name(dtype) for dtype in {t.dtype for t in weights.values()}}
        header = json.dumps(
            {
                n: {"dtype": types[weights[n].dtype], "shape": weights[n].shape, "data_offsets": at}
                for n, at in spans.items()
            }
        ).encode()
        header += b" " * (-len(header) % 8)
        with replacing(self._path, patience=0) as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.writelines(_bytes(weights[name]) for name in order)
        moving = (list(names) for key, names in itertools.groupby(order, group) if not key[1])
        self._stretches = [(8 + len(header) + spans[names[0]][0], names) for names in moving]

    def _look(self) -> object:
        found = self._path.stat()  # A further link to it may be someone's backup.
        return found.st_size, found.st_mtime_ns, found.st_ino, found.st_nlink


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def _type_name(dtype: torch.dtype) -> str:
    return str(json.loads(encode({"x": torch.empty(0, dtype=dtype)})[8:])["x"]["dtype"])
