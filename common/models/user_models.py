"""Work with a user's own model: build it, initialize its lazy layers, and read its outputs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BadReplyError, FedloomError, InputError
from ..settings import CUSTOM
from ..settings.model import PRETRAINED
from ..text import did_you_mean
from ..train_modes import TrainModeSnapshot
from ..user_modules import describe_user_error, import_user_module
from .builtin import ImageShape


def build_user_model(name: str, shape: ImageShape, classes: int) -> nn.Module:
    """Call the function that `name` points to, as in "my_net.py:build", and check its model.

    This runs the named code, so `name` must come from this machine's user and never from a server.
    """
    if name in (CUSTOM, PRETRAINED):  # A server may send either, and neither is a location.
        raise InputError(
            "This run's model is its author's own. Name this machine's copy, as in "
            "--model my_net.py:build."
        )
    location, _, function_name = name.rpartition(":")
    try:
        module = import_user_module(location, "model")
        build = getattr(module, function_name, None)
        if not callable(build):
            hint = did_you_mean(function_name, dir(module))
            raise InputError(f"{location} has no function {function_name}.{hint}")
        model = build()
    except InputError:
        raise
    except Exception as error:
        cause = describe_user_error(location, error)
        raise InputError(f"Cannot build the model {name}: {cause}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returns {type(model).__name__}, and should return an nn.Module.")
    _check_on_blank_images(model, name, shape, classes)
    return model


@torch.no_grad()
def _check_on_blank_images(model: nn.Module, name: str, shape: ImageShape, classes: int) -> None:
    """Pass two blank images through the model, to find a wrong shape before any client does.

    This also initializes any lazy layers.
    """
    height, width, channels = shape
    modes = TrainModeSnapshot(model)
    try:
        outputs = model.cpu().eval()(torch.zeros(2, channels, height, width))
    except Exception as error:
        cause = describe_user_error(name.rpartition(":")[0], error)
        raise InputError(
            f"{name} fails on images of {channels}x{height}x{width}: {cause}. "
            "Check --image-size and --grey."
        ) from error
    modes.restore()
    logits = find_logits(outputs)
    actual = type(outputs).__name__ if logits is None else list(logits.shape)
    if actual != [2, classes]:
        raise InputError(f"{name} answers 2 images with {actual}, and there are {classes} classes.")


def initialize_lazy_layers(
    model: nn.Module, pass_batch: Callable[[nn.Module], None] | None
) -> None:
    """Give lazy layers and quantization observers their shapes, by passing one batch through.

    Every copy of the model must have the same tensors before round 1. Buffers that already had a
    shape keep their values, so that nothing about the batch stays in the model.

    Args:
        model: The model, which is changed in place.
        pass_batch: A function that calls a model on one batch, or None if there is no data.
    """
    shapeless = _shapeless_tensors(model)
    if not shapeless:
        return
    if pass_batch is None:
        if lazy := _lazy_tensors(model):
            raise InputError(
                f"The model's {lazy[0]} gets its shape from a batch, and the server has none. Give "
                "it a test set, or pass one batch through the model first."
            )
        return
    saved = {name: each.clone() for name, each in model.named_buffers() if name not in shapeless}
    modes = TrainModeSnapshot(model)
    try:
        pass_batch(model.eval())
        if _lazy_tensors(model):  # For example, a head that only training uses.
            pass_batch(model.train())
    except FedloomError:
        raise
    except Exception as error:
        if lazy := _lazy_tensors(model):
            cause = (
                error if isinstance(error, BadReplyError) else f"{type(error).__name__}: {error}"
            )
            raise InputError(
                f"The model's {lazy[0]} gets its shape from a batch, and that failed ({cause}). "
                "Pass one batch through the model first."
            ) from error
    finally:
        modes.restore()
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:
                buffer.copy_(saved[name])
    for name, module in model.named_modules():
        if f"{name}.running_mean" in shapeless and not _lazy_tensors(module):
            module.reset_running_stats()


def _lazy_tensors(model: nn.Module) -> list[str]:
    """Return the names of the model's uninitialized parameters and buffers."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def _shapeless_tensors(model: nn.Module) -> set[str]:
    """Return the names of the model's tensors that get their shape only in a forward pass.

    They are the tensors of lazy layers, and empty buffers such as a quantization observer's.
    """
    lazy = set(_lazy_tensors(model))
    empty = {name for name, each in model.named_buffers() if name not in lazy and not each.numel()}
    return lazy | empty


def output_field(outputs: Any, name: str) -> Any:
    """Return the key or attribute `name` of a model's output, or None if it has neither."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def find_loss(outputs: Any) -> Tensor | None:
    """Return the loss in a model's output, if the model computes its own loss.

    That is a scalar output, a scalar that comes first in a tuple, or a field named "loss".
    """
    first = outputs[0] if type(outputs) in (tuple, list) and outputs else outputs
    if isinstance(first, Tensor) and not first.ndim:
        return first
    loss = output_field(outputs, "loss")
    return loss if isinstance(loss, Tensor) else None


def find_logits(outputs: Any) -> Tensor | None:
    """Return the predictions in a model's output, or None if it is unclear which tensor they are.

    They are the output itself, its field "logits" or "out", a tuple's first tensor, or a dict's
    only tensor. Scalars inside a tuple or dict do not count.
    """
    if isinstance(outputs, Tensor):
        return outputs
    for name in "logits", "out":  # torchvision's segmentation models use "out".
        field = output_field(outputs, name)
        if isinstance(field, Tensor):
            return field
    if not isinstance(outputs, Mapping | tuple | list):
        return None
    values = outputs.values() if isinstance(outputs, Mapping) else outputs
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim]
    is_ambiguous = isinstance(outputs, Mapping) and len(tensors) > 1
    return tensors[0] if tensors and not is_ambiguous else None
