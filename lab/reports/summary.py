"""Build the table of results, averaged over seeds, as summary.csv and as text for people."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...common.comparison import PERCENT_METRICS, TRAINING_MODES
from ...common.deciding_metric import DecidingMetric
from ...common.job import Row
from ...common.tables.cell_syntax import normalize_key
from ...common.text import format_list, pluralize
from ...server.evaluation.scores import (
    FALLBACK_METRIC,
    MAX_EXTRA_METRICS,
    SCORE_SOURCES,
    STANDARD_METRICS,
    WORST_TENTH_PREFIX,
    column_title,
    coverage_note,
    last_scored_row,
    metric_of,
    metric_title,
)
from ...server.monitoring.view import RunView
from .runs import (
    RunGroups,
    bytes_to_target,
    completed,
    deciding_metrics,
    group_by_label,
    make_comparable,
    mean_and_std,
    run_labels,
    shared_metric,
)
from .tuning_table import describe_tuning, tuning_table

MAX_WARNINGS = 20
SEEDED_NOISE_WARNING = "The noise is seeded, so its epsilon guarantees nothing."
WITHHELD_NOTE = (
    "Under differential privacy or secure aggregation only a site sees how it does alone."
)
PERSONAL_MODELS_NOTE = (
    "The scores are on the clients' holdouts, each with the client's own model if it has one. "
    "Alone is what the same clients reach there with no federation."
)
BEST_ROUND_NOTE = (
    "Best is the score of the round that did best on the validation sets, or of the last round in "
    "a run that has none."
)
SITE_COUNTS_NOTE = (
    "Sites are counted by their scores with and without the others, even where the difference may "
    "be chance. Each run's sites.csv has the intervals."
)


@dataclass(frozen=True)
class ResultsSummary:
    """The final scores of one or more runs, with the notes and warnings that go with them."""

    rows: list[Row]  # The rows of summary.csv: one for each group of runs that differ in seed only.
    target: float | None  # The accuracy that the user asked to count the rounds to.
    notes: list[str]  # What a reader needs in order to interpret the table.
    warnings: list[str]  # Why the scores may mean less than they seem to.
    extra_columns: list[str]  # The metrics besides accuracy and loss, such as "test_fid".
    never_counted: list[tuple[str, str]]  # Each site that contributed nothing, and the cause.
    # The deciding metric's column, such as "holdout_auc". It is empty for the accuracy by default.
    deciding_column: str = ""
    has_best_round: bool = False  # Whether validation sets have chosen a round in any run.
    ranking: DecidingMetric = FALLBACK_METRIC  # The metric by which the rows are ranked.
    tuning: list[list[str]] = field(default_factory=list)  # The chosen settings, header first.
    tuning_note: str = ""  # How they were chosen.


def summarize(runs: Sequence[RunView], target: float | None = None) -> ResultsSummary:
    """Average the results of runs over seeds, and pick a winner. Failed runs are only counted.

    Args:
        runs: The runs to summarize.
        target: The accuracy to count the rounds to. The default is the runs' `target_accuracy`.
    """
    runs = make_comparable(runs)
    groups = group_by_label(runs)
    extra_columns = _extra_columns(runs)
    target_source = "target"
    if not target:
        # No run stops before the lowest of their targets, so all can be compared at that one.
        targets = (run.experiment.schedule.target_accuracy for run in runs)
        target = min(filter(None, targets), default=None)
        target_source = "target_accuracy" if target else "nine tenths of the median result"
    # Programs that read summary.csv expect a target in any case. No page shows the fallback.
    threshold = target or _fallback_target(runs)

    metric = shared_metric(runs)
    deciding_column = _deciding_column(runs, metric)

    rows = [
        _standard_cells(label, group, threshold)
        | {"winner": 0, "target_source": target_source}
        | _optional_cells(group, runs, extra_columns, threshold)
        | _deciding_cells(group, runs, metric, deciding_column)
        | _paper_cells(group, runs, target)
        for label, group in groups.items()
    ]
    key, ranking = _ranking_metric(rows, groups, metric)
    ranked = _rank(rows, groups, key, ranking)
    for row in ranked:
        row["winner"] = int(row[f"{key}_mean"] == ranked[0][f"{key}_mean"])

    notes = [_describe_winner(ranked, key, ranking)] if ranked else []
    scores = [column_title(column) for column in extra_columns if not column.startswith("train_")]
    if len(rows) > 1 and scores and all(row[f"{key}_mean"] is None for row in rows):
        names = format_list(scores, 3)
        notes.append(
            f"There is no winner: only you know which way is better for {names}. Name one with "
            "--metric NAME:max or NAME:min."
        )
    has_accuracy = any(math.isfinite(run.final_score("accuracy")) for run in runs)
    return ResultsSummary(
        rows=rows,
        target=target if has_accuracy else None,
        notes=notes + _notes(runs, extra_columns),
        warnings=_warnings(runs),
        extra_columns=extra_columns,
        never_counted=_never_counted(runs),
        deciding_column=deciding_column,
        has_best_round=any(run.best_round for run in completed(runs)),
        ranking=ranking,
        tuning=tuning_table(groups),
        tuning_note=describe_tuning(groups),
    )


def _extra_columns(runs: Sequence[RunView]) -> list[str]:
    """Return one metrics.csv column to summarize for each metric besides accuracy and loss.

    If no loss is scored on test or holdout data, train_loss is included.
    """
    preferred = dict.fromkeys(columns[0] for run in runs for columns in run.metrics.values())
    standard = {f"{source}_{name}" for source in SCORE_SOURCES for name in STANDARD_METRICS}
    extra = (column for column in preferred if column not in standard)
    return sorted(extra, key=lambda column: column.startswith("train_"))


def _deciding_column(runs: Sequence[RunView], metric: DecidingMetric | None) -> str:
    """Return the metrics.csv column by which runs are ranked, preferring the test set's."""
    if not metric:
        return ""
    columns = {run.score_column(metric.name) for run in completed(runs)}
    return min(columns, key=lambda column: not column.startswith("test_"))


