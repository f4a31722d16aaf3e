"""The model, data and functions that a user supplies from Python or in a task file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data.item_stats import RENUMBER_ADVICE, numbering_conflict
from ..data.user_data import Collate, UserDataSource
from ..errors import InputError
from ..models.deep_copy import ModelCopier
from ..strategies.fedavg import FedAvg, LocalRound
from ..traits import PartTraits, Trait
from .loss import Loss
from .metrics import Metric, is_metric_name
from .optimizers import OptimizerBuilder

TrainingStep = Callable[[nn.Module, Any], Tensor | Mapping[str, Any] | None]
Fit = Callable[[nn.Module, Any, LocalRound], Mapping[str, Any] | None]
Evaluate = Callable[[nn.Module, Any], Mapping[str, Any]]
OnRound = Callable[[dict[str, Any]], object]

# Each function on the left would leave the one on the right unused.
REPLACES = {"fit": "optimizer", "evaluate": "metrics", "training_step": "loss"}

# The settings that apply only where fedloom itself makes batches of images, with the reasons.
IMAGE_BATCH_SETTINGS = {
    "augment": "It is for fedloom's own images. Transform them in your Dataset.",
    **dict.fromkeys(
        ("recipe", "flip", "shift", "even_batches", "adjust_logits"),
        "It is for fedloom's own images and loop. Leave it out.",
    ),
}

FIT = PartTraits(
    "fit",
    traits={Trait.CUSTOM_TRAINING_LOOP},
    forbids={
        Trait.CHANGES_TRAINING_STEP: (
            "fit takes the place of fedloom's own loop. Give training_step instead, or leave one "
            "out."
        )
    },
    ignores={
        **IMAGE_BATCH_SETTINGS,
        "precision": "It is for fedloom's own loop. Use torch.autocast in your fit.",
        "local_steps": "It is for fedloom's own loop. Count the steps in your fit.",
    },
)


@dataclass(frozen=True)
class UserCode:
    """The model, data and functions that replace fedloom's own. None keeps the default.

    Most attributes are the arguments of `fedloom.simulate` with the same name.

    Attributes:
        build_model: A function that returns a new model.
        read_data: A task file's `data` function, which reads the data at a path.
        train: The training data. On a client, it is that client's own data.
        test: The test data.
        summary: A sentence that lists what the task file defines, to show to the user.
    """

    build_model: Callable[[], nn.Module] | None = None
    loss: Loss | None = None
    optimizer: OptimizerBuilder | None = None
    metrics: Mapping[str, Metric] | None = None
    strategy: FedAvg | None = None
    collate: Collate | None = None
    training_step: TrainingStep | None = None
    fit: Fit | None = None
    evaluate: Evaluate | None = None
    on_round: OnRound | None = None
    read_data: Callable[[Any], Any] | None = None
    train: UserDataSource | None = None
    test: UserDataSource | None = None
    summary: str | None = None

    @classmethod
    def from_arguments(
        cls, model: object = None, strategy: object = None, **functions: Any
    ) -> "UserCode":
        """Check the user's arguments, which have the names that `fedloom.simulate` takes.

        A model, an optimizer or a strategy that is given as a string is a setting, and is ignored.
        """
        if not isinstance(strategy, FedAvg | str | None):
            raise InputError("strategy should be a name, or an instance of a subclass of FedAvg.")
        if not (callable(model) or isinstance(model, str | None)):
            raise InputError("model should be an nn.Module, or a function that builds one.")
        if isinstance(functions.get("optimizer"), str):
            functions["optimizer"] = None
        _check_functions(functions)
        build_model = ModelCopier(model) if isinstance(model, nn.Module) else model
        return cls(
            build_model=build_model if callable(build_model) else None,
            strategy=strategy if isinstance(strategy, FedAvg) else None,
            read_data=functions.pop("data", None),
            **functions,
        )

    def with_data(self, train: Any, test: Any, train_name: str = "train") -> "UserCode":
        """Return a copy of the user's code that also holds their training and test data.

        Error messages call the training data `train_name`.
        """

        def as_source(data: Any, name: str) -> UserDataSource | None:
            if data is None:
                return None
            # `fit` and `evaluate` are handed the user's original object, so it must be kept.
            return UserDataSource(data, name, self.collate, keep_streams=self.is_untimed)

        return replace(self, train=as_source(train, train_name), test=as_source(test, "test"))

    @property
    def is_given(self) -> bool:
        """Return whether the user has supplied any model, data or function."""
        return any(getattr(self, field.name) is not None for field in fields(self))

    @property
    def supplies_data(self) -> bool:
        """Return whether the training data comes from the user's code."""
        return bool(self.train or self.read_data)

    @property
    def is_untimed(self) -> bool:
        """Return whether the user's code may run for a long time without reporting any progress."""
        return bool(self.fit or self.evaluate)

    @property
    def sources(self) -> list[UserDataSource]:
        """Return the user's training data and test data, as far as this machine has them."""
        return [source for source in (self.train, self.test) if source]

    @property
    def numbering(self) -> dict[str, int]:
        """Return the mapping from class names to labels, merged from all the user's data sets."""
        sites = (site for source in self.sources for site in source.sites)
        return {name: label for site in sites for name, label in site.numbering.items()}

    @property
    def largest_target(self) -> float:
        """Return the largest absolute target in the data sets whose targets are not classes."""
        largest = 0.0
        for source in self.sources:
            if not source.classes:
                bounds = np.nan_to_num([source.stats.low, source.stats.high])
                largest = max(largest, float(np.abs(bounds).max()))
        return largest

    def check_numbering(self) -> None:
        """Raise InputError if two of the user's data sets give a class different labels."""
        numbering: dict[str, int] = {}
        for source in self.sources:
            for site in source.sites:
                if difference := numbering_conflict(numbering, site.numbering):
                    raise InputError(
                        f"{site.name} numbers its classes otherwise: {difference}. "
                        f"{RENUMBER_ADVICE}"
                    )
                numbering |= site.numbering

    def refuse_with_built_in_task(self) -> None:
        """Raise InputError for user code that a run on a table or a pretrained model cannot use."""
        if replace(self, on_round=None, strategy=None, optimizer=None, summary=None).is_given:
            raise InputError(
                "A run with target or pretrained reads its data itself, and builds its own model. "
                "Of your own code it takes only on_round, strategy and optimizer."
            )

    def parts(self) -> list[PartTraits]:
        """Declare which options the user's own `fit`, optimizer and loss exclude or ignore."""
        parts = []
        if self.fit:
            parts.append(FIT)
        if self.optimizer:
            parts.append(PartTraits("your optimizer", traits={Trait.NON_SGD_OPTIMIZER}))
        if self.loss or self.training_step:
            reason = "It is part of fedloom's own loss. Give --no-adjust-logits."
            parts.append(PartTraits("your loss", ignores={"adjust_logits": reason}))
        return parts


def _check_functions(functions: Mapping[str, Any]) -> None:
    """Raise InputError if one of the user's functions has the wrong type or would be unused."""
    given = {name: value for name, value in functions.items() if value is not None}
    if "optimizer" in given and not callable(given["optimizer"]):
        raise InputError(
            "optimizer should be a function, since each client builds its own in each round: "
            "lambda parameters: torch.optim.Adam(parameters, lr=1e-3)."
        )
    metrics = given.get("metrics", {})
    if not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
        raise InputError('metrics should be a dict of functions, as in {"auc": auc}.')
    for name in metrics:
        if not is_metric_name(name) or name == "loss":
            raise InputError(f"A metric cannot be called {name!r}. Use letters, digits and _.")
    for name, value in given.items():
        if name != "metrics" and not callable(value):
            raise InputError(f"{name} should be a function, and is a {type(value).__name__}.")
    for name, replaced in REPLACES.items():
        if name in given and given.get(replaced):
            raise InputError(f"{name} takes the place of {replaced}. Leave one out.")
