"""Compute the results of runs, averaged over seeds, and the rows of summary.csv.

`summary_table.py` formats them for people, and `summary_notes.py` has the sentences beside them.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ...common.comparison import TRAINING_MODES
from ...common.deciding_metric import DecidingMetric
from ...common.job import Row
from ...server.evaluation.scores import (
    SCORE_SOURCES,
    STANDARD_METRICS,
    WORST_TENTH_PREFIX,
    last_scored_row,
)
from ...server.monitoring.view import RunView
from . import summary_notes
from .attack import describe_attack
from .labels import group_by_label, labels_by_condition
from .runs import (
    RunGroups,
    all_runs,
    bytes_to_target,
    completed,
    deciding_metrics,
    mean_and_std,
    shared_metric,
)
from .scoring_data import ScoringData, group_by_scoring_data, make_comparable, shared_column
from .significance import significant_leader
from .tuning_table import describe_tuning, tuning_table

# These results do not depend on the data that a run is scored on.
NOT_SCORES = ("rounds", "epsilon", "upload_bytes", "clock")


@dataclass(frozen=True)
class ScoreTable:
    """The results of the runs that were scored on the same data."""

    scored_on: str  # A phrase such as "the test set of digits".
    groups: RunGroups
    rows: list[Row]  # One for each group, under the column names of summary.csv.
    target: float | None  # The accuracy that the user asked to count the rounds to.
    extra_columns: list[str]  # The metrics besides accuracy and loss, such as "test_fid".
    # The deciding metric's column, such as "holdout_auc". It is empty for the accuracy by default.
    deciding_column: str
    ranking: DecidingMetric  # The metric by which the rows are ranked.
    ranking_key: str  # How the names of that metric's columns in `rows` begin.

    @property
    def runs(self) -> list[RunView]:
        """Return the table's runs, including those that did not finish."""
        return all_runs(self.groups)

    @property
    def source(self) -> str:
        """Return the kind of data that the runs were scored on, such as "test" or "holdout"."""
        return ScoringData.of(completed(self.runs) or self.runs).source

    @property
    def has_best_round(self) -> bool:
        """Return whether validation sets have chosen a round in any run."""
        return any(run.best_round for run in completed(self.runs))

    def rankings(self) -> dict[str, list[Row]]:
        """Return the rows that compete and have a score, best first, for each condition.

        A condition is, for example, the data split "alpha 0.1". Nothing is ranked if the runs pick
        their best round by different metrics.
        """
        if len(deciding_metrics(self.runs)) > 1:
            return {}
        column = f"{self.ranking_key}_mean"
        rows = [row for row in _competing_rows(self.rows, self.groups) if row[column] is not None]
        rows.sort(key=lambda row: row[column], reverse=self.ranking.higher_is_better)
        scored = {row["settings"] for row in rows}
        conditions = labels_by_condition({k: v for k, v in self.groups.items() if k in scored})
        return {
            condition: [row for row in rows if row["settings"] in labels]
            for condition, labels in conditions.items()
        }

    def best_means(self) -> set[str]:
        """Return the labels of the rows with the best mean in each condition that has several."""
        column = f"{self.ranking_key}_mean"
        contested = [rows for rows in self.rankings().values() if len(rows) > 1]
        return {r["settings"] for rows in contested for r in rows if r[column] == rows[0][column]}

    def has_significant_lead(self, ranked: Sequence[Row]) -> bool:
        """Return whether the first of the `ranked` rows passes the test for a score in bold."""
        column = shared_column(self.runs, self.ranking.name)
        groups = {row["settings"]: self.groups[row["settings"]] for row in ranked}
        leader = significant_leader(groups, lambda run: run.final_value(column), self.ranking.sign)
        return leader is not None


@dataclass(frozen=True)
class ResultsSummary:
    """The final scores of one or more runs, with the notes and warnings that go with them."""

    tables: list[ScoreTable]  # One for each data set that runs were scored on.
    attack: str  # Which runs simulate an attack. It is empty if none does.
    conclusion: list[str]  # For several runs: which did best, or why that cannot be said.
    notes: list[str]  # What a reader needs in order to interpret the tables.
    warnings: list[str]  # Why the scores may mean less than they seem to.
    never_counted: list[tuple[str, str]]  # Each site that contributed nothing, and the cause.
    tuning: list[list[str]]  # The chosen settings, header first.
    tuning_note: str  # How they were chosen.

    @property
    def rows(self) -> list[Row]:
        """Return the rows of summary.csv: one for each group of runs that differ in seed only.

        A column never mixes scores on a test set with scores on holdouts. If there are both, the
        latter are in columns such as `holdout_accuracy_mean`.
        """
        has_test_set = any(table.source == "test" for table in self.tables)
        rows = []
        for table in self.tables:
            for row in table.rows:
                if has_test_set and table.source == "holdout":
                    row = {_holdout_column(column): value for column, value in row.items()}
                rows.append(row | {"scored_on": table.scored_on})
        columns = dict.fromkeys(column for row in rows for column in row)
        return [columns | row for row in rows]


