"""What a client carries from one turn to its next, as the bytes that `state.py` stores."""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..common.errors import InputError
from ..common.strategies.fedavg import Vectors
from ..common.updates.weights import decode, encode

# What `local.store` may hold beside tensors and Python's own values. Loading it runs no other code.
NUMPYS: list[Any] = [
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"},
]


@dataclass(frozen=True)
class Memory:
    strategy: Vectors = field(default_factory=dict)  # such as SCAFFOLD's variate
    codec: Vectors = field(default_factory=dict)  # such as what compression has lost so far
    attributes: bytes = b""  # the model's, outside its state_dict
    store: dict[str, Any] = field(default_factory=dict)  # the user's
    personal: Vectors = field(default_factory=dict)  # tensors in place of the global model's

    def encode(self) -> bytes:
        """Empty if there is nothing to carry."""
        named = {f"strategy/{name}": vector for name, vector in self.strategy.items()}
        named |= {f"codec/{name}": vector for name, vector in self.codec.items()}
        named |= {f"personal/{name}": tensor for name, tensor in self.personal.items()}
        for name, content in ("attributes", self.attributes), ("store", _packed(self.store)):
            if content:
                named[name] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        # Copies, since safetensors refuses two names for the same memory.
        copies = {name: t.detach().cpu().contiguous().clone() for name, t in named.items()}
        return encode(copies) if copies else b""

    @classmethod
    def decode(cls, content: bytes) -> "Memory":
        named = decode(content) if content else {}

        def below(prefix: str) -> Vectors:
            return {n.removeprefix(prefix): t for n, t in named.items() if n.startswith(prefix)}

        attributes = named["attributes"].numpy().tobytes() if "attributes" in named else b""
        store = _unpacked(named["store"].numpy().tobytes()) if "store" in named else {}
        return cls(below("strategy/"), below("codec/"), attributes, store, below("personal/"))


def _packed(store: dict[str, Any]) -> bytes:
    """What could not be read back is refused now, and not found missing after a crash."""
    if not store:
        return b""
    try:
        torch.save(store, file := io.BytesIO())
        _unpacked(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError) as error:
        for name, value in store.items() if len(store) > 1 else ():
            _packed({name: value})
        raise InputError(
            f"local.store[{next(iter(store))!r}] cannot be stored. It may hold tensors, arrays, "
            "numbers, text, and lists and dicts of those: of an optimiser, its state_dict()."
        ) from error
    return file.getvalue()


def _unpacked(content: bytes) -> dict[str, Any]:
    known = torch.serialization.get_safe_globals()  # The block would take these away at its end.
    with torch.serialization.safe_globals([each for each in NUMPYS if each not in known]):
        return dict(torch.load(io.BytesIO(content), weights_only=True))
