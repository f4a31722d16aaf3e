"""Membership and deadlines, with no I/O: events and the time go in, and `actions` come out.

The coordinator knows one operation, the exchange: ask some shards, collect their replies, and
report who is missing. It never sees what is asked or answered. A client moves like this:

    standby -> loading -> idle -> training -> queued -> uploading -> checking -> idle

It may leave at any point. While loading, training and uploading it owes progress, and is dropped
after `stall_timeout` without any. While queued or being checked, it is the server that is slow.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal

from ...common.settings import Limits
from ...common.text import count, duration, plain
from .events import Event
from .leases import Leases


class State(StrEnum):
    STANDBY = auto()
    LOADING = auto()
    IDLE = auto()
    TRAINING = auto()
    QUEUED = auto()
    UPLOADING = auto()
    CHECKING = auto()


@dataclass(eq=False)
class Client:
    """One connection. A process that dials again is a new Client with the same lease."""

    lease: str
    name: str
    pid: int = 0
    wanted: int | None = None
    shard: int | None = None
    state: State = State.STANDBY
    progressed: float = 0.0  # when it last did
    done: float = 0.0

    def __str__(self) -> str:
        where = "standing by" if self.shard is None else f"shard {self.shard}"
        return f"{self.name} (pid {self.pid}, {where})"


Miss = Literal["left", "refused", "late"]


@dataclass
class Exchange:
    id: str
    round: int
    deadline: float
    noun: str = "update"  # what people call a reply to it
    pending: dict[Client, int] = field(default_factory=dict)  # with their shards
    answered: list[int] = field(default_factory=list)
    missing: dict[int, Miss] = field(default_factory=dict)


@dataclass(frozen=True)
class Action:
    verb: Literal["welcome", "ask", "proceed", "cancel", "drop"]
    client: Client
    exchange: str = ""
    reason: str = ""


class Coordinator:
    def __init__(
        self,
        shards: int,
        min_clients: int,
        limits: Limits,
        now: float,
        *,
        boot: str,
        upload_slots: int = 4,
        reserved: Mapping[str, int] | None = None,
        begun: bool = False,
    ) -> None:
        """`boot` differs at each start of the server. `begun` says that a round has been run."""
        self.shards, self.min_clients, self.limits = shards, min_clients, limits
        self.upload_slots = upload_slots
        self.leases = Leases(shards, reserved or {})
        self.clients: dict[str, Client] = {}  # by lease, oldest first
        self.ready: dict[int, Client] = {}  # by shard
        self.exchange: Exchange | None = None
        self.actions: list[Action | Event] = []
        self._standby: list[Client] = []
        self._queue: list[Client] = []
        self._uploads: set[Client] = set()  # being received or checked
        self._boot, self._exchanges, self._begun = boot, 0, begun
        self._gathering = True
        self._expected = set(self.leases.reserved.values()) if begun else set()
        self._started = self._last_arrival = self._last_progress = now

    # Membership

    def join(self, client: Client, now: float) -> None:
        if older := self.clients.get(client.lease):
            # Only the same process knows the lease, so the older stream is half-open.
            client.wanted = older.shard
            self._remove(older, "left", "it dialled again", now)
        self.clients[client.lease] = client
        self._last_arrival = now
        if not self._lease(client, now):
            self._standby.append(client)
            self._note("standby", client, f"{client.name} (pid {client.pid}) stands by.")

    def loaded(self, client: Client, now: float) -> None:
        if self.is_present(client) and client.state is State.LOADING and client.shard is not None:
            self.progress(client, 1, now)
            client.state = State.IDLE
            self.ready[client.shard] = client

    def progress(self, client: Client, done: float, now: float) -> None:
        if self.is_present(client) and _owes_progress(client):
            client.progressed = self._last_progress = now
            client.done = done
            if client.state is State.LOADING:
                self._last_arrival = now

    def leave(self, client: Client, reason: str, now: float, miss: Miss = "left") -> None:
        if self.is_present(client):
            self._remove(client, miss, reason, now)
            self._promote(now)

    def is_present(self, client: Client) -> bool:
        return self.clients.get(client.lease) is client

    def tick(self, now: float) -> None:
        """Apply the deadlines."""
        if self.leases.reserved and now - self._started >= self.limits.join_timeout:
            self.leases.end_reservations()
            self._promote(now)
        stall = self.limits.stall_timeout
        for client in list(self.clients.values()):
            if _owes_progress(client) and now - client.progressed >= stall:
                reason = f"no progress for {duration(stall)} while {client.state} (stall_timeout)"
                self.leave(client, reason, now, "late")
        if self.exchange and now >= self.exchange.deadline:
            self._queue.clear()
            for client in [c for c in self.exchange.pending if c.state is not State.CHECKING]:
                self.refuse(client, "it is late (round_timeout passed)", now, "late")

    # Whether a round can start

    def can_start(self, now: float) -> bool:
        """At the start, and after losing the quorum, give the missing clients time to come."""
        if len(self.ready) < self.min_clients:
            self._gathering = True
        elif len(self.ready) == self.shards:
            self._gathering = False
        elif not self.limits.wait_for_all:
            all_back = bool(self._expected) and self._expected == self.ready.keys()
            quiet = now - self._last_arrival >= self.limits.join_timeout
            if quiet or (all_back and len(self.leases.held) == len(self.ready)):
                self._gathering = False
        return not self._gathering

    def out_of_patience(self, now: float) -> bool:
        about_to_start = len(self.ready) >= self.min_clients and not self.limits.wait_for_all
        idle = now - self._last_progress
        return self._begun and not about_to_start and idle >= self.limits.wait_timeout

    def waiting_for(self) -> str:
        """The reason for the present wait. It changes only when something happens."""
        if self.exchange and self.exchange.pending:
            shards = sorted(self.exchange.pending.values())
            listed = ", ".join(map(str, shards[:10])) + (", ..." if len(shards) > 10 else "")
            replies = count(len(shards), self.exchange.noun)
            return f"{replies} in round {self.exchange.round} (shard {listed})"
        if not self._gathering or len(self.ready) == self.shards:
            return ""
        text = (
            f"clients: {len(self.leases.held)} of {self.shards} connected, {len(self.ready)} ready"
        )
        needed = self.shards if self.limits.wait_for_all else self.min_clients
        if len(self.ready) >= needed:
            return f"{text}; starting when none has come for {duration(self.limits.join_timeout)}"
        text += f", {needed} needed"
        if self._begun:
            text += f"; stopping after {duration(self.limits.wait_timeout)} without progress"
        return text

    # An exchange

    def open(
        self, round_number: int, shards: Iterable[int], now: float, noun: str = "update"
    ) -> Exchange:
        """Begin an exchange. It is over when nothing is `pending`."""
        assert not (self.exchange and self.exchange.pending), "one exchange at a time"
        self._exchanges += 1
        self._begun, self._last_progress, self._expected = True, now, set(self.ready)
        deadline = now + (self.limits.round_timeout or math.inf)
        self.exchange = Exchange(f"{self._boot}-{self._exchanges}", round_number, deadline, noun)
        for shard in shards:
            if client := self.ready.get(shard):
                self.exchange.pending[client] = shard
                client.state, client.progressed, client.done = State.TRAINING, now, 0
                self.actions.append(Action("ask", client, self.exchange.id))
            else:
                self.exchange.missing[shard] = "left"
        return self.exchange

    def offer(self, client: Client, exchange_id: str, problem: str | None, now: float) -> bool:
        """A client has a reply to upload. True if it is queued for that."""
        if not (self.exchange and self.is_present(client)):
            return False
        current = exchange_id == self.exchange.id
        if not (current and client.state is State.TRAINING):
            doubled = current and client.shard not in self.exchange.missing
            self._note_refusal(client, "it is doubled or unasked" if doubled else "it is late")
            return False
        if problem:
            self.refuse(client, problem, now)
            return False
        client.state = State.QUEUED
        self._queue.append(client)
        self._admit(now)
        return True

    def uploaded(self, client: Client) -> bool:
        """The reply is here, whole. If True, `settle` must follow, even if the client leaves."""
        if client.state is not State.UPLOADING:
            return False
        client.state = State.CHECKING
        return True

    def settle(self, client: Client, refusal: str | None, now: float) -> None:
        if refusal:
            self.refuse(client, refusal, now)
        else:
            self._resolve(client, None, now)

    def refuse(self, client: Client, reason: str, now: float, miss: Miss = "refused") -> None:
        if self.exchange and client in self.exchange.pending:
            reason = plain(reason)  # It may quote the client, or a tensor that the client named.
            self._note_refusal(client, reason)
            if self.is_present(client):
                self.actions.append(Action("cancel", client, self.exchange.id, reason))
            self._resolve(client, miss, now)

    def _resolve(self, client: Client, miss: Miss | None, now: float) -> None:
        assert self.exchange
        shard = self.exchange.pending.pop(client)
        if miss:
            self.exchange.missing[shard] = miss
        else:
            self.exchange.answered.append(shard)
        if client in self._queue:
            self._queue.remove(client)
        self._uploads.discard(client)
        client.state = State.IDLE
        self._admit(now)

    def _admit(self, now: float) -> None:
        while self.exchange and self._queue and len(self._uploads) < self.upload_slots:
            client = self._queue.pop(0)
            self._uploads.add(client)
            client.state, client.progressed, client.done = State.UPLOADING, now, 0
            self.actions.append(Action("proceed", client, self.exchange.id))

    def _lease(self, client: Client, now: float) -> bool:
        client.shard = self.leases.acquire(client.lease, client.wanted)
        if client.shard is not None:
            client.state, client.progressed = State.LOADING, now
            self._last_arrival = now
            self.actions.append(Action("welcome", client))
            self._note("join", client, f"{client} joined.")
        return client.shard is not None

    def _promote(self, now: float) -> None:
        while self._standby and self._lease(self._standby[0], now):
            self._standby.pop(0)

    def _remove(self, client: Client, miss: Miss, reason: str, now: float) -> None:
        del self.clients[client.lease]
        self.leases.release(client.lease)
        if client.shard is None:
            self._standby.remove(client)
        else:
            self.ready.pop(client.shard, None)
        self.actions.append(Action("drop", client, reason=reason))
        self._note("leave", client, f"{client} left: {reason}.", cause=reason)
        if self.exchange and client in self.exchange.pending and client.state is not State.CHECKING:
            self._resolve(client, miss, now)

    def _note_refusal(self, client: Client, cause: str) -> None:
        number, noun = (self.exchange.round, self.exchange.noun) if self.exchange else (0, "update")
        text = f"Round {number}: refused the {noun} of {client}: {cause}."
        self._note("refusal", client, text, round=number, cause=cause)

    def _note(self, kind: str, client: Client, text: str, **facts: object) -> None:
        who = {"client": client.name, "pid": client.pid, "shard": client.shard}
        self.actions.append(Event(kind, text, who | facts))


def _owes_progress(client: Client) -> bool:
    return client.state in (State.LOADING, State.TRAINING, State.UPLOADING)
