"""Checks on clients' updates, on the new global model, and on what a strategy's hooks return."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import BadReplyError, InputError
from .layout import LazyDelta, UpdateLayout, blocks
from .weights import Weights

SCALE = 2**24  # Updates are summed as integers, in units of 1 / SCALE.
VECTOR = "vector"  # The name of the int64 vector in an upload of sums, and in their total.
HEADER_BYTES = 256  # An upper bound on the size of an upload's header, if it has one tensor.


@dataclass(frozen=True)
class UpdateBounds:
    """The largest absolute values that an update may have."""

    weight: float  # The limit for a trainable weight.
    change: float  # The limit for the change to any value.

    def for_sum_of(self, samples: int) -> "UpdateBounds":
        """Return limits on an update's values under which a round's sum cannot overflow int64.

        The server multiplies each update by its client's number of samples, and adds the results as
        fixed-point integers. `samples` is the total over all clients in the sum.
        """
        return UpdateBounds(self.weight, min(self.change, 2**62 / SCALE / max(samples, 1)))


def fixed_point(delta: Tensor, samples: int) -> Tensor:
    """Convert an update to integers, weighted by its samples: rint(samples * delta * 2^24)."""
    return (delta * float(samples * SCALE)).round_().long()


def checked_delta(
    new: Weights, old: Weights, layout: UpdateLayout, bounds: UpdateBounds
) -> LazyDelta:
    """Return the change from `old` to `new`, or refuse it if it is malformed or too large.

    The whole update is checked first, because it cannot be taken out of a sum again.
    """
    if difference := layout.find_mismatch(new):
        raise BadReplyError(difference)
    delta = LazyDelta(layout, new, old)
    for entry in layout.entries:
        size = magnitude(new[entry.name]) if entry.kind == "parameter" else 0
        change = size + magnitude(old[entry.name]) if entry.kind == "parameter" else math.inf
        if not change < bounds.change:  # The quick upper bound above is usually enough.
            parts = (magnitude(delta[part]) for part in blocks(entry.span.start, entry.span.stop))
            change = magnitude(torch.tensor(list(parts), dtype=torch.float64))
        if not change < math.inf:
            raise BadReplyError(f"tensor {entry.name} is not finite", "exploded")
        if size > bounds.weight:
            limit = f"max_weight ({bounds.weight:g})"
            raise BadReplyError(f"tensor {entry.name} has a weight beyond {limit}", "oversized")
        if change > bounds.change:
            raise BadReplyError(f"tensor {entry.name} changed by more than {bounds.change:.3g}")
    return delta


def newly_not_finite(new: Weights, old: Weights) -> str | None:
    """Return the name of the first tensor that has gained an infinity or a NaN, if any.

    A buffer, such as an attention mask, may have had some from the start.
    """

    def finite(tensor: Tensor) -> Tensor:
        return (tensor if tensor.is_complex() else tensor.double()).isfinite()

    changed = (name for name in new if new[name] is not old[name])
    suspect = (name for name in changed if not magnitude(new[name]) < float("inf"))
    return next((name for name in suspect if (finite(old[name]) & ~finite(new[name])).any()), None)


def checked_vectors(vectors: object, hook: str) -> Weights:
    """Check that a strategy's method has returned a dict of tensors, and return copies of them."""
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
    """Check that a strategy's penalty is one number with a gradient, and return it or None."""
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
    """Check the parameter change and the state from a strategy's `step`, and copy the state."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError("The strategy's step should return a pair: the step, and its next state.")
    return result[0], checked_vectors(result[1], "step")


def read_vector(upload: Weights, length: int) -> Tensor:
    """Return the int64 vector in an upload, or refuse it if its type or length is wrong."""
    vector = upload.get(VECTOR)
    if vector is None or vector.dtype != torch.int64 or vector.shape != (length,):
        raise BadReplyError(f"it is not a vector of {length:,} integers")
    return vector


def magnitude(tensor: Tensor) -> float:
    """Return the largest absolute value in a tensor, or NaN if it has one."""
    if not tensor.numel():
        return 0.0
    if tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.abs() if tensor.is_complex() else tensor.float()
    low, high = tensor.aminmax()  # If one is NaN, so is the other.
    return max(-low.item(), high.item())
