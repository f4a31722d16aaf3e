"""The base class of codecs."""

from dataclasses import dataclass

from ...settings import CompressionSettings
from ...strategies.fedavg import FedAvg, Vectors
from ..checks import Bounds
from ..client_round import Trained, Turn
from ..layout import Flat, Layout
from ..weights import Weights


@dataclass(frozen=True)
class Codec:
    """Encodes an update on a client, and decodes and checks it on the server."""

    layout: Layout  # It includes the strategy's extras.
    settings: CompressionSettings
    strategy: FedAvg

    @property
    def max_upload_bytes(self) -> int:
        """The size above which an upload is refused without being read."""
        return self.layout.max_bytes

    def encode(self, trained: Trained, turn: Turn) -> tuple[Weights, Vectors]:
        """Return the tensors to upload, and the codec's state for the client's next round."""
        raise NotImplementedError

    def decode(self, upload: Weights, old: Weights, bounds: Bounds) -> Flat:
        """Return the change to `old` and the extras, as a flat vector. Raises Refused."""
        raise NotImplementedError
