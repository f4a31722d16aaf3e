"""What every codec does: the client encodes its update, and the server decodes and checks it."""

from dataclasses import dataclass

from ...settings import CompressionSettings
from ...strategies.fedavg import FedAvg, Vectors
from ..checks import Bounds
from ..layout import Flat, Layout
from ..turn import Trained, Turn
from ..weights import Weights


@dataclass(frozen=True)
class Codec:
    layout: Layout  # with the strategy's extras
    settings: CompressionSettings
    strategy: FedAvg

    @property
    def max_upload_bytes(self) -> int:
        """A larger upload is refused before a byte of it is read."""
        return self.layout.max_bytes

    def encode(self, trained: Trained, turn: Turn) -> tuple[Weights, Vectors]:
        """The upload, and what to have as `turn.kept` next time, if this update counts."""
        raise NotImplementedError

    def decode(self, upload: Weights, old: Weights, bounds: Bounds) -> Flat:
        """The update as a flat vector: its change to `old`, then its extras. Raises Refused."""
        raise NotImplementedError
