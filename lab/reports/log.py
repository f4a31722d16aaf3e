"""What a stored run's events.jsonl tells: its events, who took part, and what casts doubt."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...server.coordination.absentees import Absentees
from ...server.coordination.events import Event


def read_events(folder: Path) -> Iterator[Event]:
    """All of them, without any line that a crash has cut short. A run can do without its log."""
    with suppress(OSError), (folder / "events.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, AttributeError, TypeError):
                facts = json.loads(line)
                yield Event(facts.pop("event"), facts.pop("message"), facts, time=0)


def warnings_in(events: Iterable[Event]) -> dict[str, str]:
    """Those about scores, by symptom. Each attempt repeats them."""
    about_scores = (event for event in events if event.facts.get("about") == "scores")
    return {event.facts.get("symptom", ""): event.text for event in about_scores}


def schema_warnings(events: Iterable[Event]) -> list[str]:
    return list(dict.fromkeys(e.text for e in events if e.facts.get("about") == "schema"))


def never_counted(events: Iterable[Event], shards: int, last_round: int) -> dict[str, str]:
    """Each site's cause. A run that has not said so at its end has at least logged refusals."""
    absentees, said = Absentees(shards, False, ()), None
    for event in events:
        absentees.hear(event)
        if event.kind in ("finish", "round"):
            said = event.facts.get("never_counted")
    return absentees.after(last_round) | (said or {})


@dataclass(frozen=True)
class Attendance:
    counted: dict[int, frozenset[int]]  # the shards, for each round that the log has
    holders: dict[int, list[str]]  # by shard, the names of the clients that have held it
    turned_away: dict[tuple[object, object], str]  # the cause, by shard and name
    vouched: dict[tuple[int, str], bool]  # whether each of its joins was with an invite of its own

    def held_by(self, shard: int) -> Iterator[str]:
        for name in self.holders.get(shard, ()):
            cause = self.turned_away.get((shard, name))
            yield f"{name} (turned away: {cause})" if cause else name

    def vouched_for(self, shard: int) -> list[str]:
        return [name for name in self.holders.get(shard, ()) if self.vouched[shard, name]]

    def name_of(self, shard: int) -> str:
        """The last client to hold it that was not turned away."""
        names = reversed(self.holders.get(shard, ()))
        return next((name for name in names if (shard, name) not in self.turned_away), "")

    def rounds_of(self, shard: int) -> list[int]:
        return [number for number, shards in sorted(self.counted.items()) if shard in shards]


def attendance(events: Iterable[Event], last_round: int) -> Attendance:
    """A round that was run again after a crash counts as it was run last."""
    counted: dict[int, frozenset[int]] = {}
    holders: dict[int, list[str]] = {}
    turned_away: dict[tuple[object, object], str] = {}
    vouched: dict[tuple[int, str], bool] = {}
    for event in events:
        facts = event.facts
        if event.kind == "round" and "shards" in facts and 0 < facts.get("round", 0) <= last_round:
            counted[facts["round"]] = frozenset(facts["shards"])
        elif event.kind == "join" and facts.get("shard") is not None and facts.get("client"):
            names = holders.setdefault(facts["shard"], [])
            turned_away.pop(who := (facts["shard"], facts["client"]), None)
            vouched[who] = vouched.get(who, True) and bool(facts.get("vouched"))
            if facts["client"] not in names:
                names.append(facts["client"])
        elif event.kind == "leave" and facts.get("miss") == "refused":
            turned_away[facts.get("shard"), facts.get("client")] = facts.get("cause", "")
    return Attendance(counted, holders, turned_away, vouched)
