"""Federated algorithms, one file each, with both the client's half and the server's.

This module builds the strategy that the settings name, and derives its traits from its hooks.
"""

import difflib
from collections.abc import Iterator
from functools import cache

from ..errors import InputError
from ..find_class import find_part
from ..settings import CUSTOM, StrategySettings
from ..settings.group import choices, ignored_unless
from ..settings.methods import is_strategy_path
from ..text import did_you_mean
from ..traits import PartTraits, Trait
from ..user_modules import describe_user_error, import_user_module
from .fedavg import FedAvg

# The traits that a strategy gets by overriding each hook. The other hooks give none.
HOOK_TRAITS = {
    "extras": {Trait.UPLOADS_EXTRAS},
    "correction": {Trait.CHANGES_TRAINING_STEP},
    "penalty": {Trait.CHANGES_TRAINING_STEP},
    "personal": {Trait.PERSONAL_MODELS, Trait.KEEPS_CLIENT_STATE, Trait.CHANGES_TRAINING_STEP},
    "finish": {Trait.KEEPS_CLIENT_STATE},
    "select": {Trait.CHOOSES_CLIENTS},
    "aggregate": {Trait.NEEDS_SINGLE_UPDATES, Trait.REPLACES_MEAN},
}


def build_strategy(settings: StrategySettings) -> FedAvg:
    """Build the strategy that the settings name: a built-in one, or a class in a user's file."""
    if settings.strategy == CUSTOM:
        raise InputError(
            "This run's strategy is its author's own. Give it in Python, as the strategy of "
            "fedloom.simulate, fedloom.serve or fedloom.join, or name this machine's copy, as in "
            "--strategy method.py:Mine."
        )
    if is_strategy_path(settings.strategy):
        return _build_user_strategy(settings)
    return find_part(__name__, settings.strategy, FedAvg)(settings)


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
    for hook, traits in HOOK_TRAITS.items():
        if strategy_class.overrides(hook):
            yield PartTraits(f"{label} overrides {hook}, and so", traits)


@cache
def _built_in_strategies() -> dict[str, type[FedAvg]]:
    """Return the class of each strategy that the setting `strategy` lists, by name."""
    names = choices(StrategySettings.model_fields["strategy"].annotation)
    return {name: find_part(__name__, name, FedAvg) for name in names if name != CUSTOM}


def _build_user_strategy(settings: StrategySettings) -> FedAvg:
    """Import and build a class that is named as in method.py:Mine or package.module:Mine."""
    source, _, class_name = settings.strategy.rpartition(":")
    try:
        module = import_user_module(source, "strategy")
        strategy_class = getattr(module, class_name, None)
        if strategy_class is None:
            suggestion = did_you_mean(class_name, dir(module))
            raise InputError(f"{source} has no class {class_name}.{suggestion}")
        if not (isinstance(strategy_class, type) and issubclass(strategy_class, FedAvg)):
            raise InputError(f"{settings.strategy} should be a subclass of fedloom.FedAvg.")
        _refuse_misspelled_hooks(strategy_class, class_name)
        return strategy_class(settings)
    except InputError:
        raise
    except Exception as error:
        cause = describe_user_error(source, error)
        raise InputError(f"Cannot build the strategy {settings.strategy}: {cause}") from error


def _refuse_misspelled_hooks(strategy_class: type[FedAvg], class_name: str) -> None:
    """Refuse a public attribute whose name is nearly that of a hook that is not overridden."""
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
