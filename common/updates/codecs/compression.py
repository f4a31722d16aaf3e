"""The base class of the codecs that shrink an upload. Each defines how to pack and unpack a vector.

That vector is the change to the parameters, which is small and centered on zero. Buffers and a
strategy's extras are sent as they are.

A codec that loses much sets `feedback`, and a client then adds what was lost to its next update
(Karimireddy et al., 2019, "Error Feedback Fixes SignSGD and other Gradient Compression Schemes").
"""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ...errors import BadReplyError
from ...strategies.fedavg import Vectors
from ..checks import UpdateBounds, checked_delta
from ..layout import FlatUpdate, attach_extras
from ..round_inputs import ClientRoundInputs, TrainingResult
from ..weights import Weights
from .codec import Codec

PACKED = ".packed."
OVERHEAD = 1024  # The number of bytes by which packing can enlarge a tiny model.


class Compression(Codec):
    """A codec that compresses the change to the parameters, with optional error feedback."""

    feedback: ClassVar[bool] = False

    def pack(self, delta: Tensor) -> Weights:
        """Compress a float32 vector to the tensors that are sent in its place."""
        raise NotImplementedError

    def unpack(self, packed: Weights, size: int) -> Tensor:
        """Decompress an upload to float32. `packed` is untrusted, so read it with `take`."""
        raise NotImplementedError

    @property
    def max_upload_bytes(self) -> int:
        return self.layout.max_bytes + OVERHEAD

    def encode(self, trained: TrainingResult, turn: ClientRoundInputs) -> tuple[Weights, Vectors]:
        layout = self.layout
        whole = attach_extras(trained.new, trained.extras)
        # Packing would hide a NaN from the server, so the client checks for one.
        checked_delta(whole, trained.old, layout, UpdateBounds(math.inf, math.inf))
        delta = layout.flatten(trained.new) - layout.flatten(trained.old)
        if "residual" in turn.codec_state:
            delta += turn.codec_state["residual"]
        packed = self.pack(delta)
        kept = {"residual": delta - self.unpack(packed, len(delta))} if self.feedback else {}
        rest = {
            entry.name: whole[entry.name] for entry in layout.entries_of_kind("buffer", "extra")
        }
        return {PACKED + name: tensor for name, tensor in packed.items()} | rest, kept

    def decode(self, upload: Weights, old: Weights, bounds: UpdateBounds) -> FlatUpdate:
        layout = self.layout
        rest = dict(upload)
        packed = {n.removeprefix(PACKED): rest.pop(n) for n in list(rest) if n.startswith(PACKED)}
        new = layout.unflatten(layout.flatten(old) + self.unpack(packed, layout.parameter_count))
        return checked_delta(rest | new, old, layout, bounds)


def take(packed: Weights, name: str, dtype: torch.dtype, size: int | None) -> Tensor:
    """Return the vector `name` from an upload, or refuse it if its type or size is wrong."""
    tensor = packed.get(name)
    if tensor is None or tensor.dtype != dtype or tensor.shape != (size or tensor.numel(),):
        raise BadReplyError(f"tensor {PACKED}{name} is missing or misshapen")
    return tensor
