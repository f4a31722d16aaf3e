"""Federated algorithms, one file each, with both the client's half and the server's."""

import difflib

from ..errors import InputError
from ..importing import cause_in, import_own
from ..parts import find_part
from ..settings import OWN, StrategySettings
from ..settings.strategy import is_own_class
from ..text import nearest
from .fedavg import FedAvg


def build_strategy(settings: StrategySettings) -> FedAvg:
    if settings.strategy == OWN:
        raise InputError(
            "This run's strategy is its author's own. Give it in Python, as the strategy of "
            "fedloom.simulate, fedloom.serve or fedloom.join, or name this machine's copy, as in "
            "--strategy method.py:Mine."
        )
    if is_own_class(settings.strategy):
        return _own_strategy(settings)
    return find_part(__name__, settings.strategy, FedAvg)(settings)


def _own_strategy(settings: StrategySettings) -> FedAvg:
    place, _, name = settings.strategy.rpartition(":")
    try:
        module = import_own(place, "strategy")
        if (kind := getattr(module, name, None)) is None:
            raise InputError(f"{place} has no class {name}.{nearest(name, dir(module))}")
        if not (isinstance(kind, type) and issubclass(kind, FedAvg)):
            raise InputError(f"{settings.strategy} should be a subclass of fedloom.FedAvg.")
        unused = [hook for hook in vars(FedAvg) if getattr(kind, hook) is getattr(FedAvg, hook)]
        for own in (each for each in vars(kind) if not each.startswith("_")):
            if hook := difflib.get_close_matches(own, unused, 1, 0.85):
                raise InputError(
                    f"{name}.{own} is no hook, so fedloom would never call it. Did you mean "
                    f"{hook[0]}? If it is a helper, begin its name with _."
                )
        return kind(settings)
    except InputError:
        raise
    except Exception as error:
        cause = cause_in(place, error)
        raise InputError(f"Cannot build the strategy {settings.strategy}: {cause}") from error
