"""The experiment: the groups of settings that decide the result."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, get_type_hints

from .aggregation import ROBUST, AggregationSettings, fewest_updates
from .attack import AttackSettings
from .compression import CompressionSettings
from .data import DATASET_NAMES, PRIVATE, DataSettings, Files
from .group import OWN, Group
from .model import HUB_NAME, MODEL_NAMES, PRETRAINED, ModelSettings, default_norm, is_provided
from .privacy import FEWEST_MASKED, PrivacySettings
from .recipes import of_recipe
from .schedule import Mode, Schedule
from .strategy import MU, StrategySettings, is_own_class
from .table import TableSettings
from .training import TrainingSettings

# What a server may tell its clients. A path or a function is never sent, and never taken.
SAYABLE: dict[str, Callable[[str], bool]] = {
    "dataset": lambda name: name in (*DATASET_NAMES, PRIVATE, OWN),
    "model": lambda name: name in (OWN, PRETRAINED) or is_provided(name),
    "pretrained": lambda name: bool(HUB_NAME.fullmatch(name)),
    "strategy": lambda name: not is_own_class(name),
}

# A few hundred rows give few steps, which must be long. Clipping keeps them safe on any columns.
TABLE_DEFAULTS = {"model": "linear", "batch_size": 16, "lr": 0.05, "grad_clip": 1.0}
# Clipped gradients are short, and large batches bear the noise better.
RECORD_DEFAULTS = {"batch_size": 256, "lr": 2.0, "momentum": 0.0}
TUNING_DEFAULTS: dict[str, dict[str, Any]] = {
    "head": {"lr": 3e-3, "batch_size": 32, "local_epochs": 5, "fraction": 1.0},  # Passes are cheap.
    "lora": {"lr": 1e-3, "batch_size": 16},
    "all": {"lr": 1e-4, "batch_size": 16},
}


def _of_tuning(given: Mapping[str, Any]) -> dict[str, Any]:
    tune = given.get("tune") or "head"
    defaults = {"model": PRETRAINED, "tune": tune, "optimizer": "adamw"} | TUNING_DEFAULTS[tune]
    if not (given.get("target") or given.get("schema")):
        defaults["normalize"] = False  # The model normalises images itself.
        if tune == "head":  # Adam takes full steps against the classes that a site lacks.
            defaults["optimizer"] = "sgd"
    if given.get("optimizer", defaults["optimizer"]) == "sgd":
        defaults["lr"] = 0.003 if tune == "all" else 0.01
    return defaults


def _of_training(given: Mapping[str, Any]) -> Mapping[str, Any]:
    if given.get("pretrained"):
        return _of_tuning(given)
    if given.get("target") or given.get("schema"):
        return TABLE_DEFAULTS
    is_built_in = given.get("model", "mlp") in MODEL_NAMES and not given.get("task")
    has_own_steps = any(name in given for name in ("lr", "momentum", "optimizer"))
    return (
        RECORD_DEFAULTS if given.get("dp") == "record" and is_built_in and not has_own_steps else {}
    )


def _may_tell_scores(given: Mapping[str, Any]) -> bool:
    return given.get("dp", "none") == "none" and not given.get("secure_aggregation")


def is_personal(given: Mapping[str, Any]) -> bool:
    """Whether each client has a model of its own."""
    return bool(given.get("personal")) or given.get("strategy") == "ditto"


def compares_alone(given: Mapping[str, Any]) -> bool:
    """Where clients differ much, training alone is nearly as good as any personal model."""
    return bool(given.get("compare_alone", is_personal(given) and not given.get("centralised")))


def _quorum(given: Mapping[str, Any]) -> int:
    if given.get("secure_aggregation"):
        return FEWEST_MASKED
    if given.get("aggregator") in ROBUST:
        return fewest_updates(given["aggregator"], given.get("tolerate") or 1)
    return int(min(2, given.get("clients", 2), given.get("buffer") or 2))


def implied(given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that depend on other settings."""
    recipe = of_recipe(given)
    given = recipe | dict(given)
    if given.get("lr_schedule") == "cosine":
        recipe["lr_horizon"] = given.get("rounds", Schedule().rounds)
    return _plainly_implied(given) | recipe


