"""What a client carries from one turn to its next, as the bytes that `state.py` stores."""

from dataclasses import dataclass, field

import torch

from ..common.strategies.fedavg import Vectors
from ..common.updates.weights import decode, encode


@dataclass(frozen=True)
class Memory:
    strategy: Vectors = field(default_factory=dict)  # such as SCAFFOLD's variate
    codec: Vectors = field(default_factory=dict)  # such as what compression has lost so far
    attributes: bytes = b""  # the model's, outside its state_dict

    def encode(self) -> bytes:
        """Empty if there is nothing to carry."""
        named = {f"strategy/{name}": vector for name, vector in self.strategy.items()}
        named |= {f"codec/{name}": vector for name, vector in self.codec.items()}
        if self.attributes:
            named["attributes"] = torch.frombuffer(bytearray(self.attributes), dtype=torch.uint8)
        # Copies, since safetensors refuses two names for the same memory.
        copies = {name: t.detach().cpu().contiguous().clone() for name, t in named.items()}
        return encode(copies) if copies else b""

    @classmethod
    def decode(cls, content: bytes) -> "Memory":
        named = decode(content) if content else {}

        def below(prefix: str) -> Vectors:
            return {n.removeprefix(prefix): t for n, t in named.items() if n.startswith(prefix)}

        attributes = named["attributes"].numpy().tobytes() if "attributes" in named else b""
        return cls(below("strategy/"), below("codec/"), attributes)
