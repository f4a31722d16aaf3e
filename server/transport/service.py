"""The gRPC service, which admits clients and runs each one's stream."""

import asyncio
import time
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from ...common import wire
from ...common.federation import ModelBroadcast
from ...common.messages import Finished
from ...common.shared_tables import attach_tables
from ...common.text import sanitize
from ...common.threshold import as_tensors
from ...proto import federation_pb2 as pb
from ..monitoring import status
from ..run import Run
from .authentication import AuthInterceptor, Metadata
from .stream import ClientStream, serialize

SERVICE = "fedloom.Federation"
FIRST_MESSAGE_SECONDS = 10
LAST_MESSAGE_SECONDS = 2  # How long the last message of a stream may take to leave.
REVOCATION_CHECK_SECONDS = 1
# How long a client waits for its invite to be free. A cut link is noticed within 13 seconds.
INVITE_WAIT_SECONDS = 15
MIN_BYTES_PER_SECOND = 100_000  # The slowest link on which the final model still arrives.
REVOKED = "This client's invite is revoked"

Context = grpc.aio.ServicerContext[Any, Any]


class FederationService:
    """The handlers of the gRPC calls: Join, Status and the health check."""

    def __init__(
        self,
        run: Run,
        share_data: bool,
        auth: AuthInterceptor | None = None,
        is_operator: Callable[[Metadata], bool] = lambda metadata: False,
    ) -> None:
        self.run = run
        self._is_operator = is_operator
        self._auth = auth
        self._encode_shard = partial(run.task.encode_shard, run.data) if share_data else None
        self._streams: set[ClientStream] = set()
        self._final_action: Callable[[ClientStream], None] | None = None
        if run.finished:
            self.finish()

    def add_to(self, server: grpc.aio.Server) -> None:
        """Register the handlers with a gRPC server."""
        # Join has no serializer, because its streams write bytes.
        join: Any = grpc.stream_stream_rpc_method_handler(self.Join, pb.ClientMessage.FromString)
        status = grpc.unary_unary_rpc_method_handler(
            self.Status, pb.StatusRequest.FromString, pb.Snapshot.SerializeToString
        )
        # On the wire a unary call is a stream of one. Reading it as a stream allows a deadline.
        check = grpc.stream_unary_rpc_method_handler(
            self._health_check,
            health_pb2.HealthCheckRequest.FromString,
            health_pb2.HealthCheckResponse.SerializeToString,
        )
        federation = grpc.method_handlers_generic_handler(SERVICE, {"Join": join, "Status": status})
        health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", {"Check": check})
        server.add_generic_rpc_handlers([federation, health])

    def finish(self) -> Finished:
        """Tell every client that the run has finished, including those that connect later."""
        finished = Finished(
            run=self.run.checkpoint.run,
            result=status.result(self.run, for_sites=True),
            epsilon=self.run.budget.columns().get("epsilon"),
        )
        parts = self.run.context.components
        checkpoint = self.run.checkpoint
        extras = as_tensors(checkpoint.threshold) | checkpoint.state.holdout_tensors
        extras |= attach_tables(checkpoint.tables)
        model = ModelBroadcast(parts.layout, parts.frozen, checkpoint.state.site_weights, extras)
        self._end_all(lambda stream: stream.finish(finished, model))
        return finished

    async def wait_for_final_models(self) -> None:
        """Wait until each client that is being sent the final model has received it."""
        while stream := next((each for each in self._streams if each.final_model_bytes), None):
            await stream.closed.wait()

    def stop(self, reason: str) -> None:
        """Close every stream with this reason, unless the run has finished."""
        goodbye = pb.Goodbye(reason=sanitize(reason))
        self._end_all(lambda stream: stream.end(goodbye=goodbye))

    def _end_all(self, final_action: Callable[[ClientStream], None]) -> None:
        self._final_action = self._final_action or final_action
        for stream in self._streams:
            self._final_action(stream)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.Snapshot:
        """Return the run's progress. Only the operator gets the names of clients."""
        metadata = context.invocation_metadata()
        try:
            if self._is_operator(metadata):
                snapshot = status.snapshot(self.run)
            else:
                invite = self._auth.find_named_invite(metadata) if self._auth else None
                snapshot = status.snapshot_for_site(self.run, invite.name if invite else None)
            message: pb.Snapshot = wire.to_proto(snapshot)
            return message
        except Exception as error:
            await context.abort(grpc.StatusCode.INTERNAL, self._report_bug(error))

    async def Join(self, messages: AsyncIterator[pb.ClientMessage], context: Context) -> None:
        """Admit a client if its protocol and its invite are valid, and serve its stream."""
        hello = (await _first_message(context)).hello
        if hello.protocol_version != wire.PROTOCOL_VERSION:
            goodbye = pb.Goodbye(
                cause=pb.Goodbye.PROTOCOL,
                protocol_version=wire.PROTOCOL_VERSION,
                version=wire.VERSION,
            )
            goodbye.reason = wire.describe_mismatch(goodbye, hello)
            name = sanitize(hello.name, 64)
            text = f"Turned away {name}. {goodbye.reason}"
            self.run.events.emit("rejection", text, client=name, cause=goodbye.reason)
            await context.write(serialize(goodbye=goodbye))
        elif len(hello.lease) < 16:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "A lease has at least 16 bytes.")
        else:
            certificate = self._auth.certificate if self._auth else b""
            stream = ClientStream(
                self.run, hello, self._encode_shard, context.invocation_metadata(), certificate
            )
            if reason := await self._check_invite(stream, context):
                text = f"Turned away {stream.client.name}. {reason}."
                self.run.events.emit("rejection", text, client=stream.client.name, cause=reason)
                goodbye = pb.Goodbye(cause=pb.Goodbye.INVITE, reason=reason)
                await context.write(serialize(goodbye=goodbye))
            else:
                await self._run_stream(stream, context)

    async def _check_invite(self, stream: ClientStream, context: Context) -> str | None:
        """Check a joining client's invite (its access token), and name the client after it.

        Returns the reason to turn the client away, if there is one.
        """
        auth = self._auth
        client = stream.client
        if not auth:
            return None
        if not (named := auth.find_named_invite(stream.metadata)):
            client.name = auth.name_for_shared_invite(client.name)
            return None if auth.accepts(stream.metadata) else REVOKED
        client.name = named.name
        client.vouched = True
        await auth.record_join(named)

        def is_taken() -> bool:
            others = (s.client for s in self._streams if s.client.lease != client.lease)
            return any(other.vouched and other.name == client.name for other in others)

        deadline = time.monotonic() + INVITE_WAIT_SECONDS
        in_use = "Another client is using this invite"
        if is_taken():
            await context.write(
                serialize(notice=pb.Notice(text=f"{in_use}. Waiting for it to go."))
            )
        while is_taken():
            if time.monotonic() > deadline:
                return f"{in_use}, which is good for one at a time"
            await asyncio.sleep(0.2)
        return None if auth.accepts(stream.metadata) else REVOKED

    async def enforce_revocations(self) -> None:
        """Disconnect the clients whose invites are revoked, until this coroutine is cancelled."""
        while auth := self._auth:
            await asyncio.sleep(REVOCATION_CHECK_SECONDS)
            auth.refresh()
            for stream in [s for s in self._streams if not auth.accepts(s.metadata)]:
                goodbye = pb.Goodbye(cause=pb.Goodbye.INVITE, reason=REVOKED)
                stream.end(goodbye=goodbye)
                self.run.client_manager.leave(stream.client, "its invite is revoked")

    async def _run_stream(self, stream: ClientStream, context: Context) -> None:
        @contextmanager
        def bugs_reported() -> Iterator[None]:
            try:
                yield
            except Exception as error:
                goodbye = pb.Goodbye(cause=pb.Goodbye.BUG, reason=self._report_bug(error))
                stream.end(goodbye=goodbye)
                self.run.client_manager.leave(
                    stream.client, "the server met a bug while serving it"
                )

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
                if self._final_action:
                    self._final_action(stream)
                else:
                    self.run.client_manager.join(stream.client, stream)
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if stream.final_model_bytes:  # The client closes the stream once it has the model.
                timeout = self.run.client_manager.coordinator.limits.stall_timeout
                await asyncio.wait(
                    [reader], timeout=timeout + stream.final_model_bytes / MIN_BYTES_PER_SECOND
                )
            elif stream.ended.is_set():
                await asyncio.wait([writer], timeout=LAST_MESSAGE_SECONDS)
        finally:
            self._streams.remove(stream)
            stream.closed.set()
            for task in tasks:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # A failed read or write is a departure like any other.
            if not self._final_action:
                self.run.client_manager.leave(stream.client, "its connection closed or went silent")

    def _report_bug(self, error: Exception) -> str:
        """Log an exception that gRPC would swallow, and return what the caller may be told."""
        frame = traceback.extract_tb(error.__traceback__)[-1]
        kind = type(error).__name__
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        text = f"The server met a bug of its own: {kind} at {place}."
        whole = "".join(traceback.format_exception(error))
        self.run.events.emit("bug", text, error=kind, place=place, traceback=whole)
        return f"{text} Its log has the traceback."

    async def _health_check(self, requests: object, context: Context) -> Any:
        if (await _first_message(context)).service not in ("", SERVICE):
            await context.abort(grpc.StatusCode.NOT_FOUND, "No such service.")
        return health_pb2.HealthCheckResponse(status=health_pb2.HealthCheckResponse.SERVING)


async def _first_message(context: Context) -> Any:
    message = None
    with suppress(TimeoutError):
        message = await asyncio.wait_for(context.read(), FIRST_MESSAGE_SECONDS)
    if not isinstance(message, Message):
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "No first message came.")
    return message
