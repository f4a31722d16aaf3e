"""Passing a batch through a model as a plain loop would."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..data.survey import target_key
from ..errors import Refused

USE_A_STEP = "give training_step, a function from the model and a batch to its loss"


class Answer(NamedTuple):
    outputs: Any
    targets: Any  # the inputs, if the batch has none
    labelled: bool = True


def forward(model: nn.Module, batch: Any) -> Answer:
    """
    (input, target)         model(input)
    (a, b, ..., target)     model(a, b, ...)
    a dict                  model(**batch), without its target unless the model takes that
    anything else           model(batch)
    """
    if isinstance(batch, Mapping):
        key, inputs = target_key(batch), dict(batch)
        if key and not _accepts(model, **inputs):
            del inputs[key]
        if not _accepts(model, **inputs):
            raise Refused(
                f"a dict goes in as model(**batch), and the model's forward does not take "
                f"{', '.join(map(str, inputs))}: rename the keys, or {USE_A_STEP}"
            )
        return Answer(model(**inputs), batch[key] if key else batch, bool(key))
    parts = batch if type(batch) in (tuple, list) or hasattr(batch, "_fields") else [batch]
    if len(parts) == 1 or hasattr(batch, "batch_sizes"):  # A PackedSequence is a named tuple.
        only = parts[0] if len(parts) == 1 else batch
        return Answer(model(only), only, labelled=False)
    *arguments, targets = parts
    if len(arguments) == 1 and not isinstance(first := arguments[0], Tensor):
        if isinstance(first, Mapping) and len(first) > 1 and _names_all(model, first):
            return Answer(model(**first), targets)
        if type(first) in (tuple, list) and not _accepts(model, first):
            arguments = list(first)
    if len(arguments) > 1 and not _accepts(model, *arguments):
        raise Refused(
            f"its batches have {len(arguments)} inputs before the target, which the model's "
            f"forward does not take: {USE_A_STEP}"
        )
    return Answer(model(*arguments), targets)


def targets_in(batch: Any) -> Any:
    """Those of `forward`'s answer."""
    if isinstance(batch, Mapping):
        return batch[key] if (key := target_key(batch)) else batch
    has_parts = type(batch) in (tuple, list) or hasattr(batch, "_fields")
    return batch[-1] if has_parts and not hasattr(batch, "batch_sizes") else batch


def _accepts(model: nn.Module, /, *arguments: Any, **named: Any) -> bool:
    try:
        with suppress(ValueError):  # Compiled code may have no signature.
            inspect.signature(model.forward).bind(*arguments, **named)
    except TypeError:
        return False
    return True


def _names_all(model: nn.Module, inputs: Mapping[Any, Any]) -> bool:
    with suppress(ValueError):
        return inputs.keys() <= inspect.signature(model.forward).parameters.keys()
    return False