def _fallback_target(runs: Sequence[RunView]) -> float:
    """Return a default target accuracy: 90% of the median final one, rounded down to a percent."""
    accuracies = [run.final_score("accuracy") for run in completed(runs)]
    median = statistics.median([*filter(math.isfinite, accuracies)] or [1])
    return math.floor(90 * median) / 100


def _statistics(name: str, values: Sequence[float]) -> Row:
    mean, std = mean_and_std(values)
    return {f"{name}_mean": mean, f"{name}_std": std}


def _standard_cells(label: str, group: Sequence[RunView], target: float) -> Row:
    """Return the values that every row of summary.csv has, for one experiment over its seeds."""
    kinds = [run.outcome.kind for run in group]
    runs = completed(group)
    rounds_to_target = [n for run in runs if (n := run.rounds_to(target)) is not None]
    best = [run.chosen_value(run.score_column("accuracy")) for run in runs]
    # Programs may read the columns by position, so a new column goes last.
    return {
        "settings": label,
        "runs": len(runs),
        "failed": kinds.count("failed"),
        **_statistics("accuracy", [run.final_score("accuracy") for run in runs]),
        **_statistics("best_accuracy", best),
        **_statistics("loss", [run.final_score("loss") for run in runs]),
        **_statistics("rounds_to_target", rounds_to_target),
        **_statistics("epsilon", [run.rows[-1].get("epsilon", math.nan) for run in runs]),
        **_statistics("upload_bytes", [run.bytes_per_update() for run in runs]),
        "target": target,
        "reached_target": len(rounds_to_target),
        "interrupted": kinds.count("interrupted"),
        "stopped_early": kinds.count("stopped early"),
        **_statistics("rounds", [run.outcome.round for run in runs]),
        "dp_seeded": int(any(run.experiment.privacy.dp_seeded for run in group)),
    }


def _optional_cells(
    group: Sequence[RunView],
    all_runs: Sequence[RunView],
    extra_columns: Sequence[str],
    target: float,
) -> Row:
    """Return one experiment's values for the summary.csv columns that only some runs need."""
    runs = completed(group)
    cells: Row = {}
    for column in extra_columns:
        cells |= _statistics(column, [run.final_value(column) for run in runs])
    if _compares_sites(all_runs):
        tables = [run.comparison_rows for run in group if run.comparison_rows]
        for mode in TRAINING_MODES:
            counts = [sum(site["better"] == mode for site in table) for table in tables]
            cells |= _statistics(f"sites_better_{mode}", counts)
    if any(run.is_personal for run in all_runs):
        for metric in STANDARD_METRICS:
            cells |= _statistics(f"{metric}_alone", [run.score_alone(metric) for run in runs])
    if any(run.series("clock") for run in all_runs):
        times_to_target = [
            run.series("clock").get(number, math.nan)
            for run in runs
            if (number := run.rounds_to(target)) is not None
        ]
        cells |= _statistics("clock", [run.final_value("clock") for run in runs])
        cells |= _statistics("clock_to_target", times_to_target)
    return cells