def _plainly_implied(given: Mapping[str, Any]) -> dict[str, Any]:
    is_table = given.get("target") or given.get("schema")
    own_data = is_table or given.get("test_data") or given.get("classes")
    dataset = given.get("dataset", PRIVATE if own_data else "cifar10")
    has_no_test = (dataset == PRIVATE or is_table) and not given.get("test_data")
    scores = has_no_test and _may_tell_scores(given) and not given.get("centralised")
    return {
        "dataset": dataset,
        "model": "simple-cnn" if dataset in ("mnist", "fashion-mnist") else "small-cnn",
        "min_clients": _quorum(given),
        "holdout": 0.2 if scores or compares_alone(given) else 0.0,
        "compare_alone": compares_alone(given),
        **({"mu": MU[given["strategy"]]} if given.get("strategy") in MU else {}),
        **_of_training(given),
    }


@dataclass(frozen=True)
class Experiment:
    """The groups of settings that decide a run's result."""

    data: DataSettings = field(default_factory=DataSettings)
    table: TableSettings = field(default_factory=TableSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    strategy: StrategySettings = field(default_factory=StrategySettings)
    schedule: Schedule = field(default_factory=Schedule)
    mode: Mode = field(default_factory=Mode)
    files: Files = field(default_factory=Files)
    privacy: PrivacySettings = field(default_factory=PrivacySettings)
    compression: CompressionSettings = field(default_factory=CompressionSettings)
    aggregation: AggregationSettings = field(default_factory=AggregationSettings)
    attack: AttackSettings = field(default_factory=AttackSettings)

    @classmethod
    def groups(cls) -> list[type[Group]]:
        """The groups of a federation. Only the laboratory's commands add `Mode`."""
        return [group for group in get_type_hints(cls).values() if group is not Mode]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build the experiment, with the defaults that depend on other settings filled in."""
        values = {**implied(values), **values}
        if values.get("norm_layer") == default_norm(values["model"]):
            del values["norm_layer"]  # Naming the model's own default is the same experiment.
        return cls(*(group.pick(values) for group in get_type_hints(cls).values()))

    def lr_in(self, number: int) -> float:
        return self.training.lr * self.schedule.decay_in(number)

    @property
    def min_clients(self) -> int:
        return self.schedule.min_clients or 1

    @property
    def is_table(self) -> bool:
        return self.table.target is not None

    @property
    def is_personal(self) -> bool:
        return is_personal(vars(self.strategy))

    @property
    def hears_scores(self) -> bool:
        """Whether clients tell the server their scores on their holdouts."""
        return bool(self.data.holdout) and _may_tell_scores(self.flat())

    def flat(self, *, changed_only: bool = False) -> dict[str, Any]:
        """The settings by name, as `config.toml` has them."""
        values: dict[str, Any] = {}
        for group in fields(self):
            values |= getattr(self, group.name).model_dump(
                mode="json", exclude_none=True, exclude_defaults=changed_only
            )
        return values

    def folder_name(self) -> str:
        # Hashing only what differs from the defaults keeps a run's name when a later release
        # adds a setting.
        identity = self.flat(changed_only=True)
        identity.pop("rounds", None)
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        data, schedule = self.data, self.schedule
        split = f"a{data.alpha:g}" if data.partition == "dirichlet" else data.partition
        split = "baseline" if self.mode.centralised else split
        name = re.sub(r"[^\w-]+", "-", Path(data.dataset).name)[:40] or "folder"
        start = name if data.dataset == PRIVATE else f"{name}_{split}"
        return (
            f"{start}_f{schedule.fraction:g}_lr{self.training.lr:g}_s{schedule.seed}_{digest[:6]}"
        )
