"""The server's checks before the first round, for what depends on the model and the loaded data."""

import math
from collections.abc import Iterable

from ..common.combination_checks import check_parts, model_parts
from ..common.errors import InputError
from ..common.privacy.mechanisms import privacy_of
from ..common.settings import Experiment, UpdateLimits
from ..common.strategies.fedavg import FedAvg
from ..common.text import pluralize
from ..common.traits import PartTraits, Trait
from ..common.updates.layout import UpdateLayout
from .coordination.sampling import participation

BYTES_PER_VALUE = 16  # Each value of a held update, and the copies that an aggregator makes.

WITHOUT_SCORES = PartTraits(
    "a run that has no test set and no holdout",
    forbids={Trait.NEEDS_SCORES: "nothing scores the model. Add --test-data or --holdout."},
)
WITHOUT_CLASSES = PartTraits(
    "this data", forbids={Trait.NEEDS_CLASS_LABELS: "it has no classes. Choose another attack."}
)


def check_before_training(
    experiment: Experiment,
    strategy: FedAvg,
    layout: UpdateLayout,
    limits: UpdateLimits,
    *,
    task_parts: Iterable[PartTraits] = (),
    has_test_set: bool,
    may_have_classes: bool,
) -> None:
    """Raise an InputError if the run cannot work with this model, this data or this much memory.

    Args:
        experiment: The run's settings.
        strategy: The run's strategy.
        layout: The layout of the model's tensors, with the strategy's extras.
        limits: The server's limit on the memory for updates.
        task_parts: What the task declares about the user's code.
        has_test_set: Whether the server has loaded a test set.
        may_have_classes: Whether the labels are classes, or are private and so may be.
    """
    parts = [*task_parts, *model_parts(layout)]
    clients_send_scores = experiment.receives_scores or experiment.data.validation
    if not (has_test_set or experiment.files.test_data or clients_send_scores):
        parts.append(WITHOUT_SCORES)
    if not may_have_classes:
        parts.append(WITHOUT_CLASSES)
    check_parts(experiment, strategy, parts)
    _check_model(experiment, layout)
    _check_memory(experiment, strategy, layout, limits)


def _check_model(experiment: Experiment, layout: UpdateLayout) -> None:
    """Refuse a model with nothing to train, or whose frozen BatchNorm statistics would change."""
    if not layout.parameter_count:
        if layout.personal:
            raise InputError(
                "personal matches every parameter, which leaves nothing to train together."
            )
        raise InputError("The model has no parameter to train: all are frozen.")
    has_frozen_batch_norm = any(name.endswith("running_mean") for name in layout.frozen)
    if experiment.data.recalibration_samples and has_frozen_batch_norm:
        raise InputError("recalibration_samples would change a frozen BatchNorm. Leave it out.")


def _check_memory(
    experiment: Experiment, strategy: FedAvg, layout: UpdateLayout, limits: UpdateLimits
) -> None:
    """Refuse a run whose updates would take more of the server's memory than `update_memory`."""
    held = _max_held_updates(experiment, strategy)
    gigabytes = held * layout.size * BYTES_PER_VALUE / 1e9
    if gigabytes > limits.update_memory:
        raise InputError(
            f"This run holds up to {pluralize(held, 'update')} at a time on the server, which "
            f"takes {gigabytes:,.3g} GB, and update_memory is {limits.update_memory:g}. Sample "
            "fewer with --clients-per-round, or raise --update-memory."
        )


def _max_held_updates(experiment: Experiment, strategy: FedAvg) -> int:
    """Return the largest number of whole updates that the server holds at the same time."""
    schedule = experiment.schedule
    clients = experiment.data.clients
    if strategy.overrides("select"):
        sampled = clients
    else:
        first_rounds = [1, *(after + 1 for after, _ in schedule.fraction_changes)]
        max_share = max(participation(number, experiment) for number in first_rounds)
        sampled = max(math.floor(max_share * clients + 1e-6), experiment.min_clients)

    # A plain mean holds no update: it adds each one to a sum, and forgets it. In a study of an
    # attack, the mean holds them in order to measure their distances.
    has_only_sums = Trait.NEEDS_SINGLE_UPDATES in privacy_of(experiment).forbids
    aggregator_holds_updates = not has_only_sums and (
        experiment.aggregation.aggregator != "mean"
        or strategy.overrides("aggregate")
        or experiment.attack.attack != "none"
    )
    if schedule.buffer:  # Each client at work may have an update waiting for a later round.
        return sampled + (schedule.buffer if aggregator_holds_updates else 0)
    return sampled if aggregator_holds_updates else 0
