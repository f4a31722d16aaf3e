"""What the page is told. It is bounded, however many rounds and clients a run has."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ....common.comparison import SHARES
from ....common.tasks.table_scores import POOLED
from ....common.text import count, plain
from ....common.wire import as_dict
from ...aggregation.held import FAR
from ...coordination.events import Event
from ...run import Run
from ...state import Row
from .. import status
from .columns import MOST_WARNINGS, in_short
from .figures import USUAL, figures_in, has_value, own_among, title_of
from .together import answer, sites_in

MOST_POINTS, MOST_SHARDS, MOST_CLASSES, MOST_ROUNDS, MOST_LINES = 400, 100, 100, 60, 30
CURVES = ("round", "epsilon", "bytes_up", "bytes_down")  # beside those of the figures
UNLOGGED = ("round", "waiting", "dashboard")


class Timeline:
    """The events, sorted into the rounds in which they happened."""

    def __init__(self, earlier: Iterable[Event]) -> None:
        self.rounds: deque[dict[str, Any]] = deque(maxlen=MOST_ROUNDS)
        self.lines: deque[dict[str, Any]] = deque(maxlen=MOST_LINES)
        self.doubts: dict[str, str] = {}  # the warnings about scores, by symptom
        self.of_schema: dict[str, None] = {}  # the warnings about it, each once
        self.holders: dict[int, str] = {}  # by shard, the name of the last client to join
        self._connected: set[int] = set()
        self._numbers = itertools.count()  # by which the page knows a line that it already has
        self._open(1)
        for event in earlier:
            self.note(event)
        self.failure = ""  # why this server has stopped, whatever an earlier one ran into

    def _open(self, number: int) -> None:
        marks: dict[str, list[int]] = {"counted": [], "join": [], "leave": [], "refusal": []}
        marks["far"] = []
        self.rounds.append({"round": number, "connected": sorted(self._connected), **marks})

    def note(self, event: Event) -> None:
        now, shard = self.rounds[-1], event.facts.get("shard", -1)
        if event.kind == "round" and (number := event.facts.get("round")):
            now["round"] = number
            now["counted"] = [s for s in event.facts.get("shards", ()) if s < MOST_SHARDS]
            distances = event.facts.get("distances", ())
            now["far"] = [s for s, distance in distances if distance > FAR and s < MOST_SHARDS]
            self._open(number + 1)
        elif event.kind == "error":
            self.failure = event.text or event.facts.get("error", "")
        elif event.facts.get("about") == "scores":
            self.doubts[event.facts.get("symptom", "")] = event.text
        elif event.facts.get("about") == "schema":
            self.of_schema[event.text] = None
        elif event.kind == "resume":
            self._connected.clear()
            now |= {"restart": True, "connected": []}
        elif event.kind in ("join", "leave", "refusal") and shard in range(MOST_SHARDS):
            now[event.kind] = sorted({*now[event.kind], shard})
            if event.kind == "join":
                self.holders[shard] = event.facts.get("client", "")
            if event.kind != "refusal":
                (self._connected.add if event.kind == "join" else self._connected.discard)(shard)
                now["connected"] = sorted(self._connected)
        if event.kind not in UNLOGGED:
            line = {"time": event.time, "kind": event.kind, "text": event.text}
            self.lines.append(line | {"number": next(self._numbers)})


def _curves(rows: Sequence[Row], eval_every: int) -> dict[str, Any]:
    """Epsilon and traffic are known in every round, and the scores perhaps only in some."""
    thinned = {
        row["round"]: row
        for some in (rows, rows[::eval_every])
        for row in some[:: -math.ceil(len(some) / MOST_POINTS) or -1]  # keeps the last
    }
    kept = [row for _, row in sorted(thinned.items())]
    figures = figures_in(kept)
    names = [name for name in USUAL if name in figures] + own_among(figures)
    columns = [*CURVES, *(column for name in names for column in figures[name])]
    columns += [f"holdout_{name}_std" for name in names]
    return {
        "figures": names,
        "titles": [title_of(name) for name in names],
        "shares": SHARES,
        "more_figures": len(figures) - len(names),
        "points": [{c: row[c] for c in columns if has_value(row, c)} for row in kept],
    }


def _result(run: Run) -> str:
    """In the report's words, if the run has fewer rounds than were planned."""
    done, planned = run.checkpoint.state.round, run.checkpoint.settings["rounds"]
    text, early = status.result(run), f"Stopped early after {done:,} of {count(planned, 'round')}"
    return text.replace(f"Finished {count(done, 'round')}", early, 1) if done < planned else text


def _of_sites(run: Run, timeline: Timeline, *, with_names: bool) -> dict[str, Any]:
    """Their names, their table's columns, and how they do alone."""
    problem, shards = run.problem, range(min(run.experiment.data.clients, MOST_SHARDS))
    # A client that is dealt a shard is no site, but one that brings its data is.
    names = problem.sites or [timeline.holders.get(shard, "") for shard in shards if problem.told]
    columns = {
        "terms": in_short(problem.schema) if problem.schema else [],
        "warnings": list(timeline.of_schema)[:MOST_WARNINGS],
    }
    together = answer(run.experiment, sites_in(run.checkpoint))
    return {
        "names": [plain(name, 64) for name in names[:MOST_SHARDS] if with_names],
        "columns": columns if run.experiment.is_table else None,
        "pooled": POOLED if problem.task.pooling else (),
        "together": together and asdict(together),
        "has_trained": run.trained,
    }


def page_state(run: Run, timeline: Timeline) -> dict[str, Any]:
    snapshot, rows = as_dict(status.snapshot(run)), run.checkpoint.metrics
    snapshot["connected"] = sum(client["shard"] is not None for client in snapshot["clients"])
    clients = (c for c in snapshot["clients"] if (c["shard"] or 0) < MOST_SHARDS)
    snapshot["clients"] = list(clients)[: 2 * MOST_SHARDS]
    snapshot.pop("test_accuracy", None)  # It may be NaN, and the points have it.
    snapshot |= _curves(rows, run.experiment.schedule.eval_every)
    snapshot |= _of_sites(run, timeline, with_names=not snapshot.get("withheld"))
    wait = run.driver.waiting_for()
    # While a round is still to come, nobody is missed merely for not having been sampled.
    absent = run.absentees.after(run.checkpoint.state.round + (not run.finished))
    counts = list(run.disclosure.counts(run.sample_counts.counts).items())[:MOST_CLASSES]
    return snapshot | {
        "about": status.introduction(run),
        "result": _result(run) if run.finished else "",
        "failure": timeline.failure,
        "lacks_clients": bool(wait and wait.on == "clients"),
        "folder": str(run.record.folder.path.resolve()),
        "has_report": run.record.output.report,
        "staleness": rows[-1].get("staleness") if rows else None,
        "seeded": run.experiment.privacy.dp_seeded,
        "doubts": list(timeline.doubts.values())[:MOST_LINES],
        "never_counted": list(absent.items())[:MOST_SHARDS],
        "more_never_counted": max(len(absent) - MOST_SHARDS, 0),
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
