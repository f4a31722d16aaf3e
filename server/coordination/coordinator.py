"""The state machine that tracks which clients are connected, and what each one is doing.

The coordinator does no I/O. Its methods take an event and the current time, and append to
`actions` what should be sent. Its one operation is the *exchange*: ask some shards, collect their
replies, and record who is missing. It never sees what is asked or answered. Several exchanges may
be open, but a client is in one at a time. A client goes through these states:

    standby -> loading -> idle -> training -> queued -> uploading -> checking -> idle

A client may leave at any point. While it is loading, training or uploading, it is dropped after
`stall_timeout` without progress. While it is queued or being checked, it waits for the server.
"""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple

from ...common.errors import BadReplyError
from ...common.events import Event
from ...common.federation import MissReason
from ...common.leave_reasons import LeaveReason
from ...common.settings import ServerLimits
from ...common.text import format_duration, format_list, pluralize, sanitize

START_BY_ENTER = "To start without the missing clients, press Enter in the server's terminal."
START_BY_RESTART = (
    "To start without the missing clients, stop the server and run it again with --no-wait-for-all."
)


class ClientPhase(StrEnum):
    """What a connected client is doing."""

    STANDBY = auto()
    LOADING = auto()
    IDLE = auto()
    TRAINING = auto()
    QUEUED = auto()
    UPLOADING = auto()
    CHECKING = auto()


@dataclass(eq=False)
class ConnectedClient:
    """The server's record of one connection. A client that reconnects gets a new record."""

    lease: str  # The hash of the secret by which the client holds its shard.
    name: str
    pid: int = 0
    wanted: int | None = None  # The shard that the client has already loaded.
    claims: tuple[int, ...] = ()  # The shards that it held before it was restarted.
    frozen: str = ""  # The checksum of the frozen tensors that it has.
    site: str = ""  # With private data, a name for that data which survives a restart.
    data_hash: str = ""  # The hash of that data, if the run's privacy allows it to be sent.
    vouched: bool = False  # Whether its name comes from a personal invite.
    untimed: bool = False  # Whether it may load and train without reporting progress.
    exchange: "Exchange | None" = field(default=None, repr=False)  # The last one that it was in.
    shard: int | None = None
    state: ClientPhase = ClientPhase.STANDBY
    last_progress: float = 0.0  # The time at which it last made progress.
    done: float = 0.0  # The share of its current step that is done.
    leave_reason: LeaveReason | None = None  # The reason that it has given for leaving.

    def __str__(self) -> str:
        details = [f"pid {self.pid}"] if self.pid else []
        details.append("standing by" if self.shard is None else f"shard {self.shard}")
        if self.vouched:
            details.append("vouched for")
        return f"{self.name} ({', '.join(details)})"


@dataclass
class Exchange:
    """One request that was sent to a set of clients, and which of them have replied so far."""

    id: str
    round: int
    deadline: float
    noun: str = "update"  # The word for a reply in messages to the user.
    pending: dict[ConnectedClient, int] = field(default_factory=dict)  # The clients yet to answer.
    answered: list[int] = field(default_factory=list)
    missing: dict[int, MissReason] = field(default_factory=dict)
    refusal: str = ""  # Whose reply was last refused, and why.
    faults: set[str] = field(default_factory=set)  # The `fault` of each refused reply's error.


class WaitReason(NamedTuple):
    """What the server is waiting for."""

    on: Literal["clients", "replies", "itself"]
    text: str  # The words that follow "Waiting for".
    fields: dict[str, object]
    text_without_names: str = ""  # It is set if `text` names a client.
    advice: str = ""  # Sentences for the server's user alone.
    advice_without_names: str = ""

    @property
    def text_for_clients(self) -> str:
        """Return what the server is waiting for, in words that name no client.

        Clients print this text after "Waiting for".
        """
        return self.text_without_names or self.text


@dataclass(frozen=True)
class PendingMessage:
    """A message that the server has decided to send to a client, and has not yet sent."""

    verb: Literal["welcome", "ask", "proceed", "cancel", "drop"]
    client: ConnectedClient
    exchange: str = ""
    reason: str = ""


