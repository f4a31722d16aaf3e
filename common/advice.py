"""Advice on which settings to change, without any change that would do nothing in this run.

A hint lists every change that could help. `advise` leaves out those that are already made, and
those of a setting that the run does not read, such as `--lr` in an exact regression.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .combination_checks import unused_settings
from .settings import Experiment
from .settings.config import flag
from .text import join_words


@dataclass(frozen=True)
class Change:
    """A change to one setting that a hint may suggest."""

    setting: str
    phrase: str  # It follows "Try", as in "a higher --fraction".
    is_possible: Callable[[Any], bool]  # It takes the setting's value, which is None if unset.


def higher(setting: str, limit: float = math.inf) -> Change:
    """Suggest raising a setting, if it is set and is still below `limit`."""
    return Change(setting, f"a higher {flag(setting)}", lambda now: now is not None and now < limit)


def lower(setting: str) -> Change:
    """Suggest lowering a setting, if it is set."""
    return Change(setting, f"a lower {flag(setting)}", bool)


def set_to(setting: str, value: float | str) -> Change:
    """Suggest a value for a setting, if it has another one."""
    text = value if isinstance(value, str) else f"{value:g}"
    return Change(setting, f"{flag(setting)} {text}", lambda now: now != value)


def turn_on(setting: str, phrase: str = "") -> Change:
    """Suggest giving a setting, if it is unset or off."""
    return Change(setting, phrase or flag(setting), lambda now: not now)


def advise(experiment: Experiment, *changes: Change) -> str:
    """Return a sentence that suggests those of `changes` that can have an effect, or "" if none."""
    values = experiment.to_dict()
    unused = unused_settings(experiment)
    phrases = [
        change.phrase
        for change in changes
        if change.setting not in unused and change.is_possible(values.get(change.setting))
    ]
    return f"Try {join_words(phrases, 'or')}." if phrases else ""


def more_clients(experiment: Experiment) -> list[Change]:
    """Suggest sampling more clients in each round, by the setting that decides their number."""
    return [higher("fraction", 1), higher("clients_per_round", experiment.data.clients)]


def smaller_steps(experiment: Experiment) -> str:
    """Return advice for a run whose model has become infinite or NaN, or "" if there is none."""
    server_lr = Change("server_lr", "a lower --server-lr", lambda now: True)
    return advise(experiment, lower("lr"), server_lr)


def against_attack(experiment: Experiment) -> str:
    """Return advice for a run that a simulated attack has ruined."""
    if experiment.aggregation.aggregator != "mean":
        another = Change("aggregator", "another --aggregator", bool)
        return advise(experiment, turn_on("mixing"), another)
    if experiment.privacy.secure_aggregation:  # A robust aggregator needs each update separately.
        return ""
    return advise(experiment, set_to("aggregator", "median"))
