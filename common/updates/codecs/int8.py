"""Quantization to one byte for each value."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ..weights import Weights
from .compression import Compression, take

BLOCK = 256


class Int8(Compression):
    """Quantizes each block of 256 values to multiples of 1/127 of the block's largest value."""

    levels: ClassVar[int] = 127  # The number of steps on each side of zero.

    def pack(self, delta: Tensor) -> Weights:
        blocks = _blocks(delta)
        steps = blocks.abs().amax(1) / self.levels
        codes = (blocks / steps.clamp(min=1e-30)[:, None]).round_().to(torch.int8)
        return {"values": codes.view(-1)[: len(delta)], "steps": steps}

    def unpack(self, packed: Weights, size: int) -> Tensor:
        steps = take(packed, "steps", torch.float32, math.ceil(size / BLOCK))
        return (_blocks(take(packed, "values", torch.int8, size)) * steps[:, None]).view(-1)[:size]


def _blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
