"""Collect from a run's events what each client did in the latest rounds, and the latest log."""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ....common.events import Event
from ...coordination.participation_record import MAX_SHARDS_SHOWN
from ..view import OUTLIER_DISTANCE, RunView

MAX_ROUNDS = 60
MAX_CLIENTS_PER_SHARD = 5
MAX_LOG_LINES = 30
UNLOGGED_EVENTS = ("round", "waiting", "dashboard", "table", "revision")
# By the kind of event, the kinds of earlier warnings that it shows to be out of date.
SUPERSEDED_EVENTS = {
    "round": ("retry",),
    "coverage": ("coverage", "covered"),
    "covered": ("coverage",),
    "resume": ("retry", "coverage", "covered"),
    "finish": ("retry", "coverage"),
}

ShardClient = tuple[int, str]  # A shard, and the name of a client that has held it.


@dataclass
class _Round:
    """What the clients did in one round."""

    number: int
    # For each client, any of "connected", "join", "leave" and "refusal".
    marks: dict[ShardClient, set[str]] = field(default_factory=dict)
    outliers: frozenset[int] = frozenset()  # The shards whose update was far from the others.
    has_restart: bool = False


class Timeline:
    """The latest events of a run: what each client did in each round, and the lines of the log."""

    def __init__(self, earlier: Iterable[Event]) -> None:
        """Start the dashboard's timeline from `earlier`, the events logged before a restart."""
        self._rounds = deque([_Round(1)], maxlen=MAX_ROUNDS)  # The last one is in progress.
        self._log: deque[tuple[int, Event]] = deque(maxlen=MAX_LOG_LINES)
        self._line_ids = itertools.count()  # They let the page recognize a line that it has.
        self.last_address: dict[str, Any] = {}  # The fields of the last "dashboard" event.
        for event in earlier:
            self.on_event(event)

    def on_event(self, event: Event) -> None:
        """Add an event to the round in progress and to the log."""
        current = self._rounds[-1]
        fields = event.fields
        shard = fields.get("shard", -1)
        if event.kind == "round" and (number := fields.get("round")):
            distances = fields.get("distances", ())
            current.number = number
            current.outliers = frozenset(s for s, far in distances if far > OUTLIER_DISTANCE)
            connected = (client for client, marks in current.marks.items() if "connected" in marks)
            self._rounds.append(_Round(number + 1, {client: {"connected"} for client in connected}))
        elif event.kind == "dashboard":
            self.last_address = fields
        elif event.kind in ("start", "resume"):
            # A kill may have cost the log its last round, so the number comes from the checkpoint.
            current.number = fields.get("round", 0) + 1
            current.has_restart = event.kind == "resume"
            for marks in current.marks.values():
                marks.discard("connected")
        elif event.kind in ("join", "leave", "refusal") and shard in range(MAX_SHARDS_SHOWN):
            marks = current.marks.setdefault((shard, fields.get("client", "")), set())
            marks.add(event.kind)
            if event.kind == "join":
                marks.add("connected")
            elif event.kind == "leave":
                marks.discard("connected")

        superseded = SUPERSEDED_EVENTS.get(event.kind, ())
        for line_id, earlier in list(self._log):
            if earlier.kind in superseded:
                self._log.remove((line_id, earlier))
        if event.kind not in UNLOGGED_EVENTS:
            self._log.append((next(self._line_ids), event))

    def table(self, view: RunView) -> dict[str, Any]:
        """Return the latest rounds, and a row of marks for each client that has held a shard.

        A client that takes over a shard has a row of its own.
        """
        rounds = list(self._rounds)
        if view.snapshot.finished:  # A finished run has no round in progress.
            rounds.pop()
        columns = [_marks_with_updates(each, view) for each in rounds]
        names: dict[int, list[str]] = {}
        for shard, name in dict.fromkeys(itertools.chain(*columns)):
            names.setdefault(shard, []).append(name)
        rows = [
            {
                "shard": shard,
                "name": name,
                "cells": [" ".join(sorted(marks.get((shard, name), ()))) for marks in columns],
            }
            for shard in range(0 if view.withheld else min(view.snapshot.shards, MAX_SHARDS_SHOWN))
            for name in names.get(shard, [""])[-MAX_CLIENTS_PER_SHARD:]
        ]
        headers = [{"round": each.number, "restart": each.has_restart} for each in rounds]
        return {"rounds": headers, "rows": rows}

    def log(self, view: RunView) -> list[dict[str, Any]]:
        """Return the latest lines of the log, without the warnings that no longer apply."""
        return [
            {"id": line_id, "time": event.time, "kind": event.kind, "text": event.text}
            for line_id, event in self._log
            if _still_applies(event, view)
        ]


def _marks_with_updates(each: _Round, view: RunView) -> dict[ShardClient, set[str]]:
    """Return a round's marks, with "counted" and "far" for the clients that sent the updates."""
    marks = {client: set(own) for client, own in each.marks.items() if own}
    for shard in view.events.counted_by_round.get(each.number, ()):
        own = marks.setdefault((shard, view.events.client_in_round(each.number, shard)), set())
        own.update(("counted", "far") if shard in each.outliers else ("counted",))
    return marks


def _still_applies(event: Event, view: RunView) -> bool:
    assert view.live
    if event.fields.get("about") == "scores":
        return event.text in view.events.score_warnings.values()
    if files := event.fields.get("files"):
        return any(name in view.live.unwritable_files for name in files)
    return True
