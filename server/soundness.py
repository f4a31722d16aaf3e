"""What the table of combinations cannot know, since it depends on the model or a user's code."""

import math

from ..common.errors import InputError
from ..common.settings import Experiment, Limits
from ..common.settings.aggregation import ROBUST
from ..common.strategies.fedavg import FedAvg
from ..common.tasks.problem import Problem
from ..common.text import count
from ..common.updates.checks import refuse_uncovered
from ..common.updates.layout import Layout
from .coordination.sampling import participation

BYTES = 16  # for each value of an update that is held: itself, and the copies that a rule makes


def refuse_unsound(
    experiment: Experiment, problem: Problem, layout: Layout, strategy: FedAvg, limits: Limits
) -> None:
    schedule, privacy = experiment.schedule, experiment.privacy
    has_test = problem.test is not None or experiment.files.test_data
    central, robust = privacy.dp == "central", experiment.aggregation.aggregator in ROBUST
    only_sums, name = central or privacy.secure_aggregation, type(strategy).__name__
    has_extras = any(True for _ in layout.only("extra"))
    table = [
        (
            schedule.patience and not (has_test or experiment.hears_scores),
            "patience needs scores, and this run has no test set and no holdout.",
        ),
        (
            layout.personal and not layout.parameter_count,
            "personal matches every parameter, which leaves nothing to train together.",
        ),
        (not layout.parameter_count, "The model has no parameter to train: all are frozen."),
        (
            problem.withheld and any(each.endswith("running_mean") for each in layout.frozen),
            "recalibration_samples would change a frozen BatchNorm. Leave it out.",
        ),
        (
            experiment.attack.attack == "label-flip" and not (problem.classes or problem.told),
            "label-flip needs labels that are classes. Choose another attack.",
        ),
        *(
            (
                central and strategy.overrides(hook),
                f"{name} overrides {hook}, which keeps state on clients. Such state would record "
                "who took part, and central dp must not. Use --dp local, or leave it out.",
            )
            for hook in ("finish", "personal")
        ),
        (
            strategy.overrides("personal")
            and not (schedule.compare_alone or experiment.mode.centralised),
            f"{name} trains personal models, which are always shown beside training alone. Add "
            "--compare-alone.",
        ),
        (
            strategy.overrides("aggregate") and only_sums,
            f"{name} overrides aggregate, and under central dp or secure_aggregation the server "
            "has only a sum. Leave one out.",
        ),
        (
            strategy.overrides("aggregate") and robust,
            f"{name} overrides aggregate, which takes the place of aggregator. Leave one out.",
        ),
        (
            strategy.overrides("select") and only_sums,
            f"{name} overrides select, and central dp and secure_aggregation each need their own "
            "draw of clients. Leave one out.",
        ),
        (
            strategy.overrides("select") and (schedule.buffer or schedule.select != "uniform"),
            f"{name} overrides select, and buffer and --select choose clients too. Leave one out.",
        ),
        (
            has_extras and (robust or schedule.buffer),
            f"{name} uploads extras, which need the mean of a whole round. Leave out aggregator "
            "and buffer.",
        ),
    ]
    if privacy.dp != "none":
        refuse_uncovered(layout)
    for applies, reason in table:
        if applies:
            raise InputError(reason)
    held = _most_held(experiment, strategy)
    if (needed := held * layout.size * BYTES / 1e9) > limits.update_memory:
        raise InputError(
            f"This run holds up to {count(held, 'update')} at a time on the server, which takes "
            f"{needed:,.3g} GB, and update_memory is {limits.update_memory:g}. Sample fewer with "
            "--clients-per-round, or raise --update-memory."
        )


def _most_held(experiment: Experiment, strategy: FedAvg) -> int:
    """A plain mean holds none: it adds each update to a sum, and forgets it."""
    schedule, clients = experiment.schedule, experiment.data.clients
    rounds = 1, *(after + 1 for after, _ in schedule.fraction_changes)
    sampled = math.floor(
        max(participation(number, experiment) for number in rounds) * clients + 1e-6
    )
    sampled = clients if strategy.overrides("select") else max(sampled, experiment.min_clients)
    has_sums = experiment.privacy.dp == "central" or experiment.privacy.secure_aggregation
    is_plain = experiment.aggregation.aggregator == "mean" and not strategy.overrides("aggregate")
    holds = not (has_sums or (is_plain and experiment.attack.attack == "none"))
    return sampled + schedule.buffer * holds if schedule.buffer else sampled * holds
