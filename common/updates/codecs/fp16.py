"""Compression to half precision, which loses too little to need error feedback."""

import torch
from torch import Tensor

from ..weights import Weights
from .compression import Compression, take


class Float16(Compression):
    """Uploads the update as float16, in half the bytes."""

    def pack(self, delta: Tensor) -> Weights:
        return {"values": delta.half()}

    def unpack(self, packed: Weights, size: int) -> Tensor:
        return take(packed, "values", torch.float16, size).float()
