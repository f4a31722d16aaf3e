"""Taking in a round's updates: each is checked, added to the sum, and forgotten."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..common.errors import Refused
from ..common.updates.checks import Bounds
from ..common.updates.codecs.codec import Codec
from ..common.updates.weights import Weights
from ..proto import federation_pb2 as pb
from .aggregation.aggregator import Aggregator, Update


@dataclass
class Intake:
    codec: Codec
    old: Weights  # the global model that the clients began from
    shard_weight: Callable[[int], int]
    bounds: Bounds
    aggregator: Aggregator
    accepted: dict[int, pb.Reply] = field(default_factory=dict)

    def objection(self, shard: int, reply: pb.Reply) -> str | None:
        """A small reply announces each upload. This is the reason not to read it, if any."""
        samples, most = self.shard_weight(shard), self.codec.most_bytes
        if reply.train.samples != samples:
            return f"it claims {reply.train.samples:,} samples, and its shard has {samples:,}"
        if not 0 < reply.size <= most:
            return f"it has {reply.size:,} bytes, and the model has at most {most:,}"
        return None

    def accept(self, shard: int, reply: pb.Reply, upload: bytes) -> None:
        """Raises Refused, or makes the update count."""
        delta = self.codec.decode(upload, self.old, self.bounds)
        if not abs(reply.train.loss) < 1e100:
            raise Refused("its loss is not finite", "exploded")
        told, self.accepted[shard] = reply.train, reply
        loss = told.loss if told.HasField("loss") else None
        self.aggregator.add(Update(shard, told.samples, loss, delta, told.figures))

    def merge(self, partial_sum: Aggregator, accepted: Mapping[int, pb.Reply]) -> None:
        """Take over what another intake of the same round has accepted."""
        self.aggregator.merge(partial_sum)
        self.accepted |= accepted
