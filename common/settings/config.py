"""Which settings each command takes, and reading them from flags, variables and a TOML file.

A flag overrides a FEDLOOM_ environment variable, which overrides the file. A run's config.toml
also lists the defaults, and those give way to what a flag implies, such as a recipe's settings.
"""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import InputError
from ..files import read_small_file, user_path
from ..text import did_you_mean
from .defaults import PRESET_SELECTORS, PRESET_SETTINGS
from .experiment import Experiment
from .group import SettingsGroup, setting_names
from .methods import BaselineSettings
from .privacy import PrivacyTerms
from .runtime import (
    AccessSettings,
    ClientFiles,
    ConnectionSettings,
    DashboardSettings,
    ListenSettings,
    MachineSettings,
    OutputSettings,
    ServerAddressSettings,
    ServerLimits,
    UpdateLimits,
    WorkerSettings,
)

SERVER_GROUPS: list[type[SettingsGroup]] = [
    *Experiment.groups(),
    OutputSettings,
    DashboardSettings,
    ServerLimits,
    ListenSettings,
    AccessSettings,
    MachineSettings,
]
CLIENT_GROUPS: list[type[SettingsGroup]] = [
    ServerAddressSettings,
    AccessSettings,
    ConnectionSettings,
    ClientFiles,
    PrivacyTerms,
    MachineSettings,
]
SIMULATION_GROUPS: list[type[SettingsGroup]] = [
    *Experiment.groups(),
    BaselineSettings,
    OutputSettings,
    UpdateLimits,
    WorkerSettings,
    MachineSettings,
]
# Where two groups have a setting of the same name, the later group's type and default hold.
ALL_GROUPS: list[type[SettingsGroup]] = [
    ClientFiles,
    *Experiment.groups(),
    BaselineSettings,
    ServerLimits,
    OutputSettings,
    DashboardSettings,
    ListenSettings,
    AccessSettings,
    ServerAddressSettings,
    ConnectionSettings,
    PrivacyTerms,
    MachineSettings,
    WorkerSettings,
]
GROUP_OF_SETTING = {name: group for group in ALL_GROUPS for name in group.model_fields}

# Every release writes these settings to each run's config.toml, whether or not they were given.
RUN_CONFIG_SETTINGS = frozenset(
    (
        *("dataset", "clients", "partition", "alpha", "min_classes", "min_samples", "model"),
        *("local_epochs", "batch_size", "lr", "momentum", "strategy", "rounds", "fraction"),
        *("min_clients", "eval_every", "seed"),
    )
)

# Matches a dotted TOML key, as in a.b.c, that has more than 32 parts.
DEEP_KEY = re.compile(
    r"""(?:^[ \t\[]*+|[{,][ \t]*+)(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}""", re.M
)


def flag(name: str) -> str:
    """Return a setting's command-line flag, such as --local-epochs."""
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    """Return a setting's environment variable, such as FEDLOOM_LOCAL_EPOCHS."""
    return "FEDLOOM_" + name.upper()


def gather(
    groups: Iterable[type[SettingsGroup]], flags: Mapping[str, Any], config: Path | None
) -> dict[str, Any]:
    """Return the values that the user gave for the settings of `groups`, without any defaults.

    Each value is validated on its own. Settings of other groups are skipped, so that one file or
    one environment can serve every command.
    """
    wanted = setting_names(groups)
    given: dict[str, tuple[Any, str]] = {}  # Each value, and where the user wrote it.
    if config:
        for name, value in read_toml(config).items():
            if name in wanted or name not in GROUP_OF_SETTING:  # `check` refuses unknown names.
                given[name] = value, f"{name} in {config}"
    in_file = dict(given)
    for name in wanted:
        if flags.get(name) is not None:
            given[name] = flags[name], flag(name)
        elif value := os.environ.get(variable(name), "").strip():
            given[name] = value, variable(name)
    values = {name: check(name, value, source) for name, (value, source) in given.items()}
    if "option" in in_file:  # Each option is overridden on its own.
        both = [check("option", *in_file["option"]), values["option"]]
        values["option"] = check("option", both, "option")
    return values


def superseded_defaults(
    groups: Sequence[type[SettingsGroup]], flags: Mapping[str, Any], config: Path | None
) -> dict[str, Any]:
    """Return the entries of an earlier run's config.toml that should give way to new flags.

    A run saves every setting in that file, including the defaults. If all of them counted as the
    user's choices, a flag such as `--recipe`, `--tune` or `--dp record` could not change any
    default. So a saved value counts as a choice only if it differs from its default in the earlier
    run. For a file that the user wrote, every value is a choice, and the result is empty.
    """
    file = read_toml(config) if config else {}
    if not file.keys() >= RUN_CONFIG_SETTINGS:
        return {}
    stored = {name: check(name, value, f"{name} in {config}") for name, value in file.items()}
    overrides = gather(groups, flags, None)
    presets = [name for name in stored if name in PRESET_SETTINGS]
    chosen = {name: value for name, value in stored.items() if name not in presets}
    if stored.get("lr_horizon") == stored["rounds"] and "rounds" not in overrides:
        presets.append("lr_horizon")
        del chosen["lr_horizon"]

    def differing(values: Mapping[str, Any]) -> list[str]:
        implied = Experiment.from_values(values).to_dict()
        return [name for name in presets if implied.get(name) != stored[name]]

    # One choice may explain later values, as the strategy explains mu. So take them one by one.
    while names := differing(chosen):
        chosen[names[0]] = stored[names[0]]
    chosen |= {name: value for name, value in overrides.items() if name in PRESET_SELECTORS}
    from_file = set(setting_names(groups)) - overrides.keys()
    names = differing(chosen)
    if names and "optimizer" in stored and "optimizer" not in chosen:
        names.append("optimizer")  # Naming even the default one turns off record DP's defaults.
    return {name: stored[name] for name in names if name in from_file}


def check(name: str, value: Any, source: str) -> Any:
    """Validate one setting's value, and return it converted to the setting's type.

    `source` says where the user wrote the value, for the error message.
    """
    if name not in GROUP_OF_SETTING:
        suggestion = did_you_mean(name[:99].lower(), GROUP_OF_SETTING)
        raise InputError(f"{source[:300]} is not a setting.{suggestion}")
    group = GROUP_OF_SETTING[name]
    field = group.model_fields[name]
    if isinstance(value, bool) and field.annotation is not bool:
        problem = ", but it is not a switch"
    else:
        try:
            return getattr(group(**{name: value}), name)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
            problem = f": {cause}"
    shown = f" is {_short_repr(value)}" if field.repr else ""
    raise InputError(f"{source}{shown}{problem}.")


def _short_repr(value: object) -> str:
    try:
        text = repr(value)
    except (ValueError, RecursionError):  # A number with thousands of digits, or deep nesting.
        return "too large to show"
    return text if len(text) <= 200 else f"{text[:60]}..."


def read_toml(path: Path) -> dict[str, Any]:
    """Read a user's TOML file, and raise a one-line InputError if anything is wrong with it."""
    try:
        text = read_small_file(user_path(path)).decode("utf-8-sig")
        if DEEP_KEY.search(text):  # The parser's time and memory grow as the square of the depth.
            raise RecursionError
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines like lr = 0.01 or dataset = 'mnist', "
            "and put a Windows path in single quotes."
        ) from error
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Write lines like lr = 0.01.") from None
    except ValueError:
        raise InputError(f"{path} has a number with thousands of digits.") from None
