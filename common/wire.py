"""What both ends of a stream must agree on: channel options, chunks, and settings as messages."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

from google.protobuf.message import Message as ProtoMessage
from pydantic import ValidationError

from ..proto import federation_pb2 as pb
from . import features
from .errors import FedloomError
from .settings import OWN, SAYABLE, Experiment

PROTOCOL_VERSION = 1
CHUNK_BYTES = 1 << 20
ON_TRUST = 1 << 28  # bytes that are set aside for a payload that has only been announced
MOST_CLAIMS = 256  # in a Hello

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", CHUNK_BYTES + 1024),
    # A frozen peer or a cut link is noticed in at most 5 + 8 s. gRPC's own threads answer pings,
    # so a process that is busy training answers too. Newer cores read the second timeout.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    # Bandwidth probing widens the window until pings queue behind data on a slow link, which
    # then looks dead. It also lets gRPC buffer what nobody has asked to read.
    ("grpc.http2.bdp_probe", 0),
]

SENT_GROUPS = ("data", "table", "model", "training", "strategy", "privacy", "compression", "attack")

Message = TypeVar("Message")


class Payload(Protocol):
    """Bytes, or something that gives them a slice at a time."""

    def __len__(self) -> int: ...
    def __getitem__(self, span: slice, /) -> bytes: ...


def describe(experiment: Experiment) -> pb.Welcome:
    """The part of a Welcome that tells a client the experiment."""
    groups = {name: getattr(experiment, name) for name in SENT_GROUPS}
    welcome = pb.Welcome(
        seed=experiment.schedule.seed,
        features=features.OURS,
        has_task=experiment.files.task is not None,
        changed_settings=[n for g in groups.values() for n in g.model_dump(exclude_defaults=True)],
        **{name: group.model_dump(exclude_none=True) for name, group in groups.items()},
    )
    if not SAYABLE["dataset"](welcome.data.dataset):
        welcome.data.dataset = OWN
    if not SAYABLE["model"](welcome.model.model):
        welcome.model.model = OWN
    if not SAYABLE["strategy"](welcome.strategy.strategy):
        welcome.strategy.strategy = OWN
    if (name := welcome.model.pretrained) and (
        Path(name).exists() or not SAYABLE["pretrained"](name)
    ):
        welcome.model.pretrained = OWN
    return welcome


def experiment_of(welcome: pb.Welcome) -> Experiment:
    """The experiment as far as a client knows it: of the schedule, only the seed."""
    values: dict[str, Any] = {"seed": welcome.seed}
    for name in SENT_GROUPS:
        values |= {field.name: value for field, value in getattr(welcome, name).ListFields()}
    unknown = [name for name in welcome.changed_settings if name not in values]
    unknown += [
        f"{name} = {values[name]!r}"
        for name, is_sayable in SAYABLE.items()
        if name in values and not is_sayable(values[name])
    ]
    try:
        if not unknown:
            return Experiment.pick(values)
    except ValidationError as error:
        unknown = [f"{problem['loc'][0]} = {problem['input']!r}" for problem in error.errors()]
    raise FedloomError(
        f"The server's experiment uses {unknown[0]}, which this fedloom lacks. Upgrade this client."
    )


def run_tag(run: str) -> str:
    """Stands for a run in a claim and in a folder's name, for which a server's text is unfit."""
    return hashlib.sha256(run.encode()).hexdigest()[:16]


def as_dict(message: ProtoMessage) -> dict[str, Any]:
    """Unlike protobuf's own JSON, counts stay numbers, and an absent field is null."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type:
            value = [as_dict(item) for item in value]
        elif field.has_presence and not message.HasField(field.name):
            value = None
        result[field.name] = value
    return result


def chunks(payload: Payload, kind: Callable[..., Message]) -> Iterator[Message]:
    """Whole messages: a Chunk made first would be one more copy, held by each waiting stream."""
    for start in range(0, len(payload), CHUNK_BYTES):
        yield kind(chunk={"data": payload[start : start + CHUNK_BYTES]})


class Assembly:
    """A payload of an announced size, on its way in."""

    def __init__(self, size: int) -> None:
        self.size, self.received = size, 0
        self._payload = bytearray(min(size, ON_TRUST))  # Beyond that, it grows as it comes.

    def add(self, chunk: pb.Chunk) -> bytes | None:
        """The payload once it is whole, as a bytearray, which `views_of` need not copy. Raises
        ValueError for a chunk of the wrong size."""
        data, due = chunk.data, min(CHUNK_BYTES, self.size - self.received)
        if len(data) != due:
            fault = "is cut short" if len(data) < due else "runs over"
            got = self.received + len(data)
            raise ValueError(f"it {fault}, at {got:,} of {self.size:,} announced bytes")
        self._payload[self.received : self.received + due] = data
        self.received += due
        return cast(bytes, self._payload) if self.received == self.size else None


class Outbox(Generic[Message]):
    """A stream's one writer. Posting never blocks, so a frozen peer holds up only itself."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Iterable[Message] | None] = asyncio.Queue()

    def post(self, message: Message) -> None:
        self._queue.put_nowait([message])

    def post_all(self, messages: Iterable[Message]) -> None:
        """`messages` may be a generator: each is made only when the one before it has left."""
        self._queue.put_nowait(messages)

    def close(self) -> None:
        self._queue.put_nowait(None)

    async def drain(self, write: Callable[[Message], Awaitable[object]]) -> None:
        """Write what is posted, until `close`."""
        while await self._write_next(write):
            pass

    async def _write_next(self, write: Callable[[Message], Awaitable[object]]) -> bool:
        messages = await self._queue.get()
        for message in messages or ():
            await write(message)
        return messages is not None
