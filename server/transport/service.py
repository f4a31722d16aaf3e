"""The gRPC service: who may call it, and the life of each call."""

import asyncio
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from ...common import wire
from ...common.federation import Broadcast
from ...common.messages import Finished
from ...common.text import sanitize
from ...proto import federation_pb2 as pb
from ..monitoring import status
from ..run import Run
from .gate import Gate
from .stream import ClientStream, serialize

SERVICE = "fedloom.Federation"
FIRST_MESSAGE_SECONDS = 10
LAST_WORD_SECONDS = 2
REVIEW_SECONDS = 1  # between looks at which invites are revoked
SEAT_SECONDS = 15  # for which a client waits for its invite: a cut link is noticed within 13
SLOWEST_LINK = 100_000  # bytes a second, at which the final model still arrives
REVOKED = "This client's invite is revoked"

Context = grpc.aio.ServicerContext[Any, Any]


class Service:
    def __init__(self, run: Run, share_data: bool, gate: Gate | None = None) -> None:
        self.run, self._gate = run, gate
        self._export = run.problem.export if share_data else None
        self._streams: set[ClientStream] = set()
        self._last_word: Callable[[ClientStream], None] | None = None
        if run.finished:
            self.finish()

    def add_to(self, server: grpc.aio.Server) -> None:
        # Join has no serialiser, as a stream writes bytes.
        join: Any = grpc.stream_stream_rpc_method_handler(self.Join, pb.ClientMessage.FromString)
        status = grpc.unary_unary_rpc_method_handler(
            self.Status, pb.StatusRequest.FromString, pb.Snapshot.SerializeToString
        )
        # On the wire a unary call is a stream of one. Reading it as a stream allows a deadline.
        check = grpc.stream_unary_rpc_method_handler(
            self._check,
            health_pb2.HealthCheckRequest.FromString,
            health_pb2.HealthCheckResponse.SerializeToString,
        )
        federation = grpc.method_handlers_generic_handler(SERVICE, {"Join": join, "Status": status})
        health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check})
        server.add_generic_rpc_handlers([federation, health])

    def finish(self) -> Finished:
        """Tell every client, now and from now on, that the run is finished."""
        finished = Finished(
            run=self.run.checkpoint.run,
            result=status.result(self.run),
            epsilon=self.run.budget.columns().get("epsilon"),
        )
        parts = self.run.context.components
        model = Broadcast(parts.layout, parts.frozen, self.run.checkpoint.state.weights, {})
        self._end_all(lambda stream: stream.finish(finished, model))
        return finished

    async def delivered(self) -> None:
        """Wait for the clients to which the final model is on its way."""
        while stream := next((each for each in self._streams if each.final_model_bytes), None):
            await stream.closed.wait()

    def stop(self, reason: str) -> None:
        goodbye = pb.Goodbye(reason=sanitize(reason))
        self._end_all(lambda stream: stream.end(goodbye=goodbye))

    def _end_all(self, last_word: Callable[[ClientStream], None]) -> None:
        self._last_word = self._last_word or last_word
        for stream in self._streams:
            self._last_word(stream)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.Snapshot:
        try:
            snapshot: pb.Snapshot = wire.to_proto(status.snapshot(self.run))
            return snapshot
        except Exception as error:
            await context.abort(grpc.StatusCode.INTERNAL, self._report_bug(error))

    async def Join(self, messages: AsyncIterator[pb.ClientMessage], context: Context) -> None:
        hello = (await _first(context)).hello
        if hello.protocol_version != wire.PROTOCOL_VERSION:
            goodbye = pb.Goodbye(
                cause=pb.Goodbye.PROTOCOL,
                protocol_version=wire.PROTOCOL_VERSION,
                version=wire.VERSION,
            )
            goodbye.reason = wire.describe_mismatch(goodbye, hello)
            name = sanitize(hello.name, 64)
            text = f"Turned away {name}. {goodbye.reason}"
            self.run.events.say("rejection", text, client=name, cause=goodbye.reason)
            await context.write(serialize(goodbye=goodbye))
        elif len(hello.lease) < 16:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "A lease has at least 16 bytes.")
        else:
            stream = ClientStream(self.run, hello, self._export, context.invocation_metadata())
            if reason := await self._vouch(stream, context):
                text = f"Turned away {stream.client.name}. {reason}."
                self.run.events.say("rejection", text, client=stream.client.name, cause=reason)
                goodbye = pb.Goodbye(cause=pb.Goodbye.INVITE, reason=reason)
                await context.write(serialize(goodbye=goodbye))
            else:
                await self._converse(stream, context)

    async def _vouch(self, stream: ClientStream, context: Context) -> str | None:
        """Give a client its invite's name. Returns the reason, if it cannot have that seat."""
        gate, client = self._gate, stream.client
        if not gate:
            return None
        if not (named := gate.named(stream.metadata)):
            client.name = gate.unvouched(client.name)
            return None if gate.admits(stream.metadata) else REVOKED
        client.name, client.vouched = named.name, True
        await gate.note_visit(named)

        def is_taken() -> bool:
            others = (s.client for s in self._streams if s.client.lease != client.lease)
            return any(other.vouched and other.name == client.name for other in others)

        deadline, in_use = time.monotonic() + SEAT_SECONDS, "Another client is using this invite"
        if is_taken():
            await context.write(
                serialize(notice=pb.Notice(text=f"{in_use}. Waiting for it to go."))
            )
        while is_taken():
            if time.monotonic() > deadline:
                return f"{in_use}, which is good for one at a time"
            await asyncio.sleep(0.2)
        return None if gate.admits(stream.metadata) else REVOKED

    async def review_invites(self) -> None:
        """Put out whoever has an invite that is revoked, until cancelled."""
        while gate := self._gate:
            await asyncio.sleep(REVIEW_SECONDS)
            gate.refresh()
            for stream in [s for s in self._streams if not gate.admits(s.metadata)]:
                goodbye = pb.Goodbye(cause=pb.Goodbye.INVITE, reason=REVOKED)
                stream.end(goodbye=goodbye)
                self.run.driver.leave(stream.client, "its invite is revoked")

    async def _converse(self, stream: ClientStream, context: Context) -> None:
        @contextmanager
        def bugs_reported() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                goodbye = pb.Goodbye(cause=pb.Goodbye.BUG, reason=self._report_bug(error))
                stream.end(goodbye=goodbye)
                self.run.driver.leave(stream.client, "the server met a bug while serving it")

        async def read() -> None:
            while isinstance(message := await context.read(), pb.ClientMessage):
                with bugs_reported():
                    await stream.receive(message)

        writer = asyncio.create_task(stream.outbox.drain(context.write))
        reader = asyncio.create_task(read())
        tasks = [writer, reader, asyncio.create_task(stream.ended.wait())]
        self._streams.add(stream)
        try:
            with bugs_reported():
                if self._last_word:
                    self._last_word(stream)
                else:
                    self.run.driver.join(stream.client, stream)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if stream.final_model_bytes:  # It has the model when it closes the stream.
                patience = self.run.driver.coordinator.limits.stall_timeout
                await asyncio.wait(
                    [reader], timeout=patience + stream.final_model_bytes / SLOWEST_LINK
                )
            elif stream.ended.is_set():
                await asyncio.wait([writer], timeout=LAST_WORD_SECONDS)
        finally:
            self._streams.remove(stream)
            stream.closed.set()
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # A failed read or write is a departure like any other.
            if not self._last_word:
                self.run.driver.leave(stream.client, stream.disconnect_reason())

    def _report_bug(self, error: Exception) -> str:
        """Log an exception that gRPC would swallow. Returns what the caller may be told."""
        frame, kind = traceback.extract_tb(error.__traceback__)[-1], type(error).__name__
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        text = f"The server met a bug of its own: {kind} at {place}."
        whole = "".join(traceback.format_exception(error))
        self.run.events.say("bug", text, error=kind, place=place, traceback=whole)
        return f"{text} Its log has the traceback."

    async def _check(self, requests: object, context: Context) -> Any:
        if (await _first(context)).service not in ("", SERVICE):
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service.")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)


async def _first(context: Context) -> Any:
    message = None
    with suppress(TimeoutError):
        message = await asyncio.wait_for(context.read(), FIRST_MESSAGE_SECONDS)
    if not isinstance(message, Message):
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "No first message came.")
    return message
