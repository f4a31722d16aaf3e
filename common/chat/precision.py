"""Compute with a frozen model whose weights are kept in 16 bits, on any device.

The weights have the same type and checksum on every machine. A device without instructions for
that type computes in float32, and converts one weight at a time when it is needed.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..device import has_bfloat16

HALF_TYPES = (torch.bfloat16, torch.float16)


def compute_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the type in which a device computes with weights that are stored as `stored`.

    Without loss scaling, gradients underflow in float16, so that type is never used.
    """
    return stored if stored == torch.bfloat16 and has_bfloat16(device) else torch.float32


def computing_with(stored: torch.dtype, device: torch.device) -> AbstractContextManager[object]:
    """Return the context in which to run a model whose weights are stored as `stored`."""
    return nullcontext() if compute_dtype(stored, device) == stored else _PromoteToFloat32()


class _PromoteToFloat32(TorchFunctionMode):
    """A mode that computes in float32, converting 16-bit tensors when an operation needs them.

    The outputs of embeddings become float32, and so does a 16-bit tensor that is combined with a
    float32 one.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding:
            return function(*args, **kwargs).float()
        if function is functional.linear and _is_half(args[1]) and not kwargs:
            return _frozen_linear(*args)
        if function is Tensor.to and len(args) == 2 and any(args[1] is t for t in HALF_TYPES):
            return args[0].float()  # A layer converts its input to the type of its weights.
        if any(isinstance(each, Tensor) and each.dtype == torch.float32 for each in args):
            args = [each.float() if _is_half(each) else each for each in args]
            kwargs = {key: each.float() if _is_half(each) else each for key, each in kwargs.items()}
        return function(*args, **kwargs)


class _FrozenProduct(torch.autograd.Function):
    """Multiplies by a frozen 16-bit matrix in float32.

    The matrix is converted again in the backward pass. Autograd would keep every converted matrix
    until then, which together are a second copy of the model.
    """

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        return functional.linear(inputs, weight.float())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [weight] = context.saved_tensors
        return gradient @ weight.to(gradient.dtype), None


def _frozen_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = _FrozenProduct.apply(inputs.float(), weight)
    return outputs if bias is None else outputs + bias


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_TYPES
