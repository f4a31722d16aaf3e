"""Score a saved model on the run's test set, or on other labeled data."""

from dataclasses import dataclass

from ...common import seeds
from ...common.data.source import as_test_shard
from ...common.device import choose_device, move_model, seeded
from ...common.errors import FedloomError
from ...common.inference.predictions import InferenceRequest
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


def evaluate(saved: SavedModel, request: InferenceRequest) -> Evaluation:
    """Score a saved model on a test set, with the same metrics as the run that trained it."""
    task, model = saved.build(request.machine)
    test_set = task.test_set(request)
    shard = as_test_shard(test_set.source, saved.experiment)
    device = choose_device(request.machine)
    model = move_model(model, device)

    round_number = saved.round or 0
    undefined: dict[str, str] = {}
    # With the seed that the run used for this round, random test transforms give the same scores.
    with seeded(seeds.derive(saved.experiment.schedule.seed, "scoring", round_number), device):
        try:
            scores = task.score(model, shard, device, detailed=True, undefined=undefined)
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
    reasons = [f"No {name}: {reason}." for name, reason in undefined.items()]
    return Evaluation(
        num_samples=len(test_set.source),
        noun=test_set.noun,
        metrics=dict(sorted(scores.items(), key=lambda item: item[0] != "accuracy")),
        class_accuracy=class_accuracy,
        notes=[*test_set.notes, *reasons],
    )
