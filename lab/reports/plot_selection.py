"""Choose the plots of a report, with their file names and their captions."""

from collections.abc import Iterable, Sequence

from matplotlib.figure import Figure

from ...server.evaluation.scores import (
    MAX_EXTRA_METRICS,
    STANDARD_METRICS,
    extra_metrics,
    metric_of,
    source_of,
)
from ...server.monitoring.view import RunView
from . import client_plots, comparison_plots, run_plots, statistics_plots
from .attack import attackers
from .diagnostic_plots import plot_calibration, plot_importance
from .labels import group_by_label, group_by_problem
from .runs import RunGroups, completed
from .summary import ResultsSummary

Figures = dict[str, Figure | None]  # By the name of the PNG file, without its suffix.

REGRESSION_PLOTS = (
    *("forest", "survival", "calibration", "importance", "sites", "curves", "partition"),
)
MAX_PROBLEM_PLOTS = 12
# The names of all the plots that a report may write.
PLOT_NAMES = {
    *REGRESSION_PLOTS,
    *("holdout", "class-accuracy", "participation", "shards-by-round", "accuracy", "loss"),
    *("rounds-to-target", "layers", "drift", "epsilon", "distances", "rules", "clock", "personal"),
    *(f"figure-{number + 1}" for number in range(MAX_EXTRA_METRICS)),
    *(f"problem-{number + 1}" for number in range(MAX_PROBLEM_PLOTS)),
}
SEED_BARS = "With several seeds, a bar is their mean, and its line is ± one standard deviation."
# How to read the plots whose title and axes do not say it all.
CAPTIONS = {
    "calibration": "Each point is a group of rows with similar predictions. If the predictions "
    "can be taken at face value, the points lie on the diagonal.",
    "importance": "A long bar means that the model relies on the column, not that it causes the "
    "outcome. Columns with the same information share their importance.",
    "forest": "An effect may be chance if its interval includes the value at the vertical line. "
    "Read the numbers, because a clear effect of one unit can be too small to see. A hollow marker "
    "has no interval, so its uncertainty is unknown.",
    "drift": "Client drift is the distance between the updates that the clients upload. It is "
    "larger when their data differs, and smaller if a method clips or shrinks the updates.",
    "distances": "Each mark is one update. Its median distance from the other updates of its "
    "round is divided by that of a typical update.",
    "layers": "Each point is the mean or the variance of one layer's weights in the trained model. "
    "A variance far above that of the other runs can be a sign of unstable training.",
    "rules": "Each cell is the mean over the seeds. A brighter cell is better.",
    "personal": SEED_BARS,
    "rounds-to-target": SEED_BARS,
}


def run_figures(run: RunView) -> Figures:
    """Draw the plots of a single run."""
    if not run.rows:
        return {}
    groups = group_by_label([run])
    # A description has each site's classes, which the counts then lack.
    has_counts = not (run.is_centralized or run.experiment.table.describe)
    has_partition = has_counts and any(map(any, run.counts.values()))
    figures = {
        "sites": client_plots.plot_site_comparison(run),
        "calibration": plot_calibration(run),
        "importance": plot_importance(run),
        "forest": statistics_plots.plot_forest(run),
        "survival": statistics_plots.plot_survival(run),
        "curves": run_plots.plot_learning_curves(run),
        "holdout": run_plots.plot_holdout_score(run),
        **_numbered(run_plots.plot_metric(run, metric) for metric in extra_metrics(run.metrics)),
        "partition": client_plots.plot_partition(
            run.counts, run.site_names, attackers(run), run.events.client_names
        )
        if has_partition
        else None,
        "class-accuracy": run_plots.plot_class_accuracy(run),
        "drift": comparison_plots.plot_client_drift(groups),
        "epsilon": comparison_plots.plot_privacy_spent(groups),
        "participation": client_plots.plot_participant_counts(run),
        "clock": comparison_plots.plot_score_by_time(groups),
        "distances": client_plots.plot_update_distances(run),
        "shards-by-round": client_plots.plot_counted_shards(run),
    }
    if run.experiment.is_regression:  # It is scored once, and every site is in every round.
        return {name: figure for name, figure in figures.items() if name in REGRESSION_PLOTS}
    return _deciding_metric_first(figures, run.main_metric, extra_metrics(run.metrics))


def comparison_figures(runs: Sequence[RunView], summary: ResultsSummary) -> Figures:
    """Draw the plots that compare several runs."""
    all_groups = group_by_label(runs)
    groups = {label: completed(group) for label, group in all_groups.items() if completed(group)}
    if not groups:
        return {}
    figures: Figures = {}
    first, *others = summary.tables
    if not others:  # These plots rank the runs, which needs scores on the same data.
        figures["rules"] = comparison_plots.plot_aggregators_by_attack(all_groups)
        figures["personal"] = comparison_plots.plot_personal_accuracy(groups)
        if first.target:
            figures["rounds-to-target"] = comparison_plots.plot_rounds_to_target(
                groups, first.target
            )
    # For each further metric, whether it is a score and not only measured in training.
    is_score: dict[str, bool] = {}
    for column in (column for table in summary.tables for column in table.extra_columns):
        is_score[metric_of(column)] = (
            is_score.get(metric_of(column)) or source_of(column) != "train"
        )
    numbered = list(is_score)[:MAX_EXTRA_METRICS]
    plot_scores = comparison_plots.plot_mean_scores
    figures |= {
        "clock": comparison_plots.plot_score_by_time(groups),
        **{metric: plot_scores(groups, metric) for metric in STANDARD_METRICS},
        **_numbered(
            (plot_scores if is_score[name] else comparison_plots.plot_training_metric)(groups, name)
            for name in numbered
        ),
        "drift": comparison_plots.plot_client_drift(groups),
        "epsilon": comparison_plots.plot_privacy_spent(groups),
        "layers": comparison_plots.plot_layer_statistics(groups),
    }
    metric = first.ranking.name
    return _problem_figures(groups, metric) | _deciding_metric_first(figures, metric, numbered)


def _problem_figures(groups: RunGroups, metric: str) -> Figures:
    """Plot the methods' curves of one metric, with a figure for each experimental condition.

    A condition is, for example, how unevenly the data is split. With only one, nothing is plotted.
    """
    blocks = group_by_problem(groups)
    compared = [heading for heading, part in blocks.items() if heading and len(part) > 1]
    return {
        f"problem-{number}": comparison_plots.plot_mean_scores(groups, metric, heading)
        for number, heading in enumerate(compared[:MAX_PROBLEM_PLOTS], 1)
    }


def _deciding_metric_first(figures: Figures, metric: str, numbered: Sequence[str]) -> Figures:
    """Reorder a report's figures so that the plot of `metric`, which ranks the runs, comes first.

    `numbered` lists the metrics whose plots are named figure-1, figure-2 and so on. The order is
    unchanged if `metric` is not in that list, or is one of the STANDARD_METRICS.
    """
    if metric in STANDARD_METRICS or metric not in numbered:
        return figures
    name = f"figure-{numbered.index(metric) + 1}"
    return {name: figures[name]} | figures


def _numbered(figures: Iterable[Figure | None]) -> Figures:
    """Name the figures by number, because a user's metric name may not be a valid file name."""
    return {f"figure-{number}": figure for number, figure in enumerate(figures, 1)}
