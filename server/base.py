"""What clients are told of the frozen base that a run begins from."""

from dataclasses import dataclass

from ..common.pretrained.base import Tuning
from ..common.updates.frozen import Frozen, as_base
from ..common.updates.weights import Weights, checksum


@dataclass(frozen=True)
class BaseOffer:
    configuration: bytes = b""  # of a pretrained model, with its tokeniser
    sha256: str = ""  # of that
    frozen_key: str = ""  # by which a client finds the frozen tensors among those that it keeps

    @classmethod
    def of(cls, tuning: Tuning | None, frozen: Frozen, weights: Weights) -> "BaseOffer":
        tensors = as_base(frozen.among(weights))
        key = frozen.sha256 if tensors.keys() == frozen.names else checksum(tensors)
        return cls(tuning.base.encode(), tuning.base.sha256, key) if tuning else cls(frozen_key=key)
