"""One client's gRPC stream on the server, between protobuf messages and the client manager."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from ...common import wire
from ...common.errors import BadReplyError
from ...common.federation import ModelBroadcast
from ...common.leave_reasons import LeaveReason
from ...common.messages import (
    MAX_CLAIMS,
    Finished,
    Ready,
    Reply,
    Request,
    Welcome,
    encode_settings,
    run_tag,
)
from ...common.text import sanitize
from ...common.updates.layout import first_difference
from ...common.updates.weights import Weights
from ...proto import federation_pb2 as pb
from ..coordination.coordinator import ClientPhase, ConnectedClient
from ..privacy.setup import run_facts
from ..run import Run
from ..storage.ticket import RunTicket


def serialize(**kind: Any) -> bytes:
    """Build and serialize a ServerMessage.

    Given the message object, gRPC would keep it beside its bytes for as long as a write waits.
    """
    return pb.ServerMessage(**kind).SerializeToString()


class ClientStream:
    """The server's end of one client's gRPC stream. It implements `ClientConnection`."""

    def __init__(
        self,
        run: Run,
        hello: pb.Hello,
        encode_shard: Callable[[int], bytes] | None,
        metadata: Iterable[Any] | None = None,
        certificate: bytes = b"",
    ) -> None:
        """Set up the stream of a client that has just connected.

        `encode_shard` gives a shard's data, if the server shares it with its clients.
        `certificate` is the fingerprint of the server's certificate, if it uses TLS.
        """
        self.run = run
        self.client_manager = run.client_manager
        self.metadata = metadata  # The call's metadata, which holds the invite's token.
        this_run = run_tag(run.checkpoint.run)
        self.client = ConnectedClient(
            lease=hashlib.sha256(hello.lease).hexdigest(),
            name=sanitize(hello.name, 64) or "client",
            pid=hello.pid,
            wanted=hello.shard if hello.HasField("shard") else None,
            claims=tuple(c.shard for c in hello.claims[:MAX_CLAIMS] if c.run == this_run),
            untimed=hello.untimed,
        )
        self.final_model_bytes = 0  # The size of the final model, once that is being sent.
        self.outbox: wire.SendQueue[bytes] = wire.SendQueue()
        self.ended = asyncio.Event()  # Set when the last message is queued.
        self.closed = asyncio.Event()  # Set when the call is over.
        self._wants_model = hello.wants_model and hello.has_model_of != run.checkpoint.run
        ticket = RunTicket.of(run.checkpoint)
        self._trusts_claim = ticket.trusts_claims and bool(self.client.claims)
        has_ticket = ticket.is_proven(hello.proofs[:MAX_CLAIMS], certificate)
        self._has_taken_part = has_ticket or self._trusts_claim
        self._encode_shard = encode_shard
        self._has_sent_shard = False
        self._current_exchange = ""  # The exchange whose model may still be going out.
        self._reply = Reply()
        self._upload: wire.ChunkBuffer | None = None

    # From the client

    async def receive(self, message: pb.ClientMessage) -> None:
        """Handle one message from the client."""
        match message.WhichOneof("kind"):
            # During an upload, only its chunks count as progress.
            case "progress" if self.client.state is not ClientPhase.UPLOADING:
                done = message.progress.done
                self.client_manager.progress(self.client, done if 0 <= done <= 1 else 0)
            case "ready":
                self._on_ready(wire.from_proto(Ready, message.ready))
            case "reply":
                self.client_manager.bytes_up += message.reply.ByteSize()
                self._on_reply(wire.from_proto(Reply, message.reply))
            case "chunk":
                self._on_chunk(message.chunk)
            case "shard_request":
                await self._send_shard()
            case "leave":
                self._on_leave(message.leave)

    def _on_leave(self, leave: pb.Leave) -> None:
        """Remove a client that says that it is leaving, and report the reason that it gives."""
        if self.ended.is_set():
            return
        reason = LeaveReason.OTHER
        if leave.reason in pb.Leave.Reason.values():
            reason = LeaveReason[pb.Leave.Reason.Name(leave.reason)]
        # A client that cannot get ready never really held its shard, like one that is turned away.
        is_fault = reason not in (LeaveReason.STOPPED, LeaveReason.OTHER_RUN)
        is_unfit = is_fault and self.client.state is ClientPhase.LOADING
        self.client.leave_reason = reason
        self.client_manager.leave(self.client, reason.text, "refused" if is_unfit else "left")

    def _on_ready(self, ready: Ready) -> None:
        client = self.client
        is_loading = (
            client.state is ClientPhase.LOADING
            and self.client_manager.coordinator.is_present(client)
        )
        if client.shard is None or not is_loading:
            return
        context = self.run.plan.context
        if context and self.run.task.spec.schema and not ready.tensors:
            return  # This answers the first Welcome, which had no schema yet.
        weights = self.run.checkpoint.state.weights
        signature = context.components.layout.signature(weights) if context else {}
        if difference := first_difference(signature, ready.tensors, "the server's"):
            self._turn_away(pb.Goodbye.MODEL, f"its model differs: {sanitize(difference)}")
        elif objection := self.run.sample_counts.register(client.shard, ready, client.name):
            self._turn_away(pb.Goodbye.DATA, objection)
        else:
            client.frozen = ready.frozen_sha256
            client.site = sanitize(ready.site, 64) if self.run.data.clients_report_counts else ""
            client.data_hash = sanitize(ready.data_hash, 64)
            self._warn_of_duplicate_data()
            if context:
                self._has_taken_part = True
                secret = RunTicket.of(self.run.checkpoint).secret
                self.outbox.put(serialize(ticket=pb.Ticket(secret=secret)))
            self.client_manager.loaded(client)

    def _warn_of_duplicate_data(self) -> None:
        client = self.client
        for other in self.client_manager.coordinator.ready.values() if client.data_hash else ():
            if other.data_hash == client.data_hash:
                text = f"Warning: {client} has the same data as {other}, so it counts twice."
                symptom = f"twice {other.shard} {client.shard}"
                self.run.events.emit("warning", text, about="scores", symptom=symptom)
                return

    def _turn_away(self, cause: pb.Goodbye.Cause, reason: str) -> None:
        self.end(goodbye=pb.Goodbye(cause=cause, reason=reason))
        self.client_manager.leave(self.client, reason, "refused")

    def _on_reply(self, reply: Reply) -> None:
        def keep_reply() -> None:
            self._reply = reply

        if self._upload:
            self.client_manager.refuse(self.client, "it is cut short by another reply")
        self.client_manager.offer(self.client, reply, on_queued=keep_reply)

    def _on_chunk(self, chunk: pb.Chunk) -> None:
        self.client_manager.bytes_up += len(chunk.data)
        if not (upload := self._upload):
            return  # This chunk was already in transit when its exchange was cancelled.
        try:
            payload = upload.add(chunk)
        except ValueError as error:
            self.client_manager.refuse(self.client, str(error))
            return
        self.client_manager.progress(self.client, upload.received / upload.size)
        if payload is not None:
            self._upload = None
            self.client_manager.deliver(self.client, self._reply, partial(_take_tensors, [payload]))

    async def _send_shard(self) -> None:
        shard = self.client.shard
        if shard is None or self.client.state is not ClientPhase.LOADING or self._has_sent_shard:
            return
        self._has_sent_shard = True
        payload = self.run.plan.pretrained.configuration
        if self._encode_shard:
            payload = await self.client_manager.compute(partial(self._encode_shard, shard))
        if payload:
            self.outbox.put(serialize(shard_data=pb.ShardData(size=len(payload))))
            self.outbox.put_all(wire.chunks(payload, serialize))

    # To the client

    def welcome(self, shard: int) -> None:
        self.outbox.put(serialize(welcome=wire.to_proto(self._welcome(shard))))

    def _welcome(self, shard: int) -> Welcome:
        run = self.run
        facts = run_facts(run.task, run.data)
        return Welcome(
            run=run.checkpoint.run,
            shard=shard,
            name=self.client.name,
            settings=encode_settings(run.experiment),
            partition_hash=run.data.partition_hash,
            shares_data=self._encode_shard is not None,
            task_spec=run.task.spec.encode(),
            has_task=run.experiment.files.task is not None,
            numbering=dict(run.task.numbering),
            base_sha256=run.plan.pretrained.sha256,
            frozen_key=run.plan.pretrained.frozen_key,
            is_site=facts.has_sites,
            rounds=run.experiment.schedule.rounds,
            rounds_done=run.checkpoint.state.round,
            has_given_schema=facts.has_given_schema,
            has_test_set=facts.has_test_set,
            skips_comparison=facts.skips_comparison,
        )

    def ask(self, request: Request) -> None:
        proto, payload = wire.encode_request(request)
        self.client_manager.bytes_down += proto.ByteSize()

        def request_and_chunks() -> Iterator[bytes]:
            yield serialize(request=proto)
            remaining = len(payload)
            for message in wire.chunks(payload, serialize):
                if self._current_exchange != proto.exchange:
                    return
                self.client_manager.bytes_down += min(remaining, wire.CHUNK_BYTES)
                remaining -= wire.CHUNK_BYTES
                yield message

        self._current_exchange = request.exchange
        self.outbox.put_all(request_and_chunks())

    def proceed(self, exchange: str) -> None:
        if not self._reply.size:
            self.client_manager.deliver(self.client, self._reply, dict)
            return
        self._upload = wire.ChunkBuffer(self._reply.size)
        self.outbox.put(serialize(proceed=pb.Proceed(exchange=exchange)))

    def cancel(self, exchange: str, reason: str) -> None:
        self._abandon_exchange()
        self.outbox.put(serialize(cancel=pb.Cancel(exchange=exchange, reason=sanitize(reason))))

    def notify(self, text: str) -> None:
        self.outbox.put(serialize(notice=pb.Notice(text=text, run=self.run.checkpoint.run)))

    def drop(self, reason: str) -> None:
        self.end(goodbye=pb.Goodbye(reason=reason))

    def finish(self, finished: Finished, model: ModelBroadcast) -> None:
        """Send the final model if the client wants it, and then say that the run has finished."""
        if not self._has_taken_part and (self._wants_model or self.run.task.has_private_data):
            self._refuse_result(finished)
            return
        if self._wants_model and not self.ended.is_set():
            self._send_final_model(model)
        never_counted = self.run.participation_record.last_refusal(self.client.shard)
        self.end(finished=wire.to_proto(replace(finished, never_counted=never_counted)))

    def _refuse_result(self, finished: Finished) -> None:
        if self._wants_model and not self.ended.is_set():
            name = self.client.name
            cause = "It did not take part in this run, which has finished"
            text = f"Turned away {name}. {cause}. For a new run, choose another --out."
            self.run.events.emit("rejection", text, client=name, cause=cause)
        self.end(finished=wire.to_proto(Finished(run=finished.run, is_refused=True)))

    def end(self, **last_message: Any) -> None:
        """Send a last message and close the stream, unless it has already ended."""
        if not self.ended.is_set():
            self._abandon_exchange()
            self.outbox.put(serialize(**last_message))
            self.outbox.close()
            self.ended.set()

    def _abandon_exchange(self) -> None:
        self._current_exchange = ""
        self._upload = None

    def _send_final_model(self, broadcast: ModelBroadcast) -> None:
        model = broadcast.for_client(self.client.frozen)
        payload = wire.encode_model(model)
        configuration = b""
        if self.client.state in (
            ClientPhase.STANDBY,
            ClientPhase.LOADING,
        ):  # It may not have fetched this.
            configuration = self.run.plan.pretrained.configuration
        if configuration:
            payload = payload[:] + configuration

        shard, last_counted = self._personal_state()
        welcome = self._welcome(shard)
        welcome = replace(
            welcome,
            is_over=not last_counted or welcome.shares_data,
            trusts_claim=self._trusts_claim,
        )
        final = pb.FinalModel(
            round=self.run.checkpoint.state.round,
            size=len(payload),
            model_sha256=model.sha256,
            welcome=wire.to_proto(welcome),
            base_size=len(configuration),
            last_counted=last_counted,
        )
        self._abandon_exchange()
        self.final_model_bytes = len(payload)
        self.outbox.put(serialize(final_model=final))
        self.outbox.put_all(wire.chunks(payload, serialize))

    def _personal_state(self) -> tuple[int, str]:
        """Return what a client needs to find its saved personalized layers at the end of a run.

        A client saves several versions of those layers, under its number in the run (its shard)
        and the ID of a training request. This returns that number, and the ID of the last request
        whose update the server accepted. It returns (0, "") if the run has no personalization, or
        has accepted no update from the client.
        """
        client = self.client
        components = self.run.context.components
        if components.layout.personal or components.strategy.overrides("personal"):
            counted = self.run.checkpoint.state.counted
            shards = [client.wanted, *client.claims] if client.shard is None else [client.shard]
            for shard in shards:
                if shard in counted:
                    return shard, counted[shard].exchange
        return 0, ""


def _take_tensors(holder: list[bytes]) -> Weights:
    """Decode the uploaded bytes in the list `holder`, and pop them so that they can be freed."""
    try:
        return wire.decode_tensors(holder.pop())
    except ValueError as error:
        raise BadReplyError(str(error)) from error