def _deciding_cells(
    group: Sequence[RunView],
    all_runs: Sequence[RunView],
    metric: DecidingMetric | None,
    column: str,
) -> Row:
    """Return one experiment's summary.csv values for the metric that ranks the runs.

    `group` holds the experiment's runs, one for each seed. The values are the metric's column name,
    and its statistics over the seeds, both in the last round and in the best round on validation
    data. If any run has personalized models, the score of sites that train alone is added.
    """
    if not metric:
        return {}
    runs = completed(group)
    best = [run.chosen_value(column) for run in runs]
    cells = {
        "metric": column,
        **_statistics("metric", [run.final_value(column) for run in runs]),
        **_statistics("best_metric", best),
    }
    if any(run.is_personal for run in all_runs):
        cells |= _statistics("metric_alone", [run.score_alone(metric.name) for run in runs])
    return cells


def _paper_cells(
    group: Sequence[RunView], all_runs: Sequence[RunView], target: float | None
) -> Row:
    """Return the results of one experiment that are in summary.tex and summary.md, but not the CSV.

    They are the bytes uploaded until the accuracy reached `target`, and the scores of the worst
    tenth of the clients. Each is averaged over the runs in `group`, one for each seed.
    """
    runs = completed(group)
    cells: Row = {}
    if target:
        cells |= _statistics("bytes_to_target", [bytes_to_target(run, target) for run in runs])
    for column in worst_tenth_columns(all_runs):
        cells |= _statistics(column, [run.chosen_value(column) for run in runs])
    return cells


def worst_tenth_columns(runs: Sequence[RunView]) -> list[str]:
    """Return the runs' columns of metrics.csv that score the worst tenth of the clients."""
    columns = {column for run in completed(runs) for column in last_scored_row(run.rows)}
    return sorted(column for column in columns if column.startswith(WORST_TENTH_PREFIX))


def _compares_sites(runs: Sequence[RunView]) -> bool:
    return len(runs) > 1 and any(run.comparison_rows for run in runs)


def _target_column(run: RunView) -> str:
    return normalize_key(run.experiment.table.target or "")


def _competing_rows(rows: Sequence[Row], groups: RunGroups) -> Sequence[Row]:
    """Return the rows of the results table that are ranked: all but the centralized baselines."""
    return [row for row in rows if not groups[row["settings"]][0].is_centralized] or rows


def _ranking_metric(
    rows: Sequence[Row], groups: RunGroups, deciding: DecidingMetric | None
) -> tuple[str, DecidingMetric]:
    """Choose the metric by which the rows of the results table are ranked.

    It is `deciding`, the metric by which the runs picked their best round, if that is given.
    Otherwise it is the first of these that has values: accuracy, mean absolute error, loss. Returns
    the prefix of the metric's columns in summary.csv, and the metric.
    """
    if deciding:
        return "metric", deciding
    runs = [run for group in groups.values() for run in group]
    # A table is ranked by MAE, because the standardized units of its loss depend on the schema.
    preferred = {"accuracy": "accuracy"} | {r.score_column("mae"): "mae" for r in runs if r.schema}
    for key, name in preferred.items():
        if any(row.get(f"{key}_mean") is not None for row in _competing_rows(rows, groups)):
            return key, DecidingMetric.parse(name)
    return "loss", DecidingMetric.parse("loss")


def _rank(rows: Sequence[Row], groups: RunGroups, key: str, metric: DecidingMetric) -> list[Row]:
    """Return the rows of the results table sorted by their mean score, best first.

    The score is in the column named `key` + "_mean". The result is empty if no fair ranking exists:
    the runs use different data, they pick their best round by different metrics, or fewer than two
    rows have a score.
    """
    runs = [run for group in groups.values() for run in group]
    ranked = [row for row in _competing_rows(rows, groups) if row[f"{key}_mean"] is not None]
    ranked.sort(key=lambda row: row[f"{key}_mean"], reverse=metric.higher_is_better)
    data_sources = {
        (run.experiment.data.dataset, run.experiment.files.test_data, _target_column(run))
        for run in runs
    }
    if len(data_sources) > 1 or len(deciding_metrics(runs)) > 1 or len(ranked) < 2:
        return []
    return ranked


