"""Conversion between messages and protobuf, and what else both ends of a gRPC stream share.

Only this module and the two `transport/` folders know about protobuf and about bytes on a network.
PyTorch is imported inside the functions that need it, so that a client can connect without it.
"""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast
from weakref import WeakKeyDictionary

from google.protobuf.message import Message as ProtoMessage

from ..proto import federation_pb2 as pb
from . import messages
from .messages import GlobalModel, Request
from .text import sanitize

if TYPE_CHECKING:
    from .updates.weights import Weights

PROTOCOL_VERSION = 2
VERSION = version("fedloom")
CHUNK_BYTES = 1 << 20
# A peer can announce any size, so no more than this is allocated before the bytes have arrived.
MAX_PREALLOCATED_BYTES = 1 << 28

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK_BYTES + 1024),
    # A frozen peer or a cut link is noticed in at most 5 + 8 s. gRPC's own threads answer pings,
    # so a process that is busy training answers too. Newer gRPC cores read the second timeout.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    # Bandwidth probing widens the window until pings queue behind data on a slow link, which
    # then looks dead. It also lets gRPC buffer data that nobody has asked to read.
    ("grpc.http2.bdp_probe", 0),
]

T = TypeVar("T")


class Payload(Protocol):
    """A large value, such as a serialized model, that is sent over gRPC in chunks.

    It is bytes, or an object that produces them one slice at a time.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes: ...


def describe_mismatch(server: pb.Goodbye, client: pb.Hello) -> str:
    """Return the line that tells the user that two peers have different protocol versions."""
    return (
        f"The server runs {_version_of(server)} and the client runs {_version_of(client)}. "
        f"{messages.SAME_VERSION_ADVICE}"
    )


def _version_of(peer: pb.Goodbye | pb.Hello) -> str:
    # Version 0.1.0 did not state its version, and its server did not state its protocol.
    name = sanitize(peer.version, 40) or "0.1.0"
    return f"fedloom {name} (protocol {peer.protocol_version or 1})"


def to_proto(message: Any) -> Any:
    """Convert a dataclass of `messages.py` to the protobuf message of the same name."""
    proto_class = getattr(pb, type(message).__name__)
    values = {}
    for name in message.__dataclass_fields__:
        value = getattr(message, name)
        if value is None or isinstance(value, GlobalModel):  # A model follows in chunks.
            continue
        if value or type(value) not in (list, dict):
            values[_field_name(proto_class, name, type(value).__name__)] = _value_to_proto(value)
    return proto_class(**values)


@cache
def _field_name(proto_class: Any, name: str, type_name: str) -> str:
    """Return the protobuf field for a dataclass's field. In a oneof, the value's type decides."""
    if oneof := proto_class.DESCRIPTOR.oneofs_by_name.get(name):
        return str(next(f.name for f in oneof.fields if f.message_type.name == type_name))
    return name


def from_proto(kind: type[T], proto: ProtoMessage) -> T:
    """Convert a protobuf message to `kind`, the dataclass of the same name."""
    names = {field.name for field in dataclasses.fields(cast(Any, kind))}
    values = {}
    for field, value in proto.ListFields():
        oneof = field.containing_oneof
        name = oneof.name if oneof and oneof.name in names else field.name
        if name in names:
            values[name] = _value_from_proto(value)
    return kind(**values)


def _value_to_proto(value: Any) -> Any:
    if type(value) in (int, float, str):  # These are by far the most common.
        return value
    if isinstance(value, dict):
        return {key: _value_to_proto(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_value_to_proto(item) for item in value]
    return to_proto(value) if dataclasses.is_dataclass(value) else value


def _value_from_proto(value: Any) -> Any:
    if isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, ProtoMessage):
        return from_proto(getattr(messages, value.DESCRIPTOR.name), value)
    if isinstance(value, Mapping):  # Protobuf's maps have no order of their own.
        return {key: _value_from_proto(value[key]) for key in sorted(value)}
    return [_value_from_proto(item) for item in value]


# Many clients are sent the same model, and they share one header.
_model_payloads: "WeakKeyDictionary[GlobalModel, Payload]" = WeakKeyDictionary()


def encode_tensors(tensors: "Weights") -> Payload:
    """Serialize tensors as safetensors for sending, without copying their memory."""
    from .updates.zero_copy import SafetensorsView

    return SafetensorsView(tensors) if tensors else b""


def decode_tensors(payload: bytes) -> "Weights":
    """Deserialize received bytes to tensors. Raises ValueError if they are not safetensors."""
    from .updates.zero_copy import views_of

    return views_of(payload) if payload else {}


def encode_model(model: GlobalModel) -> Payload:
    """Serialize the global model's tensors, to send them to a client in chunks."""
    if model not in _model_payloads:
        _model_payloads[model] = encode_tensors(model.tensors)
    return _model_payloads[model]


