"""Encodes a client's update for secure aggregation, as integers with random masks added.

The server cannot check a masked update, so the client checks its own. The server cannot decode one
either: only the sum of a round's uploads has a meaning, once `server/privacy/secure_aggregation.py`
has unmasked it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import BadReplyError
from ...messages import Masking
from ...strategies.fedavg import Vectors
from ..checks import HEADER_BYTES, VECTOR, UpdateBounds, checked_delta, fixed_point, read_vector
from ..layout import attach_extras
from ..round_inputs import ClientRoundInputs, TrainingResult
from ..weights import Weights, checksum
from .codec import Codec

TRAILER_LENGTH = 2  # The update is followed by the weighted loss, and a 1 that counts the client.


@dataclass(frozen=True)
class MaskingCodec(Codec):
    """Encodes an update as fixed-point integers, and adds secure aggregation's random masks."""

    # Masks a vector in place, given the checksum of the parameters that training started from.
    # Only a client has it.
    mask: Callable[[Masking | None, Tensor, str], None] | None = None

    @property
    def max_upload_bytes(self) -> int:
        """The size of an upload under secure aggregation, with room for its header."""
        return 8 * (self.layout.size + TRAILER_LENGTH) + HEADER_BYTES

    def encode(self, trained: TrainingResult, turn: ClientRoundInputs) -> tuple[Weights, Vectors]:
        """Encode a client's update for secure aggregation, which hides it under random masks.

        The update is multiplied by the client's weight in the mean, and converted to integers
        before the masks are added. The server cannot read the result, so the client itself checks
        that the update's values are within the server's limits.
        """
        assert self.mask, "only a client encodes"
        with_extras = attach_extras(trained.new, trained.extras)
        bounds = UpdateBounds(turn.request.max_weight, turn.request.max_change)
        delta = checked_delta(with_extras, trained.old, self.layout, bounds)[:]

        loss = trained.metrics.get("loss", 0.0)
        if not math.isfinite(loss):
            raise BadReplyError("its loss is not finite", "exploded")
        num_peers = len(turn.masking.sealed) if turn.masking else 0
        max_loss = 2**38 / turn.weight / max(num_peers, 1)  # The sum must not wrap around.
        clamped_loss = torch.tensor([loss], dtype=torch.float64).clamp_(-max_loss, max_loss)

        weighted = [fixed_point(values, turn.weight) for values in (delta, clamped_loss)]
        vector = torch.cat([*weighted, torch.tensor([1])])
        self.mask(turn.masking, vector, checksum(self.layout.trainable(trained.old)))
        return {VECTOR: vector}, {}

    def decode(self, upload: Weights, old: Weights, bounds: UpdateBounds) -> Tensor:
        """Return the upload's integer vector, still hidden by the masks of secure aggregation."""
        return read_vector(upload, self.layout.size + TRAILER_LENGTH)