def _describe_winner(ranked: Sequence[Row], key: str, metric: DecidingMetric) -> str:
    first, second = ranked[:2]
    lead = abs(first[f"{key}_mean"] - second[f"{key}_mean"])
    deviations = [row[f"{key}_std"] for row in (first, second)]
    title = metric_title(metric.name, capitalize=False)
    text = f"The winner has the {'highest' if metric.higher_is_better else 'lowest'} final {title}."
    if None in deviations:
        return f"{text} With a single seed, its lead may be chance."
    if lead <= max(deviations):
        return f"{text} Its lead is within the deviation over seeds."
    return text


def _describe_simulation(simulated: int, runs: int) -> str:
    subject = "This run was" if runs == 1 else f"{simulated:,} of {runs:,} runs came from"
    return (
        f"{subject} a simulation. One program held all the data, so the privacy that is described "
        "is what real sites would have."
    )


def _notes(runs: Sequence[RunView], extra_columns: Sequence[str]) -> list[str]:
    notes = []
    if simulated := sum(run.is_simulated for run in runs):
        notes.append(_describe_simulation(simulated, len(runs)))
    if batched := sum(run.is_batched for run in runs):
        subject = "It" if len(runs) == 1 else f"{batched:,} of them"
        notes.append(f"{subject} used the batched engine, which rounds unlike real clients.")
    if len({_target_column(run) for run in runs}) > 1:
        notes.append("There is no winner: the runs predict different columns.")
    elif len(deciding_metrics(runs)) > 1:
        notes.append("There is no winner: the runs are judged by different metrics.")
    if len(runs) == 1 and (best_round := runs[0].describe_best_round()):
        notes.append(best_round)
    elif any(run.best_round for run in runs):
        notes.append(BEST_ROUND_NOTE)
    if len(runs) == 1 and (threshold := runs[0].describe_threshold()):
        notes.append(threshold)
    last_rows = (last_scored_row(run.rows) for run in runs)
    partial = (
        column_title(c) + note for row in last_rows for c in row if (note := coverage_note(row, c))
    )
    if scores := list(dict.fromkeys(partial)):
        notes.append(f"Some scores leave out sites: {format_list(scores)}.")
    if any(run.is_personal for run in runs):
        notes.append(PERSONAL_MODELS_NOTE)
    if _compares_sites(runs):
        notes.append(SITE_COUNTS_NOTE)
    comparing = [run.experiment for run in runs if run.experiment.schedule.compare_alone]
    if len(runs) > 1 and not all(experiment.receives_scores for experiment in comparing):
        notes.append(WITHHELD_NOTE)
    incomplete = len(runs) - len(completed(runs))
    if incomplete and len(runs) > 1:
        notes.append(f"The table leaves out {pluralize(incomplete, 'run')} that did not finish.")
    elif incomplete and (last_scores := runs[0].describe_last_scores()):
        notes.append(last_scores)
    if (omitted := len(extra_columns) - MAX_EXTRA_METRICS) > 0:
        notes.append(f"Each run's metrics.csv has {pluralize(omitted, 'more figure')}.")
    return notes


def _warnings(runs: Sequence[RunView]) -> list[str]:
    occurrences = Counter(text for run in runs for text in run.score_warnings)
    warnings = [
        text if number >= len(runs) else f"{text} ({number} of {len(runs)} runs)"
        for text, number in occurrences.items()
    ][:MAX_WARNINGS]
    if any(run.experiment.privacy.dp_seeded for run in runs):
        warnings.append(SEEDED_NOISE_WARNING)
    return warnings


def _never_counted(runs: Sequence[RunView]) -> list[tuple[str, str]]:
    """List the sites that contributed no update to the model, as pairs of a site and the cause.

    If a site was left out for that cause in only some of the runs, the text of the cause names
    those runs.
    """
    affected: dict[tuple[str, str], list[str]] = {}
    for label, run in zip(run_labels(runs, with_seed=True), runs, strict=True):
        for site_and_cause in run.never_counted.items():
            affected.setdefault(site_and_cause, []).append(f"[{label}]")
    return [
        (site, cause if len(labels) == len(runs) else f"{cause}, in {format_list(labels, 3)}")
        for (site, cause), labels in affected.items()
    ]


