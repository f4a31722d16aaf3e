"""Turn a run's metrics, clients and events into the JSON that the dashboard page draws.

Its size is bounded, however many rounds and clients the run has.
"""

from dataclasses import asdict
from typing import Any

from ....common.privacy.mechanisms import privacy_of
from ....common.privacy.small_counts import WITHHELD_CLASS
from ....common.text import sanitize
from ...coordination.participation_record import MAX_SHARDS_SHOWN
from ..schema_summary import MAX_SCHEMA_WARNINGS, describe_schema
from ..view import RunView
from .curves import curves
from .timeline import Timeline

MAX_CLASSES = 100
MAX_WARNINGS = 30


def page_state(view: RunView, timeline: Timeline) -> dict[str, Any]:
    """Return everything that the dashboard page shows of a live run, as data for JSON."""
    live = view.live
    assert live, "the dashboard shows only live runs"
    rows = view.rows
    never_counted = list(view.never_counted.items())
    columns = {
        "entries": describe_schema(view.schema) if view.schema else [],
        "warnings": list(view.events.schema_warnings)[:MAX_SCHEMA_WARNINGS],
    }
    return {
        **_progress(asdict(live.snapshot)),
        **curves(view),
        **_shard_contents(view),
        "run_key": live.run_key,
        "introduction": live.introduction,
        "result": view.describe_result(with_planned_rounds=True) if live.snapshot.finished else "",
        "failure": view.events.error or "",
        "lacks_clients": live.lacks_clients,
        "is_pausing": live.is_pausing,
        "is_regression": view.experiment.is_regression,
        "is_trained": live.is_trained,
        "folder": str(view.folder.resolve()),
        "files": live.result_files,
        "staleness": rows[-1].get("staleness") if rows else None,
        "budget": _privacy_budget(view),
        "attack": _attack(view),
        "warnings": list(view.events.score_warnings.values())[:MAX_WARNINGS],
        "departures": [departure.describe() for departure in live.snapshot.departures],
        "never_counted": never_counted[:MAX_SHARDS_SHOWN],
        "omitted_never_counted": max(len(never_counted) - MAX_SHARDS_SHOWN, 0),
        "totals": {
            column: sum(row[column] for row in rows)
            for column in ("bytes_up", "bytes_down")
            if rows and column in rows[0]
        },
        "columns": columns if view.experiment.is_table else None,
        "tables": [asdict(table) for table in view.tables.values()],
        "survival": view.results.get("survival.csv", []),
        "comparison": asdict(view.site_comparison) if view.site_comparison else None,
        "timeline": timeline.table(view),
        "log": timeline.log(view),
    }


def _progress(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Return the run's progress for the dashboard, with only as many clients as fit the page."""
    clients = snapshot["clients"]
    shown = [client for client in clients if (client["shard"] or 0) < MAX_SHARDS_SHOWN]
    # The accuracy may be NaN, which JSON lacks. The page reads it from the curves instead.
    return {name: value for name, value in snapshot.items() if name != "test_accuracy"} | {
        "connected": sum(client["shard"] is not None for client in clients),
        "clients": shown[: 2 * MAX_SHARDS_SHOWN],
        "absent": snapshot["absent"][:MAX_SHARDS_SHOWN],
        "shards_shown": min(snapshot["shards"], MAX_SHARDS_SHOWN),
    }


def _shard_contents(view: RunView) -> dict[str, Any]:
    """Return the names, sizes and class counts of the shards, as far as the server knows them."""
    assert view.live
    classes = [(name, row) for name, row in view.counts.items() if name != WITHHELD_CLASS]
    has_classes = len(classes) > 1  # Data without classes has one entry, which counts all samples.
    if not (has_classes and any(any(row) for _, row in classes)):
        classes = []
    if len(classes) > MAX_CLASSES:
        rest = [row for _, row in classes[MAX_CLASSES - 1 :]]
        totals = [sum(counts) for counts in zip(*rest, strict=True)]
        classes = [*classes[: MAX_CLASSES - 1], (f"{len(rest):,} other classes", totals)]
    return {
        "has_sites": view.has_sites,
        "site_names": [sanitize(name) for name in view.given_site_names[:MAX_SHARDS_SHOWN]],
        "shard_sizes": view.live.shard_sizes[:MAX_SHARDS_SHOWN],
        "sizes_withheld": not privacy_of(view.experiment).sends_size,
        "has_classes": has_classes,
        "classes": [{"name": name, "counts": row[:MAX_SHARDS_SHOWN]} for name, row in classes],
    }


def _privacy_budget(view: RunView) -> dict[str, Any] | None:
    """Return the epsilon spent, its limit and delta, or None without differential privacy."""
    privacy = privacy_of(view.experiment)
    if not (privacy.adds_noise and privacy.may_show("epsilon", "status")):
        return None
    settings = privacy.settings
    return {
        "label": "Epsilon (no guarantee)" if settings.dp_seeded else "Epsilon spent",
        "spent": f"{view.snapshot.epsilon or 0:,.3f}",
        "limit": f"{settings.dp_epsilon:g}" if settings.dp_epsilon else "none",
        "delta": f"{settings.dp_delta:g}",
    }


def _attack(view: RunView) -> dict[str, Any] | None:
    """Return the notice of a simulated attack and the number of attackers, or None without one."""
    attack = view.experiment.attack
    if attack.attack == "none":
        return None
    who = f"shards 0 to {attack.attackers - 1}" if attack.attackers > 1 else "shard 0"
    aggregator = view.experiment.aggregation.aggregator
    return {
        "attackers": attack.attackers,
        "text": f"This run simulates the attack {attack.attack} by {who}. The aggregator is "
        f"{aggregator}.",
    }
