"""Collect from a run's event log who took part, what was warned of, and how the run stopped.

A live run feeds each event to a `ParticipationRecord` as it happens, and a report feeds it the
lines of events.jsonl. It reads only events, so it knows nothing that the privacy settings withhold.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ...common.events import Event
from ...common.leave_reasons import PREFLIGHT_FAILED
from ...common.messages import Departure

MAX_SHARDS_SHOWN = 100  # Pages list only this many shards, round by round.
# The first word of the warning "twice 0 2", which says that shards 0 and 2 have the same data.
DUPLICATE_DATA = "twice"
# By the kind of event, why the run stopped. Each phrase can follow "Finished 5 rounds, ".
STOP_REASONS = {"budget": "at the privacy budget", "stop": "as on_round asked"}


@dataclass
class Absence:
    """A client's departure, and the round after which it joined again, if it has."""

    departure: Departure
    returned_after: int | None = None


class ParticipationRecord:
    """The participants, warnings and stop reason of a run, accumulated from its events.

    When a round is repeated after a crash, its last repetition is the one that is recorded.
    """

    def __init__(
        self, shards: int = 0, has_sites: bool = False, stored: Iterable[Event] = ()
    ) -> None:
        """Start collecting participants and warnings for a server that is starting or resuming.

        Args:
            shards: The number of shards.
            has_sites: Whether each shard is a site's own data. If so, the list of sites that
                contributed nothing to the model includes those that were never sampled.
            stored: The events that were logged before this server started.
        """
        self._shards = shards
        self._own_data = has_sites

        # For each logged round, those of the first MAX_SHARDS_SHOWN shards whose update counted.
        self.counted_by_round: dict[int, frozenset[int]] = {}
        # For each round, pairs of a shard and its update's relative distance from the others.
        self.distances_by_round: dict[int, Sequence[tuple[int, float]]] = {}
        # For each shard, the names of the clients that have held it, in order of first joining.
        self.client_names: dict[int, list[str]] = {}
        # By shard and client name, whether that client always joined with a personal invite.
        self.vouched: dict[tuple[int, str], bool] = {}
        # By shard and client name, why the server turned that client away.
        self.rejections: dict[tuple[int, str], str] = {}
        # By name, the clients that have left and have not joined again, the latest last.
        self.departures: dict[str, Departure] = {}
        # Every departure, also of a client that returned, with the round after which it did.
        self.absences: list[Absence] = []
        self.first_joins: dict[str, int] = {}  # By name, the round after which it first joined.
        self.restarts: list[int] = []  # The rounds after which the run was resumed.
        # For each round, those of the first MAX_SHARDS_SHOWN shards that had no ready client.
        self.vacant_by_round: dict[int, frozenset[int]] = {}
        self._connected: set[int] = set()
        self._open_absences: dict[str, Absence] = {}  # By name.
        self._last_round = 0
        # By client name, the shards for which that client's updates were used.
        self._counted_by_name: dict[str, set[int]] = {}
        self.has_real_clients = False  # Whether a client has joined from a process of its own.
        self._counted: set[int] = set()
        self._current_names: dict[int, str] = {}
        # The last client to join each shard that pages show. Rounds share it until it changes.
        self._holders: Mapping[int, str] = {}
        self._holders_by_round: dict[int, Mapping[int, str]] = {}
        self._last_refusals: dict[int, str] = {}  # Why each shard's update was last refused.
        self._rejected_clients: dict[str, str] = {}  # Those that have not joined again, by name.

        # Each restart repeats the warnings, so both are keyed to hold a warning only once.
        # A warning about scores is removed when it no longer applies.
        self.score_warnings: dict[str, str] = {}
        self.schema_warnings: dict[str, None] = {}

        self.round_began = 0.0  # When the last round ended, or the server started after that.
        self.budget_spent = False  # A spent privacy budget stays spent across restarts.
        self.stop_reason = ""
        self.error: str | None = None
        self.interrupted_by = ""  # Such as "Ctrl-C" or "SIGTERM".
        self._reported_never_counted: Mapping[str, str] = {}

        for event in stored:
            self.on_event(event)
        self._forget_last_stop()

    @classmethod
    def replay(cls, shards: int, events: Iterable[Event]) -> Self:
        """Collect a run's participants, warnings and last stop reason from its stored event log."""
        summary = cls(shards)
        for event in events:
            summary.on_event(event)
        return summary

    def on_event(self, event: Event) -> None:
        """Record what one event says about participants, warnings or how the run stopped.

        Fields that earlier versions of fedloom did not log are optional.
        """
        fields = event.fields
        if event.kind in ("start", "resume", "round"):
            self.round_began = event.time
            self._last_round = fields.get("round", 0)
        if event.kind == "round":
            self._on_round(fields)
        elif event.kind in ("join", "leave", "refusal") and fields.get("shard") is not None:
            self._on_client_event(event.kind, fields)
        elif event.kind in ("start", "resume"):
            self._connected.clear()
            if event.kind == "resume" and not fields.get("finished"):
                self.restarts.append(self._last_round)
            self.stop_reason = self.interrupted_by = ""
            self.error = None
        elif event.kind == "interrupt":
            self.interrupted_by = fields.get("signal", "")
            self.error = None
        elif event.kind in STOP_REASONS:
            self.stop_reason = STOP_REASONS[event.kind]
            self.budget_spent |= event.kind == "budget"
        elif event.kind == "error":
            self.error = event.text or fields.get("error", "")
        elif event.kind == "finish":
            self._reported_never_counted = fields.get("never_counted") or {}
        elif event.kind == "revision":
            revised = self.score_warnings | fields["warnings"]
            self.score_warnings = {symptom: text for symptom, text in revised.items() if text}
        elif event.kind == "comparing":
            self.score_warnings.pop("not compared", None)
        elif fields.get("about") == "scores":
            self.score_warnings[fields.get("symptom", "")] = event.text
        elif fields.get("about") == "schema":
            self.schema_warnings[event.text] = None

    def _forget_last_stop(self) -> None:
        self.stop_reason = self.interrupted_by = ""
        self.error = None
        self._reported_never_counted = {}

    def _on_round(self, fields: Mapping[str, Any]) -> None:
        self._reported_never_counted = {}  # The run was extended after it had finished.
        number = fields.get("round")
        if number and "shards" in fields:
            self._counted.update(fields["shards"])
            earlier = dict(fields.get("earlier_clients", ()))
            for shard in fields["shards"]:
                if name := earlier.get(shard) or self._current_names.get(shard):
                    self._counted_by_name.setdefault(name, set()).add(shard)
            shown = (shard for shard in fields["shards"] if shard < MAX_SHARDS_SHOWN)
            self.counted_by_round[number] = frozenset(shown)
            if self.client_names:
                listed = frozenset(range(min(self._shards, MAX_SHARDS_SHOWN)))
                ready = (listed & self._connected).difference(fields.get("unready_shards", ()))
                self.vacant_by_round[number] = listed.difference(ready, fields["shards"])
            self._holders_by_round[number] = self._holders
            if earlier:
                self._holders_by_round[number] = {**self._holders, **earlier}
        if number and "distances" in fields:
            self.distances_by_round[number] = fields["distances"]

    def _on_client_event(self, kind: str, fields: Mapping[str, Any]) -> None:
        shard = fields["shard"]
        name = fields.get("client", "")
        cause = fields.get("cause", "")
        if kind == "leave" and shard not in self._counted:
            self._forget_duplicate_data(shard)
        if kind != "refusal":
            self.departures.pop(name, None)
        if kind == "leave":
            reason = fields.get("reason", "")
            self.departures[name] = Departure(name, shard, self._last_round, reason, cause)
            self._connected.discard(shard)
            self._open_absences[name] = Absence(self.departures[name])
            self.absences.append(self._open_absences[name])
        if kind == "join":
            self._connected.add(shard)
            if absence := self._open_absences.pop(name, None):
                absence.returned_after = self._last_round
        if kind == "join" and name:
            self.first_joins.setdefault(name, self._last_round)
            previous = self._current_names.get(shard, name)
            if previous != name and (refusal := self.last_refusal(shard)):
                self._rejected_clients[previous] = refusal  # It is not the new client's.
                del self._last_refusals[shard]
            if shard < MAX_SHARDS_SHOWN:
                self._holders = {**self._holders, shard: name}
            self._current_names[shard] = name
            self.has_real_clients |= bool(fields.get("pid"))
            names = self.client_names.setdefault(shard, [])
            if name not in names:
                names.append(name)
            always_vouched = self.vouched.get((shard, name), True)
            self.vouched[shard, name] = always_vouched and bool(fields.get("vouched"))
            self.rejections.pop((shard, name), None)
            self._rejected_clients.pop(name, None)
        elif kind == "refusal" and fields.get("of") != "score":
            self._last_refusals[shard] = cause
        elif kind == "leave" and fields.get("miss") == "refused":
            self.rejections[shard, name] = cause
            if name not in self._counted_by_name:
                self._rejected_clients[name] = cause
            self._current_names.pop(shard, None)

    def _forget_duplicate_data(self, shard: int) -> None:
        for symptom in list(self.score_warnings):
            if symptom.startswith(DUPLICATE_DATA) and str(shard) in symptom.split():
                del self.score_warnings[symptom]

    def client_in_round(self, number: int, shard: int) -> str:
        """Return the name of the client that held a shard in round `number`, or "" if unknown.

        If the shard changed hands during the round, it is the client whose update counted.
        """
        return self._holders_by_round.get(number, {}).get(shard, "")

    def latest_departures(self, limit: int) -> list[Departure]:
        """Return the last `limit` clients that have left and have not joined again, in order."""
        return list(self.departures.values())[-limit:]

    def counted_shards(self) -> set[int]:
        """Return the shards whose update went into the global model in at least one round."""
        return set(self._counted)

    def client_name(self, shard: int) -> str:
        """Return the name of the latest client to hold a shard of the data, or "" if none has.

        A client that the server rejected is skipped, unless one of its updates was used before.
        """
        accepted = (
            name
            for name in reversed(self.client_names.get(shard, ()))
            if shard in self._counted_by_name.get(name, ()) or (shard, name) not in self.rejections
        )
        return self._current_names.get(shard) or next(accepted, "")

    def shard_label(self, shard: int) -> str:
        """Return a label for messages: "north (shard 2)", or "shard 2" if the name is unknown."""
        if shard in self._current_names:
            return f"{self._current_names[shard]} (shard {shard})"
        return f"shard {shard}"

    def last_refusal(self, shard: int | None) -> str:
        """Return why a client's last update was refused, or "" if any of its updates was used."""
        if shard is None or shard in self._counted:
            return ""
        return self._last_refusals.get(shard, "")

    def never_counted(self, rounds: int) -> dict[str, str]:
        """Map each site that contributed nothing in the first `rounds` rounds to the cause."""
        missing = [shard for shard in range(self._shards) if shard not in self._counted]
        # A kill may have cost the log a round, in which any shard may have counted.
        is_log_complete = all(n in self.counted_by_round for n in range(1, rounds + 1))
        causes = dict(self._rejected_clients) if missing else {}
        for shard in missing:
            if cause := self._last_refusals.get(shard):
                causes[self.shard_label(shard)] = cause
            elif self._own_data and is_log_complete and shard in self._current_names:
                departure = self.departures.get(self._current_names[shard])
                cause = departure.cause if departure and departure.reason else ""
                causes[self.shard_label(shard)] = cause or "it was never sampled, or never answered"
        # A stored log does not say whether the data came as sites, but its last event lists them.
        return causes | dict(self._reported_never_counted)


def describe_preflight_failure(cause: str) -> str:
    """Return the log message for a client that is turned away because its startup check failed."""
    return f"{PREFLIGHT_FAILED}: {cause.rstrip('.')}"


def describe_never_counted(causes: Mapping[str, str], limit: int = 5) -> str:
    """Return a sentence naming up to `limit` sites with no update in the model, or "" if none."""
    if not causes:
        return ""
    entries = [f"{site}: {cause}" for site, cause in causes.items()][:limit]
    if len(causes) > limit:
        entries.append(f"and {len(causes) - limit:,} more")
    return f"Never counted: {'; '.join(entries)}."
