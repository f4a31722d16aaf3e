"""Smaller uploads. What is compressed is the change to the parameters, which is small and centred
on zero. Buffers and a strategy's extras travel as they are.

    fp16    half precision
    int8    each block of 256 values as multiples of a 127th of its largest
    topk    only the largest values, as multiples of a 7th of their block's largest, deflated

topk spends its bytes on many coarse values rather than on few exact ones with their indices. It
still loses much, so a client adds what was lost to its next update: error feedback (Karimireddy et
al., 2019, "Error Feedback Fixes SignSGD and other Gradient Compression Schemes"). The other two
lose too little to be worth keeping.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from ...errors import Refused
from ...settings import CompressionSettings
from ..layout import Layout
from ..weights import Weights

VALUES, STEPS = ".packed.values", ".packed.steps"
BLOCK = 256
OVERHEAD = 1024  # bytes by which a tiny model can grow from being packed


def pack(delta: Tensor, settings: CompressionSettings) -> Weights:
    if settings.compress == "fp16":
        return {VALUES: delta.half()}
    if settings.compress == "int8":
        return _quantise(delta, 127)
    size, dropped = delta.abs(), len(delta) - math.ceil(settings.topk_ratio * len(delta))
    least = float(np.partition(size.numpy(), dropped)[dropped])
    packed = _quantise(delta * (size >= least), 7)
    # The zeros mark the places, and cost about a bit each or, in long runs, far less.
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    stream = deflater.compress(packed[VALUES].numpy().tobytes()) + deflater.flush()
    return packed | {VALUES: torch.frombuffer(bytearray(stream), dtype=torch.uint8)}


def unpack(packed: Weights, size: int, settings: CompressionSettings) -> Tensor:
    if settings.compress == "fp16":
        return _take(packed, VALUES, torch.float16, size).float()
    if settings.compress == "topk":
        stream = _take(packed, VALUES, torch.uint8, None).numpy().tobytes()
        try:  # The limit keeps a small upload from inflating to any size.
            codes = zlib.decompressobj().decompress(stream, size + 1)
        except zlib.error as error:
            raise Refused("its compressed values are damaged") from error
        packed = packed | {VALUES: torch.tensor(np.frombuffer(codes, np.int8))}
    steps = _take(packed, STEPS, torch.float32, math.ceil(size / BLOCK))
    return (_blocks(_take(packed, VALUES, torch.int8, size)) * steps[:, None]).view(-1)[:size]


def expand(upload: Weights, old: Weights, layout: Layout, settings: CompressionSettings) -> Weights:
    """The server's half: the upload as it would have been without compression."""
    if settings.compress == "none":
        return upload
    delta = unpack(upload, layout.parameters, settings)
    rest = {name: tensor for name, tensor in upload.items() if name not in (VALUES, STEPS)}
    return rest | layout.unflatten(layout.flatten(old) + delta)


def _quantise(values: Tensor, levels: int) -> Weights:
    blocks = _blocks(values)
    steps = blocks.abs().amax(1) / levels
    codes = (blocks / steps.clamp(min=1e-30)[:, None]).round_().to(torch.int8)
    return {VALUES: codes.view(-1)[: len(values)], STEPS: steps}


def _blocks(values: Tensor) -> Tensor:
    return torch.nn.functional.pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)


def _take(packed: Weights, name: str, dtype: torch.dtype, size: int | None) -> Tensor:
    tensor = packed.get(name)
    if tensor is None or tensor.dtype != dtype or tensor.shape != (size or tensor.numel(),):
        raise Refused(f"tensor {name} is missing or misshapen")
    return tensor
