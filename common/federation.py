"""The basic operation of federated learning: send clients a query, and add up their answers.

A training round sums weight updates, and standardizing a table sums its columns' values. The sums
are of integers, so they do not depend on the order of the answers, they work with secure
aggregation, and a simulation's worker can add up its own clients before it reports.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal, Protocol, TypeVar

from torch import Tensor

from .messages import GlobalModel, Reply, Request, Result, VectorResponse, Work
from .updates.checks import HEADER_BYTES, VECTOR, read_vector
from .updates.layout import UpdateLayout, detach_extras
from .updates.weights import FrozenTensors, Weights

MissReason = Literal["left", "refused", "late"]
R = TypeVar("R", bound=Result)


class UnrecoverableSum(Exception):
    """The clients have answered, but their sum cannot be recovered. The message says why."""

    def __init__(self, cause: str, asked: int) -> None:
        super().__init__(cause)
        self.asked = asked  # The number of clients that were asked.


@dataclass
class QueryReplies:
    """The clients' accepted replies to one query, and the reason why each other client has none."""

    accepted: dict[int, Reply] = field(default_factory=dict)  # By shard, as are the missing.
    missing: dict[int, MissReason] = field(default_factory=dict)
    last_refusal: str = ""  # Whose reply was last refused, and why.
    faults: set[str] = field(default_factory=set)  # The `fault` of each refused reply's error.

    def add_failures(self, later: "QueryReplies") -> None:
        """Record which clients did not answer a later request, and why any reply was invalid."""
        self.missing |= later.missing
        self.faults |= later.faults
        self.last_refusal = later.last_refusal or self.last_refusal

    def results(self, kind: type[R]) -> dict[int, R]:
        """Return the content of the accepted replies that is of this type, by client number."""
        replies = sorted(self.accepted.items())
        return {shard: reply.result for shard, reply in replies if isinstance(reply.result, kind)}


@dataclass
class PartialSum:
    """A running total of the answers from some of the clients, such as one worker's clients.

    It holds only integers and exact fractions. So such totals can be added in any order, and give
    the same result.
    """

    totals: dict[str, Tensor] = field(default_factory=dict)  # Integer tensors, by name.
    scalars: dict[str, Fraction] = field(default_factory=dict)  # Exact numbers, by name.
    weight: int = 0  # The number of samples behind the answers.
    replies: QueryReplies = field(default_factory=QueryReplies)

    def add_scalar(self, name: str, value: float | Fraction) -> None:
        """Add a number, without rounding, to a named total kept beside the summed tensors."""
        self.scalars[name] = self.scalars.get(name, 0) + Fraction(value)

    def add(self, other: "PartialSum") -> None:
        """Add the totals, the scalars and the weight of another partial sum to this one."""
        for name, tensor in other.totals.items():
            total = self.totals.get(name)
            # An int32 total saves memory, but the sum of two may not fit in one.
            self.totals[name] = tensor if total is None else total.long().add_(tensor)
        for name, value in other.scalars.items():
            self.add_scalar(name, value)
        self.weight += other.weight


class UploadAccumulator(Protocol):
    """An object that checks the tensors that each client uploads, and adds them to a total."""

    @property
    def total(self) -> PartialSum:
        """The sum of the clients' uploads so far."""

    @property
    def max_upload_bytes(self) -> int:
        """The size above which an upload is refused without being read."""

    def add(self, shard: int, reply: Reply, upload: Weights) -> None:
        """Add one client's upload, or raise BadReplyError and leave the total as it was."""


