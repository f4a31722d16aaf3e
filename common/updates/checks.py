"""What an update must be before it joins a sum: within bounds, and in fixed point."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import Refused
from .layout import Layout
from .weights import Weights

SCALE = 2**24
BLOCK = 1 << 18  # values handled at a time, so that no temporary is as large as the model


@dataclass(frozen=True)
class Bounds:
    weight: float  # of a trainable weight
    change: float  # of any value


def fixed_point(delta: Tensor, samples: int) -> Tensor:
    return (delta * float(samples * SCALE)).round_().long()


def checked_delta(new: Weights, old: Weights, layout: Layout, bounds: Bounds) -> Tensor:
    """Check all of an update: once in the sum, it cannot be taken out again."""
    if difference := layout.difference(new):
        raise Refused(difference)
    delta = layout.delta(new, old)
    for entry in layout.entries:
        change = magnitude(delta[entry.span])
        if not change < float("inf"):
            raise Refused(f"tensor {entry.name} is not finite")
        if entry.kind == "parameter" and magnitude(new[entry.name]) > bounds.weight:
            limit = f"max_weight ({bounds.weight:g})"
            raise Refused(f"tensor {entry.name} has a weight beyond {limit}")
        if change > bounds.change:
            raise Refused(f"tensor {entry.name} changed by more than {bounds.change:.3g}")
    return delta


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value, or NaN if there is one."""
    if not tensor.numel():
        return 0.0
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.abs() if tensor.is_complex() else tensor.float()
    low, high = tensor.aminmax()
    return torch.maximum(-low, high).item()
