"""Finding what matters in a model's answer, which may be a tuple, a dict or an object."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def named(outputs: Any, name: str) -> Any:
    """What a dict or an object has under this name, if anything."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def loss_in(outputs: Any) -> Tensor | None:
    """That which the model has worked out by itself, if it has."""
    first = outputs[0] if type(outputs) in (tuple, list) and outputs else outputs
    found = first if isinstance(first, Tensor) and not first.ndim else named(outputs, "loss")
    return found if isinstance(found, Tensor) else None


def scores_in(outputs: Any) -> Tensor | None:
    """The tensor that answers the question: the logits, or a tuple's first."""
    if isinstance(outputs, Tensor):
        return outputs
    for name in "logits", "out":  # The second is torchvision's, for a segmentation.
        if isinstance(found := named(outputs, name), Tensor):
            return found
    parts = outputs.values() if isinstance(outputs, Mapping) else outputs
    is_nest = isinstance(outputs, Mapping | tuple | list)
    tensors = [part for part in parts if isinstance(part, Tensor) and part.ndim] if is_nest else []
    is_clear = len(tensors) == 1 or (tensors and not isinstance(outputs, Mapping))
    return tensors[0] if is_clear else None
