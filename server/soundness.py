"""Deprecated entry point. Use `startup_checks.py`."""

from ..common.settings import Experiment, ServerLimits
from ..common.strategies.fedavg import FedAvg
from ..common.tasks.problem import Problem
from ..common.traits import Part, Trait
from ..common.updates.layout import Layout
from .startup_checks import check_before_training

FIT = Part(
    "fit",
    traits={Trait.CUSTOM_TRAINING_LOOP},
    forbids={
        Trait.CHANGES_TRAINING_STEP: (
            "fit takes the place of fedloom's own loop. Give training_step instead, or leave one "
            "out."
        )
    },
)


def refuse_unsound(
    experiment: Experiment, problem: Problem, layout: Layout, strategy: FedAvg, limits: ServerLimits
) -> None:
    check_before_training(
        experiment,
        strategy,
        layout,
        limits,
        task_parts=[FIT] if problem.task.fit else [],
        has_test_set=problem.test is not None,
        may_have_classes=bool(problem.classes or problem.told),
    )
