"""What a stored run's events.jsonl tells: its events, and who took part in which round."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...server.coordination.events import Event


def read_events(folder: Path) -> Iterator[Event]:
    """All of them, without any line that a crash has cut short. A run can do without its log."""
    with suppress(OSError), (folder / "events.jsonl").open("rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, AttributeError, TypeError):
                facts = json.loads(line)
                yield Event(facts.pop("event"), facts.pop("message"), facts, time=0)


@dataclass(frozen=True)
class Attendance:
    counted: dict[int, frozenset[int]]  # the shards, for each round that the log has
    holders: dict[int, list[str]]  # by shard, the names of the clients that have held it

    def rounds_of(self, shard: int) -> list[int]:
        return [number for number, shards in sorted(self.counted.items()) if shard in shards]


def attendance(events: Iterable[Event], last_round: int) -> Attendance:
    """A round that was run again after a crash counts as it was run last."""
    counted: dict[int, frozenset[int]] = {}
    holders: dict[int, list[str]] = {}
    for event in events:
        facts = event.facts
        if event.kind == "round" and "shards" in facts and 0 < facts.get("round", 0) <= last_round:
            counted[facts["round"]] = frozenset(facts["shards"])
        elif event.kind == "join" and facts.get("shard") is not None and facts.get("client"):
            names = holders.setdefault(facts["shard"], [])
            if facts["client"] not in names:
                names.append(facts["client"])
    return Attendance(counted, holders)
