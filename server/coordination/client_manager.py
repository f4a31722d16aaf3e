"""The server's interface for sending requests to clients and awaiting their replies.

It implements `Federation` by running the `Coordinator`, which tracks what each client is doing, on
an event loop. The gRPC service or a simulation gives the client manager a connection for each
client, and reports what that client sends. Every method here is called on the event loop. Uploads
are checked and added on a worker thread.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from ...common.device import run_on
from ...common.errors import BadReplyError, MissingClientsError
from ...common.events import Event, EventBus
from ...common.federation import MissReason, PartialSum, Query, QueryReplies, UploadAccumulator
from ...common.messages import Failure, Reply, Request, TrainResponse
from ...common.text import format_duration
from ...common.updates.weights import Weights
from .coordinator import ConnectedClient, Coordinator, PendingMessage, WaitReason

TICK_SECONDS = 0.25  # How often deadlines are checked. Nothing else waits for a tick.
REPORTED_FAULTS = ("exploded", "oversized", "raised")

T = TypeVar("T")


class ClientConnection(Protocol):
    """The interface through which the server sends messages to one client. No method blocks."""

    def welcome(self, shard: int) -> None:
        """Tell the client which part (shard) of the data it has, so that it loads it."""

    def ask(self, request: Request) -> None:
        """Send the client a request."""

    def proceed(self, exchange: str) -> None:
        """Tell the client that the server is ready for its upload."""

    def cancel(self, exchange: str, reason: str) -> None:
        """Tell the client that its reply is refused, or no longer wanted."""

    def drop(self, reason: str) -> None:
        """Close the connection."""

    def notify(self, text: str) -> None:
        """Tell the client's user what the server is waiting for."""


@dataclass
class _OpenQuery:
    query: Query
    is_sum: bool
    accepted: dict[int, Reply] = field(default_factory=dict)


