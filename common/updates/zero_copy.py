"""Reading and writing the safetensors format without copying the tensors' values.

The safetensors library copies a model once or twice each way, which would limit the size of the
models that a server can handle. The format is:

    8 bytes: the header's length | the header, in JSON | the tensors' values, one after another
"""

import json
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import torch

from .weights import Weights, bytes_of

TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "C64": torch.complex64,
    "BOOL": torch.bool,
}
NAMES = {dtype: name for name, dtype in TYPES.items()}
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class SafetensorsView:
    """Tensors in the safetensors format, which can be sliced like bytes but are not copied."""

    def __init__(
        self, weights: Weights, order: Sequence[str] = (), metadata: dict[str, str] | None = None
    ) -> None:
        """Arrange tensors as a safetensors file.

        For alignment, a given `order` must list the widest types first.
        """
        order = order or sorted(weights, key=lambda name: (-weights[name].itemsize, name))
        ends = accumulate(weights[name].nbytes for name in order)
        spans = {n: [end - weights[n].nbytes, end] for n, end in zip(order, ends, strict=True)}
        entries = {
            n: {"dtype": NAMES[weights[n].dtype], "shape": weights[n].shape, "data_offsets": span}
            for n, span in spans.items()
        }
        described = {"__metadata__": metadata} if metadata else {}
        header = json.dumps(
            {**described, **entries}, separators=(",", ":"), ensure_ascii=False
        ).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header
        self.offsets = {name: len(header) + span[0] for name, span in spans.items()}
        self.pieces = [memoryview(header), *(bytes_of(weights[n]) for n in order)]
        self._starts = [0, *accumulate(map(len, self.pieces))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(len(self))
        touched = range(bisect_right(self._starts, start) - 1, bisect_right(self._starts, stop - 1))
        placed = ((self.pieces[index], self._starts[index]) for index in touched)
        return b"".join(piece[max(start - at, 0) : stop - at] for piece, at in placed)


def views_of(payload: bytes) -> Weights:
    """Deserialize safetensors. The tensors share the memory of `payload` if it is a bytearray."""
    buffer = payload if isinstance(payload, bytearray) else bytearray(payload)
    first = at = 8 + int.from_bytes(buffer[:8], "little")
    tensors = {}
    try:
        if first > min(len(buffer), MAX_HEADER_BYTES):
            raise ValueError
        entries = json.loads(buffer[8:first].decode())
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = TYPES[entry["dtype"]], entry["shape"]
            if (
                not all(type(side) is int and 0 <= side < 2**40 for side in shape[:65])
                or shape[64:]
            ):
                raise ValueError
            end = at + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [at - first, end - first] or end > len(buffer):
                raise ValueError
            own = memoryview(buffer)[at:end] if at % dtype.itemsize == 0 else buffer[at:end]
            flat = torch.frombuffer(own, dtype=dtype) if own else torch.empty(0, dtype=dtype)
            tensors[name], at = flat.view(shape), end
        if at != len(buffer):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError("it is not valid safetensors") from error
    return tensors
