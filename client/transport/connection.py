"""One gRPC stream to the server, from the client's Hello until the stream ends.

The connection decodes the server's messages, passes the work to a `ClientRunner`, and sends the
answers. It does one piece of work at a time: a new Welcome or Request cancels the previous one.
`proto/federation.proto` describes the order of the messages.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import grpc

from ...common import wire
from ...common.data.catalog import DATASETS
from ...common.data.image_cache import has_local_copy
from ...common.errors import FedloomError, InputError, PreflightError
from ...common.leave_reasons import LeaveReason
from ...common.messages import (
    CompareRequest,
    EvaluateResponse,
    Failure,
    Finished,
    GlobalModel,
    Request,
    TrainResponse,
    Welcome,
)
from ...common.metric_info import format_scores
from ...common.privacy.mechanisms import privacy_of
from ...common.settings import PrivacySettings
from ...common.text import format_duration, pluralize, sanitize
from ...proto import federation_pb2 as pb
from ..base_cache import BaseModelCache
from ..latest_model import ReceivedModel
from ..leaving import reason_for
from ..privacy.terms import check_request, check_run
from ..runner import ClientRunner, WorkProgress
from .channel import ServerUnavailable

if TYPE_CHECKING:
    from ..handler import HandlerOutput

MAX_TICKET_BYTES = 64
PROGRESS_INTERVAL = 0.25  # The seconds between two reports of progress.
LEAVE_SECONDS = 2  # How long a client waits for the server to receive its reason for leaving.


class SameRunGuard:
    """Stops a client from joining any run but its first, since its user has agreed to no other.

    Args:
        allows_new_runs: Whether to accept every run, as `--stay` asks.
    """

    def __init__(self, allows_new_runs: bool) -> None:
        self.run = ""  # The id of the client's run, once a server has named one.
        self._allows_new_runs = allows_new_runs
        self._privacy: PrivacySettings | None = None

    def check(self, run: str, privacy: PrivacySettings | None = None) -> None:
        """Raise FedloomError if a message names another run, or other privacy settings.

        An empty `run` or a `privacy` of None means that the message does not state it.
        """
        if self._allows_new_runs:
            self.run = run or self.run
            return
        self.run = self.run or run
        if self._privacy is None:
            self._privacy = privacy
        if run not in ("", self.run) or privacy not in (None, self._privacy):
            raise FedloomError(
                "Leaving: the server at this address now has another run than the one that this "
                "client joined, and its settings and privacy may differ. To join it, start the "
                "client again. With --stay, a client joins each new run.",
                leave_reason=LeaveReason.OTHER_RUN,
            )


class ServerConnection:
    """The client's end of one stream to the server. Each attempt to connect needs a new one.

    Args:
        runner: Does the work that the server requests.
        guard: Checks that the server still has the run that the client has joined.
        hello: The client's first message.
    """

    def __init__(self, runner: ClientRunner, guard: SameRunGuard, hello: pb.Hello) -> None:
        self.has_heard_from_server = False
        self._runner = runner
        self._log = runner.log
        self._guard = guard
        self._hello = hello
        self._name = hello.name  # The server may give the client another name.
        self._welcome: Welcome | None = None
        self._final_model: tuple[pb.FinalModel, bytes] | None = None
        self._send_queue: wire.SendQueue[pb.ClientMessage] = wire.SendQueue()
        self._finished: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()

        # The current piece of work, which `_cancel_work` resets.
        self._work: asyncio.Task[None] | None = None
        self._progress = WorkProgress()
        self._download: tuple[wire.ChunkBuffer, Callable[[bytes], None]] | None = None
        self._exchange = ""
        self._upload: wire.Payload = b""  # It is held until the server asks for it.

    async def run(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> Finished:
        """Serve the stream until the run has finished, and return the server's last message.

        Raises:
            Unavailable: If the connection has ended, but connecting again may work.
            FedloomError: If the client has to leave the run.
        """
        self._send(hello=self._hello)
        reader = self._spawn(self._read(call))
        tasks = [reader, self._spawn(self._write(call)), self._spawn(self._report_progress())]
        try:
            return await self._finished
        except ServerUnavailable:
            raise
        except Exception as error:
            await self._leave(reason_for(error, has_dp=self._has_dp()), reader)
            raise
        except asyncio.CancelledError:
            await self._leave(LeaveReason.STOPPED, reader)
            raise
        finally:
            self._cancel_work()
            for task in tasks:
                task.cancel()

    def _has_dp(self) -> bool:
        """Return whether the run has differential privacy, or the client's user requires it."""
        is_in_run = self._welcome and privacy_of(self._welcome.experiment).adds_noise
        return bool(is_in_run or self._runner.options.terms.needs_ledger)

    async def _leave(self, reason: LeaveReason, reader: asyncio.Task[None]) -> None:
        """Tell the server why this client leaves, and wait until it closes the stream.

        If the client closed the stream first, gRPC could discard the message.
        """
        self._cancel_work()
        if self.has_heard_from_server and not reader.done():
            self._send(leave=pb.Leave(reason=reason.name))
            await asyncio.wait([reader], timeout=LEAVE_SECONDS)

    def final_model(self) -> ReceivedModel | None:
        """Decode the run's final model, or return None if the server has not sent all of it."""
        if not self._final_model:
            return None
        header, payload = self._final_model
        model_size = len(payload) - header.base_size
        return ReceivedModel(
            model=GlobalModel(wire.decode_tensors(payload[:model_size]), header.model_sha256),
            round=header.round,
            welcome=wire.from_proto(Welcome, header.welcome),
            pretrained_config=payload[model_size:] or None,
            last_counted=header.last_counted,
        )

    # The stream

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start an asyncio task whose exception, if it raises one, ends the connection."""

        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._fail(error)

        task = asyncio.create_task(coroutine)
        task.add_done_callback(on_done)
        return task

    def _fail(self, error: BaseException) -> None:
        """End the connection with an error, unless it is ending already."""
        if not self._finished.done():
            self._finished.set_exception(error)

    def _send(self, **content: Any) -> None:
        self._send_queue.put(pb.ClientMessage(**content))

    async def _read(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> None:
        """Handle the server's messages until it sends Finished or the stream breaks."""
        try:
            while isinstance(message := await call.read(), pb.ServerMessage):
                self.has_heard_from_server = True
                if message.HasField("finished"):
                    self._guard.check(message.finished.run)
                    self._finished.set_result(wire.from_proto(Finished, message.finished))
                    return
                if message.HasField("goodbye"):
                    raise _goodbye_error(message.goodbye, self._hello)
                if not self._finished.done():
                    try:
                        self._on_message(message)
                    except Exception as error:  # Reading goes on until `_leave` is done.
                        self._fail(error)
        except grpc.aio.AioRpcError:
            if not self.has_heard_from_server:  # `dial.connect` explains why connecting failed.
                raise
        except asyncio.CancelledError:
            # gRPC also raises this when it has cancelled the call itself, after a failed write.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        raise ServerUnavailable("Lost the connection to the server.")

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # `_read` reports the cause.
            await self._send_queue.drain(call.write)

    async def _report_progress(self) -> None:
        """Report progress only when the work has advanced, so that the server can notice a hang."""
        progress = self._progress
        reported_steps = 0
        while True:
            await asyncio.sleep(PROGRESS_INTERVAL)
            if progress is not self._progress:  # A new piece of work has started.
                progress = self._progress
                reported_steps = 0
            if progress.steps > reported_steps:
                reported_steps = progress.steps
                self._send(progress=pb.Progress(done=progress.done))

    def _on_message(self, message: pb.ServerMessage) -> None:
        match message.WhichOneof("kind"):
            case "notice":
                self._guard.check(message.notice.run)
                self._log(sanitize(message.notice.text))
            case "welcome":
                self._on_welcome(wire.from_proto(Welcome, message.welcome))
            case "shard_data" if self._welcome:
                self._on_shard_data(self._welcome, message.shard_data.size)
            case "ticket":
                self._runner.state_dir.memberships.admit(message.ticket.secret[:MAX_TICKET_BYTES])
            case "request":
                self._on_request(message.request)
            case "final_model":
                self._on_final_model(message.final_model)
            case "chunk":
                self._on_chunk(message.chunk)
            case "proceed" if message.proceed.exchange == self._exchange:
                self._send_queue.put_all(self._upload_chunks(self._exchange, self._upload))
                self._upload = b""
            case "cancel" if message.cancel.exchange == self._exchange:
                self._cancel_work()
                reason = sanitize(message.cancel.reason)
                self._log(f"The server does not take this update: {reason}.")

    def _cancel_work(self) -> None:
        """Stop the current download, computation or upload, if there is one."""
        if self._work:
            self._work.cancel()
        self._work = None
        self._progress = WorkProgress()
        self._download = None
        self._exchange = ""
        self._upload = b""

    # Joining

    def _on_welcome(self, welcome: Welcome) -> None:
        """Handle the server's first message: check the run's settings, and load the client's data.

        Any data that this machine lacks is first requested from the server.
        """
        self._guard.check(welcome.run, welcome.experiment.privacy)
        check_run(self._runner.options.terms, welcome.experiment.privacy)
        self._cancel_work()
        self._name = sanitize(welcome.name, 80) or self._name
        self._log_welcome(welcome)
        self._welcome = welcome

        if self._lacks_pretrained_config(welcome):
            self._send(shard_request=pb.ShardRequest())
        elif self._lacks_dataset(welcome):
            self._log("There is no copy on this machine, so the shard comes from the server.")
            self._send(shard_request=pb.ShardRequest())
        else:
            self._work = self._spawn(self._load(welcome, None))

    def _log_welcome(self, welcome: Welcome) -> None:
        if self._welcome:  # Only the agreement on a schema leads to a second Welcome.
            self._log("The sites have agreed on the schema.")
            return
        settings = welcome.experiment.data
        shard = f"shard {welcome.shard} (of {settings.clients})"
        if dataset := DATASETS.get(settings.dataset):
            shard += f" of {dataset.name}"
        self._log(f"Joined with {shard}, as {self._name}.")

    def _lacks_pretrained_config(self, welcome: Welcome) -> bool:
        """Return whether the run has a pretrained model whose configuration is not cached here."""
        cache = BaseModelCache(self._runner.machine.cache_dir)
        return bool(welcome.base_sha256) and not cache.configuration(welcome.base_sha256)

    def _lacks_dataset(self, welcome: Welcome) -> bool:
        """Return whether the server offers a built-in data set that this machine does not have."""
        dataset = DATASETS.get(welcome.experiment.data.dataset)
        if not (dataset and welcome.shares_data) or self._runner.has_loaded(welcome):
            return False
        return not has_local_copy(dataset, "train", self._runner.machine)

    def _on_shard_data(self, welcome: Welcome, size: int) -> None:
        def start_loading(payload: bytes) -> None:
            self._work = self._spawn(self._load(welcome, bytes(payload)))

        self._start_download(size, start_loading)

    async def _load(self, welcome: Welcome, sent: bytes | None) -> None:
        """Load the client's data, and tell the server that the client is ready."""
        try:
            ready = await self._runner.load(welcome, sent, self._progress)
        except PreflightError as error:
            error.args = (f"This client is left out, as {error}",)
            raise
        self._send(ready=wire.to_proto(ready))
        # A table's rows have been described by their use, which one number would contradict.
        size = "" if welcome.experiment.is_table else f", with {pluralize(ready.samples, 'sample')}"
        self._log(f"Ready{size}.")

    # Requests

    def _on_request(self, header: pb.Request) -> None:
        """Check that a request meets the client's privacy requirements, and then answer it.

        If a model comes with the request, the answer waits until it has been downloaded.
        """

        def start_answering(payload: bytes) -> None:
            try:
                request = wire.decode_request(header, payload)
            except ValueError as error:
                raise ServerUnavailable(f"What the server sent is broken: {error}.") from error
            self._work = self._spawn(self._answer(request))

        check_request(self._runner.options.terms, wire.from_proto(Request, header))
        self._cancel_work()
        self._exchange = header.exchange
        if header.size:
            self._start_download(header.size, start_answering)
        else:
            start_answering(b"")

    async def _answer(self, request: Request) -> None:
        """Compute and send the reply to a request. Its tensors follow when the server asks."""
        start_time = time.monotonic()
        if isinstance(request.work, CompareRequest):
            self._log("Training a model on this site's data alone, to compare with the global one.")
        output = await self._runner.answer(request, self._progress)
        self._upload = wire.encode_tensors(output.upload)
        self._log_output(request.round, output, time.monotonic() - start_time)
        reply = replace(output.reply, size=len(self._upload))
        if isinstance(reply.result, Failure) and self._has_dp():
            # A single record can decide which exception is raised.
            reply = replace(reply, result=Failure(LeaveReason.WITHHELD.text))
        self._send(reply=wire.to_proto(reply))

    def _log_output(self, round_number: int, output: "HandlerOutput", seconds: float) -> None:
        is_regression = self._welcome and self._welcome.experiment.is_regression
        step = f"{'Iteration' if is_regression else 'Round'} {round_number}"
        match output.reply.result:
            case Failure(reason=reason):
                self._log(f"{step} failed: {output.cause or reason}.")
            case TrainResponse(loss=loss):
                suffix = "" if loss is None else f", train {format_scores({'loss': loss})}"
                self._log(f"{step}: trained in {format_duration(seconds)}{suffix}.")
            case EvaluateResponse(scores=scores) if scores:
                listed = format_scores(scores, limit=3)
                self._log(f"{step}: on this client's holdout, {listed}.")

    def _on_final_model(self, header: pb.FinalModel) -> None:
        def store(payload: bytes) -> None:
            self._final_model = header, bytes(payload)

        welcome = wire.from_proto(Welcome, header.welcome)
        self._guard.check(welcome.run, welcome.experiment.privacy)
        self._cancel_work()
        self._start_download(header.size, store)

    # Payloads in chunks

    def _upload_chunks(self, exchange: str, payload: wire.Payload) -> Iterator[pb.ClientMessage]:
        """Yield the chunks of an upload, and stop early if the server cancels its request."""
        for message in wire.chunks(payload, pb.ClientMessage):
            if self._exchange != exchange:
                return
            yield message

    def _start_download(self, size: int, on_complete: Callable[[bytes], None]) -> None:
        """Collect the next `size` bytes that arrive in chunks, and pass them to `on_complete`."""
        self._download = wire.ChunkBuffer(size), on_complete

    def _on_chunk(self, chunk: pb.Chunk) -> None:
        if not self._download:  # The download has been cancelled.
            return
        buffer, on_complete = self._download
        try:
            payload = buffer.add(chunk)
        except ValueError as error:
            raise ServerUnavailable(f"What the server sent is broken: {error}.") from error
        self._progress.advance(0)
        if payload is not None:
            self._download = None
            on_complete(payload)


def _goodbye_error(goodbye: pb.Goodbye, hello: pb.Hello) -> FedloomError:
    """Return the error that tells the user why the server has closed the connection."""
    if goodbye.cause == pb.Goodbye.PROTOCOL:
        return FedloomError(wire.describe_mismatch(goodbye, hello))
    reason = sanitize(goodbye.reason).rstrip(".")
    if goodbye.cause == pb.Goodbye.TEMPORARY:
        return ServerUnavailable(f"The server closed the connection: {reason}.")
    if goodbye.cause == pb.Goodbye.MODEL:
        return InputError(f"The server refused this client, as {reason}. Check --model.")
    if goodbye.cause == pb.Goodbye.DATA:
        return InputError(
            f"The server refused this client, as {reason}. Check --data-dir, or your own folder."
        )
    return FedloomError(f"{reason}.")