def encode_request(request: Request) -> tuple[pb.Request, Payload]:
    """Return the protobuf message for a request, and the payload that follows it in chunks."""
    proto = to_proto(request)
    if not request.model:
        return proto, b""
    payload = encode_model(request.model)
    proto.size = len(payload)
    proto.model_sha256 = request.model.sha256
    return proto, payload


def decode_request(proto: pb.Request, payload: bytes) -> Request:
    """Decode a request from its protobuf message and tensor bytes, or raise ValueError."""
    model = GlobalModel(decode_tensors(payload), proto.model_sha256) if payload else None
    return dataclasses.replace(from_proto(Request, proto), model=model)


def network_size(message: Request | messages.Reply) -> int:
    """Return how many bytes a message would take on a network, for a simulation's metrics.

    The size of a request includes its model. That of a reply does not include its upload.
    """
    if isinstance(message, Request):
        proto, payload = encode_request(message)
        return proto.ByteSize() + len(payload)
    return int(to_proto(message).ByteSize())


def chunks(payload: Payload, make_message: Callable[..., T]) -> Iterator[T]:
    """Split serialized tensors into gRPC messages, and build each only when it is needed."""
    for start in range(0, len(payload), CHUNK_BYTES):
        # A Chunk object built first would be one more copy, held by each waiting stream.
        yield make_message(chunk={"data": payload[start : start + CHUNK_BYTES]})


class ChunkBuffer:
    """A buffer that reassembles serialized tensors of a known size from their gRPC chunks."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.received = 0
        self._payload = bytearray(min(size, MAX_PREALLOCATED_BYTES))

    def add(self, chunk: pb.Chunk) -> bytes | None:
        """Append a chunk, and return the payload if it is now complete.

        The payload is a bytearray, so that tensors can use its memory without a copy. Raises
        ValueError for a chunk of the wrong size.
        """
        data = chunk.data
        expected = min(CHUNK_BYTES, self.size - self.received)
        if len(data) != expected:
            fault = "is cut short" if len(data) < expected else "runs over"
            total = self.received + len(data)
            raise ValueError(f"it {fault}, at {total:,} of {self.size:,} announced bytes")
        self._payload[self.received : self.received + expected] = data
        self.received += expected
        return cast(bytes, self._payload) if self.received == self.size else None


class SendQueue(Generic[T]):
    """The outgoing messages of one stream. Adding never blocks, so a frozen peer delays nobody."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Iterable[T] | None] = asyncio.Queue()

    def put(self, message: T) -> None:
        """Queue one message."""
        self._queue.put_nowait([message])

    def put_all(self, batch: Iterable[T]) -> None:
        """Queue several messages. A generator yields each only after the last has been sent."""
        self._queue.put_nowait(batch)

    def close(self) -> None:
        """Close the queue of outgoing messages, so that its writer stops once they are all sent."""
        self._queue.put_nowait(None)

    async def drain(self, write: Callable[[T], Awaitable[object]]) -> None:
        """Write the queued messages in order, until the queue is closed."""
        while await self._write_next(write):
            pass

    async def _write_next(self, write: Callable[[T], Awaitable[object]]) -> bool:
        # This is a function of its own so that a payload is freed before the next wait.
        batch = await self._queue.get()
        for message in batch or ():
            await write(message)
        return batch is not None
