"""What a run is made of: what its settings name, unless a Python program gives its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from ..data.catalog import Dataset
from ..data.pairs import PairSource
from ..errors import InputError
from ..models import build_model
from ..settings import Experiment, TrainingSettings
from ..strategies import build_strategy
from ..strategies.fedavg import FedAvg
from .sgd import SGD
from .task import Task

Loss = Callable[[Tensor, Tensor], Tensor]
Metric = Callable[[Tensor, Tensor], SupportsFloat]
OptimizerBuilder = Callable[[Any], torch.optim.Optimizer]


@dataclass(frozen=True)
class OwnCode:
    """What a Python program has given. Each that is None comes from the settings."""

    build_model: Callable[[], nn.Module] | None = None
    loss: Loss | None = None
    optimizer: OptimizerBuilder | None = None
    metrics: Mapping[str, Metric] | None = None
    own_strategy: FedAvg | None = None
    train: PairSource | None = None
    test: PairSource | None = None

    def task(self, experiment: Experiment, dataset: Dataset | None, classes: Sequence[str]) -> Task:
        build = self.build_model
        if not build:
            if not dataset:
                raise InputError("With your own Dataset, give your own model too.")
            build = partial(build_model, experiment.model, dataset.shape, len(classes))
        return Task(
            build_model=build,
            loss=self.loss or nn.functional.cross_entropy,
            metrics=partial(_metrics, self.metrics or {}),
            build_optimizer=partial(_own_optimizer, self.optimizer) if self.optimizer else SGD,
            details=partial(_by_class, classes),
        )

    def strategy(self, experiment: Experiment) -> FedAvg:
        if self.optimizer and (name := experiment.strategy.strategy) in ("scaffold", "fednova"):
            raise InputError(f"{name}'s formulas hold only for SGD. Leave out the optimizer.")
        return self.own_strategy or build_strategy(experiment.strategy)


def _own_optimizer(
    build: OptimizerBuilder, parameters: Sequence[nn.Parameter], settings: TrainingSettings
) -> torch.optim.Optimizer:
    return build(parameters)


def _classifies(outputs: Tensor, targets: Tensor) -> bool:
    several_scores = outputs.ndim == 2 and outputs.shape[1] > 1
    return several_scores and targets.ndim == 1 and not targets.is_floating_point()


def _metrics(own: Mapping[str, Metric], outputs: Tensor, targets: Tensor) -> dict[str, float]:
    scores = {}
    if _classifies(outputs, targets):
        scores["accuracy"] = (outputs.argmax(1) == targets).double().mean().item()
    return scores | {name: float(metric(outputs, targets)) for name, metric in own.items()}


def _by_class(classes: Sequence[str], outputs: Tensor, targets: Tensor) -> dict[str, float]:
    if not (classes and _classifies(outputs, targets)):
        return {}
    answers, present = outputs.argmax(1), set(targets.tolist())
    scores = {
        f"accuracy_{name}": (answers[targets == label] == label).double().mean().item()
        for label, name in enumerate(classes)
        if label in present
    }
    return scores | {"classes_never_predicted": len(present - set(answers.tolist()))}
