"""The values that a client carries from one round to its next, and their encoding as bytes.

`state.py` stores those bytes. It is a separate module because it must not import PyTorch.
"""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..common.errors import InputError
from ..common.strategies.fedavg import Vectors
from ..common.updates.weights import decode, encode, select_by_prefix

# The NumPy types and constructors that `torch.load` may call when it reads `local.store`. Apart
# from these it accepts only tensors and Python's own values, so loading runs no other code.
NUMPY_SAFE_GLOBALS: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"},
]


@dataclass(frozen=True)
class ClientState:
    """Everything that a client keeps from one of its rounds for the next."""

    strategy: Vectors = field(default_factory=dict)  # Such as SCAFFOLD's control variate.
    codec: Vectors = field(default_factory=dict)  # Such as the error that compression has made.
    attributes: bytes = b""  # The changes to the model's attributes outside its state_dict.
    store: dict[str, Any] = field(default_factory=dict)  # The user's `local.store`.
    personal: Vectors = field(default_factory=dict)  # Tensors that replace the global model's.

    def encode(self) -> bytes:
        """Return the client's state as safetensors bytes, or b"" if there is nothing to keep."""
        tensors = {f"strategy/{name}": vector for name, vector in self.strategy.items()}
        tensors |= {f"codec/{name}": vector for name, vector in self.codec.items()}
        tensors |= {f"personal/{name}": tensor for name, tensor in self.personal.items()}
        for name, content in ("attributes", self.attributes), ("store", _encode_store(self.store)):
            if content:
                tensors[name] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        # The tensors are copied, since safetensors refuses two names for the same memory.
        copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
        return encode(copies) if copies else b""

    @classmethod
    def decode(cls, content: bytes) -> "ClientState":
        """Decode a client's state from safetensors bytes. Empty content gives an empty state."""
        tensors = decode(content) if content else {}

        def as_bytes(name: str) -> bytes:
            return tensors[name].numpy().tobytes() if name in tensors else b""

        return cls(
            strategy=select_by_prefix(tensors, "strategy/"),
            codec=select_by_prefix(tensors, "codec/"),
            attributes=as_bytes("attributes"),
            store=_decode_store(as_bytes("store")),
            personal=select_by_prefix(tensors, "personal/"),
        )


def _encode_store(store: dict[str, Any]) -> bytes:
    """Serialize the values that user code keeps between rounds in `local.store`.

    Raises InputError for a value that could not be loaded again. The result is loaded once here, so
    that such a value is not first found missing after a crash.
    """
    if not store:
        return b""
    file = io.BytesIO()
    try:
        torch.save(store, file)
        _decode_store(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        if len(store) > 1:  # Try each entry alone, so that the error names the one at fault.
            for name, value in store.items():
                _encode_store({name: value})
        raise InputError(
            f"local.store[{next(iter(store))!r}] cannot be stored. It may hold tensors, arrays, "
            "numbers, text, and lists and dicts of those. For an optimizer, store its state_dict()."
        ) from error
    return file.getvalue()


def _decode_store(content: bytes) -> dict[str, Any]:
    if not content:
        return {}
    # `safe_globals` removes its entries on exit, even those that the user had allowed before.
    already_allowed = torch.serialization.get_safe_globals()
    missing = [entry for entry in NUMPY_SAFE_GLOBALS if entry not in already_allowed]
    with torch.serialization.safe_globals(missing):
        return dict(torch.load(io.BytesIO(content), weights_only=True))
