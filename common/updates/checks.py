"""What an update must be before it joins a sum, and a global model before it is stored."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError, Refused
from .layout import Difference, Layout, blocks
from .weights import Weights

SCALE = 2**24


@dataclass(frozen=True)
class Bounds:
    """The largest magnitudes that an update may have."""

    weight: float  # of a trainable weight
    change: float  # of any value

    def for_sum_of(self, samples: int) -> "Bounds":
        """Tight enough that a fixed-point sum over this many samples stays within int64."""
        return Bounds(self.weight, min(self.change, 2**62 / SCALE / max(samples, 1)))


def fixed_point(delta: Tensor, samples: int) -> Tensor:
    """rint(samples * delta * 2^24)"""
    return (delta * float(samples * SCALE)).round_().long()


def checked_delta(new: Weights, old: Weights, layout: Layout, bounds: Bounds) -> Difference:
    """Check all of an update: once in the sum, it cannot be taken out again."""
    if difference := layout.difference(new):
        raise Refused(difference)
    delta = Difference(layout, new, old)
    for entry in layout.entries:
        size = magnitude(new[entry.name]) if entry.kind == "parameter" else 0
        change = size + magnitude(old[entry.name]) if entry.kind == "parameter" else math.inf
        if not change < bounds.change:  # As a rule that quick upper bound is enough.
            parts = (magnitude(delta[part]) for part in blocks(entry.span.start, entry.span.stop))
            change = magnitude(torch.tensor(list(parts), dtype=torch.float64))
        if not change < math.inf:
            raise Refused(f"tensor {entry.name} is not finite", "exploded")
        if size > bounds.weight:
            limit = f"max_weight ({bounds.weight:g})"
            raise Refused(f"tensor {entry.name} has a weight beyond {limit}", "oversized")
        if change > bounds.change:
            raise Refused(f"tensor {entry.name} changed by more than {bounds.change:.3g}")
    return delta


def newly_not_finite(new: Weights, old: Weights) -> str | None:
    """The first tensor that has gained an infinity or a NaN. A buffer may have had some before."""

    def finite(tensor: Tensor) -> Tensor:
        return (tensor if tensor.is_complex() else tensor.double()).isfinite()

    changed = (name for name in new if new[name] is not old[name])
    suspect = (name for name in changed if not magnitude(new[name]) < float("inf"))
    return next((name for name in suspect if (finite(old[name]) & ~finite(new[name])).any()), None)


def checked_vectors(vectors: object, hook: str) -> Weights:
    """Copies of the state or the extras that a strategy's hook has returned."""
    if not isinstance(vectors, Mapping):
        raise InputError(f"The strategy's {hook} should return a dict of tensors as its state.")
    for name, value in vectors.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise InputError(
                f"The strategy's {hook} returns {name!r} as {type(value).__name__}. State is "
                "tensors by name, so that it can be stored: write torch.tensor(value)."
            )
    return {name: value.detach().clone() for name, value in vectors.items()}


def checked_penalty(term: object) -> Tensor | None:
    """A term without a gradient would change nothing, in silence."""
    if isinstance(term, Tensor) and term.numel() != 1:
        raise InputError("The strategy's penalty should return one number: take its mean.")
    if isinstance(term, Tensor) and term.requires_grad:
        return term
    if term is not None and term != 0:
        raise InputError(
            "The strategy's penalty has no gradient, so it would change nothing. Build it from the "
            "model's parameters or outputs, without .item(), .data or .detach()."
        )
    return None


def checked_step(result: object) -> tuple[Tensor, Weights]:
    """What a strategy's `step` has returned. The state is copied: it may be a view of the mean."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError("The strategy's step should return a pair: the step, and its next state.")
    return result[0], checked_vectors(result[1], "step")


def refuse_uncovered(layout: Layout) -> None:
    """Under dp, whatever else travelled with the parameters would tell of the data."""
    if buffer := next(layout.only("buffer"), None):
        raise InputError(
            f"dp cannot protect the buffer {buffer.name}: noise would ruin statistics such as "
            "BatchNorm's. Use --norm-layer group, or nn.GroupNorm in a model of your own. Register "
            "a constant with persistent=False."
        )
    if next(layout.only("extra"), None):
        raise InputError("dp cannot protect the extras that this strategy uploads. Use another.")


def magnitude(tensor: Tensor) -> float:
    """The largest absolute value, or NaN if there is one."""
    if not tensor.numel():
        return 0.0
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.abs() if tensor.is_complex() else tensor.float()
    low, high = tensor.aminmax()  # If one is NaN, so is the other.
    return max(-low.item(), high.item())