class ClientManager:
    """Sends the server's requests, such as to train, to clients and collects their replies."""

    def __init__(
        self,
        coordinator: Coordinator,
        events: EventBus,
        worker: Executor,
        redact: Callable[[WaitReason], WaitReason],
    ) -> None:
        """Start with no clients connected.

        `redact` removes private details, such as shard numbers, from "waiting for ..." messages.
        """
        self.coordinator = coordinator
        self.events = events
        self.bytes_up = 0  # The transport adds to these two.
        self.bytes_down = 0
        self._worker = worker
        self.redact_wait = redact
        self._connections: dict[ConnectedClient, ClientConnection] = {}
        self._queries: dict[str, _OpenQuery] = {}  # By exchange.
        self._active_queries = 0  # This includes those whose exchange has not opened yet.
        self._custom_wait: WaitReason | None = None
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._announced_wait = ""
        self._notices: dict[ConnectedClient, str] = {}  # The last one that each client was sent.

    # The Federation interface

    async def wait_for_clients(self) -> list[int]:
        """Wait until enough clients are ready for a round, and return their shards."""
        coordinator = self.coordinator
        while not coordinator.can_start(time.monotonic()):
            if coordinator.should_give_up(time.monotonic()):
                wait = self.waiting_for()
                advice = f" {wait.advice}" if wait and wait.advice else ""
                raise MissingClientsError(
                    "Too few clients are ready, and nobody has made progress for "
                    f"{format_duration(coordinator.limits.wait_timeout)} "
                    f"(wait_timeout). Start the clients and run the same command to resume.{advice}"
                )
            await self._next_change()
        return sorted(coordinator.ready)

    async def sum(self, query: Query, shards: Sequence[int]) -> PartialSum:
        """Send a request to the clients of `shards`, and return the sum of their uploads."""
        assert query.accumulator, "a sum needs uploads"
        total = query.accumulator.total
        total.replies = await self._exchange(_OpenQuery(query, is_sum=True), shards)
        return total

    async def each(self, query: Query, shards: Sequence[int]) -> QueryReplies:
        """Send a request to the clients of `shards`, and receive their replies one by one.

        Unlike in `sum`, every upload reaches the server separately.
        """
        return await self._exchange(_OpenQuery(query, is_sum=False), shards)

    async def _exchange(self, open_query: _OpenQuery, shards: Sequence[int]) -> QueryReplies:
        query = open_query.query
        self._active_queries += 1
        if broadcast := query.broadcast:  # Hashing the model would block the event loop.
            ready = self.coordinator.ready
            checksums = {ready[shard].frozen for shard in shards if shard in ready}
            await self.compute(lambda: list(map(broadcast.for_client, checksums)))
        exchange = self.coordinator.open(
            query.round, shards, time.monotonic(), query.noun, query.timeout_rounds
        )
        self._queries[exchange.id] = open_query
        self._perform_actions()
        while exchange.pending:
            await self._next_change()
        del self._queries[exchange.id]
        self._active_queries -= 1
        self._changed.set()
        return QueryReplies(
            open_query.accepted, exchange.missing, exchange.refusal, exchange.faults
        )

    # For jobs and for the run

    async def compute(self, work: Callable[[], T]) -> T:
        """Run slow work on the worker thread, so that the event loop keeps serving clients."""
        return await run_on(self._worker, work)

    async def wait_while(
        self, reason: Callable[[], WaitReason | None], *, timed: bool = True
    ) -> WaitReason | None:
        """Wait for as long as `reason()` returns something to wait for, and show that to the user.

        Returns None, or the reason that still holds when `wait_timeout` has passed.
        """
        try:
            while wait := reason():
                if timed and self.coordinator.is_stuck(time.monotonic()):
                    break
                self._custom_wait = wait
                await self._next_change()
        finally:
            self._custom_wait = None
        return wait

    async def wait_until_idle(self) -> None:
        """Wait until no request to clients is outstanding, so that any client can be asked."""
        while self._active_queries:
            await self._next_change()

    def welcome_again(self) -> None:
        """Make every client reload its data and model, as after sites agree on a table's schema."""
        self.coordinator.welcome_again(time.monotonic())
        self._perform_actions()

    def take_traffic(self) -> dict[str, int]:
        """Return the bytes sent to and from clients since the last call, and reset the counts."""
        traffic = {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}
        self.bytes_up = self.bytes_down = 0
        return traffic

    def waiting_for(self) -> WaitReason | None:
        """Return what the server is waiting for, without details that the privacy settings hide."""
        wait = self._custom_wait or self.coordinator.waiting_for()
        return self.redact_wait(wait) if wait else None

    async def enforce_deadlines(self) -> None:
        """Drop stalled clients and refuse late replies, until this coroutine is cancelled."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.coordinator.tick(time.monotonic())
            self._perform_actions()
            self._announce_wait()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start an asyncio task whose failure ends the run, where asyncio would only log it."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self._failure = error
            self._changed.set()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(on_done)
        return task

    def cancel_tasks(self) -> None:
        """Cancel every asyncio task that `spawn` has started."""
        for task in self._tasks:
            task.cancel()

    def start_now(self) -> bool:
        """Stop waiting for missing clients. Returns False if too few are ready for a round."""
        self._changed.set()
        return self.coordinator.start_now()

    # For transports

    def join(self, client: ConnectedClient, connection: ClientConnection) -> None:
        """Register a client that has connected."""
        self._connections[client] = connection
        self.coordinator.join(client, time.monotonic())
        self._perform_actions()

    def loaded(self, client: ConnectedClient) -> None:
        """Mark a client as ready, now that it has loaded its data."""
        self.coordinator.loaded(client, time.monotonic())
        self._perform_actions()

    def progress(self, client: ConnectedClient, done: float) -> None:
        """Record that a client has finished the fraction `done` of its current work."""
        self.coordinator.progress(client, done, time.monotonic())

    def leave(self, client: ConnectedClient, reason: str, miss: MissReason = "left") -> None:
        """Remove a client that has disconnected or been turned away."""
        self.coordinator.leave(client, reason, time.monotonic(), miss)
        self._perform_actions()

    def offer(self, client: ConnectedClient, reply: Reply, on_queued: Callable[[], None]) -> None:
        """Check a client's reply, and put the client in line to upload its tensors.

        A client first sends a short reply, and sends its tensors only when the server has room for
        them. Unless the reply is late or invalid, `on_queued` is called. When it is the client's
        turn, `ClientConnection.proceed` tells it to upload.
        """
        refusal = None
        open_query = self._queries.get(reply.exchange)
        if isinstance(failure := reply.result, Failure):
            fault = failure.fault if failure.fault in REPORTED_FAULTS else "invalid"
            refusal = BadReplyError(f"the client reports that {failure.reason}", fault)
        elif open_query and client.shard is not None:
            objection = open_query.query.reason_to_refuse(client.shard, reply)
            refusal = BadReplyError(objection) if objection else None
        if self.coordinator.offer(client, reply.exchange, refusal, time.monotonic()):
            on_queued()
        self._perform_actions()

    def refuse(self, client: ConnectedClient, reason: str) -> None:
        """Reject the reply that a client is sending, so that it is not used."""
        self.coordinator.refuse(client, BadReplyError(reason), time.monotonic())
        self._perform_actions()

    def deliver(
        self, client: ConnectedClient, reply: Reply, take_upload: Callable[[], Weights]
    ) -> None:
        """Process the tensors that a client has uploaded, such as its model update.

        `take_upload` returns the tensors, and may raise BadReplyError. It should keep no reference
        to them, so that they are freed before the next upload starts. They are checked and
        collected on the worker thread.
        """
        shard = client.shard
        if shard is None or not (open_query := self._begin_checking(client, reply)):
            return

        def accumulate() -> BadReplyError | None:
            try:
                if accumulator := open_query.query.accumulator:
                    accumulator.add(shard, reply, take_upload())
            except BadReplyError as refusal:
                return refusal.with_traceback(None)
            return None

        async def check() -> None:
            self._settle(open_query, client, shard, reply, await self.compute(accumulate))

        self.spawn(check())

    def sum_accumulator(self, exchange: str) -> UploadAccumulator | None:
        """Return the object that sums the uploads for one request to clients, such as to train.

        Simulation workers may add to that sum themselves. Returns None if the server needs each
        reply separately.
        """
        open_query = self._queries[exchange]
        return open_query.query.accumulator if open_query.is_sum else None

    def deliver_verdict(
        self, client: ConnectedClient, reply: Reply, refusal: BadReplyError | None
    ) -> None:
        """Record whether a simulated client's update was accepted or refused.

        A simulation's worker has already checked the update and added it to a sum, so no tensors
        arrive here.
        """
        if client.shard is not None and (open_query := self._begin_checking(client, reply)):
            self._settle(open_query, client, client.shard, reply, refusal)

    def _begin_checking(self, client: ConnectedClient, reply: Reply) -> _OpenQuery | None:
        open_query = self._queries.get(reply.exchange)
        if not (open_query and self.coordinator.uploaded(client)):
            return None
        if broadcast := open_query.query.broadcast:
            # The client could only reply after loading the frozen tensors.
            client.frozen = broadcast.frozen.sha256
        return open_query

    def _settle(
        self,
        open_query: _OpenQuery,
        client: ConnectedClient,
        shard: int,
        reply: Reply,
        refusal: BadReplyError | None,
    ) -> None:
        if not refusal:
            open_query.accepted[shard] = reply
            if isinstance(reply.result, TrainResponse) and reply.result.lost_state:
                self._warn_of_lost_state(client, open_query.query.round)
        self.coordinator.settle(client, refusal, time.monotonic())
        self._perform_actions()

    def _warn_of_lost_state(self, client: ConnectedClient, round_number: int) -> None:
        text = (
            f"Round {round_number}: {client} lacks the state that its shard had from earlier "
            "rounds: its file in clients/ is damaged, gone, or on another machine. The result "
            "will differ from an unbroken run's."
        )
        self.events.emit("lost_state", text, round=round_number, shard=client.shard)

    async def _next_change(self) -> None:
        if not self._failure:
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure

    def _perform_actions(self) -> None:
        actions = self.coordinator.actions
        self.coordinator.actions = []
        for action in actions:
            if isinstance(action, Event):
                self.events.publish(action)
            else:
                self._perform(action)
        self._changed.set()

    def _perform(self, action: PendingMessage) -> None:
        client = action.client
        connection = self._connections[client]
        match action.verb:
            case "welcome":
                connection.welcome(client.shard or 0)
            case "ask":
                query = self._queries[action.exchange].query
                model = query.broadcast.for_client(client.frozen) if query.broadcast else None
                request = query.request(client.shard or 0)
                connection.ask(replace(request, exchange=action.exchange, model=model))
            case "proceed":
                connection.proceed(action.exchange)
            case "cancel":
                connection.cancel(action.exchange, action.reason)
            case "drop":
                del self._connections[client]
                connection.drop(action.reason)

    def _announce_wait(self) -> None:
        """Tell the server's user and the clients what the server waits for, when that changes."""
        wait = None if self._queries else self.waiting_for()
        reason = wait.text if wait else ""
        if wait and reason != self._announced_wait:
            text = f"Waiting for {reason}. {wait.advice}".rstrip()
            self.events.emit("waiting", text, on=wait.on, **wait.fields)
        self._announced_wait = reason

        standby = f"Standing by: all {self.coordinator.shards} shards are taken"
        if self.coordinator.leases.reserved:
            limit = format_duration(self.coordinator.limits.join_timeout)
            standby += f", or kept for up to {limit} for the clients from before a restart"
        standby += ". This client gets the next free one."

        waiting = f"The server is waiting for {wait.text_for_clients}." if wait else ""
        previous = self._notices
        self._notices = {}
        for client in self._connections if wait else self.coordinator.standby:
            text = standby if client.shard is None else waiting
            self._notices[client] = text
            if text != previous.get(client):
                self._connections[client].notify(text)
