"""One connection to the server, from Hello to the end of the stream."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from ...common import wire
from ...common.data.catalog import DATASETS
from ...common.data.image_cache import has_local_copy
from ...common.errors import FedloomError, InputError, Unfit
from ...common.messages import (
    CompareRequest,
    EvaluateResponse,
    Failure,
    Finished,
    Request,
    TrainResponse,
    Welcome,
)
from ...common.settings import PrivacySettings
from ...common.text import format_duration, pluralize, sanitize
from ...proto import federation_pb2 as pb
from ..base_cache import BaseModelCache
from ..privacy.terms import check_request, check_run
from .dial import Unavailable
from .worker import Meter, Worker

PROGRESS_SECONDS = 0.25


class Loyalty:
    """Keeps a client in the first run that it met, since its user agreed to no other."""

    def __init__(self, stay: bool) -> None:
        """With `stay`, any run will do."""
        self._stay = stay
        self.run = ""  # the one that it takes part in, once it has met any
        self._privacy: PrivacySettings | None = None

    def check(self, run: str, privacy: PrivacySettings | None = None) -> None:
        """Raises FedloomError for another run, or for the same one with other protections."""
        self.run = (run or self.run) if self._stay else (self.run or run)
        self._privacy = privacy if self._privacy is None else self._privacy
        if not self._stay and (run not in ("", self.run) or privacy not in (None, self._privacy)):
            raise FedloomError(
                "Leaving: the server at this address now has another run than the one that this "
                "client joined, and its settings and privacy may differ. To join it, start the "
                "client again. With --stay, a client joins each new run."
            )


class Session:
    def __init__(self, worker: Worker, loyalty: Loyalty) -> None:
        self.worker, self.say, self._loyalty = worker, worker.say, loyalty
        self.answered = False  # whether the server has said anything
        self.final: tuple[pb.FinalModel, bytes] | None = None
        self._unfit: Unfit | None = None
        self._welcome: Welcome | None = None
        self._outbox: wire.SendQueue[pb.ClientMessage] = wire.SendQueue()
        self._meter = Meter()
        self._job: asyncio.Task[None] | None = None
        self._download: tuple[wire.ChunkBuffer, Callable[[bytes], None]] | None = None
        self._exchange = ""
        self._upload: wire.Payload = b""
        self._end: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()

    async def run(self, call: grpc.aio.StreamStreamCall[Any, Any], hello: pb.Hello) -> Finished:
        self._hello, self._name = hello, hello.name
        self._outbox.put(pb.ClientMessage(hello=hello))
        tasks = [
            self._spawn(work) for work in (self._read(call), self._write(call), self._report())
        ]
        try:
            return await self._end
        except FedloomError as error:  # Its own account has more than the server's goodbye.
            raise self._unfit or error from error.__cause__
        finally:
            self._drop_work()
            for task in tasks:
                task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self._end.done():
                self._end.set_exception(error)

        task = asyncio.create_task(work)
        task.add_done_callback(on_done)
        return task

    async def _read(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> None:
        try:
            while isinstance(message := await call.read(), pb.ServerMessage):
                self.answered = True
                if message.HasField("finished"):
                    self._loyalty.check(message.finished.run)
                    self._end.set_result(wire.from_proto(Finished, message.finished))
                    return
                self._receive(message)
        except grpc.aio.AioRpcError:
            if not self.answered:
                raise
        except asyncio.CancelledError:
            # gRPC also says this when it has cancelled the call itself, after a failed write.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
        raise Unavailable("Lost the connection to the server.")

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Any]) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # The reader learns the cause.
            await self._outbox.drain(call.write)

    async def _report(self) -> None:
        """Progress is sent only when there is some: silence is how a hang is recognised."""
        meter, ticks = self._meter, 0
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            if self._meter.ticks > (ticks if self._meter is meter else 0):
                meter, ticks = self._meter, self._meter.ticks
                self._outbox.put(pb.ClientMessage(progress=pb.Progress(done=meter.done)))

    def _receive(self, message: pb.ServerMessage) -> None:
        match message.WhichOneof("kind"):
            case "notice":
                self._loyalty.check(message.notice.run)
                self.say(sanitize(message.notice.text))
            case "welcome":
                self._on_welcome(wire.from_proto(Welcome, message.welcome))
            case "shard_data" if self._welcome:
                load = partial(self._load, self._welcome)
                self._expect(message.shard_data.size, lambda shared: load(bytes(shared)))
            case "request":
                self._on_request(message.request)
            case "final_model":
                self._on_final_model(message.final_model)
            case "chunk":
                self._on_chunk(message.chunk)
            case "proceed" if message.proceed.exchange == self._exchange:
                self._outbox.put_all(self._chunks(self._exchange, self._upload))
                self._upload = b""
            case "cancel" if message.cancel.exchange == self._exchange:
                self._drop_work()
                self.say(
                    f"The server does not take this update: {sanitize(message.cancel.reason)}."
                )
            case "goodbye":
                raise _error_for(message.goodbye, self._hello)

    def _on_welcome(self, welcome: Welcome) -> None:
        self._loyalty.check(welcome.run, welcome.experiment.privacy)
        check_run(self.worker.wishes.terms, welcome.experiment.privacy)
        self._name = sanitize(welcome.name, 80) or self._name
        self._drop_work()
        is_again, self._welcome = self._welcome is not None, welcome
        dataset = DATASETS.get(welcome.experiment.data.dataset)
        shards = welcome.experiment.data.clients
        of = f" of {dataset.name}" if dataset else ""
        joined = f"Joined with shard {welcome.shard} (of {shards}){of}, as {self._name}."
        self.say("The sites have agreed on the schema." if is_again else joined)
        needs_data = welcome.shares_data and not self.worker.holds(welcome)
        if welcome.base_sha256 and not BaseModelCache(self.worker.machine.cache_dir).configuration(
            welcome.base_sha256
        ):
            self._outbox.put(pb.ClientMessage(shard_request=pb.ShardRequest()))
        elif dataset and needs_data and not has_local_copy(dataset, "train", self.worker.machine):
            self.say("There is no copy on this machine, so the shard comes from the server.")
            self._outbox.put(pb.ClientMessage(shard_request=pb.ShardRequest()))
        else:
            self._load(welcome, None)

    def _load(self, welcome: Welcome, shared: bytes | None) -> None:
        async def load() -> None:
            try:
                ready = await self.worker.load(welcome, shared, self._meter)
            except Unfit as unfit:
                self._unfit = Unfit(f"This client is left out, as {unfit}")
                for note in getattr(unfit, "__notes__", ()):
                    self._unfit.add_note(note)
                is_open = welcome.experiment.privacy.dp == "none"  # Even a cause tells of the data.
                failure = unfit.cause if is_open else "under dp, only its own terminal says why"
                self._outbox.put(pb.ClientMessage(ready=pb.Ready(failure=failure)))
                return
            self._outbox.put(pb.ClientMessage(ready=wire.to_proto(ready)))
            self.say(f"Ready, with {pluralize(ready.samples, 'sample')}.")

        self._job = self._spawn(load())

    def _on_final_model(self, final: pb.FinalModel) -> None:
        welcome = wire.from_proto(Welcome, final.welcome)
        self._loyalty.check(welcome.run, welcome.experiment.privacy)
        self._drop_work()
        self._expect(final.size, lambda payload: setattr(self, "final", (final, bytes(payload))))

    def _on_request(self, request: pb.Request) -> None:
        def begin(payload: bytes) -> None:
            try:
                decoded = wire.decode_request(request, payload)
            except ValueError as error:
                raise Unavailable(f"What the server sent is broken: {error}.") from error
            self._job = self._spawn(self._answer(decoded))

        check_request(self.worker.wishes.terms, wire.from_proto(Request, request))
        self._drop_work()
        self._exchange = request.exchange
        if request.size:
            self._expect(request.size, begin)
        else:
            begin(b"")

    async def _answer(self, request: Request) -> None:
        began, number = time.monotonic(), request.round
        if isinstance(request.work, CompareRequest):
            self.say(f"Training alone for {pluralize(number, 'round')}, to compare.")
        answer = await self.worker.answer(request, self._meter)
        self._upload = wire.encode_tensors(answer.upload)
        match answer.reply.result:
            case Failure(reason=reason):
                self.say(f"Round {number} failed: {answer.cause or reason}.")
            case TrainResponse(loss=loss):
                elapsed = format_duration(time.monotonic() - began)
                shown = "" if loss is None else f", loss {loss:.3f}"
                self.say(f"Round {number}: trained in {elapsed}{shown}.")
            case EvaluateResponse(scores=scores) if scores:
                listed = ", ".join(f"{name} {score:.3f}" for name, score in scores.items())
                self.say(f"Round {number}: on this client's holdout, {listed}.")
        reply = replace(answer.reply, size=len(self._upload))
        self._outbox.put(pb.ClientMessage(reply=wire.to_proto(reply)))

    def _chunks(self, exchange: str, payload: wire.Payload) -> Iterator[pb.ClientMessage]:
        for message in wire.chunks(payload, pb.ClientMessage):
            if self._exchange != exchange:
                return
            yield message

    def _expect(self, size: int, then: Callable[[bytes], None]) -> None:
        self._download = wire.ChunkBuffer(size), then

    def _on_chunk(self, chunk: pb.Chunk) -> None:
        if not self._download:
            return
        assembly, then = self._download
        try:
            payload = assembly.add(chunk)
        except ValueError as error:
            raise Unavailable(f"What the server sent is broken: {error}.") from error
        self._meter.advance(0)
        if payload is not None:
            self._download = None
            then(payload)

    def _drop_work(self) -> None:
        if self._job:
            self._job.cancel()
        self._job = self._download = None
        self._exchange, self._upload, self._meter = "", b"", Meter()


def _error_for(goodbye: pb.Goodbye, hello: pb.Hello) -> FedloomError:
    if goodbye.cause == pb.Goodbye.PROTOCOL:
        return FedloomError(wire.describe_mismatch(goodbye, hello))
    reason = sanitize(goodbye.reason).rstrip(".")
    if goodbye.cause == pb.Goodbye.TEMPORARY:
        return Unavailable(f"The server closed the connection: {reason}.")
    if goodbye.cause == pb.Goodbye.PREFLIGHT:
        return InputError(f"This client is left out, as {reason}.")
    if goodbye.cause in (pb.Goodbye.DATA, pb.Goodbye.MODEL):
        cure = "--model" if goodbye.cause == pb.Goodbye.MODEL else "--data-dir, or your own folder"
        return InputError(f"The server refused this client, as {reason}. Check {cure}.")
    return FedloomError(f"{reason}.")
