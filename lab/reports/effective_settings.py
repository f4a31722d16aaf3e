"""Find the settings that had an effect on a finished run, for the report's table of settings.

`common/combination_checks.py` already knows which settings a run ignores, and this module uses the
same rule. It also leaves out settings that are ignored because of where the data comes from.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...common.combination_checks import unused_settings
from ...common.settings import CUSTOM, DATASET_NAMES, PRIVATE, Experiment, TrainingSettings
from ...common.settings.config import GROUP_OF_SETTING
from ...common.settings.data import PARTITION_SETTINGS
from ...common.settings.methods import is_strategy_path, split_options
from ...common.strategies import hyperparameters
from ...common.tables.reading import TABLE_SUFFIXES

OPTION_PREFIX = "option."  # A strategy's option beta is the setting "option.beta" in a sweep.
# The settings that pose the problem. Methods are compared only between runs that agree in them.
PROBLEM_SETTINGS = frozenset(
    [
        *PARTITION_SETTINGS,
        *("dataset", "clients", "holdout", "validation", "test_data", "task", "classes"),
        *("target", "positive", "time", "site_column", "label_column", "group"),
        *("attack", "attackers", "attack_scale", "client_dropout", "speed_spread"),
    ]
)
# Settings whose default changes nothing, although it is not False, zero or "none".
NEUTRAL_BY_DEFAULT = frozenset(["noniid_ratio", "lr_decay", "defaults_version"])


def effective_settings(experiment: Experiment) -> dict[str, Any]:
    """Return the experiment's settings by name, without those that had no effect."""
    unused = unused_settings(experiment)
    if comes_as_sites(experiment):
        unused.update(PARTITION_SETTINGS)
    strategy = experiment.strategy
    if strategy.strategy == CUSTOM or is_strategy_path(strategy.strategy):
        # A report never imports a user's class. That it reads `mu` shows only in a given value.
        unused |= hyperparameters() - strategy.model_dump(exclude_defaults=True).keys()
    values = {name: value for name, value in experiment.to_dict().items() if name not in unused}
    return separate_options(values)


def separate_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Split the setting `option`, which holds a strategy's hyperparameters, into one for each.

    They get names such as "option.beta".
    """
    values = dict(values)
    options = split_options(values.pop("option", None))
    return values | {OPTION_PREFIX + name: value for name, value in options.items()}


def display_name(setting: str) -> str:
    """Return a setting's name in a table: "beta" for "option.beta", unless that is ambiguous."""
    short = setting.removeprefix(OPTION_PREFIX)
    return setting if short in GROUP_OF_SETTING else short


def possibly_unused_settings(experiment: Experiment) -> list[str]:
    """Return the settings that the user's own code may have made irrelevant to a run.

    That code may be a `fit` function, an optimizer, or data that is already divided into sites.

    A run does not record which of these the user's code gave.
    """
    task = experiment.files.task
    names: list[str] = []
    if task or experiment.model.model == CUSTOM:
        names += [*TrainingSettings.model_fields, "lr_schedule", "lr_decay", "lr_decay_every"]
    if task and experiment.data.dataset not in DATASET_NAMES:
        names += PARTITION_SETTINGS
    return names


def comes_as_sites(experiment: Experiment) -> bool:
    """Return whether the data was already divided into sites, so that fedloom did not split it."""
    dataset = experiment.data.dataset
    if dataset == PRIVATE:
        return True
    if not (experiment.is_table or experiment.model.chat):
        return False
    # When the report is written the data may be gone. Then only its suffix shows that it is a file.
    path = Path(dataset)
    is_file = (
        path.is_file() if path.exists() else path.suffix.lower() in (*TABLE_SUFFIXES, ".jsonl")
    )
    return bool(experiment.table.site_column) or not is_file


def is_switched_off(name: str, value: Any) -> bool:
    """Return whether a setting has its default value, and that value leaves a feature unused."""
    if name not in GROUP_OF_SETTING or value != GROUP_OF_SETTING[name].model_fields[name].default:
        return False
    return value in (False, "none") or name in NEUTRAL_BY_DEFAULT  # Zero equals False.
