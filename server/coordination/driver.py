"""Runs the coordinator on an event loop, and makes an exchange something that a round can await.

A carrier, such as the gRPC service, gives each client a Link and reports what that client says.
Every method here is called on the loop. Checking and adding replies happens on the worker thread.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ...common.errors import FedloomError, Refused
from ...common.text import duration
from ...common.wire import Payload
from ...proto import federation_pb2 as pb
from ..intake import Intake
from .broadcast import Broadcast
from .coordinator import Action, Client, Coordinator, Exchange, Miss, Wait
from .events import Event, Events

TICK_SECONDS = 0.25  # how exactly deadlines are kept; nothing else waits for a tick

T = TypeVar("T")


class Link(Protocol):
    """How the driver speaks to one client. No method blocks."""

    def welcome(self, shard: int) -> None: ...
    def ask(self, request: pb.Request, payload: Payload) -> None: ...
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
    broadcast: Broadcast | None = None  # the model that goes with each request
    noun: str = "update"  # what people call a reply
    rounds: int = 1  # how many rounds' time it may take
    intake: Intake | None = None  # whose `accept` that is, if a carrier may take over its work


class Driver:
    def __init__(
        self,
        coordinator: Coordinator,
        events: Events,
        worker: Executor,
        screen: Callable[[Wait], Wait],
    ) -> None:
        """`screen` turns the reason for a wait into what may be said of it."""
        self.coordinator, self.events, self._worker = coordinator, events, worker
        self._screen = screen
        self.bytes_up = self.bytes_down = 0  # of requests and replies; carriers add their payloads
        self._links: dict[Client, Link] = {}
        self._questions: dict[str, Question] = {}  # by exchange
        self._underway = 0  # exchanges, from before they open until they are over
        self._hold: Wait | None = None
        self._changed = asyncio.Event()
        self._failure: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._announced = ""
        self._told: dict[Client, str] = {}

    # For the round

    async def compute(self, work: Callable[[], T]) -> T:
        """Do slow work on the worker thread, so that the loop goes on attending to clients."""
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

    async def hold(self, obstacle: Callable[[], Wait | None], timed: bool = True) -> Wait | None:
        """Wait while there is an obstacle. Returns the one that outlasts `wait_timeout`, if any."""
        try:
            while wait := obstacle():
                if timed and self.coordinator.is_stuck(time.monotonic()):
                    break
                self._hold = wait
                await self._next_change()
        finally:
            self._hold = None
        return wait

    async def gather(
        self,
        number: int,
        noun: str,
        requests: Mapping[int, pb.Request],
        is_bad: Callable[[pb.Reply], bool],
        missing: dict[int, Miss] | None = None,
    ) -> dict[int, pb.Reply]:
        """An exchange of small messages, by shard. `missing` gains those that have not answered."""
        replies: dict[int, pb.Reply] = {}
        question = Question(
            request=lambda shard: pb.Request.FromString(requests[shard].SerializeToString()),
            objection=lambda _, reply: "it is misshapen" if reply.size or is_bad(reply) else None,
            accept=lambda shard, reply, _: replies.update({shard: reply}),
            noun=noun,
        )
        exchange = await self.exchange(number, list(requests), question)
        if missing is not None:
            missing |= exchange.missing
        return replies

    def welcome_again(self) -> None:
        self.coordinator.welcome_again(time.monotonic())
        self._act()

    async def exchange(self, number: int, shards: Sequence[int], question: Question) -> Exchange:
        """Ask these shards in round `number`, and wait until each has answered or is missing."""
        self._underway += 1
        if broadcast := question.broadcast:  # Encoding the model takes too long for the loop.
            asked = [client for shard in shards if (client := self.coordinator.ready.get(shard))]
            await self.compute(lambda: list(map(broadcast.to, asked)))
        exchange = self.coordinator.open(
            number, shards, time.monotonic(), question.noun, question.rounds
        )
        self._questions[exchange.id] = question
        self._act()
        while exchange.pending:
            await self._next_change()
        del self._questions[exchange.id]
        self._underway -= 1
        self._changed.set()
        return exchange

    async def quiet(self) -> None:
        """Wait until no exchange is under way, so that any client can be asked."""
        while self._underway:
            await self._next_change()

    def take_traffic(self) -> dict[str, int]:
        """The bytes since it was last taken."""
        traffic = {"bytes_up": self.bytes_up, "bytes_down": self.bytes_down}
        self.bytes_up = self.bytes_down = 0
        return traffic

    def waiting_for(self) -> Wait | None:
        """As much as may be said of why nothing is happening."""
        wait = self._hold or self.coordinator.waiting_for()
        return self._screen(wait) if wait else None

    async def keep_time(self) -> None:
        """Apply the deadlines, until cancelled."""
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

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def start_now(self) -> bool:
        """Start with the clients that are ready. False if they are too few for a round."""
        self._changed.set()
        return self.coordinator.start_now()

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

    def leave(self, client: Client, reason: str, miss: Miss = "left") -> None:
        self.coordinator.leave(client, reason, time.monotonic(), miss)
        self._act()

    def offer(self, client: Client, reply: pb.Reply, keep: Callable[[], None]) -> None:
        """If the reply is wanted, `keep` is called, and `Link.proceed` when its turn comes."""
        problem, question = None, self._questions.get(reply.exchange)
        self.bytes_up += reply.ByteSize()
        if reply.WhichOneof("result") == "failure":
            fault = reply.fault if reply.fault in ("exploded", "oversized", "raised") else "invalid"
            problem = Refused(f"the client reports that {reply.failure}", fault)
        elif question and client.shard is not None:
            objection = question.objection(client.shard, reply)
            problem = Refused(objection) if objection else None
        if self.coordinator.offer(client, reply.exchange, problem, time.monotonic()):
            keep()
        self._act()

    def refuse(self, client: Client, reason: str) -> None:
        self.coordinator.refuse(client, Refused(reason), time.monotonic())
        self._act()

    def deliver(self, client: Client, reply: pb.Reply, payload: bytes) -> None:
        """The reply's upload is here, whole."""
        shard, question = client.shard, self._receive(client, reply)
        unread = [payload]  # It must be freed before the next upload is let in.

        def check() -> Refused | None:
            assert question and shard is not None
            try:
                question.accept(shard, reply, unread.pop())
            except Refused as refusal:
                return refusal.with_traceback(None)
            return None

        async def settle() -> None:
            self._settle(client, reply, await self.compute(check))

        if question:
            self.spawn(settle())

    def intake_of(self, exchange: str) -> Intake | None:
        """If this exchange's updates may be checked and added elsewhere, and merged into it."""
        intake = self._questions[exchange].intake
        return intake if intake and intake.aggregator.merges else None

    def vouch(self, client: Client, reply: pb.Reply, refusal: Refused | None) -> None:
        """In place of `deliver`: the upload was refused elsewhere, or is merged already."""
        if self._receive(client, reply):
            self._settle(client, reply, refusal)

    def _receive(self, client: Client, reply: pb.Reply) -> Question | None:
        question = self._questions.get(reply.exchange)
        if not (question and self.coordinator.uploaded(client)):
            return None
        if question.broadcast:  # To answer, it must have loaded them.
            client.frozen = question.broadcast.frozen.sha256
        return question

    def _settle(self, client: Client, reply: pb.Reply, refusal: Refused | None) -> None:
        if reply.train.lost_state and not refusal:
            self._mention_lost_state(client)
        self.coordinator.settle(client, refusal, time.monotonic())
        self._act()

    def _mention_lost_state(self, client: Client) -> None:
        assert client.exchange
        text = (
            f"Round {client.exchange.round}: {client} lacks the state that its shard had from "
            "earlier rounds: its file in clients/ is damaged, gone, or on another machine. The "
            "result will differ from an unbroken run's."
        )
        self.events.say("lost_state", text, round=client.exchange.round, shard=client.shard)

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
                question = self._questions[action.exchange]
                payload: Payload = b""
                request = question.request(shard)
                if question.broadcast:
                    work = getattr(request, request.WhichOneof("work") or "")
                    payload, work.model_sha256 = question.broadcast.to(action.client)
                request.exchange, request.size = action.exchange, len(payload)
                self.bytes_down += request.ByteSize()
                link.ask(request, payload)
            case "proceed":
                link.proceed(action.exchange)
            case "cancel":
                link.cancel(action.exchange, action.reason)
            case "drop":
                del self._links[action.client]
                link.drop(action.reason)

    def _announce(self) -> None:
        """Tell both sides why nothing is happening, whenever the reason changes."""
        wait = None if self._questions else self.waiting_for()
        reason = wait.text if wait else ""
        if wait and reason != self._announced:
            self.events.say("waiting", f"Waiting for {reason}.", on=wait.on, **wait.facts)
        self._announced = reason
        waiting = reason and f"The server is waiting for {reason}."
        standby = f"Standing by: all {self.coordinator.shards} shards are taken"
        if self.coordinator.leases.reserved:
            limit = duration(self.coordinator.limits.join_timeout)
            standby += f", or kept for up to {limit} for the clients from before a restart"
        standby += ". This client gets the next free one."
        told, self._told = self._told, {}
        for client in self._links if waiting else self.coordinator.standby:
            self._told[client] = text = standby if client.shard is None else waiting
            if text != told.get(client):
                self._links[client].notify(text)
