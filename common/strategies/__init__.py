"""Federated algorithms, such as FedAvg. Each file has one, with its client and server code.

This module builds the strategy that the settings name. The methods that a strategy overrides decide
which other options it can be combined with.
"""

import copy
import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from ..errors import InputError
from ..find_class import find_part
from ..settings import CUSTOM, StrategySettings
from ..settings.group import choices, ignored_unless
from ..settings.methods import is_strategy_path, join_options
from ..text import did_you_mean
from ..traits import PartTraits, Trait
from ..user_modules import describe_user_error, import_user_module
from .fedavg import FedAvg
from .options import parse_options

# The traits that a strategy gets by overriding each hook. The other hooks give none.
HOOK_TRAITS = {
    "extras": {Trait.UPLOADS_EXTRAS},
    "correction": {Trait.CHANGES_TRAINING_STEP},
    "penalty": {Trait.CHANGES_TRAINING_STEP},
    "personal": {Trait.PERSONAL_MODELS, Trait.KEEPS_CLIENT_STATE, Trait.CHANGES_TRAINING_STEP},
    "finish": {Trait.KEEPS_CLIENT_STATE},
    "select": {Trait.CHOOSES_CLIENTS},
    "aggregate": {Trait.NEEDS_SINGLE_UPDATES, Trait.REPLACES_MEAN},
    "round_metrics": {Trait.RECORDS_ROUND_METRICS},
}


def find_strategy(name: str) -> type[FedAvg]:
    """Return the class that the setting `strategy` names: a built-in one, or a user's."""
    if name == CUSTOM:
        raise InputError(
            "This run's strategy is its author's own. Give it in Python, as the strategy of "
            "fedloom.simulate, fedloom.serve or fedloom.join, or name this machine's copy, as in "
            "--strategy method.py:Mine."
        )
    if is_strategy_path(name):
        with _explaining_errors(name):
            return _import_user_strategy(name)
    return find_part(__name__, name, FedAvg)


def build_strategy(settings: StrategySettings, given: FedAvg | None = None) -> FedAvg:
    """Build the strategy that the settings name, or configure one that was passed from Python."""
    if not given:
        with _explaining_errors(settings.strategy):
            given = find_strategy(settings.strategy)(settings)
    if not settings.option:
        return given
    # A client's copy of the class may lack an option, which must be noticed before a round.
    parse_options(type(given), settings.option)
    strategy = copy.copy(given)  # The program may use its object for other runs too.
    vars(strategy)["settings"] = _settings_of(given).model_copy(update={"option": settings.option})
    vars(strategy).pop("options", None)
    return strategy


def complete_options(settings: StrategySettings, given: FedAvg | None = None) -> str | None:
    """Check a run's options against its strategy, and return all of them in a standard form.

    So beta=0.50, beta=0.5 and a default of 0.5 are the same run, and clients get every value.

    Args:
        settings: The run's settings of the strategy.
        given: The strategy object that a program has passed, if any.
    """
    if settings.strategy == CUSTOM and not given:
        return settings.option
    strategy_class = type(given) if given else find_strategy(settings.strategy)
    if not (settings.option or hasattr(strategy_class, "Options")):
        return None
    values = [given and _settings_of(given).option, settings.option]
    with _explaining_errors(settings.strategy):
        options = parse_options(strategy_class, join_options(values))
    for name in settings.model_dump(exclude_defaults=True):
        if name in hyperparameters() and name not in strategy_class.settings_read:
            raise InputError(
                f"{name} has no effect with strategy {strategy_class.__name__}. Leave it out, or "
                f"if the class reads it, add settings_read = ({name!r},) to the class."
            )
    return join_options(options.model_dump(mode="json"))


def hyperparameters() -> set[str]:
    """Return the settings, such as `mu`, that only some strategies read."""
    return {name for each in _built_in_strategies().values() for name in each.settings_read}


def _settings_of(strategy: FedAvg) -> StrategySettings:
    """Return a strategy object's settings. A user's __init__ may not have set any."""
    return getattr(strategy, "settings", StrategySettings())


def strategy_parts(name: str, strategy_class: type[FedAvg] | None = None) -> Iterator[PartTraits]:
    """Yield what a strategy does and forbids, for the check of conflicting settings.

    A user's code is never imported for this.

    Args:
        name: The value of the setting `strategy`.
        strategy_class: The strategy's class, if it has been loaded. Without it, the traits of a
            user's strategy are unknown, and are left out.
    """
    built_in = _built_in_strategies()
    if not is_strategy_path(name):  # A class that gets the run's settings may read any of them.
        readers: dict[str, list[str]] = {}
        for reader, reader_class in built_in.items():
            for setting in reader_class.settings_read:
                readers.setdefault(setting, []).append(reader)
        yield PartTraits(f"strategy {name}", ignores=ignored_unless(name, readers))

    strategy_class = strategy_class or built_in.get(name)
    if strategy_class is None:
        return
    is_built_in = strategy_class is built_in.get(name)
    label = f"strategy {name if is_built_in else strategy_class.__name__}"
    yield PartTraits(label, forbids=strategy_class.forbids)
    if not hasattr(strategy_class, "Options"):
        reason = "It is for a strategy of your own that declares a class Options."
        yield PartTraits(label, ignores={"option": reason})
    for hook, traits in HOOK_TRAITS.items():
        if strategy_class.overrides(hook):
            yield PartTraits(f"{label} overrides {hook}, and so", traits)


@cache
def _built_in_strategies() -> dict[str, type[FedAvg]]:
    """Return the class of each strategy that the setting `strategy` lists, by name."""
    names = choices(StrategySettings.model_fields["strategy"].annotation)
    return {name: find_part(__name__, name, FedAvg) for name in names if name != CUSTOM}


def _import_user_strategy(name: str) -> type[FedAvg]:
    """Import a class that is named as in method.py:Mine or package.module:Mine."""
    source, _, class_name = name.rpartition(":")
    module = import_user_module(source, "strategy")
    strategy_class = getattr(module, class_name, None)
    if strategy_class is None:
        suggestion = did_you_mean(class_name, dir(module))
        raise InputError(f"{source} has no class {class_name}.{suggestion}")
    if not (isinstance(strategy_class, type) and issubclass(strategy_class, FedAvg)):
        raise InputError(f"{name} should be a subclass of fedloom.FedAvg.")
    _refuse_misspelled_hooks(strategy_class, class_name)
    return strategy_class


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turn an error in the code of the strategy `name` into an InputError with its line number."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = describe_user_error(name.rpartition(":")[0] or name, error)
        raise InputError(f"Cannot build the strategy {name}: {cause}") from error


def _refuse_misspelled_hooks(strategy_class: type[FedAvg], class_name: str) -> None:
    """Raise an error if a strategy seems to have misspelled a method that it means to override."""
    hooks = [name for name, value in vars(FedAvg).items() if callable(value)]
    inherited = [hook for hook in hooks if not strategy_class.overrides(hook)]
    for name in vars(strategy_class):
        if name.startswith("_"):
            continue
        if similar := difflib.get_close_matches(name, inherited, n=1, cutoff=0.85):
            raise InputError(
                f"{class_name}.{name} is no hook, so fedloom would never call it. Did you mean "
                f"{similar[0]}? If it is a helper, begin its name with _."
            )
