"""The sentences that go with a table of results: its conclusion, its notes and its warnings."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ...common.deciding_metric import DecidingMetric
from ...common.job import Row
from ...common.metric_info import metric_info
from ...common.tables.cell_syntax import normalize_key
from ...common.text import format_list, pluralize
from ...server.evaluation.scores import (
    MAX_EXTRA_METRICS,
    column_title,
    coverage_note,
    last_scored_row,
)
from ...server.monitoring.view import RunView
from .attack import mark_attacker
from .labels import run_labels
from .participants import describe_vacancies
from .runs import RunGroups, all_runs, completed, deciding_metrics

MAX_WARNINGS = 20
MAX_CONDITIONS = 12
SEEDED_NOISE_WARNING = "The noise is seeded, so its epsilon guarantees nothing."
SEEDS_NOTE = "A value with ± is the mean and the standard deviation over the seeds."
WITHHELD_NOTE = (
    "Under differential privacy or secure aggregation, only a site itself sees how it does alone."
)
PERSONAL_MODELS_NOTE = (
    "Scores on the holdouts use each client's personalized model if it has one. A score alone is "
    "what the same clients reach when each trains only on its own data."
)
BEST_ROUND_NOTE = (
    "The best round is the one that scored best on the validation sets. In a run without "
    "validation sets, it is the last round."
)
ALPHA_NOTE = (
    "Alpha sets how evenly the classes are spread over the clients: the smaller it is, the more "
    "each client's data consists of only a few classes."
)
SITE_COUNTS_NOTE = (
    "A site counts as better together or alone even if the difference may be chance. Each run's "
    "sites.csv has the confidence intervals."
)


def why_not_ranked(runs: Sequence[RunView], tables: int) -> list[str]:
    """Return a sentence that says why the runs cannot all be ranked, or none if they can.

    `tables` is the number of different data sets that the runs were scored on.
    """
    if not completed(runs):
        return ["There is no result, because no run has finished."]
    if len({normalize_key(run.experiment.table.target or "") for run in completed(runs)}) > 1:
        return ["The runs cannot all be ranked: they predict different columns."]
    if tables > 1:
        return ["The runs cannot all be ranked: they were scored on different data."]
    if len(deciding_metrics(runs)) > 1:
        return ["The runs cannot all be ranked: they are judged by different metrics."]
    return []


def ask_for_direction(extra_columns: Sequence[str]) -> list[str]:
    """Return a sentence that asks which of a user's own scores should rank the runs, if any can."""
    scores = [column_title(column) for column in extra_columns if not column.startswith("train_")]
    if not scores:
        return []
    return [
        f"The runs are not ranked: only you know which way is better for {format_list(scores, 3)}. "
        "Name one with --metric NAME:max or NAME:min."
    ]


def describe_rankings(
    rankings: Mapping[str, Sequence[Row]],
    key: str,
    metric: DecidingMetric,
    scored_on: str,
    is_significant: Callable[[Sequence[Row]], bool],
) -> list[str]:
    """Return sentences that name the best run in each condition, such as a data split.

    `rankings` has each condition's rows, best first. Their scores are in the columns `key`_mean and
    `key`_std. `is_significant` tests the lead of the first of one condition's rows.
    """
    if len(rankings) <= 1:
        return [
            _describe_ranking(rows, key, metric, scored_on, is_significant(rows))
            for rows in rankings.values()
        ]
    conditions = "; ".join(name or "the defaults" for name in list(rankings)[:MAX_CONDITIONS])
    if len(rankings) <= MAX_CONDITIONS and all(len(rows) == 1 for rows in rankings.values()):
        opening = (
            f"{_describe_results([row for [row] in rankings.values()], key, metric)} These scores "
            f"are on {scored_on}. The runs faced {len(rankings)} different conditions "
            f"({conditions}), so none is called the winner: one condition may be easier."
        )
    else:
        opening = (
            f"The runs faced {len(rankings):,} different conditions "
            f"({conditions}{'; ...' if len(rankings) > MAX_CONDITIONS else ''}). They are ranked "
            "only within each, because one condition may be easier than another."
        )
    if any("alpha" in condition.split() for condition in rankings):
        opening += f" {ALPHA_NOTE}"
    sentences = [opening]
    sentences += [
        _describe_ranking(
            rows, key, metric, f"{scored_on} with {name or 'the defaults'}", is_significant(rows)
        )
        for name, rows in rankings.items()
        if len(rows) > 1
    ][:MAX_CONDITIONS]
    return sentences


def _describe_results(rows: Sequence[Row], key: str, metric: DecidingMetric) -> str:
    """Return a sentence with the final score of each of two or more rows, without ranking them."""
    info = metric_info(metric.name)
    first, *others = [(row["settings"], info.format(row[f"{key}_mean"])) for row in rows]
    phrases = [f"With {first[0]} the final {info.label} is {first[1]}"]
    phrases += [f"with {settings} it is {score}" for settings, score in others]
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}."


