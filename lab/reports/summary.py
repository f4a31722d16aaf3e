"""The table of results, with seeds pooled: as summary.csv, and as people read it."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.comparison import SHARES, WAYS
from ...common.files import replace
from ...common.spreadsheets import csv_bytes
from ...common.tables.table import fold
from ...common.text import count, listed
from ...server.monitoring.dashboard.figures import MOST_OWN, USUAL, column_title, title_of
from ...server.state import Row
from .comparison import StoredRun, by_label, mean_and_spread, names_of, on_equal_terms, writing_to

SEEDED = "The noise is seeded, so its epsilon guarantees nothing."
FROM_MEDIAN = "nine tenths of the median result"
MOST_DOUBTS = 20
WITHHELD = "Under differential privacy or secure aggregation only a site sees how it does alone."
OF_PERSONAL = (
    "The scores are on the clients' holdouts, each with the client's own model if it has one. "
    "Alone is what the same clients reach there with no federation."
)
OF_SITES = (
    "Sites are counted by their scores with and without the others, even where the difference may "
    "be chance. Each run's sites.csv has the intervals."
)


@dataclass(frozen=True)
class Summary:
    rows: list[Row]  # one for each label, as in summary.csv
    target: float | None  # the accuracy that the user has asked for
    notes: list[str]  # what a reader of the figures must know
    doubts: list[str]  # what makes the figures less than they seem
    others: list[str]  # the columns that are tabulated beside accuracy and loss, as "test_fid"
    never_counted: list[tuple[str, str]]  # each such site, and the cause


def summarise(runs: Sequence[StoredRun], given: float | None = None) -> Summary:
    """Only runs that ended as planned count in the means."""
    runs, is_personal = on_equal_terms(runs), any(run.experiment.is_personal for run in runs)
    # Of several targets, the lowest is the one before which no run stops.
    own = min(filter(None, (run.experiment.schedule.target_accuracy for run in runs)), default=None)
    target = given or own
    source = "target" if given else "target_accuracy" if own else FROM_MEDIAN
    # Programs that read summary.csv expect a number in any case. No page shows that stand-in.
    threshold, groups = target or _near_median(runs), by_label(runs)
    rows = [_row(label, group, threshold) for label, group in groups.items()]
    others, is_compared = _others(runs), len(runs) > 1 and any(run.sites for run in runs)
    for row, group in zip(rows, groups.values(), strict=True):
        row |= {"winner": 0, "target_source": source}
        for column in others:
            finals = [run.final(column) for run in group if run.ending.is_result]
            row[f"{column}_mean"], row[f"{column}_std"] = mean_and_spread(finals)
        row |= _better_off(group) if is_compared else {}
        results = [run for run in group if run.ending.is_result]
        for name in ("accuracy", "loss") if is_personal else ():
            alone = mean_and_spread([run.alone(name) for run in results])
            row[f"{name}_alone_mean"], row[f"{name}_alone_std"] = alone
        if any(run.series("clock") for run in runs):
            for name, spans in _clocks(results, threshold).items():
                row[f"{name}_mean"], row[f"{name}_std"] = mean_and_spread(spans)
    ranked, measure = _ranking(rows, groups)
    for row in ranked:
        row["winner"] = int(row[f"{measure}_mean"] == ranked[0][f"{measure}_mean"])

    notes = [_verdict(ranked, measure)] if ranked else []
    scores = [column_title(column) for column in others if not column.startswith("train_")]
    if len(rows) > 1 and scores and all(row[f"{measure}_mean"] is None for row in rows):
        notes += [f"There is no winner: only you know which way is better for {listed(scores, 3)}."]
    if len({_target(run) for run in runs}) > 1:
        notes += ["There is no winner: the runs predict different columns."]
    asking = [run.experiment for run in runs if run.experiment.schedule.compare_alone]
    notes += [OF_PERSONAL] * is_personal
    notes += [OF_SITES] * is_compared
    notes += [WITHHELD] * (len(runs) > 1 and not all(each.hears_scores for each in asking))
    if len(runs) == 1 and not runs[0].ending.is_result:
        notes += filter(None, [runs[0].last_word])
    elif left_out := sum(not run.ending.is_result for run in runs):
        notes += [f"The table leaves out {count(left_out, 'run')} that did not finish."]
    if (more := len(others) - MOST_OWN) > 0:
        notes += [f"Each run's metrics.csv has {count(more, 'more figure')}."]
    has_accuracy = any(math.isfinite(run.last("accuracy")) for run in runs)
    target = target if has_accuracy else None
    return Summary(rows, target, notes, _doubts(runs), others, _never_counted(runs))


def _others(runs: Sequence[StoredRun]) -> list[str]:
    """The column that speaks for each figure. That is the training loss if no loss is scored."""
    speakers = dict.fromkeys(columns[0] for run in runs for columns in run.figures.values())
    usual = {f"{source}_{name}" for source in ("test", "holdout") for name in USUAL}
    return sorted((c for c in speakers if c not in usual), key=lambda c: c.startswith("train_"))


def _better_off(group: Sequence[StoredRun]) -> Row:
    """How many sites did better together, and how many alone."""
    row: Row = {}
    for way in WAYS:
        counts = [sum(site["better"] == way for site in run.sites) for run in group if run.sites]
        row[f"sites_better_{way}_mean"], row[f"sites_better_{way}_std"] = mean_and_spread(counts)
    return row


def _clocks(runs: Sequence[StoredRun], target: float) -> dict[str, list[float]]:
    reached = [(run, n) for run in runs if (n := run.rounds_to(target)) is not None]
    return {
        "clock": [run.final("clock") for run in runs],
        "clock_to_target": [run.series("clock").get(n, math.nan) for run, n in reached],
    }


def _target(run: StoredRun) -> str:
    return fold(run.experiment.table.target or "")


def _doubts(runs: Sequence[StoredRun]) -> list[str]:
    times = Counter(text for run in runs for text in run.doubts)
    texts = [text + f" ({n} of {len(runs)} runs)" * (n < len(runs)) for text, n in times.items()]
    return texts[:MOST_DOUBTS] + [SEEDED] * any(run.experiment.privacy.dp_seeded for run in runs)


def _never_counted(runs: Sequence[StoredRun]) -> list[tuple[str, str]]:
    """The runs are named, unless it is the same in all."""
    where: dict[tuple[str, str], list[str]] = {}
    for name, run in zip(names_of(runs, with_seed=True), runs, strict=True):
        for absentee in run.never_counted.items():
            where.setdefault(absentee, []).append(f"[{name}]")
    return [
        (site, cause + f", in {listed(names, 3)}" * (len(names) < len(runs)))
        for (site, cause), names in where.items()
    ]


def _near_median(runs: Sequence[StoredRun]) -> float:
    finals = [run.last("accuracy") for run in runs if run.ending.is_result]
    return math.floor(90 * statistics.median([*filter(math.isfinite, finals)] or [1])) / 100


def _row(label: str, group: Sequence[StoredRun], target: float) -> Row:
    kinds = [run.ending.kind for run in group]
    results = [run for run in group if run.ending.is_result]
    row: Row = {"settings": label, "runs": len(results), "failed": kinds.count("failed")}
    reached = [n for run in results if (n := run.rounds_to(target)) is not None]
    figures: dict[str, Sequence[float]] = {
        "accuracy": [run.last("accuracy") for run in results],
        "best_accuracy": [
            max(run.series(run.column("accuracy")).values(), default=math.nan) for run in results
        ],
        "loss": [run.last("loss") for run in results],
        "rounds_to_target": reached,
        "epsilon": [run.rows[-1].get("epsilon", math.nan) for run in results],
        "upload_bytes": [run.upload_bytes for run in results],
    }
    for name, values in figures.items():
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
    runs = [run for group in groups.values() for run in group]
    data = {(r.experiment.data.dataset, r.experiment.files.test_data, _target(r)) for r in runs}
    # A table's loss is in standardised units, which differ a little from one schema to the next.
    errors = [run.column("mae") for run in runs if run.schema]
    measure = next(
        (m for m in ("accuracy", *errors) if any(r.get(f"{m}_mean") is not None for r in rivals)),
        "loss",
    )
    scored = [row for row in rivals if row[f"{measure}_mean"] is not None]
    scored.sort(key=lambda row: row[f"{measure}_mean"], reverse=measure == "accuracy")
    return scored if len(data) == 1 and len(scored) > 1 else [], measure


def _verdict(ranked: Sequence[Row], measure: str) -> str:
    first, second = ranked[:2]
    lead = abs(first[f"{measure}_mean"] - second[f"{measure}_mean"])
    spreads = [row[f"{measure}_std"] for row in (first, second)]
    name = title_of(measure.rpartition("_")[2], capital=False)
    text = f"The winner has the {'highest' if measure == 'accuracy' else 'lowest'} final {name}."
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
    }
    figures = {
        "accuracy, %": [_figure(row, "accuracy", ".1f", 100) for row in rows],
        "best, %": [_figure(row, "best_accuracy", ".1f", 100) for row in rows],
        "loss": [_figure(row, "loss", _loss_form(row["loss_mean"])) for row in rows],
    }
    if "accuracy_alone_mean" in rows[0]:
        has_accuracy = any(row["accuracy_mean"] is not None for row in rows)
        name, look = ("accuracy", (".1f", 100)) if has_accuracy else ("loss", (".4g", 1))
        figures[f"{name} alone" + ", %" * has_accuracy] = [
            _figure(row, f"{name}_alone", *look) for row in rows
        ]
    if "clock_mean" in rows[0]:
        figures["clock"] = [_figure(row, "clock", ",.1f") for row in rows]
    columns |= {name: cells for name, cells in figures.items() if set(cells) != {"-"}}
    for column in summary.others[:MOST_OWN]:
        is_share = column.partition("_")[2] in SHARES
        unit, form, scale = (", %", ".1f", 100) if is_share else ("", ".4g", 1)
        columns[column_title(column) + unit] = [_figure(row, column, form, scale) for row in rows]
    for way in WAYS if "sites_better_alone_mean" in rows[0] else ():
        columns[f"sites better {way}"] = [
            _figure(row, f"sites_better_{way}", ".3g") for row in rows
        ]
    if summary.target:
        columns[f"rounds to {summary.target * 100:g}%"] = [_reached(row) for row in rows]
        if "clock_mean" in rows[0]:
            cells = [_figure(row, "clock_to_target", ",.1f") for row in rows]
            columns[f"clock to {summary.target * 100:g}%"] = cells
    if any(row["epsilon_mean"] is not None for row in rows):
        columns["epsilon"] = [_epsilon(row) for row in rows]
    sizes = [row["upload_bytes_mean"] for row in rows]
    if (known := [*filter(None, sizes)]) and max(known) > 1.5 * min(known):
        columns["upload, kB"] = [f"{size / 1000:,.2f}" if size else "-" for size in sizes]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _figure(row: Row, name: str, form: str, scale: int = 1) -> str:
    values = row[f"{name}_mean"], row[f"{name}_std"]
    return " ± ".join(f"{v * scale:{form}}" for v in values if v is not None) or "-"


def _loss_form(loss: float | None) -> str:
    """A user's own may be so small that three decimals would call it 0."""
    return ".3f" if not loss or 0.001 <= abs(loss) < 1e6 else ".3g"


def _runs(row: Row) -> str:
    others = [f"{row[kind]} {kind}" for kind in ("failed", "interrupted") if row[kind]]
    return ", ".join([str(row["runs"]), *others])


def _rounds(row: Row) -> str:
    if row["rounds_std"]:
        return _figure(row, "rounds", ".1f")
    return f"{row['rounds_mean']:.0f}" if row["runs"] else "-"


def _reached(row: Row) -> str:
    if row["runs"] and not row["reached_target"]:
        return "not reached"
    some = f" ({row['reached_target']} of {row['runs']})" * bool(
        row["reached_target"] < row["runs"]
    )
    return _figure(row, "rounds_to_target", ".1f") + some


def _epsilon(row: Row) -> str:
    if row["epsilon_mean"] is None:
        return "-"
    return f"{row['epsilon_mean']:,.2f}" + " (no guarantee)" * bool(row["dp_seeded"])


def write_summary(summary: Summary, out: Path) -> None:
    cells = ([*row.values()] for row in summary.rows)
    with writing_to(out):
        replace(out / "summary.csv", csv_bytes(list(summary.rows[0]), cells))
