"""A model's state_dict as plain tensors: taking it out, putting it back, bytes and checksum."""

import hashlib
from collections.abc import Container, Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError

Weights = dict[str, Tensor]


def weights_of(model: nn.Module, without: Container[str] = ()) -> Weights:
    """A copy of the model's tensors: dense, contiguous, on the CPU and sharing no memory.

    Entries that are not tensors (a module's extra state) stay with each copy of the model.
    """
    weights = {}
    for name, value in model.state_dict().items():
        if name in without or not isinstance(value, Tensor):
            continue
        if nn.parameter.is_lazy(value):
            raise InputError(f"Tensor {name} has no shape yet. Run one batch through the model.")
        if value.is_quantized:
            raise InputError(f"Tensor {name} is quantised. Federate the model before converting.")
        value = value.to_dense().resolve_conj().resolve_neg()
        if value.dtype == torch.complex128:  # safetensors has no name for this type
            value = torch.view_as_real(value)
        weights[name] = torch.empty(value.shape, dtype=value.dtype).copy_(value)
    return weights


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """The reverse of `weights_of`. Each tensor keeps the model's own device and memory layout,
    and one that is not given keeps its values."""
    state = model.state_dict()
    for name, own in state.items():
        if (value := weights.get(name)) is None:
            continue
        if own.dtype == torch.complex128:
            value = torch.view_as_complex(value)
        if own.layout != torch.strided:
            value = value.to_sparse(layout=own.layout, dense_dim=own.dense_dim())
        state[name] = value
    model.load_state_dict(state)


def encode(weights: Weights) -> bytes:
    return safetensors.torch.save(weights)


def decode(payload: bytes) -> Weights:
    """Raises ValueError unless the bytes are safetensors. Nothing is ever unpickled."""
    try:
        return safetensors.torch.load(bytes(payload))  # It may be a bytearray.
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError("it is not valid safetensors") from error


def checksum(weights: Mapping[str, Tensor], prefix: str = "") -> str:
    """SHA-256 of names, types, shapes and values, whichever library version stored them."""
    digest = hashlib.sha256(prefix.encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(bytes_of(tensor))
    return digest.hexdigest()


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Stricter than ==, which takes -0 for 0, and kinder to NaN."""
    alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return alike and (not a.numel() or torch.equal(_bytes(a), _bytes(b)))


def bytes_of(tensor: Tensor) -> memoryview:
    return _bytes(tensor).numpy().data if tensor.numel() else memoryview(b"")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