def format_summary(summary: ResultsSummary) -> list[list[str]]:
    """Return the summary as rows of text, header first, without the columns that say nothing."""
    rows = summary.rows

    def cells(name: str, spec: str, scale: int = 1) -> list[str]:
        return [_format_mean(row, name, spec, scale) for row in rows]

    scores = {
        "accuracy, %": cells("accuracy", ".1f", 100),
        "best, %": cells("best_accuracy", ".1f", 100),
        "loss": [_format_loss(row) for row in rows],
    }
    if deciding := summary.deciding_column:
        # The deciding metric leads, and "best" is its value in the chosen round.
        name = metric_of(deciding)
        unit, spec, scale = (", %", ".1f", 100) if name in PERCENT_METRICS else ("", ".4g", 1)
        leading = {
            f"{column_title(deciding)}{unit}": cells("metric", spec, scale),
            f"best{unit}": cells("best_metric", spec, scale),
        }
        if "metric_alone_mean" in rows[0]:
            leading[f"alone{unit}"] = cells("metric_alone", spec, scale)
        replaced = ("best, %", name, f"{name}, %")
        scores = leading | {header: c for header, c in scores.items() if header not in replaced}
    elif "accuracy_alone_mean" in rows[0]:
        if any(row["accuracy_mean"] is not None for row in rows):
            scores["accuracy alone, %"] = cells("accuracy_alone", ".1f", 100)
        else:
            scores["loss alone"] = cells("loss_alone", ".4g")
    if not summary.has_best_round:
        scores = {header: c for header, c in scores.items() if header not in ("best", "best, %")}
    if "clock_mean" in rows[0]:
        scores["clock"] = cells("clock", ",.1f")

    columns = {
        "settings": [f"{r['settings']} (winner)" if r["winner"] else r["settings"] for r in rows],
        "runs": [_format_runs(row) for row in rows],
        "rounds": [_format_rounds(row) for row in rows],
        **{header: texts for header, texts in scores.items() if set(texts) != {"-"}},
    }
    for column in summary.extra_columns[:MAX_EXTRA_METRICS]:
        if column == deciding:
            continue
        if metric_of(column) in PERCENT_METRICS:
            columns[f"{column_title(column)}, %"] = cells(column, ".1f", 100)
        else:
            columns[column_title(column)] = cells(column, ".4g")
    if "sites_better_alone_mean" in rows[0]:
        for mode in TRAINING_MODES:
            columns[f"sites better {mode}"] = cells(f"sites_better_{mode}", ".3g")
    if summary.target:
        percent = f"{summary.target * 100:g}%"
        columns[f"rounds to {percent}"] = [_format_rounds_to_target(row) for row in rows]
        if "clock_mean" in rows[0]:
            columns[f"clock to {percent}"] = cells("clock_to_target", ",.1f")
    if any(row["epsilon_mean"] is not None for row in rows):
        columns["epsilon"] = [_format_epsilon(row) for row in rows]
    sizes = [row["upload_bytes_mean"] for row in rows]
    known_sizes = [size for size in sizes if size]
    if known_sizes and max(known_sizes) > 1.5 * min(known_sizes):
        columns["upload, kB"] = [f"{size / 1000:,.2f}" if size else "-" for size in sizes]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _format_mean(row: Row, name: str, spec: str, scale: int = 1) -> str:
    """Format a value as "mean ± deviation", as the mean alone for one run, or as "-" for none."""
    values = row[f"{name}_mean"], row[f"{name}_std"]
    return " ± ".join(f"{value * scale:{spec}}" for value in values if value is not None) or "-"


def _format_loss(row: Row) -> str:
    # A user's loss may be so small that three decimals would show it as 0.
    loss = row["loss_mean"]
    is_ordinary = not loss or 0.001 <= abs(loss) < 1e6
    return _format_mean(row, "loss", ".3f" if is_ordinary else ".3g")


def _format_runs(row: Row) -> str:
    incomplete = [f"{row[kind]} {kind}" for kind in ("failed", "interrupted") if row[kind]]
    return ", ".join([str(row["runs"]), *incomplete])


def _format_rounds(row: Row) -> str:
    if row["rounds_std"]:
        return _format_mean(row, "rounds", ".1f")
    return f"{row['rounds_mean']:.0f}" if row["runs"] else "-"


def _format_rounds_to_target(row: Row) -> str:
    if row["runs"] and not row["reached_target"]:
        return "not reached"
    text = _format_mean(row, "rounds_to_target", ".1f")
    if row["reached_target"] < row["runs"]:
        text += f" ({row['reached_target']} of {row['runs']})"
    return text


def _format_epsilon(row: Row) -> str:
    if row["epsilon_mean"] is None:
        return "-"
    text = f"{row['epsilon_mean']:,.2f}"
    return f"{text} (no guarantee)" if row["dp_seeded"] else text
