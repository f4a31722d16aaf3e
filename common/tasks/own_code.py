"""What a run is made of: what its settings name, unless the user's own code gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..data.catalog import Dataset
from ..data.items import Collate, ItemSource
from ..data.shard import Batch
from ..device import CPU, seeded
from ..errors import InputError
from ..models import build_model
from ..models.copies import Copier
from ..models.tabular import table_model
from ..pretrained.base import Base
from ..pretrained.finding import find_base
from ..settings import Experiment, TrainingSettings
from ..strategies import build_strategy
from ..strategies.fedavg import FedAvg
from ..tables.schema import Schema
from .figures import is_name
from .objective import Loss
from .scoring import Metric
from .sgd import optimizer_for
from .table_scores import TableScores
from .task import Evaluate, Fit, Task, TrainingStep
from .tuning import tuning_task

OptimizerBuilder = Callable[[Any], torch.optim.Optimizer]
OnRound = Callable[[dict[str, Any]], object]

# The first of each pair would leave the second unused.
TAKES_THE_PLACE_OF = (("fit", "optimizer"), ("evaluate", "metrics"), ("training_step", "loss"))


@dataclass(frozen=True)
class OwnCode:
    """What a Python program or a task's file has given. Each that is None has a default."""

    build_model: Callable[[], nn.Module] | None = None
    loss: Loss | None = None
    optimizer: OptimizerBuilder | None = None
    metrics: Mapping[str, Metric] | None = None
    own_strategy: FedAvg | None = None
    collate: Collate | None = None
    training_step: TrainingStep | None = None
    fit: Fit | None = None
    evaluate: Evaluate | None = None
    on_round: OnRound | None = None
    data: Callable[[Any], Any] | None = None  # of a task's file, from a path to what is there
    train: ItemSource | None = None
    test: ItemSource | None = None
    base: Base | None = None  # the pretrained model, where it is not to be found by its name

    @classmethod
    def of(cls, model: object = None, strategy: object = None, **functions: Any) -> "OwnCode":
        """By the user's own names. A model, an optimiser or a strategy may also be a setting."""
        if not isinstance(strategy, FedAvg | str | None):
            raise InputError("strategy should be a name, or an instance of a subclass of FedAvg.")
        if not (callable(model) or isinstance(model, str | None)):
            raise InputError("model should be an nn.Module, or a function that builds one.")
        if isinstance(functions.get("optimizer"), str):
            functions["optimizer"] = None
        _check(functions)
        build = Copier(model) if isinstance(model, nn.Module) else model
        own = strategy if isinstance(strategy, FedAvg) else None
        return cls(build if callable(build) else None, own_strategy=own, **functions)

    @property
    def is_given(self) -> bool:
        return any(
            getattr(self, field.name) is not None for field in fields(self) if field.name != "base"
        )

    @property
    def is_untimed(self) -> bool:
        """Whether it may work for long with no sign of progress."""
        return bool(self.fit or self.evaluate)

    def with_data(self, train: Any, test: Any, name: str = "train") -> "OwnCode":
        """`name` is what the user calls `train`."""

        def source(data: Any, name: str) -> ItemSource | None:
            keep = self.is_untimed
            return None if data is None else ItemSource(data, name, self.collate, keep=keep)

        return replace(self, train=source(train, name), test=source(test, "test"))

    def task(
        self, experiment: Experiment, dataset: Dataset | Schema | None, classes: Sequence[str]
    ) -> Task:
        build = self.build_model
        optimizer = partial(own_optimizer, self.optimizer) if self.optimizer else optimizer_for
        if name := experiment.model.pretrained:
            task = tuning_task(experiment, self.base or find_base(name), dataset, classes)
            return replace(task, build_optimizer=optimizer) if self.optimizer else task
        if isinstance(dataset, Schema):
            build = partial(table_model, str(experiment.model.model), dataset)
            loss, scores = None if classes else nn.MSELoss(), TableScores(dataset)
            return Task(build, loss, scores.metrics, optimizer, classes, pooling=scores)
        if not build:
            if not dataset:
                raise InputError("With your own Dataset, give your own model too.")
            build = partial(build_model, experiment.model, dataset.shape, len(classes))
        if self.collate and dataset and not self.test:
            raise InputError("collate is for your own data, and these are fedloom's images.")
        has_example = dataset or self.train or self.test
        return Task(
            build_model=build,
            loss=self.loss,
            metrics=self.metrics or {},
            build_optimizer=optimizer,
            classes=classes,
            training_step=self.training_step,
            fit=self.fit,
            evaluate=self.evaluate,
            example=partial(self._example, experiment, dataset) if has_example else None,
            is_own=self.is_given,
        )

    def strategy(self, experiment: Experiment) -> FedAvg:
        name = experiment.strategy.strategy
        strategy = self.own_strategy or build_strategy(experiment.strategy)
        if self.optimizer and name in ("scaffold", "fednova"):
            raise InputError(f"{name}'s formulas hold only for SGD. Leave out the optimizer.")
        in_loop = any(map(strategy.overrides, ("correction", "penalty", "personal")))
        if self.fit and (name == "fednova" or in_loop):
            raise InputError(
                f"{type(strategy).__name__ if self.own_strategy else name} works on each step of "
                "fedloom's own loop, and fit takes that loop's place. Give training_step instead, "
                "or choose fedavg, fedavgm, fedadam or fedyogi."
            )
        if self.fit and experiment.attack.attack == "label-flip":
            raise InputError(
                "label-flip changes the batches of fedloom's loop, and fit has its own."
            )
        return strategy

    def _example(self, experiment: Experiment, dataset: Dataset | None) -> Batch:
        if dataset:
            height, width, channels = dataset.shape
            return Batch((torch.zeros(2, channels, height, width), torch.arange(2)), 2)
        source = self.train or self.test
        assert source
        with seeded(0):  # Its draws must not reach the weights, which are the same at every site.
            return source.shard(np.arange(source.starts[1]), experiment).batch_with(0, CPU)


def _check(functions: Mapping[str, Any]) -> None:
    given = {name: value for name, value in functions.items() if value is not None}
    if not callable(given.get("optimizer", dict)):
        raise InputError(
            "optimizer should be a function, since each client builds its own in each round: "
            "lambda parameters: torch.optim.Adam(parameters, lr=1e-3)."
        )
    metrics = given.get("metrics", {})
    if not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise InputError('metrics should be a dict of functions, as in {"auc": auc}.')
    for name in metrics:
        if not is_name(name) or name == "loss":
            raise InputError(f"A metric cannot be called {name!r}. Use letters, digits and _.")
    for name, value in given.items():
        if name != "metrics" and not callable(value):
            raise InputError(f"{name} should be a function, and is a {type(value).__name__}.")
    for wider, narrower in TAKES_THE_PLACE_OF:
        if wider in given and given.get(narrower):
            raise InputError(f"{wider} takes the place of {narrower}. Leave one out.")


def own_optimizer(
    build: OptimizerBuilder, parameters: Sequence[nn.Parameter], settings: TrainingSettings
) -> torch.optim.Optimizer:
    optimizer = build(parameters)
    if not hasattr(optimizer, "param_groups") or isinstance(optimizer, torch.optim.LBFGS):
        raise InputError(
            f"optimizer returns a {type(optimizer).__name__}, and fedloom's loop takes one "
            "optimiser that needs no closure. For LBFGS, a scheduler or two optimisers, give fit."
        )
    return optimizer
