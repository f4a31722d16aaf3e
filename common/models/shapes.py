"""Layers that take their shapes from the first batch: lazy ones, and quantisation's observers."""

from collections.abc import Callable

import torch
from torch import nn

from ..errors import FedloomError, InputError, Refused
from ..modes import Modes


def give_shapes(model: nn.Module, pass_batch: Callable[[nn.Module], None] | None) -> None:
    """Every copy of the model must have the same tensors before round 1. Those that already have
    their shapes keep their values, so that nothing of the batch stays in them."""
    if not (shapeless := _shapeless(model)):
        return
    if pass_batch is None:
        if lazy := _lazy(model):
            raise InputError(
                f"The model's {lazy[0]} gets its shape from a batch, and the server has none. Give "
                "it a test set, or pass one batch through the model first."
            )
        return
    before = {n: b.clone() for n, b in model.named_buffers() if n not in shapeless}
    modes = Modes(model)
    try:
        pass_batch(model.eval())
        if late := _lazy(model):  # such as a head that only training uses
            pass_batch(model.train())
    except FedloomError:
        raise
    except Exception as error:
        if late := _lazy(model):
            cause = error if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
            raise InputError(
                f"The model's {late[0]} gets its shape from a batch, and that failed ({cause}). "
                "Pass one batch through the model first."
            ) from error
    finally:
        modes.restore()
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name in before and before[name].shape == buffer.shape:
                buffer.copy_(before[name])
    for name, module in model.named_modules():
        if f"{name}.running_mean" in shapeless and not _lazy(module):
            module.reset_running_stats()


def _lazy(model: nn.Module) -> list[str]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def _shapeless(model: nn.Module) -> set[str]:
    lazy = set(_lazy(model))
    return lazy | {n for n, b in model.named_buffers() if n not in lazy and not b.numel()}
