"""A model's state_dict as plain tensors: copying, loading, serializing and hashing them."""

import hashlib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError

Weights = dict[str, Tensor]


def weights_of(
    model: nn.Module, without: Container[str] = (), shared: Container[str] = ()
) -> Weights:
    """Return a copy of the model's tensors that is dense, contiguous and on the CPU.

    Entries of the state_dict that are not tensors, such as a module's extra state, are left out.
    A tensor in `shared` is not copied if it has that form already, unless it is tied to another.
    """
    weights = {}
    addresses = set()  # safetensors refuses two names for the same memory.
    for name, value in model.state_dict().items():
        if name in without or not isinstance(value, Tensor):
            continue
        if nn.parameter.is_lazy(value):
            raise InputError(f"Tensor {name} has no shape yet. Run one batch through the model.")
        if value.is_quantized:
            raise InputError(f"Tensor {name} is quantised. Federate the model before converting.")
        value = value.to_dense().resolve_conj().resolve_neg()
        if value.dtype == torch.complex128:  # safetensors does not support this type.
            value = torch.view_as_real(value)
        can_share = name in shared and value.is_cpu and value.is_contiguous()
        if can_share and (address := value.untyped_storage().data_ptr()) not in addresses:
            addresses.add(address)
            weights[name] = value
        else:
            weights[name] = torch.empty(value.shape, dtype=value.dtype).copy_(value)
    return weights


def views_of(model: nn.Module, without: Container[str] = ()) -> Weights:
    """Return the model's tensors as `weights_of` does, sharing the model's memory where possible.

    They must not be written to, nor be kept while the model changes.
    """
    return weights_of(model, without, shared=model.state_dict().keys())


def share_parameters(model: nn.Module, weights: Weights) -> None:
    """Make the model's parameters use the memory of the given tensors, which frees their own."""
    for name, parameter in model.named_parameters():
        if name in weights and parameter.is_cpu and parameter.stride() == weights[name].stride():
            parameter.data = weights[name]


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy tensors from `weights_of` into a model.

    Each tensor keeps the model's own device and memory layout. One that is not given keeps its
    values.
    """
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


def encode(weights: Weights, metadata: dict[str, str] | None = None) -> bytes:
    """Serialize tensors in the safetensors format."""
    return safetensors.torch.save(weights, metadata or None)


def decode(payload: bytes) -> Weights:
    """Deserialize safetensors, without unpickling anything. Raises ValueError for other bytes."""
    try:
        return safetensors.torch.load(bytes(payload))  # It may be a bytearray.
    except (safetensors.SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError("it is not valid safetensors") from error


def checksum(weights: Mapping[str, Tensor], prefix: str = "") -> str:
    """Return the SHA-256 of the tensors' names, types, shapes and values.

    Unlike the hash of a file, it does not depend on the version of safetensors.
    """
    digest = hashlib.sha256(prefix.encode())
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(bytes_of(tensor))
    return digest.hexdigest()


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors have the same bits, so that -0 is not 0 and NaN equals NaN."""
    alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return alike and (not a.numel() or torch.equal(_bytes(a), _bytes(b)))


def bytes_of(tensor: Tensor) -> memoryview:
    """Return a view of a contiguous tensor's memory."""
    return _bytes(tensor).numpy().data if tensor.numel() else memoryview(b"")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


@dataclass(frozen=True)
class FrozenTensors:
    """The names and the checksum of a model's frozen tensors, which are hashed only once."""

    names: frozenset[str] = frozenset()
    sha256: str = ""

    @classmethod
    def of(cls, weights: Weights, names: Iterable[str]) -> "FrozenTensors":
        """Record the names and the checksum of a model's frozen tensors."""
        tensors = {name: weights[name] for name in names}
        return cls(frozenset(tensors), checksum(tensors) if tensors else "")

    def select(self, weights: Weights) -> Weights:
        """Return the frozen tensors in `weights`."""
        return {name: weights[name] for name in self.names}

    def checksum(self, weights: Weights) -> str:
        """Return a whole model's checksum, using the stored hash in place of its frozen tensors."""
        non_frozen = {name: tensor for name, tensor in weights.items() if name not in self.names}
        return checksum(non_frozen, prefix=self.sha256)


def select_by_prefix(tensors: Weights, prefix: str) -> Weights:
    """Return the tensors whose names start with `prefix`, under their names without it."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def as_base(frozen: Weights) -> Weights:
    """Rename frozen tensors to the names that they have in the model without LoRA adapters.

    Adding LoRA to a layer changes the names of its tensors. With the original names, different runs
    can share one cached copy of the pretrained weights. LoRA's own A matrices are left out.
    """
    return {base_name(name): t for name, t in frozen.items() if ".lora_A." not in name}


def base_name(name: str) -> str:
    """Return the name that a tensor has when its layer is not wrapped by peft's LoRA."""
    return name.replace(".base_layer.", ".")
