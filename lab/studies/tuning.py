"""Choosing hyperparameters in a sweep, by the scores of trial runs on validation data.

A *trial* runs one combination of the values to try, with the experiment's first seed. It is an
ordinary run, so it resumes, and the best one also serves as the final run for that seed.
"""

from collections.abc import Sequence

from ...common.deciding_metric import deciding_metric
from ...common.metric_info import format_scores
from ...server.evaluation.scores import quality, score, usable_metric, validation_scores
from ...server.monitoring.view import RunView, TunedSetting
from .sweep_file import Cell, Values


def best_trial(trials: Sequence[RunView]) -> int | None:
    """Return the index of the tuning run with the best validation score in any round.

    The first wins a tie, and a run that has failed cannot be the best. The result is None if no
    other has such a score.
    """
    scores = [
        (index, validation_scores(row))
        for index, trial in enumerate(trials)
        if trial.outcome.is_complete
        for row in trial.rows
    ]
    if not scores:
        return None
    first = trials[scores[0][0]]
    deciding = deciding_metric(first.experiment, first.schema)
    metric = usable_metric([row for _, row in scores], deciding)
    ranked = [
        (value, -index) for index, row in scores if (value := quality(row, metric)) is not None
    ]
    return -max(ranked)[1] if ranked else None


def describe_trial(trial: RunView) -> str:
    """Return a tuning run's line of progress, with the score by which it is compared."""
    scores = validation_scores(trial.best_round)
    metric = usable_metric([scores], deciding_metric(trial.experiment, trial.schema))
    name = metric.name if metric else "accuracy" if "validation_accuracy" in scores else "loss"
    if (value := score(scores, name)) is None:
        return "No score on validation data by which to compare it."
    return f"Best validation {format_scores({name: value})}, in round {scores['round']}."


def describe_choice(cell: Cell, choice: Values) -> tuple[TunedSetting, ...]:
    """Return each tuned hyperparameter of an experiment with its chosen value, for the report."""
    return tuple(
        TunedSetting(name, value, tuple(cell.ranges[name])) for name, value in choice.items()
    )
