"""Top-k sparsification, which uploads only the largest values of an update.

It spends its bytes on many coarse values rather than on a few exact ones with their indices.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from ...errors import BadReplyError
from ..weights import Weights
from .compression import take
from .int8 import Int8


class TopK(Int8):
    """Compresses an update by setting all values to zero except those of the largest magnitude.

    The remaining values are scaled and rounded to integers from -7 to 7. The result is then
    compressed with zlib.
    """

    levels = 7
    feedback = True

    def pack(self, delta: Tensor) -> Weights:
        magnitudes = delta.abs()
        dropped = len(delta) - math.ceil(self.settings.topk_ratio * len(delta))
        threshold = float(np.partition(magnitudes.numpy(), dropped)[dropped])
        packed = super().pack(delta * (magnitudes >= threshold))
        # The zeros stand in for indices. Each costs about a bit, and far less in a long run.
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)
        stream = deflater.compress(packed["values"].numpy().tobytes()) + deflater.flush()
        return packed | {"values": torch.frombuffer(bytearray(stream), dtype=torch.uint8)}

    def unpack(self, packed: Weights, size: int) -> Tensor:
        stream = take(packed, "values", torch.uint8, None).numpy().tobytes()
        try:  # The limit keeps a small upload from inflating to any size.
            codes = zlib.decompressobj().decompress(stream, size + 1)
        except zlib.error as error:
            raise BadReplyError("its compressed values are damaged") from error
        values = torch.tensor(np.frombuffer(codes, np.int8))
        return super().unpack(packed | {"values": values}, size)
