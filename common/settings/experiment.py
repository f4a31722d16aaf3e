"""The experiment: the groups of settings that decide a run's result."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self, get_type_hints

from ..traits import PartTraits
from .data import DATASET_NAMES, PRIVATE, DataSettings, ServerFiles, TableSettings
from .defaults import has_personal_models, implied_defaults, may_send_scores
from .fit import FitSettings
from .group import CUSTOM, SettingsGroup
from .methods import (
    AggregationSettings,
    AttackSettings,
    BaselineSettings,
    CompressionSettings,
    StrategySettings,
    is_strategy_path,
)
from .model import HUB_NAME, PRETRAINED, ModelSettings, default_norm, is_standard_model
from .privacy import PrivacySettings
from .training import RoundSettings, TrainingSettings

# For each setting that may name a file or code, a test of whether a value may go from the server
# to its clients. A server never sends a path or a function, and a client never accepts one.
IS_SENDABLE: dict[str, Callable[[str], bool]] = {
    "dataset": lambda name: name in (*DATASET_NAMES, PRIVATE, CUSTOM),
    "model": lambda name: name in (CUSTOM, PRETRAINED) or is_standard_model(name),
    "pretrained": lambda name: bool(HUB_NAME.fullmatch(name)),
    "strategy": lambda name: not is_strategy_path(name),
}


@dataclass(frozen=True)
class Experiment:
    """All the settings that decide a run's result.

    The server owns them, and a run resumes only with the same ones, except for `rounds`.
    """

    data: DataSettings = field(default_factory=DataSettings)
    table: TableSettings = field(default_factory=TableSettings)
    model: ModelSettings = field(default_factory=ModelSettings)
    fit: FitSettings = field(default_factory=FitSettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    strategy: StrategySettings = field(default_factory=StrategySettings)
    schedule: RoundSettings = field(default_factory=RoundSettings)
    baseline: BaselineSettings = field(default_factory=BaselineSettings)
    files: ServerFiles = field(default_factory=ServerFiles)
    privacy: PrivacySettings = field(default_factory=PrivacySettings)
    compression: CompressionSettings = field(default_factory=CompressionSettings)
    aggregation: AggregationSettings = field(default_factory=AggregationSettings)
    attack: AttackSettings = field(default_factory=AttackSettings)

    @classmethod
    def groups(cls) -> list[type[SettingsGroup]]:
        """Return the experiment's groups of settings, except the one for centralized training.

        Only simulations take that group.
        """
        return [group for group in get_type_hints(cls).values() if group is not BaselineSettings]

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build an experiment from settings by name, with the implied defaults filled in."""
        values = {**implied_defaults(values), **values}
        if values.get("norm_layer") == default_norm(values["model"]):
            del values["norm_layer"]  # Naming the model's own default is the same experiment.
        return cls(*(group.from_values(values) for group in get_type_hints(cls).values()))

    def lr_in_round(self, number: int) -> float:
        """Return the clients' learning rate in round `number`."""
        return self.training.lr * self.schedule.lr_factor_in_round(number)

    @property
    def min_clients(self) -> int:
        """Return the minimum number of valid updates in a round."""
        return self.schedule.min_clients or 1

    @property
    def is_table(self) -> bool:
        """Return whether the data is a table. A schema file may stand in for `target`."""
        return self.table.target is not None or self.files.schema is not None

    @property
    def is_regression(self) -> bool:
        """Return whether the model is a regression that is solved exactly, ignoring `rounds`."""
        return self.fit.is_exact and self.model.model == "linear"

    @property
    def step_noun(self) -> str:
        """What messages call one step of training: "iteration" in a regression, else "round"."""
        return "iteration" if self.is_regression else "round"

    @property
    def is_personal(self) -> bool:
        """Return whether the settings alone show that each client has a model of its own.

        A user's strategy can also train personal models, by overriding `personal`. The settings
        cannot show that, so a run records it in its checkpoint.
        """
        return has_personal_models(vars(self.strategy))

    @property
    def receives_scores(self) -> bool:
        """Return whether the clients send their holdout scores to the server."""
        return bool(self.data.holdout) and may_send_scores(vars(self.privacy))

    def parts(self) -> Iterator[PartTraits]:
        """Declare, for every group of settings, which other options its choices exclude."""
        for group in fields(self):
            yield from getattr(self, group.name).parts()

    def to_dict(self, *, changed_only: bool = False) -> dict[str, Any]:
        """Return the settings by name, as `config.toml` stores them. Unset ones are left out."""
        values: dict[str, Any] = {}
        for group in fields(self):
            values |= getattr(self, group.name).model_dump(
                mode="json", exclude_none=True, exclude_defaults=changed_only
            )
        return values

    def folder_name(self) -> str:
        """Return the default name of the run folder: the main settings, and a hash of them all."""
        # Hashing only what differs from the defaults keeps a run's name when a later release
        # adds a setting.
        identity = self.to_dict(changed_only=True)
        identity.pop("rounds", None)
        identity.pop("defaults_version", None)
        if not self.fit.is_exact:  # Earlier releases had only this solver, and no such setting.
            identity.pop("solver", None)
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()

        data = self.data
        if self.baseline.centralised:
            split = "baseline"
        elif data.partition == "dirichlet":
            split = f"a{data.alpha:g}"
        else:
            split = data.partition
        dataset = re.sub(r"[^\w-]+", "-", Path(data.dataset).name)[:40] or "folder"
        prefix = dataset if data.dataset == PRIVATE else f"{dataset}_{split}"
        summary = f"f{self.schedule.fraction:g}_lr{self.training.lr:g}_s{self.schedule.seed}"
        return f"{prefix}_{summary}_{digest[:6]}"
