"""Membership and deadlines, with no I/O: events and the time go in, and `actions` come out.

The coordinator knows one operation, the exchange: ask some shards, collect their replies, and
report who is missing. It never sees what is asked or answered. Several exchanges may be open, and a
client is in one at a time. It moves like this:

    standby -> loading -> idle -> training -> queued -> uploading -> checking -> idle

It may leave at any point. While loading, training and uploading it owes progress, and is dropped
after `stall_timeout` without any. While queued or being checked, it is the server that is slow.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from ...common.errors import Refused
from ...common.settings import Limits
from ...common.text import count, duration, listed, plain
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
    wanted: int | None = None  # the shard that it has loaded already
    claims: tuple[int, ...] = ()  # those that it held before it was restarted
    features: frozenset[str] = frozenset()  # that both it and the server have
    frozen: str = ""  # the checksum of the frozen parameters that it holds
    site: str = ""  # a lasting name for its own data, if it brings any
    data_hash: str = ""  # of that data, if it may tell
    vouched: bool = False  # whether its name is that of an invite of its own
    untimed: bool = False  # whether it may load and train for long with no sign of progress
    exchange: "Exchange | None" = field(default=None, repr=False)  # the last that it was asked in
    shard: int | None = None
    state: State = State.STANDBY
    progressed: float = 0.0  # when it last did
    done: float = 0.0

    def __str__(self) -> str:
        where = "standing by" if self.shard is None else f"shard {self.shard}"
        where += ", vouched for" * self.vouched
        return f"{self.name} (pid {self.pid}, {where})" if self.pid else f"{self.name} ({where})"


Miss = Literal["left", "refused", "late"]


@dataclass
class Exchange:
    """One request to each of some shards. Each ends in `answered` or in `missing`."""

    id: str
    round: int
    deadline: float
    noun: str = "update"  # what people call a reply to it
    pending: dict[Client, int] = field(default_factory=dict)  # with their shards
    answered: list[int] = field(default_factory=list)
    missing: dict[int, Miss] = field(default_factory=dict)
    refusal: str = ""  # the latest, in words


class Wait(NamedTuple):
    """Why nothing is happening."""

    on: Literal["clients", "replies", "itself"]
    text: str  # to follow "Waiting for"
    facts: dict[str, object]


@dataclass(frozen=True)
class Action:
    """Something for the driver to tell a client."""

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
        """`boot` differs at each start of the server. `begun` says that a round has been run.
        `reserved` is None if the clients end with the server."""
        self.shards, self.min_clients, self.limits = shards, min_clients, limits
        self.upload_slots = upload_slots
        self.leases = Leases(shards, reserved)
        self.clients: dict[str, Client] = {}  # by lease, oldest first
        self.ready: dict[int, Client] = {}  # by shard
        self.exchanges: dict[str, Exchange] = {}  # those that are open, by id
        self.actions: list[Action | Event] = []
        self.standby: list[Client] = []
        self._queue: list[Client] = []
        self._uploads: set[Client] = set()  # being received or checked
        self._boot, self._opened, self._begun = boot, 0, begun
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
            self.standby.append(client)
            pid = f" (pid {client.pid})" if client.pid else ""
            self._note("standby", client, f"{client.name}{pid} stands by.")

    def loaded(self, client: Client, now: float) -> None:
        if self.is_present(client) and client.state is State.LOADING and client.shard is not None:
            self.progress(client, 1, now)
            client.state = State.IDLE
            self.ready[client.shard] = client

    def welcome_again(self, now: float) -> None:
        """Between exchanges: every client is to load anew."""
        self.ready.clear()
        self._gathering, self._last_arrival = True, now
        for client in self.clients.values():
            if client.shard is not None:
                client.state, client.progressed = State.LOADING, now
                self.actions.append(Action("welcome", client))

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
        asked = (client for each in self.exchanges.values() for client in each.pending)
        is_loading = len(self.ready) < len(self.leases.held)
        for client in list(self.clients.values() if is_loading else asked):  # Most may be idle.
            is_timed = not client.untimed or client.state is State.UPLOADING
            if is_timed and _owes_progress(client) and now - client.progressed >= stall:
                reason = f"no progress for {duration(stall)} while {client.state} (stall_timeout)"
                self.leave(client, reason, now, "late")
        overdue = [exchange for exchange in self.exchanges.values() if now >= exchange.deadline]
        late = [c for each in overdue for c in each.pending if c.state is not State.CHECKING]
        self._queue = [client for client in self._queue if client not in late]
        for client in late:
            self.refuse(client, Refused("it is late (round_timeout passed)", "late"), now)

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

    def start_now(self) -> bool:
        """Stop waiting for the missing clients. False if too few are ready for a round."""
        if enough := len(self.ready) >= self.min_clients:
            self._gathering = False
        return enough

    def out_of_patience(self, now: float) -> bool:
        about_to_start = len(self.ready) >= self.min_clients and not self.limits.wait_for_all
        return self._begun and not about_to_start and self.is_stuck(now)

    def is_stuck(self, now: float) -> bool:
        """Whether `wait_timeout` has passed since any client made progress."""
        return now - self._last_progress >= self.limits.wait_timeout

    def waiting_for(self) -> Wait | None:
        """The reason for the present wait. It changes only when something happens."""
        if oldest := next(iter(self.exchanges.values()), None):
            shards = sorted(s for each in self.exchanges.values() for s in each.pending.values())
            since = "in" if len(self.exchanges) == 1 else "since"
            text = f"{count(len(shards), oldest.noun)} {since} round {oldest.round}"
            return Wait("replies", f"{text} (shard {listed(shards)})", {"shards": shards})
        if not self._gathering or len(self.ready) == self.shards:
            return None
        connected, ready = len(self.leases.held), len(self.ready)
        text = f"clients: {connected} of {self.shards} connected, {ready} ready"
        needed = self.shards if self.limits.wait_for_all else self.min_clients
        if ready >= needed:
            text += f"; starting when none has come for {duration(self.limits.join_timeout)}"
        else:
            text += f", {needed} needed"
            if self._begun:
                text += f"; stopping after {duration(self.limits.wait_timeout)} without progress"
        return Wait("clients", text, {"connected": connected, "ready": ready, "needed": needed})

    # An exchange

    def open(
        self,
        round_number: int,
        shards: Iterable[int],
        now: float,
        noun: str = "update",
        rounds: int = 1,
    ) -> Exchange:
        """Begin an exchange with shards that are in no other. It is over when none is `pending`."""
        self._opened += 1
        self._begun, self._last_progress = True, now
        # With every shard ready, the next round needs no list of them to know when all are back.
        self._expected = set(self.ready) if len(self.ready) < self.shards else set()
        deadline = now + rounds * (self.limits.round_timeout or math.inf)
        exchange = Exchange(f"{self._boot}-{self._opened}", round_number, deadline, noun)
        for shard in shards:
            if client := self.ready.get(shard):
                assert client.state is State.IDLE, "a client is in one exchange at a time"
                exchange.pending[client], client.exchange = shard, exchange
                client.state, client.progressed, client.done = State.TRAINING, now, 0
                self.actions.append(Action("ask", client, exchange.id))
            else:
                exchange.missing[shard] = "left"
        if exchange.pending:
            self.exchanges[exchange.id] = exchange
        return exchange

    def offer(self, client: Client, exchange_id: str, problem: Refused | None, now: float) -> bool:
        """A client has a reply to upload. True if it is queued for that."""
        if not (client.exchange and self.is_present(client)):
            return False
        current = exchange_id == client.exchange.id
        if not (current and client.state is State.TRAINING):
            doubled = current and client.shard not in client.exchange.missing
            late = Refused("it is late", "late")
            self._note_refusal(client, Refused("it is doubled or unasked") if doubled else late)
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

    def settle(self, client: Client, refusal: Refused | None, now: float) -> None:
        """The reply has been checked. Unless there is a refusal, it counts."""
        if refusal:
            self.refuse(client, refusal, now)
        else:
            self._resolve(client, None, now)

    def refuse(self, client: Client, refusal: Refused, now: float) -> None:
        if client.exchange and client in client.exchange.pending:
            self._note_refusal(client, refusal)
            if self.is_present(client):
                reason = plain(str(refusal))
                self.actions.append(Action("cancel", client, client.exchange.id, reason))
            self._resolve(client, "late" if refusal.fault == "late" else "refused", now)

    def _resolve(self, client: Client, miss: Miss | None, now: float) -> None:
        exchange = client.exchange
        assert exchange
        shard = exchange.pending.pop(client)
        if miss:
            exchange.missing[shard] = miss
        else:
            exchange.answered.append(shard)
        if not exchange.pending:
            del self.exchanges[exchange.id]
        if client in self._queue:
            self._queue.remove(client)
        self._uploads.discard(client)
        client.state = State.IDLE
        self._admit(now)

    def _admit(self, now: float) -> None:
        while self._queue and len(self._uploads) < self.upload_slots:
            client = self._queue.pop(0)
            assert client.exchange
            self._uploads.add(client)
            client.state, client.progressed, client.done = State.UPLOADING, now, 0
            self.actions.append(Action("proceed", client, client.exchange.id))

    def _lease(self, client: Client, now: float) -> bool:
        client.shard = self.leases.acquire(client.lease, client.wanted, client.claims)
        if client.shard is not None:
            client.state, client.progressed = State.LOADING, now
            self._last_arrival = now
            self.actions.append(Action("welcome", client))
            self._note("join", client, f"{client} joined.")
        return client.shard is not None

    def _promote(self, now: float) -> None:
        while self.standby and self._lease(self.standby[0], now):
            self.standby.pop(0)

    def _remove(self, client: Client, miss: Miss, reason: str, now: float) -> None:
        del self.clients[client.lease]
        self.leases.release(client.lease)
        if client.shard is None:
            self.standby.remove(client)
        else:
            self.ready.pop(client.shard, None)
        self.actions.append(Action("drop", client, reason=reason))
        self._note("leave", client, f"{client} left: {reason}.", cause=reason, miss=miss)
        asked = client.exchange and client in client.exchange.pending
        if asked and client.state is not State.CHECKING:
            self._resolve(client, miss, now)

    def _note_refusal(self, client: Client, refusal: Refused) -> None:
        assert client.exchange
        number, noun = client.exchange.round, client.exchange.noun
        cause = plain(str(refusal))  # It may quote the client, or a tensor that the client named.
        text = f"Round {number}: refused the {noun} of {client}: {cause}."
        client.exchange.refusal = f"that of {client}: {cause}"
        facts = {"round": number, "of": noun, "cause": cause, "fault": refusal.fault}
        self._note("refusal", client, text, **facts)

    def _note(self, kind: str, client: Client, text: str, **facts: object) -> None:
        who = {"client": client.name, "pid": client.pid, "shard": client.shard}
        who |= {"vouched": True} if client.vouched else {}
        self.actions.append(Event(kind, text, who | facts))


def _owes_progress(client: Client) -> bool:
    return client.state in (State.LOADING, State.TRAINING, State.UPLOADING)