def summarize(runs: Sequence[RunView], target: float | None = None) -> ResultsSummary:
    """Average the results of runs over seeds, and rank them. Failed runs are only counted.

    Args:
        runs: The runs to summarize.
        target: The accuracy to count the rounds to. The default is the runs' `target_accuracy`.
    """
    runs = make_comparable(runs)
    groups = group_by_label(runs)
    target_source = "target"
    if not target:
        # No run stops before the lowest of their targets, so all can be compared at that one.
        targets = (run.experiment.schedule.target_accuracy for run in runs)
        target = min(filter(None, targets), default=None)
        target_source = "target_accuracy" if target else "nine tenths of the median result"
    tables = [
        _score_table(scored_on, part, target, target_source, compares_sites=_compares_sites(runs))
        for scored_on, part in group_by_scoring_data(groups).items()
    ]

    conclusion = summary_notes.why_not_ranked(runs, len(tables)) if len(runs) > 1 else []
    for table in tables if len(runs) > 1 else ():
        rankings = table.rankings()
        key = table.ranking_key
        conclusion += summary_notes.describe_rankings(
            rankings, key, table.ranking, table.scored_on, table.has_significant_lead
        )
        if len(groups) > 1 and all(row[f"{key}_mean"] is None for row in table.rows):
            conclusion += summary_notes.ask_for_direction(table.extra_columns)
        if len(tables) == len(rankings) == 1:
            best = table.best_means()
            for row in table.rows:
                row["winner"] = int(row["settings"] in best)

    most_extra_columns = max(len(table.extra_columns) for table in tables)
    return ResultsSummary(
        tables=tables,
        attack=describe_attack(runs),
        conclusion=conclusion,
        notes=summary_notes.notes(groups, most_extra_columns),
        warnings=summary_notes.warnings(runs),
        never_counted=summary_notes.never_counted(runs),
        tuning=tuning_table(groups),
        tuning_note=describe_tuning(groups),
    )


def _score_table(
    scored_on: str,
    groups: RunGroups,
    target: float | None,
    target_source: str,
    *,
    compares_sites: bool,
) -> ScoreTable:
    runs = all_runs(groups)
    extra_columns = _extra_columns(runs)
    # Programs that read summary.csv expect a target in any case. No page shows the fallback.
    threshold = target or _fallback_target(runs)
    metric = shared_metric(runs)
    deciding_column = shared_column(runs, metric.name) if metric else ""
    standard_columns = {name: shared_column(runs, name) for name in STANDARD_METRICS}
    rows = [
        _standard_cells(label, group, standard_columns, threshold)
        | {"winner": 0, "target_source": target_source}
        | _optional_cells(group, runs, extra_columns, threshold, compares_sites)
        | _deciding_cells(group, runs, metric, deciding_column)
        | _paper_cells(group, runs, target)
        for label, group in groups.items()
    ]
    key, ranking = _ranking_metric(rows, groups, metric)
    has_accuracy = any(math.isfinite(run.final_score("accuracy")) for run in runs)
    return ScoreTable(
        scored_on=scored_on,
        groups=groups,
        rows=rows,
        target=target if has_accuracy else None,
        extra_columns=extra_columns,
        deciding_column=deciding_column,
        ranking=ranking,
        ranking_key=key,
    )


def _holdout_column(column: str) -> str:
    """Return the name that a result on holdouts has in a summary.csv that also has test scores."""
    name, _, statistic = column.rpartition("_")
    names_its_data = name.startswith((*SCORE_SOURCES, "train"))
    if statistic not in ("mean", "std") or name in NOT_SCORES or names_its_data:
        return column
    return f"holdout_{column}"


def _compares_sites(runs: Sequence[RunView]) -> bool:
    return len(runs) > 1 and any(run.comparison_rows for run in runs)


