"""Score a saved model on the run's test set, or on other labeled data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...common import seeds
from ...common.data.holdout import group_numbers
from ...common.data.shard import Shard
from ...common.data.source import as_test_shard
from ...common.device import choose_device, move_model, seeded
from ...common.errors import FedloomError
from ...common.inference.predictions import InferenceRequest
from ...common.intervals import jackknife_scores, metric_interval
from ...common.messages import ScoreInterval
from ...common.tables.source import TableSource
from ...common.threshold import describe_threshold, single_answer_notes
from ...server.evaluation.evaluator import refuse_nan, scoring_error
from .load import SavedModel


@dataclass(frozen=True)
class Evaluation:
    """The scores of a saved model on one test set."""

    num_samples: int
    noun: str  # what one sample is called in messages, such as "row" or "image"
    metrics: dict[str, float]  # with accuracy first, if there is one
    class_accuracy: dict[str, float]  # the share of each class's samples that the model got right
    notes: list[str]  # warnings about the test set, and the reason for each undefined metric
    intervals: dict[str, ScoreInterval]  # 95% confidence intervals, for a table's columns
    group: str = ""  # the column whose groups the intervals count, if they do not count rows
    num_groups: int = 0
    decision_rule: str = ""  # a sentence on the threshold for two classes, if the model has one


def evaluate(saved: SavedModel, request: InferenceRequest) -> Evaluation:
    """Score a saved model on a test set, with the same metrics as the run that trained it."""
    task, model = saved.build(request.machine)
    test_set = task.test_set(request)
    shard = as_test_shard(test_set.source, saved.experiment)
    device = choose_device(request.machine)
    model = move_model(model, device)

    rule = describe_threshold(saved.threshold, task.classes) if saved.threshold else ""
    score = partial(task.score, model, device=device, threshold=saved.threshold)
    round_number = saved.round or 0
    undefined: dict[str, str] = {}
    # With the seed that the run used for this round, random test transforms give the same scores.
    with seeded(seeds.derive(saved.experiment.schedule.seed, "scoring", round_number), device):
        try:
            scores = score(shard, detailed=True, undefined=undefined)
        except FedloomError:
            raise
        except Exception as error:
            raise scoring_error(error, round_number, task) from error
    refuse_nan(shard, scores)

    class_accuracy = {
        name: scores.pop(f"accuracy_{name}")
        for name in task.classes
        if f"accuracy_{name}" in scores
    }
    scores.pop("classes_never_predicted", None)
    warnings = []
    if not saved.threshold and len(task.classes) == 2:
        other = dict(zip(task.classes, reversed(task.classes), strict=True))
        answers = {
            {1.0: name, 0.0: other[name]}.get(share) for name, share in class_accuracy.items()
        }
        warnings = single_answer_notes(answers, task.classes, len(shard))
    keys = test_set.source.record_keys if isinstance(test_set.source, TableSource) else None
    reasons = [f"No {name}: {reason}." for name, reason in undefined.items()]
    return Evaluation(
        num_samples=len(test_set.source),
        noun=test_set.noun,
        metrics=dict(sorted(scores.items(), key=lambda item: item[0] != "accuracy")),
        class_accuracy=class_accuracy,
        notes=[*test_set.notes, *reasons, *warnings],
        intervals=_intervals(score, shard, saved.experiment.schedule.seed),
        group=test_set.group,
        num_groups=0 if keys is None else len(set(keys.tolist())),
        decision_rule=rule,
    )


def _intervals(
    score: Callable[[Shard], dict[str, float]], test: Shard, seed: int
) -> dict[str, ScoreInterval]:
    """Compute a confidence interval for each test metric for which that is possible.

    The method is the jackknife: score the model several times, each time without one part of the
    test set, and measure how much the score varies. That takes ten more passes over the data, so it
    is done only for models of tabular data.
    """
    source = test.table
    if not isinstance(source, TableSource) or source.schema.is_text:
        return {}
    rng = seeds.generator(seed, "intervals")
    shuffled = test.subset(rng.permutation(len(test)))
    if source.record_keys is not None:
        shuffled.groups = group_numbers(source, shuffled.rows)
    rows_by_class = source.class_counts(test.rows)
    intervals = {
        name: metric_interval(name, values, shuffled.num_records, rows_by_class)
        for name, values in jackknife_scores(score, shuffled).items()
    }
    return {name: each for name, each in intervals.items() if math.isfinite(each.high - each.low)}