class ShardLeases:
    """Assigns data shards to clients, and remembers the assignments across a server restart.

    A client is known by its *lease*: the hash of a secret that it presents when it connects.
    """

    def __init__(self, shards: int, reserved: Mapping[str, int] | None) -> None:
        """Start with every shard free, except those that are reserved for returning clients.

        `reserved` has the shard that each client held before the server restarted, by client ID. It
        is None if the clients exit together with the server, and so can never return.
        """
        self.held: dict[str, int] = {}
        self.reserved = dict(reserved or {})
        self._free = sorted(set(range(shards)) - set(self.reserved.values()))  # A heap.
        self._survive_restart = reserved is not None

    def acquire(self, lease: str, wanted: int | None, claims: Sequence[int] = ()) -> int | None:
        """Give the client whose ID is `lease` a shard. Return it, or None if all are taken.

        The order of preference is: the shard reserved for this client, the shard that it asks for
        (`wanted`), a shard that it says it held before (`claims`), and the first free shard. A
        restarted client has a new ID, so `claims` may also name a shard that is reserved under
        another ID.
        """
        holders = {shard: old for old, shard in self.reserved.items()} if claims else {}
        asked = [wanted] if wanted is not None and wanted in self._free else []
        asked += [shard for shard in claims if shard in holders or shard in self._free]
        if lease in self.reserved:
            shard = self.reserved.pop(lease)
        elif asked and asked[0] in holders:
            shard = self.reserved.pop(holders[asked[0]])
        elif asked:
            shard = asked[0]
            self._free = sorted(free for free in self._free if free != shard)
        elif self._free:
            shard = heapq.heappop(self._free)
        else:
            return None
        self.held[lease] = shard
        return shard

    def to_reserve(self) -> dict[str, int]:
        """Return the shard to keep for each client, by client ID, if the server is restarted."""
        return self.reserved | self.held if self._survive_restart else {}

    def release(self, lease: str) -> None:
        """Free the shard of a client that has left."""
        if lease in self.held:
            heapq.heappush(self._free, self.held.pop(lease))

    def end_reservations(self) -> None:
        """Free the shards that were reserved for clients which have not come back."""
        while self.reserved:
            heapq.heappush(self._free, self.reserved.popitem()[1])


