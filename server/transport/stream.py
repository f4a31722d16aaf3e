"""One client's gRPC stream: its messages become calls on the driver, and back."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ...common import features, wire
from ...common.text import plain
from ...common.updates.layout import first_difference
from ...proto import federation_pb2 as pb
from ..coordination.absentees import trial_failed
from ..coordination.broadcast import Broadcast
from ..coordination.coordinator import Client, State
from ..run import Run


def packed(**kind: Any) -> bytes:
    """Given a message, gRPC would keep it beside its bytes for as long as a write waits."""
    return pb.ServerMessage(**kind).SerializeToString()


class Stream:
    """The driver's Link to one client."""

    def __init__(
        self,
        run: Run,
        hello: pb.Hello,
        export: Callable[[int], bytes] | None,
        metadata: Iterable[Any] | None = None,
    ) -> None:
        self.run, self.driver, self._export = run, run.driver, export
        self.metadata = metadata  # of its call, with the invite's token
        this_run = wire.run_tag(run.checkpoint.run)
        self.client = Client(
            lease=hashlib.sha256(hello.lease).hexdigest(),
            name=plain(hello.name, 64) or "client",
            pid=hello.pid,
            wanted=hello.shard if hello.HasField("shard") else None,
            claims=tuple(c.shard for c in hello.claims[: wire.MOST_CLAIMS] if c.run == this_run),
            features=features.shared(hello.features),
            untimed=hello.untimed,
        )
        self.wants_model = hello.wants_model and hello.has_model_of != run.checkpoint.run
        self._has_shared = False
        self.parting = 0  # the bytes of the final model, once that is on its way
        self.outbox: wire.Outbox[bytes] = wire.Outbox()
        self.ended, self.closed = asyncio.Event(), asyncio.Event()
        self._asked = ""  # the exchange whose payload may still be going out
        self._reply = pb.Reply()
        self._upload: wire.Assembly | None = None

    # From the client

    async def receive(self, message: pb.ClientMessage) -> None:
        match message.WhichOneof("kind"):
            case "progress" if self.client.state is not State.UPLOADING:  # Then only chunks count.
                done = message.progress.done
                self.driver.progress(self.client, done if 0 <= done <= 1 else 0)
            case "ready":
                self._on_ready(message.ready)
            case "reply":
                self._on_reply(message.reply)
            case "chunk":
                self._on_chunk(message.chunk)
            case "shard_request":
                await self._share()

    def _on_ready(self, ready: pb.Ready) -> None:
        shard, loading = self.client.shard, self.client.state is State.LOADING
        if shard is None or not (loading and self.driver.coordinator.is_present(self.client)):
            return
        if self.run.problem.schema and not (ready.tensors or ready.failure):
            return  # It answers the Welcome from before the schema.
        ours = self.run.parts.layout.signature(self.run.checkpoint.state.weights)
        tensors = ready.tensors or ours  # Each update is checked in any case.
        if ready.failure:
            self._turn_away(pb.Goodbye.TRIAL, trial_failed(plain(ready.failure, 300)))
        elif difference := first_difference(ours, tensors, "the server's"):
            self._turn_away(pb.Goodbye.MODEL, f"its model differs: {plain(difference)}")
        elif objection := self.run.sample_counts.enrol(shard, ready):
            self._turn_away(pb.Goodbye.DATA, objection)
        else:
            self.client.frozen = ready.frozen_sha256
            self.client.site = plain(ready.site, 64) if self.run.problem.told else ""
            self.client.data_hash = plain(ready.data_hash, 64)
            self._warn_of_twin()
            self.driver.loaded(self.client)

    def _warn_of_twin(self) -> None:
        client = self.client
        for other in self.driver.coordinator.ready.values() if client.data_hash else ():
            if other.data_hash == client.data_hash:
                text = f"Warning: {client} has the same data as {other}, so it counts twice."
                symptom = f"twice {other.shard} {client.shard}"
                self.run.events.say("warning", text, about="scores", symptom=symptom)
                return

    def _turn_away(self, cause: pb.Goodbye.Cause, reason: str) -> None:
        self.end(pb.ServerMessage(goodbye=pb.Goodbye(cause=cause, reason=reason)))
        self.driver.leave(self.client, reason, "refused")

    def _on_reply(self, reply: pb.Reply) -> None:
        if self._upload:
            self.driver.refuse(self.client, "it is cut short by another reply")
        self.driver.offer(self.client, reply, keep=partial(setattr, self, "_reply", reply))

    def _on_chunk(self, chunk: pb.Chunk) -> None:
        self.driver.bytes_up += len(chunk.data)
        if not (upload := self._upload):
            return  # It was on its way when its exchange was cancelled.
        try:
            payload = upload.add(chunk)
        except ValueError as error:
            self.driver.refuse(self.client, str(error))
            return
        self.driver.progress(self.client, upload.received / upload.size)
        if payload is not None:
            self._upload = None
            self.driver.deliver(self.client, self._reply, payload)

    async def _share(self) -> None:
        if self.client.shard is None or self.client.state is not State.LOADING or self._has_shared:
            return
        self._has_shared, payload = True, self.run.base.configuration
        if self._export:
            payload = await self.driver.compute(partial(self._export, self.client.shard))
        if payload:
            self.outbox.post(packed(shard_data=pb.ShardData(size=len(payload))))
            self.outbox.post_all(wire.chunks(payload, packed))

    def why_gone(self) -> str:
        client = self.client
        if client.state is State.LOADING and client.wanted is not None and not client.claims:
            return "its connection closed, as that of an earlier run's client does without --stay"
        return "its connection closed or went silent"

    # To the client

    def welcome(self, shard: int) -> None:
        self.outbox.post(packed(welcome=self._welcome(shard)))

    def _welcome(self, shard: int) -> pb.Welcome:
        welcome = wire.describe(self.run.experiment)
        welcome.run, welcome.shard = self.run.checkpoint.run, shard
        welcome.name = self.client.name
        welcome.partition_hash = self.run.problem.partition_hash
        welcome.classes.extend(self.run.problem.classes)
        welcome.shares_data = self._export is not None
        welcome.numbering.update(self.run.problem.numbering)
        welcome.base_sha256, welcome.frozen_key = self.run.base.sha256, self.run.base.frozen_key
        welcome.schema = schema.text if (schema := self.run.problem.schema) else ""
        return welcome

    def ask(self, request: pb.Request, payload: wire.Payload) -> None:
        def messages() -> Iterator[bytes]:
            yield packed(request=request)
            left = len(payload)
            for message in wire.chunks(payload, packed):
                if self._asked != request.exchange:
                    return
                self.driver.bytes_down += min(left, wire.CHUNK_BYTES)
                left -= wire.CHUNK_BYTES
                yield message

        self._asked = request.exchange
        self.outbox.post_all(messages())

    def proceed(self, exchange: str) -> None:
        if not self._reply.size:
            self.driver.deliver(self.client, self._reply, b"")
            return
        self._upload = wire.Assembly(self._reply.size)
        self.outbox.post(packed(proceed=pb.Proceed(exchange=exchange)))

    def cancel(self, exchange: str, reason: str) -> None:
        self._asked, self._upload = "", None
        self.outbox.post(packed(cancel=pb.Cancel(exchange=exchange, reason=plain(reason))))

    def notify(self, text: str) -> None:
        self.outbox.post(packed(notice=pb.Notice(text=text, run=self.run.checkpoint.run)))

    def drop(self, reason: str) -> None:
        self.end(pb.ServerMessage(goodbye=pb.Goodbye(reason=reason)))

    def finish(self, finished: pb.Finished, model: Broadcast) -> None:
        """End with the final model, if the client wants that."""
        if self.wants_model and not self.ended.is_set():
            shard, counted = self._personal_state()
            (encoded, sha256), welcome = model.to(self.client), self._welcome(shard)
            # One that has never been ready may lack it.
            tail = self.run.base.configuration * (
                self.client.state in (State.STANDBY, State.LOADING)
            )
            payload = encoded[:] + tail if tail else encoded
            self._asked, self.parting = "", len(payload)
            welcome.is_over = not counted or welcome.shares_data
            number = self.run.checkpoint.state.round
            final = pb.FinalModel(
                round=number,
                size=len(payload),
                model_sha256=sha256,
                welcome=welcome,
                base_size=len(tail),
                last_counted=counted,
            )
            self.outbox.post(packed(final_model=final))
            self.outbox.post_all(wire.chunks(payload, packed))
        own = pb.Finished(never_counted=self.run.absentees.refusal_of(self.client.shard))
        own.MergeFrom(finished)
        self.end(pb.ServerMessage(finished=own))

    def _personal_state(self) -> tuple[int, str]:
        """The shard whose own model this client has on its disk, and the exchange that made it."""
        run, client, counted = self.run, self.client, self.run.checkpoint.state.counted
        is_personal = run.parts.layout.personal or run.parts.strategy.overrides("personal")
        shards = [client.wanted, *client.claims] if client.shard is None else [client.shard]
        held = ((s, counted[s].exchange) for s in shards if is_personal and s in counted)
        return next(held, (0, ""))

    def end(self, last_word: pb.ServerMessage) -> None:
        if not self.ended.is_set():
            self._asked, self._upload = "", None
            self.outbox.post(last_word.SerializeToString())
            self.outbox.close()
            self.ended.set()