class ModelBroadcast:
    """The global model to send with a query. Each client gets only the tensors that it lacks."""

    def __init__(
        self, layout: UpdateLayout, frozen: FrozenTensors, weights: Weights, extras: Weights
    ) -> None:
        """Prepare a global model for sending.

        `extras` are further tensors to send, whose names begin with a dot. `weights` may hold some
        too.
        """
        self.frozen = frozen
        self._layout = layout
        self._weights, _ = detach_extras(weights)
        self._extras = {n: t for n, t in weights.items() if n not in self._weights} | extras
        self._models: dict[bool, GlobalModel] = {}

    def non_frozen(self) -> Weights:
        """Return the global model's non-frozen tensors, and any extra ones sent with them."""
        return self._layout.non_frozen(self._weights) | self._extras

    def for_client(self, frozen_sha256: str) -> GlobalModel:
        """Return the global model to send, with frozen tensors only if the client lacks them.

        `frozen_sha256` is the checksum of the frozen tensors that the client has.
        """
        lacks_frozen = bool(self.frozen.names) and frozen_sha256 != self.frozen.sha256
        if lacks_frozen not in self._models:
            tensors = self._weights if lacks_frozen else self._layout.non_frozen(self._weights)
            self._models[lacks_frozen] = GlobalModel(
                tensors=self._layout.without_aliases(tensors) | self._extras,
                sha256=self.frozen.checksum(self._weights),
            )
        return self._models[lacks_frozen]


@dataclass(frozen=True)
class Query:
    """A request that the server sends to several clients, and how it handles their replies."""

    noun: str  # The word for a reply in messages to the user, such as "update" or "score".
    request: Callable[[int], Request]  # Builds the request for a shard.
    result_type: type
    # Returns the reason to refuse a shard's reply, if any. It runs before the upload is read.
    check: Callable[[int, Reply], str | None] = lambda shard, reply: None
    accumulator: UploadAccumulator | None = None  # Without one, a reply must have no upload.
    broadcast: ModelBroadcast | None = None
    round: int = 0
    min_replies: int = 1  # A masked sum over fewer clients is not unmasked.
    timeout_rounds: int = 1  # How many times `round_timeout` the clients may take.

    def with_requests(self, edit: Callable[[int, Request], Request]) -> "Query":
        """Return a copy of this query that changes each client's request before it is sent.

        `edit` takes a client's number and its request, and returns the request to send instead.
        """
        return replace(self, request=lambda shard: edit(shard, self.request(shard)))

    def reason_to_refuse(self, shard: int, reply: Reply) -> str | None:
        """Return why a client's reply must be refused before its tensors are read, if it must."""
        if not isinstance(reply.result, self.result_type):
            return "it is not the kind of reply that was requested"
        if objection := self.check(shard, reply):
            return objection
        if not self.accumulator:
            return "it has an upload, and none was requested" if reply.size else None
        limit = self.accumulator.max_upload_bytes
        if not 0 < reply.size <= limit:
            return f"it has {reply.size:,} bytes, and should have from 1 to {limit:,}"
        return None


class Federation(Protocol):
    """The clients of a run, whether they are reached over gRPC or simulated on workers.

    A client is identified by the number of its shard. One that dies, is late or sends a bad reply
    is listed as missing, and never makes a query fail.
    """

    async def wait_for_clients(self) -> list[int]:
        """Wait until enough clients are ready, and return the numbers that identify them."""

    async def sum(self, query: Query, shards: Sequence[int]) -> PartialSum:
        """Send these clients a query, and return the sum of the tensors that they upload.

        The server may never see a single client's tensors: secure aggregation may hide them, or
        simulation workers may add them up. Raises UnrecoverableSum.
        """

    async def each(self, query: Query, shards: Sequence[int]) -> QueryReplies:
        """Send these clients a query, and receive each one's reply and upload on the server."""


@dataclass
class VectorSum:
    """An accumulator for uploads that are one int64 vector of a known length."""

    length: int
    total: PartialSum = field(default_factory=PartialSum)

    @property
    def max_upload_bytes(self) -> int:
        return 8 * self.length + HEADER_BYTES

    def add(self, shard: int, reply: Reply, upload: Weights) -> None:
        """Add one client's vector to the total."""
        self.total.add(PartialSum({VECTOR: read_vector(upload, self.length).clone()}))


def vector_query(noun: str, work: Work, length: int, min_replies: int) -> Query:
    """Build a query that asks each client for `length` integers, and adds up the answers.

    Each client appends a 1 to its integers, so the total's last value is the number of clients.
    """
    return Query(
        noun=noun,
        request=lambda shard: Request(work),
        result_type=VectorResponse,
        accumulator=VectorSum(length + 1),
        min_replies=min_replies,
    )
