"""Half precision: half the bytes, and too little lost to be worth feeding back."""

import torch
from torch import Tensor

from ..weights import Weights
from .compression import Compression, take


class Half(Compression):
    def pack(self, delta: Tensor) -> Weights:
        return {"values": delta.half()}

    def unpack(self, packed: Weights, size: int) -> Tensor:
        return take(packed, "values", torch.float16, size).float()
