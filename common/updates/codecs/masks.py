"""The codec of secure aggregation: the very integers that the server would have added, masked.

The server cannot check them any more, so the client does. Nor can it decode one upload: only the
sum of a round's uploads means anything, once `server/privacy/unmasking.py` has unmasked it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import Refused
from ...federation import HEADER_BYTES, VECTOR, read_vector
from ...messages import Masking
from ...privacy.mechanisms import MASKS
from ...strategies.fedavg import Vectors
from ..checks import Bounds, checked_delta, fixed_point
from ..layout import attach_extras
from ..turn import Trained, Turn
from ..weights import Weights, checksum
from .codec import Codec

TAIL = 2  # after the update come the weighted loss, and a 1 that counts the client


@dataclass(frozen=True)
class Masks(Codec):
    mechanism = MASKS

    # On a client: masks a vector in place, given the checksum of the parameters trained from.
    mask: Callable[[Masking | None, Tensor, str], None] | None = None

    @property
    def max_upload_bytes(self) -> int:
        return 8 * (self.layout.size + TAIL) + HEADER_BYTES

    def encode(self, trained: Trained, turn: Turn) -> tuple[Weights, Vectors]:
        assert self.mask, "only a client encodes"
        whole = attach_extras(trained.new, trained.extras)
        bounds = Bounds(turn.request.max_weight, turn.request.max_change)
        delta = checked_delta(whole, trained.old, self.layout, bounds)[:]
        if not math.isfinite(own := trained.figures.get("loss", 0.0)):
            raise Refused("its loss is not finite", "exploded")
        peers = len(turn.masking.sealed) if turn.masking else 0
        most = 2**38 / turn.weight / max(peers, 1)  # so that the sum cannot wrap
        loss = torch.tensor([own], dtype=torch.float64).clamp_(-most, most)
        weighted = [fixed_point(part, turn.weight) for part in (delta, loss)]
        vector = torch.cat([*weighted, torch.tensor([1])])
        self.mask(turn.masking, vector, checksum(self.layout.trainable(trained.old)))
        return {VECTOR: vector}, {}

    def decode(self, upload: Weights, old: Weights, bounds: Bounds) -> Tensor:
        return read_vector(upload, self.layout.size + TAIL)
