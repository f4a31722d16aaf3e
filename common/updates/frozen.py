"""Frozen parameters never change, so they are hashed once, and the hash then stands for them."""

from collections.abc import Iterable
from dataclasses import dataclass

from .weights import Weights, checksum


@dataclass(frozen=True)
class Frozen:
    """Which of a model's tensors are frozen, and their checksum. Empty if none are."""

    names: frozenset[str] = frozenset()
    sha256: str = ""

    @classmethod
    def of(cls, weights: Weights, names: Iterable[str]) -> "Frozen":
        tensors = {name: weights[name] for name in names}
        return cls(frozenset(tensors), checksum(tensors) if tensors else "")

    def among(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.names}

    def checksum(self, weights: Weights) -> str:
        """Of a whole model, though only its moving tensors are read."""
        moving = {name: tensor for name, tensor in weights.items() if name not in self.names}
        return checksum(moving, prefix=self.sha256)


def as_base(frozen: Weights) -> Weights:
    """Frozen tensors as every run has them that begins from the same base, with or without LoRA."""
    return {base_name(name): t for name, t in frozen.items() if ".lora_A." not in name}


def base_name(name: str) -> str:
    return name.replace(".base_layer.", ".")  # peft's wrapper