def _extra_columns(runs: Sequence[RunView]) -> list[str]:
    """Return one metrics.csv column to summarize for each metric besides accuracy and loss.

    If no loss is scored on test or holdout data, train_loss is included.
    """
    preferred = dict.fromkeys(columns[0] for run in runs for columns in run.metrics.values())
    standard = {f"{source}_{name}" for source in SCORE_SOURCES for name in STANDARD_METRICS}
    extra = (column for column in preferred if column not in standard)
    return sorted(extra, key=lambda column: column.startswith("train_"))


def _fallback_target(runs: Sequence[RunView]) -> float:
    """Return a default target accuracy: 90% of the median final one, rounded down to a percent."""
    accuracies = [run.final_score("accuracy") for run in completed(runs)]
    median = statistics.median([*filter(math.isfinite, accuracies)] or [1])
    return math.floor(90 * median) / 100


def _statistics(name: str, values: Sequence[float]) -> Row:
    mean, std = mean_and_std(values)
    return {f"{name}_mean": mean, f"{name}_std": std}


def _standard_cells(
    label: str, group: Sequence[RunView], columns: dict[str, str], target: float
) -> Row:
    """Return the values that every row of summary.csv has, for one experiment over its seeds.

    `columns` names the columns of metrics.csv that hold the accuracy and the loss.
    """
    kinds = [run.outcome.kind for run in group]
    runs = completed(group)
    rounds_to_target = [n for run in runs if (n := run.rounds_to(target)) is not None]
    best = [run.chosen_value(columns["accuracy"]) for run in runs]
    # Programs may read the columns by position, so a new column goes last.
    return {
        "settings": label,
        "runs": len(runs),
        "failed": kinds.count("failed"),
        **_statistics("accuracy", [run.final_value(columns["accuracy"]) for run in runs]),
        **_statistics("best_accuracy", best),
        **_statistics("loss", [run.final_value(columns["loss"]) for run in runs]),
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
    peers: Sequence[RunView],
    extra_columns: Sequence[str],
    target: float,
    compares_sites: bool,
) -> Row:
    """Return one experiment's values for the summary.csv columns that only some runs need."""
    runs = completed(group)
    cells: Row = {}
    for column in extra_columns:
        cells |= _statistics(column, [run.final_value(column) for run in runs])
    if compares_sites:
        # A run whose sites have all withheld their verdicts has no count, rather than a count of 0.
        tables = [run.comparison_rows or () for run in group]
        tables = [table for table in tables if any(site["better"] for site in table)]
        for mode in TRAINING_MODES:
            counts = [sum(site["better"] == mode for site in table) for table in tables]
            cells |= _statistics(f"sites_better_{mode}", counts)
    if any(run.is_personal for run in peers):
        for metric in STANDARD_METRICS:
            cells |= _statistics(f"{metric}_alone", [run.score_alone(metric) for run in runs])
    if any(run.series("clock") for run in peers):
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
    peers: Sequence[RunView],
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
    if any(run.is_personal for run in peers):
        cells |= _statistics("metric_alone", [run.score_alone(metric.name) for run in runs])
    return cells


def _paper_cells(group: Sequence[RunView], peers: Sequence[RunView], target: float | None) -> Row:
    """Return one experiment's summary.csv values for the results that papers often add.

    They are the bytes uploaded until the accuracy reached `target`, and the scores of the worst
    tenth of the clients. Each is averaged over the runs in `group`, one for each seed.
    """
    runs = completed(group)
    cells: Row = {}
    if target:
        cells |= _statistics("bytes_to_target", [bytes_to_target(run, target) for run in runs])
    for column in worst_tenth_columns(peers):
        cells |= _statistics(column, [run.chosen_value(column) for run in runs])
    return cells


def worst_tenth_columns(runs: Sequence[RunView]) -> list[str]:
    """Return the runs' columns of metrics.csv that score the worst tenth of the clients."""
    columns = {column for run in completed(runs) for column in last_scored_row(run.rows)}
    return sorted(column for column in columns if column.startswith(WORST_TENTH_PREFIX))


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
    runs = all_runs(groups)
    # A table is ranked by MAE, because the standardized units of its loss depend on the schema.
    preferred = {"accuracy": "accuracy"} | {r.score_column("mae"): "mae" for r in runs if r.schema}
    for key, name in preferred.items():
        if any(row.get(f"{key}_mean") is not None for row in _competing_rows(rows, groups)):
            return key, DecidingMetric.parse(name)
    return "loss", DecidingMetric.parse("loss")