class Coordinator:
    """Tracks the connected clients, their shards, the unanswered requests and all deadlines."""

    def __init__(
        self,
        shards: int,
        min_clients: int,
        limits: ServerLimits,
        now: float,
        *,
        boot: str,
        upload_slots: int = 4,
        reserved: Mapping[str, int] | None = None,
        begun: bool = False,
        has_private_data: bool = False,
        step_noun: str = "round",
    ) -> None:
        """Set up the tracking of clients, with none connected yet.

        Args:
            boot: A text that differs at each start of the server, to make request IDs unique.
            upload_slots: How many uploads may be received or checked at once.
            reserved: The shard that each client held before the server restarted, by client ID.
                It is None if the clients exit with the server, and so cannot come back.
            begun: Whether a round has already been run.
            has_private_data: Whether each client has its own data, so that none can replace it.
            step_noun: What status messages call one step of training, "round" or "iteration".
        """
        self.shards = shards
        self.min_clients = min_clients
        self.limits = limits
        self.upload_slots = upload_slots
        self.step_noun = step_noun
        self.leases = ShardLeases(shards, reserved)
        self.clients: dict[str, ConnectedClient] = {}  # By lease, oldest first.
        self.ready: dict[int, ConnectedClient] = {}  # By shard.
        self.exchanges: dict[str, Exchange] = {}  # The open ones, by id.
        self.actions: list[PendingMessage | Event] = []
        self.standby: list[ConnectedClient] = []
        self.start_advice = START_BY_RESTART  # How the user can stop the wait for missing clients.
        self._queue: list[ConnectedClient] = []
        self._uploads: set[ConnectedClient] = set()  # Being received or checked.
        self._boot = boot
        self._exchange_count = 0
        self._has_begun = begun
        self._awaiting_clients = True
        # Once the user has asked to start, the clients that were still loading at that moment.
        self._start_after: list[ConnectedClient] | None = None
        self._required = 0  # How many clients must be ready for this server's first round.
        if limits.wait_for_all:
            self._required = shards
        elif has_private_data and "wait_for_all" not in limits.model_fields_set:
            # A resumed run does not wait for the sites that it had already lost.
            self._required = (len(self.leases.reserved) if begun else 0) or shards
        self.last_names: dict[int, str] = {}  # Of the last client that held each shard.
        self._contributors: dict[int, str] = {}  # Who sent each shard's last accepted update.
        self._expected = set(self.leases.reserved.values()) if begun else set()
        self._started = self._last_arrival = self._last_progress = now

    # Membership

    def join(self, client: ConnectedClient, now: float) -> None:
        """Add a client and give it a data shard, or let it wait on standby if none is free."""
        if older := self.clients.get(client.lease):
            # Only the same process knows the lease, so the older stream is half-open.
            client.wanted = older.shard
            self._remove(older, "left", "it dialled again", now)
        self.clients[client.lease] = client
        self._last_arrival = now
        if not self._assign_shard(client, now):
            self.standby.append(client)
            pid = f" (pid {client.pid})" if client.pid else ""
            self._report("standby", client, f"{client.name}{pid} stands by.")

    def loaded(self, client: ConnectedClient, now: float) -> None:
        """Mark a client as ready, now that it has loaded its data."""
        if (
            self.is_present(client)
            and client.state is ClientPhase.LOADING
            and client.shard is not None
        ):
            self.progress(client, 1, now)
            client.state = ClientPhase.IDLE
            self.ready[client.shard] = client

    def welcome_again(self, now: float) -> None:
        """Mark every client as loading its data again, as after a table's schema is agreed.

        No request may be awaiting replies.
        """
        self.ready.clear()
        self._awaiting_clients = True
        self._last_arrival = now
        for client in self.clients.values():
            if client.shard is not None:
                client.state = ClientPhase.LOADING
                client.last_progress = now
                self.actions.append(PendingMessage("welcome", client))

    def progress(self, client: ConnectedClient, done: float, now: float) -> None:
        """Record that a client has finished the fraction `done` of its current work."""
        if self.is_present(client) and _must_show_progress(client):
            client.last_progress = self._last_progress = now
            client.done = done
            if client.state is ClientPhase.LOADING:
                self._last_arrival = now

    def leave(
        self, client: ConnectedClient, reason: str, now: float, miss: MissReason = "left"
    ) -> None:
        """Remove a client, and give its data shard to a client that is waiting for one."""
        if self.is_present(client):
            self._remove(client, miss, reason, now)
            self._promote_standby(now)

    def is_present(self, client: ConnectedClient) -> bool:
        """Return whether a client is connected, and has not reconnected on a newer stream."""
        return self.clients.get(client.lease) is client

    def replaced_contributors(self, shards: Iterable[int]) -> list[tuple[int, str]]:
        """Return the shards that changed hands since their last update, each with its sender."""
        senders = ((shard, self._contributors.get(shard)) for shard in shards)
        return [(shard, name) for shard, name in senders if name and name != self.last_names[shard]]

    def tick(self, now: float) -> None:
        """Apply timeouts: free reserved shards, drop stalled clients and refuse late replies."""
        if self.leases.reserved and now - self._started >= self.limits.join_timeout:
            self.leases.end_reservations()
            self._promote_standby(now)
        stall = self.limits.stall_timeout
        asked = (client for each in self.exchanges.values() for client in each.pending)
        is_loading = len(self.ready) < len(self.leases.held)
        # Most clients may be idle, so all are looked at only while some are loading.
        for client in list(self.clients.values() if is_loading else asked):
            is_timed = not client.untimed or client.state is ClientPhase.UPLOADING
            if is_timed and _must_show_progress(client) and now - client.last_progress >= stall:
                reason = (
                    f"no progress for {format_duration(stall)} while {client.state} (stall_timeout)"
                )
                self.leave(client, reason, now, "late")
        overdue = [exchange for exchange in self.exchanges.values() if now >= exchange.deadline]
        late = [c for each in overdue for c in each.pending if c.state is not ClientPhase.CHECKING]
        self._queue = [client for client in self._queue if client not in late]
        for client in late:
            self.refuse(client, BadReplyError("it is late (round_timeout passed)", "late"), now)

    # Whether a round can start

    def can_start(self, now: float) -> bool:
        """Return whether enough clients are ready for a round to start.

        At least `min_clients` must be ready. At the start of a run, and after too many clients have
        left, the server also waits for the missing clients, until none has arrived for
        `join_timeout`. With `wait_for_all`, or by default if clients bring their own data, the
        first round waits for them without that timeout.
        """
        if self._start_after is not None and not any(map(self._is_loading, self._start_after)):
            self.start_now()
        if len(self.ready) < self.min_clients:
            self._awaiting_clients = True
        elif len(self.ready) == self.shards:
            self._awaiting_clients = False
        elif len(self.ready) >= self._required:
            all_back = bool(self._expected) and self._expected == self.ready.keys()
            quiet = now - self._last_arrival >= self.limits.join_timeout
            if quiet or (all_back and len(self.leases.held) == len(self.ready)):
                self._awaiting_clients = False
        if not self._awaiting_clients:
            self._start_after = None
        return not self._awaiting_clients

    def start_now(self) -> bool:
        """Stop waiting for missing clients. Returns False if too few are ready for a round."""
        if enough := len(self.ready) >= self.min_clients:
            self._awaiting_clients = False
            self._required = 0
        return enough

    def request_start(self) -> Literal["now", "after loading", "too few"]:
        """Start with the clients that have joined, as soon as they have loaded their data.

        A second request does not wait for those that are still loading, if enough others are ready.
        If too few clients have joined for a round, this request and any earlier one are refused.
        """
        if len(self.leases.held) < self.min_clients:
            self._start_after = None
            return "too few"
        loading = list(filter(self._is_loading, self.clients.values()))
        if (not loading or self._start_after is not None) and self.start_now():
            return "now"
        self._start_after = loading
        return "after loading"

    def _is_loading(self, client: ConnectedClient) -> bool:
        return self.is_present(client) and client.state is ClientPhase.LOADING

    def should_give_up(self, now: float) -> bool:
        """Return whether a run that has begun has waited too long for its clients to return."""
        about_to_start = len(self.ready) >= self._needed
        return self._has_begun and not about_to_start and self.is_stuck(now)

    def is_stuck(self, now: float) -> bool:
        """Return whether `wait_timeout` has passed since any client made progress."""
        return now - self._last_progress >= self.limits.wait_timeout

    def waiting_for(self) -> WaitReason | None:
        """Return the replies or the clients that the server is waiting for, if any."""
        if oldest := next(iter(self.exchanges.values()), None):
            pending = (each.pending.items() for each in self.exchanges.values())
            names = {shard: client.name for pairs in pending for client, shard in pairs}
            shards = sorted(names)
            since = "in" if len(self.exchanges) == 1 else "since"
            text = f"{pluralize(len(shards), oldest.noun)} {since} {self.step_noun} {oldest.round}"
            senders = format_list((f"{names[shard]} (shard {shard})" for shard in shards), 3)
            return WaitReason(
                "replies",
                f"{text} from {senders}",
                {"shards": shards},
                text_without_names=f"{text} (shard {format_list(shards)})",
            )
        if not self._awaiting_clients or len(self.ready) == self.shards:
            return None
        connected, ready = len(self.leases.held), len(self.ready)
        text = f"clients: {connected} of {self.shards} connected, {ready} ready"
        needed = self._needed
        if self._start_after is not None and connected >= needed:
            text += "; starting when those that have joined are ready"
        elif ready >= needed:
            text += f"; starting when none has come for {format_duration(self.limits.join_timeout)}"
        else:
            text += f", {needed} needed"
            if self._has_begun:
                text += (
                    f"; stopping after {format_duration(self.limits.wait_timeout)} without progress"
                )
        fields: dict[str, object] = {"connected": connected, "ready": ready, "needed": needed}
        if not self.min_clients <= ready < needed:
            return WaitReason("clients", text, fields)
        advice = f"{self._describe_missing()} {self.start_advice}"
        return WaitReason(
            "clients", text, fields, advice=advice, advice_without_names=self.start_advice
        )

    @property
    def _needed(self) -> int:
        """The number of ready clients without which the next round does not start."""
        if self._start_after is not None:
            return self.min_clients
        return max(self.min_clients, self._required)

    def _describe_missing(self) -> str:
        """Name the clients that are ready and those that are not, as far as they are known."""
        missing = [shard for shard in range(self.shards) if shard not in self.ready]
        names = [self.last_names[shard] for shard in missing if shard in self.last_names]
        if unknown := len(missing) - len(names):
            names.append(f"{pluralize(unknown, 'client')} not yet seen")
        ready = [client.name for _, client in sorted(self.ready.items())]
        return f"Ready: {format_list(ready)}. Missing: {format_list(names)}."

    # An exchange

    def open(
        self,
        round_number: int,
        shards: Iterable[int],
        now: float,
        noun: str = "update",
        rounds: int = 1,
    ) -> Exchange:
        """Record that a request is being sent to some idle clients, and track their replies.

        The request and its replies are called an exchange. It is over when none of the clients is
        `pending`.
        """
        self._exchange_count += 1
        self._has_begun = True
        if round_number:  # Training is under way. Agreeing on a schema is part of the start.
            self._required = 0
        self._last_progress = now
        # If every shard is ready, counting them is enough to know when all are back.
        self._expected = set(self.ready) if len(self.ready) < self.shards else set()
        deadline = now + rounds * (self.limits.round_timeout or math.inf)
        exchange = Exchange(f"{self._boot}-{self._exchange_count}", round_number, deadline, noun)
        for shard in shards:
            if client := self.ready.get(shard):
                assert client.state is ClientPhase.IDLE, "a client is in one exchange at a time"
                exchange.pending[client] = shard
                client.exchange = exchange
                _begin_step(client, ClientPhase.TRAINING, now)
                self.actions.append(PendingMessage("ask", client, exchange.id))
            else:
                exchange.missing[shard] = "left"
        if exchange.pending:
            self.exchanges[exchange.id] = exchange
        return exchange

    def offer(
        self, client: ConnectedClient, exchange_id: str, refusal: BadReplyError | None, now: float
    ) -> bool:
        """Add a client that has replied to the queue of clients waiting to upload their tensors.

        Returns whether the client was queued. It is not queued if its reply is late or repeated, or
        if the caller passes an error as `refusal`.
        """
        if not (client.exchange and self.is_present(client)):
            return False
        current = exchange_id == client.exchange.id
        if not (current and client.state is ClientPhase.TRAINING):
            doubled = current and client.shard not in client.exchange.missing
            late = BadReplyError("it is late", "late")
            self._report_refusal(
                client, BadReplyError("it is doubled or unasked") if doubled else late
            )
            return False
        if refusal:
            self.refuse(client, refusal, now)
            return False
        client.state = ClientPhase.QUEUED
        self._queue.append(client)
        self._admit_uploads(now)
        return True

    def uploaded(self, client: ConnectedClient) -> bool:
        """Record that a client's tensors have arrived, and return whether they are still wanted.

        If they are, the caller must check the tensors, and then call `settle` to accept or refuse
        them. That call is needed even if the client disconnects in the meantime.
        """
        if client.state is not ClientPhase.UPLOADING:
            return False
        client.state = ClientPhase.CHECKING
        return True

    def settle(self, client: ConnectedClient, refusal: BadReplyError | None, now: float) -> None:
        """Accept or refuse a client's reply, now that its uploaded tensors are checked."""
        if refusal:
            self.refuse(client, refusal, now)
        else:
            self._resolve(client, None, now)

    def refuse(self, client: ConnectedClient, refusal: BadReplyError, now: float) -> None:
        """Refuse a client's reply to its current request, and tell the client why."""
        if client.exchange and client in client.exchange.pending:
            self._report_refusal(client, refusal)
            if self.is_present(client):
                reason = sanitize(str(refusal))
                self.actions.append(PendingMessage("cancel", client, client.exchange.id, reason))
            self._resolve(client, "late" if refusal.fault == "late" else "refused", now)

    def _resolve(self, client: ConnectedClient, miss: MissReason | None, now: float) -> None:
        exchange = client.exchange
        assert exchange
        shard = exchange.pending.pop(client)
        if miss:
            exchange.missing[shard] = miss
        else:
            exchange.answered.append(shard)
            if exchange.noun in ("update", "sum"):  # A regression or trees are fitted from sums.
                self._contributors[shard] = client.name
        if not exchange.pending:
            del self.exchanges[exchange.id]
        if client in self._queue:
            self._queue.remove(client)
        self._uploads.discard(client)
        client.state = ClientPhase.IDLE
        self._admit_uploads(now)

    def _admit_uploads(self, now: float) -> None:
        while self._queue and len(self._uploads) < self.upload_slots:
            client = self._queue.pop(0)
            assert client.exchange
            self._uploads.add(client)
            _begin_step(client, ClientPhase.UPLOADING, now)
            self.actions.append(PendingMessage("proceed", client, client.exchange.id))

    def _assign_shard(self, client: ConnectedClient, now: float) -> bool:
        client.shard = self.leases.acquire(client.lease, client.wanted, client.claims)
        if client.shard is not None:
            client.state = ClientPhase.LOADING
            client.last_progress = now
            self.last_names[client.shard] = client.name
            self._last_arrival = now
            self.actions.append(PendingMessage("welcome", client))
            self._report("join", client, f"{client} joined.")
        return client.shard is not None

    def _promote_standby(self, now: float) -> None:
        while self.standby and self._assign_shard(self.standby[0], now):
            self.standby.pop(0)

    def _remove(self, client: ConnectedClient, miss: MissReason, reason: str, now: float) -> None:
        del self.clients[client.lease]
        self.leases.release(client.lease)
        if client.shard is None:
            self.standby.remove(client)
        else:
            self.ready.pop(client.shard, None)
        self.actions.append(PendingMessage("drop", client, reason=reason))
        fields = {"cause": reason, "miss": miss, "reason": str(client.leave_reason or "")}
        self._report("leave", client, f"{client} left: {reason}.", **fields)
        asked = client.exchange and client in client.exchange.pending
        if asked and client.state is not ClientPhase.CHECKING:
            self._resolve(client, miss, now)

    def _report_refusal(self, client: ConnectedClient, refusal: BadReplyError) -> None:
        assert client.exchange
        number = client.exchange.round
        noun = client.exchange.noun
        cause = sanitize(
            str(refusal)
        )  # It may quote the client, or a tensor that the client named.
        text = f"Round {number}: refused the {noun} of {client}: {cause}."
        client.exchange.refusal = f"that of {client}: {cause}"
        client.exchange.faults.add(refusal.fault)
        fields = {"round": number, "of": noun, "cause": cause, "fault": refusal.fault}
        self._report("refusal", client, text, **fields)

    def _report(self, kind: str, client: ConnectedClient, text: str, **fields: object) -> None:
        who = {"client": client.name, "pid": client.pid, "shard": client.shard}
        if client.vouched:
            who["vouched"] = True
        self.actions.append(Event(kind, text, who | fields))


def _begin_step(client: ConnectedClient, state: ClientPhase, now: float) -> None:
    client.state = state
    client.last_progress = now
    client.done = 0


def _must_show_progress(client: ConnectedClient) -> bool:
    return client.state in (ClientPhase.LOADING, ClientPhase.TRAINING, ClientPhase.UPLOADING)
