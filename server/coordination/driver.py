"""Runs the coordinator on an event loop, and makes an exchange something that a round can await.

A carrier, such as the gRPC service, gives each client a Link and reports what that client says.
Every method here is called on the loop. Checking and adding replies happens on the worker thread.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ...common.errors import FedloomError, Refused
from ...common.text import duration
from ...proto import federation_pb2 as pb
from .coordinator import Action, Client, Coordinator, Exchange
from .events import Event, Events

TICK_SECONDS = 0.25  # how exactly deadlines are kept; nothing else waits for a tick

T = TypeVar("T")


class Link(Protocol):
    def welcome(self, shard: int) -> None: ...
    def ask(self, request: pb.Request, payload: bytes) -> None: ...
    def proceed(self, exchange: str) -> None: ...
    def cancel(self, exchange: str, reason: str) -> None: ...
    def drop(self, reason: str) -> None: ...
    def notify(self, text: str) -> None: ...


@dataclass(frozen=True)
class Question:
    """What an exchange asks, and what it does with each reply."""

    request: Callable[[int], pb.Request]  # for a shard
    objection: Callable[[int, pb.Reply], str | None]  # asked before a byte of the reply is read
    accept: Callable[[int, pb.Reply, bytes], None]  # raises Refused, or makes the reply count
    payload: bytes = b""  # the same for all
    first_payload: bytes = b""  # if any, for a client that has not yet answered one like it
    noun: str = "update"


class Driver:
    def __init__(
        self,
        coordinator: Coordinator,
        events: Events,
        worker: Executor,
        screen: Callable[[str], str],
    ) -> None:
        """`screen` turns the reason for a wait into what may be said of it."""
        self.coordinator, self.events, self._worker = coordinator, events, worker
        self._screen = screen
        self.bytes_up = self.bytes_down = 0  # of requests and replies; carriers add their payloads
        self._links: dict[Client, Link] = {}
        self._initiated: set[Client] = set()  # those that have had a `first_payload`
        self._question: Question | None = None
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._announced = ""
        self._told: dict[Client, str] = {}

    # For the round

    async def compute(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._worker, work)

    async def quorum(self) -> list[int]:
        """Wait until a round can start, and return the ready shards."""
        coordinator = self.coordinator
        while not coordinator.can_start(time.monotonic()):
            if coordinator.out_of_patience(time.monotonic()):
                raise FedloomError(
                    "Too few clients are ready, and "
                    f"nobody has made progress for {duration(coordinator.limits.wait_timeout)} "
                    "(wait_timeout). Start the clients and run the same command to resume."
                )
            await self._next_change()
        return sorted(coordinator.ready)

    async def exchange(self, number: int, shards: Iterable[int], question: Question) -> Exchange:
        self._question = question
        exchange = self.coordinator.open(number, shards, time.monotonic(), question.noun)
        self._act()
        while exchange.pending:
            await self._next_change()
        self._question = None
        return exchange

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.coordinator.tick(time.monotonic())
            self._act()
            self._announce()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A background task whose failure ends the run, where asyncio would only log it."""

        def on_done(task: asyncio.Task[None]) -> None:
            self._tasks.remove(task)
            if not task.cancelled() and (error := task.exception()):
                self._failure = error
                self._changed.set()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(on_done)
        return task

    # For carriers

    def join(self, client: Client, link: Link) -> None:
        self._links[client] = link
        self.coordinator.join(client, time.monotonic())
        self._act()

    def loaded(self, client: Client) -> None:
        self.coordinator.loaded(client, time.monotonic())
        self._act()

    def progress(self, client: Client, done: float) -> None:
        self.coordinator.progress(client, done, time.monotonic())

    def leave(self, client: Client, reason: str) -> None:
        self.coordinator.leave(client, reason, time.monotonic())
        self._act()

    def offer(self, client: Client, reply: pb.Reply, keep: Callable[[], None]) -> None:
        """If the reply is wanted, `keep` is called, and `Link.proceed` when its turn comes."""
        problem = None
        self.bytes_up += reply.ByteSize()
        if reply.WhichOneof("result") == "failure":
            problem = f"the client reports that {reply.failure}"
        elif self._question and client.shard is not None:
            problem = self._question.objection(client.shard, reply)
        if self.coordinator.offer(client, reply.exchange, problem, time.monotonic()):
            keep()
        self._act()

    def refuse(self, client: Client, reason: str) -> None:
        self.coordinator.refuse(client, reason, time.monotonic())
        self._act()

    def deliver(self, client: Client, reply: pb.Reply, payload: bytes) -> None:
        if not (self._question and client.shard is not None and self.coordinator.uploaded(client)):
            return
        accept, shard = self._question.accept, client.shard
        if self._question.first_payload:
            self._initiated.add(client)

        def check() -> str | None:
            try:
                accept(shard, reply, payload)
            except Refused as refusal:
                return str(refusal)
            return None

        async def settle() -> None:
            refusal = await self.compute(check)
            self.coordinator.settle(client, refusal, time.monotonic())
            self._act()

        self.spawn(settle())

    async def _next_change(self) -> None:
        if not self._failure:
            self._changed.clear()
            await self._changed.wait()
        if self._failure:
            raise self._failure

    def _act(self) -> None:
        actions: Sequence[Action | Event] = self.coordinator.actions
        self.coordinator.actions = []
        for action in actions:
            if isinstance(action, Event):
                self.events.publish(action)
            else:
                self._perform(action, self._links[action.client])
        self._changed.set()

    def _perform(self, action: Action, link: Link) -> None:
        shard = action.client.shard or 0
        match action.verb:
            case "welcome":
                link.welcome(shard)
            case "ask":
                assert self._question
                request = self._question.request(shard)
                first = b"" if action.client in self._initiated else self._question.first_payload
                payload = first or self._question.payload
                request.exchange, request.size = action.exchange, len(payload)
                self.bytes_down += request.ByteSize()
                link.ask(request, payload)
            case "proceed":
                link.proceed(action.exchange)
            case "cancel":
                link.cancel(action.exchange, action.reason)
            case "drop":
                del self._links[action.client]
                self._initiated.discard(action.client)
                link.drop(action.reason)

    def _announce(self) -> None:
        """Tell both sides why nothing is happening, whenever the reason changes."""
        reason = "" if self._question else self._screen(self.coordinator.waiting_for())
        if reason and reason != self._announced:
            self.events.say("waiting", f"Waiting for {reason}.")
        self._announced = reason
        waiting = reason and f"The server is waiting for {reason}."
        standby = f"Standing by: all {self.coordinator.shards} shards are taken"
        if self.coordinator.leases.reserved:
            limit = duration(self.coordinator.limits.join_timeout)
            standby += f", or kept for up to {limit} for the clients from before a restart"
        standby += ". This client gets the next free one."
        told, self._told = self._told, {}
        for client, link in self._links.items():
            self._told[client] = text = standby if client.shard is None else waiting
            if text and text != told.get(client):
                link.notify(text)
