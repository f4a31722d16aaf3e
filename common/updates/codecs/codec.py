"""The base class of codecs, which encode a client's update for upload, such as by compression."""

from dataclasses import dataclass

from ...settings import CompressionSettings
from ...strategies.fedavg import FedAvg, Vectors
from ..checks import UpdateBounds
from ..layout import FlatUpdate, UpdateLayout
from ..round_inputs import ClientRoundInputs, TrainingResult
from ..weights import Weights


@dataclass(frozen=True)
class Codec:
    """Encodes an update on a client, and decodes and checks it on the server."""

    layout: UpdateLayout  # It includes the strategy's extras.
    settings: CompressionSettings
    strategy: FedAvg

    @property
    def max_upload_bytes(self) -> int:
        """The size above which an upload is refused without being read."""
        return self.layout.max_bytes

    def encode(self, trained: TrainingResult, turn: ClientRoundInputs) -> tuple[Weights, Vectors]:
        """Return the tensors to upload, and the codec's state for the client's next round."""
        raise NotImplementedError

    def decode(self, upload: Weights, old: Weights, bounds: UpdateBounds) -> FlatUpdate:
        """Decode a client's upload to one flat vector, or raise BadReplyError.

        The vector has the change in the weights relative to `old`, followed by any extra vectors
        that the strategy uploads, such as SCAFFOLD's control variate.
        """
        raise NotImplementedError
