"""What the page is told. It is bounded, however many rounds and clients a run has."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from ....common.wire import as_dict
from ...coordination.events import Event
from ...evaluation.scores import last_scored, score
from ...run import Run
from ...state import Row
from .. import status

MOST_POINTS, MOST_SHARDS, MOST_CLASSES, MOST_ROUNDS, MOST_LINES = 400, 100, 100, 60, 30
CURVES = (
    *("round", "test_accuracy", "test_loss", "train_loss", "epsilon", "bytes_up", "bytes_down"),
    *("holdout_accuracy", "holdout_accuracy_std", "holdout_loss"),
)
UNLOGGED = ("round", "waiting", "dashboard")


class Timeline:
    """The events, sorted into the rounds in which they happened."""

    def __init__(self, earlier: Iterable[Event]) -> None:
        self.rounds: deque[dict[str, Any]] = deque(maxlen=MOST_ROUNDS)
        self.lines: deque[dict[str, Any]] = deque(maxlen=MOST_LINES)
        self._connected: set[int] = set()
        self._numbers = itertools.count()  # by which the page knows a line that it already has
        self._open(1)
        for event in earlier:
            self.note(event)
        self.failure = ""  # why this server has stopped, whatever an earlier one ran into

    def _open(self, number: int) -> None:
        marks: dict[str, list[int]] = {"counted": [], "join": [], "leave": [], "refusal": []}
        self.rounds.append({"round": number, "connected": sorted(self._connected), **marks})

    def note(self, event: Event) -> None:
        now, shard = self.rounds[-1], event.facts.get("shard", -1)
        if event.kind == "round" and (number := event.facts.get("round")):
            now["round"] = number
            now["counted"] = [s for s in event.facts.get("shards", ()) if s < MOST_SHARDS]
            self._open(number + 1)
        elif event.kind == "error":
            self.failure = event.text or event.facts.get("error", "")
        elif event.kind == "resume":
            self._connected.clear()
            now |= {"restart": True, "connected": []}
        elif event.kind in ("join", "leave", "refusal") and shard in range(MOST_SHARDS):
            now[event.kind] = sorted({*now[event.kind], shard})
            if event.kind != "refusal":
                (self._connected.add if event.kind == "join" else self._connected.discard)(shard)
                now["connected"] = sorted(self._connected)
        if event.kind not in UNLOGGED:
            line = {"time": event.time, "kind": event.kind, "text": event.text}
            self.lines.append(line | {"number": next(self._numbers)})


def _points(rows: Sequence[Row]) -> list[Row]:
    """Epsilon and traffic are known in every round, and the scores perhaps only in some."""
    scored = [row for row in rows if score(row, "loss") is not None]
    kept = {
        row["round"]: row
        for some in (rows, scored)
        for row in some[:: -math.ceil(len(some) / MOST_POINTS) or -1]  # keeps the last
    }
    return [
        {name: row[name] for name in CURVES if math.isfinite(row.get(name, math.nan))}
        for _, row in sorted(kept.items())
    ]


def page_state(run: Run, timeline: Timeline) -> dict[str, Any]:
    snapshot, rows = as_dict(status.snapshot(run)), run.checkpoint.metrics
    snapshot["connected"] = sum(client["shard"] is not None for client in snapshot["clients"])
    clients = (c for c in snapshot["clients"] if (c["shard"] or 0) < MOST_SHARDS)
    snapshot["clients"] = list(clients)[: 2 * MOST_SHARDS]
    scored, wait = last_scored(rows), run.driver.waiting_for()
    loss = score(scored, "loss")
    counts = list(run.disclosure.counts(run.sample_counts.counts).items())[:MOST_CLASSES]
    return snapshot | {
        "about": status.introduction(run),
        "result": status.result(run) if run.finished else "",
        "failure": timeline.failure,
        "lacks_clients": bool(wait and wait.on == "clients"),
        "folder": str(run.record.folder.path.resolve()),
        "has_report": run.record.output.report,
        "seeded": run.experiment.privacy.dp_seeded,
        "loss": loss if loss is not None and math.isfinite(loss) else None,
        "scored_round": scored.get("round"),
        "points": _points(rows),
        "totals": {
            name: sum(row[name] for row in rows)
            for name in ("bytes_up", "bytes_down")
            if rows and name in rows[0]
        },
        "classes": [{"name": name, "counts": row[:MOST_SHARDS]} for name, row in counts],
        "shards_shown": min(snapshot["shards"], MOST_SHARDS),
        "timeline": list(timeline.rounds)[: -1 if run.finished else None],
        "lines": list(timeline.lines),
    }
