"""The codec of secure aggregation: the very integers that the server would have added, masked.

The server cannot check them any more, so the client does. Nor can it decode one upload: only the
sum of a round's uploads means anything, once `server/privacy/unmasking.py` has unmasked it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ....proto import federation_pb2 as pb
from ...errors import Refused
from ...privacy.mechanisms import MASKS
from ...strategies.fedavg import Vectors
from ..checks import Bounds, checked_delta, fixed_point
from ..layout import attach_extras
from ..turn import Trained, Turn
from ..weights import Weights, checksum, encode
from .codec import Codec, tensors_in

TAIL = 2  # after the update come the weighted loss, and a 1 that counts the client


@dataclass(frozen=True)
class Masks(Codec):
    mechanism = MASKS

    # On a client: masks a vector in place, given the checksum of the parameters trained from.
    mask: Callable[[pb.TrainRequest, Tensor, str], None] | None = None

    @property
    def most_bytes(self) -> int:
        return 8 * (self.layout.size + TAIL) + 256

    def encode(self, trained: Trained, turn: Turn) -> tuple[bytes, Vectors]:
        assert self.mask, "only a client encodes"
        masking, whole = turn.request.masking, attach_extras(trained.new, trained.extras)
        bounds = Bounds(masking.max_weight, masking.max_change)
        delta = checked_delta(whole, trained.old, self.layout, bounds)[:]
        if not math.isfinite(own := trained.figures.get("loss", 0.0)):
            raise Refused("its loss is not finite", "exploded")
        most = 2**38 / turn.weight / max(len(masking.sealed), 1)  # so that the sum cannot wrap
        loss = torch.tensor([own], dtype=torch.float64).clamp_(-most, most)
        weighted = [fixed_point(part, turn.weight) for part in (delta, loss)]
        vector = torch.cat([*weighted, torch.tensor([1])])
        self.mask(turn.request, vector, checksum(self.layout.trainable(trained.old)))
        return encode({"masked": vector}), {}

    def decode(self, upload: bytes, old: Weights, bounds: Bounds) -> Tensor:
        masked = tensors_in(upload).get("masked")
        if masked is None or (masked.dtype, masked.shape) != (
            torch.int64,
            (self.layout.size + TAIL,),
        ):
            raise Refused("it is not a masked vector of the model's size")
        return masked
