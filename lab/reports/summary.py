"""The table of results, with seeds pooled: as summary.csv, and as people read it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.files import replace
from ...common.tables import csv_bytes
from ...common.text import count
from ...server.evaluation.scores import best_row
from ...server.state import Row
from .comparison import StoredRun, by_label, mean_and_spread, writing_to

SEEDED = "The noise is seeded, so its epsilon guarantees nothing."
FROM_MEDIAN = "nine tenths of the median result"


@dataclass(frozen=True)
class Summary:
    rows: list[Row]  # one for each label, as in summary.csv
    target: float | None  # the accuracy that the user has asked for
    notes: list[str]  # what a reader of the figures must know


def summarise(runs: Sequence[StoredRun], given: float | None = None) -> Summary:
    """Only runs that ended as planned count in the means."""
    # Of several targets, the lowest is the one before which no run stops.
    own = min(filter(None, (run.experiment.schedule.target_accuracy for run in runs)), default=None)
    target = given or own
    source = "target" if given else "target_accuracy" if own else FROM_MEDIAN
    # Programs that read summary.csv expect a number in any case. No page shows that stand-in.
    threshold, groups = target or _near_median(runs), by_label(runs)
    rows = [_row(label, group, threshold) for label, group in groups.items()]
    ranked, measure = _ranking(rows, groups)
    for row in rows:
        wins = row in ranked and row[f"{measure}_mean"] == ranked[0][f"{measure}_mean"]
        row |= {"winner": int(wins), "target_source": source}

    notes = [_verdict(ranked, measure)] if ranked else []
    if left_out := sum(not run.ending.is_result for run in runs):
        notes += [f"The table leaves out {count(left_out, 'run')} that did not finish."]
    if any(run.experiment.privacy.dp_seeded for run in runs):
        notes += [SEEDED]
    has_accuracy = any(math.isfinite(run.last("accuracy")) for run in runs)
    return Summary(rows, target if has_accuracy else None, notes)


def _near_median(runs: Sequence[StoredRun]) -> float:
    finals = [run.last("accuracy") for run in runs if run.ending.is_result]
    return math.floor(90 * statistics.median([*filter(math.isfinite, finals)] or [1])) / 100


def _row(label: str, group: Sequence[StoredRun], target: float) -> Row:
    kinds = [run.ending.kind for run in group]
    results = [run for run in group if run.ending.is_result]
    row: Row = {"settings": label, "runs": len(results), "failed": kinds.count("failed")}
    reached = [n for run in results if (n := run.rounds_to(target)) is not None]
    for name, values in {
        "accuracy": [run.last("accuracy") for run in results],
        "best_accuracy": [
            best_row(run.rows).get(run.column("accuracy"), math.nan) for run in results
        ],
        "loss": [run.last("loss") for run in results],
        "rounds_to_target": reached,
        "epsilon": [run.rows[-1].get("epsilon", math.nan) for run in results],
        "upload_bytes": [run.upload_bytes for run in results],
    }.items():
        row[f"{name}_mean"], row[f"{name}_std"] = mean_and_spread(values)
    row |= {"target": target, "reached_target": len(reached)}
    # New columns go last, for programs that read them by position.
    row |= {
        "interrupted": kinds.count("interrupted"),
        "stopped_early": kinds.count("stopped early"),
    }
    row["rounds_mean"], row["rounds_std"] = mean_and_spread([run.ending.round for run in results])
    return row | {"dp_seeded": int(any(run.experiment.privacy.dp_seeded for run in group))}


def _ranking(rows: Sequence[Row], groups: dict[str, list[StoredRun]]) -> tuple[list[Row], str]:
    """The rows that compete, the best first, and the measure. A baseline is only a reference."""
    settings = {label: group[0].experiment for label, group in groups.items()}
    rivals = [row for row in rows if not settings[row["settings"]].mode.centralised] or rows
    same_data = len({(e.data.dataset, e.files.test_data) for e in settings.values()}) == 1
    measure = "accuracy" if any(row["accuracy_mean"] is not None for row in rivals) else "loss"
    scored = [row for row in rivals if row[f"{measure}_mean"] is not None]
    scored.sort(key=lambda row: row[f"{measure}_mean"], reverse=measure == "accuracy")
    return scored if same_data and len(scored) > 1 else [], measure


def _verdict(ranked: Sequence[Row], measure: str) -> str:
    first, second = ranked[:2]
    lead = abs(first[f"{measure}_mean"] - second[f"{measure}_mean"])
    spreads = [row[f"{measure}_std"] for row in (first, second)]
    text = f"The winner has the {'highest' if measure == 'accuracy' else 'lowest'} final {measure}."
    if None in spreads:
        return f"{text} With a single seed, its lead may be chance."
    return text + " Its lead is within the deviation over seeds." * bool(lead <= max(spreads))


def readable(summary: Summary) -> list[list[str]]:
    """The table with its header. A column that would say nothing is left out."""
    rows = summary.rows
    columns = {
        "settings": [row["settings"] + " (winner)" * row["winner"] for row in rows],
        "runs": [_runs(row) for row in rows],
        "rounds": [_rounds(row) for row in rows],
        "accuracy, %": [_figure(row, "accuracy", 100, 1) for row in rows],
        "best, %": [_figure(row, "best_accuracy", 100, 1) for row in rows],
        "loss": [_figure(row, "loss", 1, 3) for row in rows],
    }
    if summary.target:
        columns[f"rounds to {summary.target * 100:g}%"] = [_reached(row) for row in rows]
    if any(row["epsilon_mean"] is not None for row in rows):
        columns["epsilon"] = [_epsilon(row) for row in rows]
    sizes = [row["upload_bytes_mean"] for row in rows]
    if (known := [*filter(None, sizes)]) and max(known) > 1.5 * min(known):
        columns["upload, kB"] = [f"{size / 1000:,.2f}" if size else "-" for size in sizes]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _figure(row: Row, name: str, scale: int, digits: int) -> str:
    values = row[f"{name}_mean"], row[f"{name}_std"]
    return " ± ".join(f"{v * scale:.{digits}f}" for v in values if v is not None) or "-"


def _runs(row: Row) -> str:
    others = [f"{row[kind]} {kind}" for kind in ("failed", "interrupted") if row[kind]]
    return ", ".join([str(row["runs"]), *others])


def _rounds(row: Row) -> str:
    if row["rounds_std"]:
        return _figure(row, "rounds", 1, 1)
    return f"{row['rounds_mean']:.0f}" if row["runs"] else "-"


def _reached(row: Row) -> str:
    if row["runs"] and not row["reached_target"]:
        return "not reached"
    some = f" ({row['reached_target']} of {row['runs']})" * bool(
        row["reached_target"] < row["runs"]
    )
    return _figure(row, "rounds_to_target", 1, 1) + some


def _epsilon(row: Row) -> str:
    if row["epsilon_mean"] is None:
        return "-"
    return f"{row['epsilon_mean']:,.2f}" + " (no guarantee)" * bool(row["dp_seeded"])


def write_summary(summary: Summary, out: Path) -> None:
    cells = ([*row.values()] for row in summary.rows)
    with writing_to(out):
        replace(out / "summary.csv", csv_bytes(list(summary.rows[0]), cells))
