"""Turn a run's metrics, clients and events into the JSON that the dashboard page draws.

Its size is bounded, however many rounds and clients the run has.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from ....common.comparison import PERCENT_METRICS
from ....common.deciding_metric import DecidingMetric
from ....common.events import Event
from ....common.job import Row
from ....common.text import sanitize
from ...coordination.participation_record import MAX_SHARDS_SHOWN
from ...evaluation.scores import (
    STANDARD_METRICS,
    columns_by_metric,
    coverage_note,
    extra_metrics,
    has_value,
    last_scored_row,
    metric_title,
)
from ..view import MAX_SCHEMA_WARNINGS, OUTLIER_DISTANCE, RunView, describe_schema

MAX_POINTS = 400
MAX_CLASSES = 100
MAX_TIMELINE_ROUNDS = 60
MAX_LOG_LINES = 30
OTHER_PLOTTED_COLUMNS = ("round", "epsilon", "bytes_up", "bytes_down")  # Besides the metrics.
UNLOGGED_EVENTS = ("round", "waiting", "dashboard", "table")


class Timeline:
    """The latest events of a run: what each shard did in each round, and the lines of the log."""

    def __init__(self, earlier: Iterable[Event]) -> None:
        """Start the dashboard's timeline from `earlier`, the events logged before a restart."""
        # The last entry is the round in progress.
        self.rounds: deque[dict[str, Any]] = deque(maxlen=MAX_TIMELINE_ROUNDS)
        self.log: deque[dict[str, Any]] = deque(maxlen=MAX_LOG_LINES)
        self._connected: set[int] = set()
        self._line_ids = itertools.count()  # They let the page recognize a line that it has.
        self._begin_round(1)
        for event in earlier:
            self.on_event(event)

    def on_event(self, event: Event) -> None:
        """Add an event to the round in progress and to the log."""
        current = self.rounds[-1]
        fields = event.fields
        shard = fields.get("shard", -1)
        if event.kind == "round" and (number := fields.get("round")):
            outliers = (
                s for s, distance in fields.get("distances", ()) if distance > OUTLIER_DISTANCE
            )
            current["round"] = number
            current["counted"] = [s for s in fields.get("shards", ()) if s < MAX_SHARDS_SHOWN]
            current["far"] = [s for s in outliers if s < MAX_SHARDS_SHOWN]
            self._begin_round(number + 1)
        elif event.kind == "resume":
            self._connected.clear()
            current |= {"restart": True, "connected": []}
        elif event.kind in ("join", "leave", "refusal") and shard in range(MAX_SHARDS_SHOWN):
            current[event.kind] = sorted({*current[event.kind], shard})
            if event.kind == "join":
                self._connected.add(shard)
            elif event.kind == "leave":
                self._connected.discard(shard)
            current["connected"] = sorted(self._connected)
        if event.kind not in UNLOGGED_EVENTS:
            line_id = next(self._line_ids)
            self.log.append(
                {"id": line_id, "time": event.time, "kind": event.kind, "text": event.text}
            )

    def _begin_round(self, number: int) -> None:
        marks: dict[str, list[int]] = {
            mark: [] for mark in ("counted", "join", "leave", "refusal", "far")
        }
        self.rounds.append({"round": number, "connected": sorted(self._connected), **marks})


def page_state(view: RunView, timeline: Timeline) -> dict[str, Any]:
    """Return everything that the dashboard page shows of a live run, as data for JSON."""
    live = view.live
    assert live, "the dashboard shows only live runs"
    rows = view.rows
    is_finished = live.snapshot.finished
    never_counted = list(view.never_counted.items())
    classes = list(view.counts.items())[:MAX_CLASSES]
    columns = {
        "entries": describe_schema(view.schema) if view.schema else [],
        "warnings": list(view.events.schema_warnings)[:MAX_SCHEMA_WARNINGS],
    }
    return {
        **_progress(asdict(live.snapshot)),
        **_curves(rows, view.experiment.schedule.eval_every, view.metric),
        "introduction": live.introduction,
        "result": view.describe_result(with_planned_rounds=True) if is_finished else "",
        "failure": view.events.error or "",
        "lacks_clients": live.lacks_clients,
        "is_trained": live.is_trained,
        "folder": str(view.folder.resolve()),
        "writes_report": live.writes_report,
        "pooled_metrics": live.pooled_metrics,
        "staleness": rows[-1].get("staleness") if rows else None,
        "dp_seeded": view.experiment.privacy.dp_seeded,
        "warnings": list(view.events.score_warnings.values())[:MAX_LOG_LINES],
        "never_counted": never_counted[:MAX_SHARDS_SHOWN],
        "omitted_never_counted": max(len(never_counted) - MAX_SHARDS_SHOWN, 0),
        "totals": {
            column: sum(row[column] for row in rows)
            for column in ("bytes_up", "bytes_down")
            if rows and column in rows[0]
        },
        "site_names": [sanitize(name, 64) for name in view.site_names[:MAX_SHARDS_SHOWN]],
        "classes": [{"name": name, "counts": row[:MAX_SHARDS_SHOWN]} for name, row in classes],
        "columns": columns if view.experiment.is_table else None,
        "tables": [asdict(table) for table in view.tables.values()],
        "survival": view.results.get("survival.csv", []),
        "comparison": asdict(view.site_comparison) if view.site_comparison else None,
        # A finished run has no round in progress.
        "timeline": list(timeline.rounds)[: -1 if is_finished else None],
        "log": list(timeline.log),
    }


def _progress(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Return the run's progress for the dashboard, with only as many clients as fit the page."""
    clients = snapshot["clients"]
    shown = [client for client in clients if (client["shard"] or 0) < MAX_SHARDS_SHOWN]
    # The accuracy may be NaN, which JSON lacks. The page reads it from the curves instead.
    return {name: value for name, value in snapshot.items() if name != "test_accuracy"} | {
        "connected": sum(client["shard"] is not None for client in clients),
        "clients": shown[: 2 * MAX_SHARDS_SHOWN],
        "shards_shown": min(snapshot["shards"], MAX_SHARDS_SHOWN),
    }


def _curves(
    rows: Sequence[Row], eval_every: int, deciding: DecidingMetric | None
) -> dict[str, Any]:
    """Return the dashboard's metric curves, with the metric that picks the best round first.

    Long curves are reduced to fewer points.
    """
    # Every round has epsilon and traffic, but only some have scores, so both sets are thinned.
    thinned = {row["round"]: row for row in (*_thin_out(rows), *_thin_out(rows[::eval_every]))}
    points = [row for _, row in sorted(thinned.items())]
    available = columns_by_metric(points, deciding)
    metrics = [name for name in STANDARD_METRICS if name in available] + extra_metrics(available)
    if deciding:
        metrics.sort(key=lambda name: name != deciding.name)
    last = last_scored_row(rows)
    columns = [
        *OTHER_PLOTTED_COLUMNS,
        *(column for metric in metrics for column in available[metric]),
        *(f"holdout_{metric}_std" for metric in metrics),
    ]
    return {
        "metrics": metrics,
        "metric_titles": [
            metric_title(metric) + coverage_note(last, available[metric][0]) for metric in metrics
        ],
        "percent_metrics": PERCENT_METRICS,
        "omitted_metrics": len(available) - len(metrics),
        "points": [{c: row[c] for c in columns if has_value(row, c)} for row in points],
    }


def _thin_out(rows: Sequence[Row]) -> Sequence[Row]:
    """Return the metrics of at most MAX_POINTS evenly spaced rounds, ending with the last."""
    step = max(math.ceil(len(rows) / MAX_POINTS), 1)
    return rows[::-step]