def _describe_ranking(
    ranked: Sequence[Row], key: str, metric: DecidingMetric, scored_on: str, is_significant: bool
) -> str:
    """Name the best of the `ranked` rows, and say how firm its lead is."""
    info = metric_info(metric.name)
    names = [f'"{row["settings"]}"' for row in ranked]
    means = [row[f"{key}_mean"] for row in ranked]
    best = info.format(means[0])
    if len(ranked) == 1:
        return f"On {scored_on}, {names[0]} has a final {info.label} of {best}."
    extreme = f"{'highest' if metric.higher_is_better else 'lowest'} final {info.label}"
    if (tied := means.count(means[0])) > 1:
        return f"On {scored_on}, {format_list(names[:tied], 5)} tie for the {extreme}, {best}."
    text = (
        f"On {scored_on}, {names[0]} has the {extreme}, {best}. "
        f"Next is {names[1]} with {info.format(means[1])}."
    )
    deviations = [row[f"{key}_std"] for row in ranked[:2]]
    if None in deviations:
        text += " With a single seed, this lead may be chance."
    elif is_significant:
        text += " The lead is significant in a paired t-test over the seeds."
    else:
        text += " The lead is not significant in a paired t-test, so it may be chance."
    return text


def _describe_simulation(simulated: int, runs: Sequence[RunView]) -> str:
    subject = "This run was" if len(runs) == 1 else f"{simulated:,} of {len(runs):,} runs came from"
    settings = (run.experiment.privacy for run in runs if run.is_simulated)
    # The report of a single run always has a privacy statement.
    if len(runs) > 1 and not any(each.dp != "none" or each.secure_aggregation for each in settings):
        return f"{subject} a simulation."
    return (
        f"{subject} a simulation. One program held all the data, so what the report says about "
        "privacy applies only to a run with real sites."
    )


def _describe_missing_clients(runs: Sequence[RunView]) -> list[str]:
    """Return a sentence for each run in which some shards had no client for a time."""
    return [
        f"In {f'the run [{label}]' if len(runs) > 1 else 'this run'}, {vacancies}. "
        "Such a shard is not trained on, which can change the result."
        for label, run in zip(run_labels(runs, with_seed=True), runs, strict=True)
        if (vacancies := describe_vacancies(run))
    ][:MAX_WARNINGS]


def notes(groups: RunGroups, extra_metrics: int) -> list[str]:
    """Return what a reader needs in order to interpret the results of these runs.

    `extra_metrics` is the number of metrics besides accuracy and loss that the runs have.
    """
    runs = all_runs(groups)
    notes = []
    if any(len(completed(group)) > 1 for group in groups.values()):
        notes.append(SEEDS_NOTE)
    if simulated := sum(run.is_simulated for run in runs):
        notes.append(_describe_simulation(simulated, runs))
    if batched := sum(run.is_batched for run in runs):
        subject = "It" if len(runs) == 1 else f"{batched:,} of them"
        notes.append(
            f"{subject} used the batched engine, whose rounding errors differ from real clients'."
        )
    if len(runs) == 1 and (best_round := runs[0].describe_best_round()):
        notes.append(best_round)
    elif any(run.best_round for run in runs):
        notes.append(BEST_ROUND_NOTE)
    if len(runs) == 1 and (threshold := runs[0].describe_threshold()):
        notes.append(threshold)
    notes += _describe_missing_clients(runs)
    last_rows = (last_scored_row(run.rows) for run in runs)
    partial = (
        column_title(c) + note for row in last_rows for c in row if (note := coverage_note(row, c))
    )
    if scores := list(dict.fromkeys(partial)):
        notes.append(f"Some scores leave out sites: {format_list(scores)}.")
    if any(run.is_personal for run in runs):
        notes.append(PERSONAL_MODELS_NOTE)
    if len(runs) > 1 and any(run.comparison_rows for run in runs):
        notes.append(SITE_COUNTS_NOTE)
    comparing = [run.experiment for run in runs if run.experiment.schedule.compare_alone]
    if len(runs) > 1 and not all(experiment.receives_scores for experiment in comparing):
        notes.append(WITHHELD_NOTE)
    incomplete = len(runs) - len(completed(runs))
    if incomplete and len(runs) > 1:
        notes.append(f"The table leaves out {pluralize(incomplete, 'run')} that did not finish.")
    elif incomplete and (last_scores := runs[0].describe_last_scores()):
        notes.append(last_scores)
    if (omitted := extra_metrics - MAX_EXTRA_METRICS) > 0:
        notes.append(f"Each run's metrics.csv has {pluralize(omitted, 'more metric')}.")
    return notes


def warnings(runs: Sequence[RunView]) -> list[str]:
    """Return the reasons why the runs' scores may mean less than they seem to."""
    occurrences = Counter(text for run in runs for text in run.score_warnings)
    warnings = [
        text if number >= len(runs) else f"{text} ({number} of {len(runs)} runs)"
        for text, number in occurrences.items()
    ][:MAX_WARNINGS]
    if any(run.experiment.privacy.dp_seeded for run in runs):
        warnings.append(SEEDED_NOISE_WARNING)
    return warnings


def never_counted(runs: Sequence[RunView]) -> list[tuple[str, str]]:
    """List the sites that contributed no update to the model, as pairs of a site and the cause.

    If a site was left out for that cause in only some of the runs, the text of the cause names
    those runs.
    """
    affected: dict[tuple[str, str], list[str]] = {}
    for label, run in zip(run_labels(runs, with_seed=True), runs, strict=True):
        for site, cause in run.never_counted.items():
            affected.setdefault((mark_attacker(run, site), cause), []).append(f"[{label}]")
    return [
        (site, cause if len(labels) == len(runs) else f"{cause}, in {format_list(labels, 3)}")
        for (site, cause), labels in affected.items()
    ]
