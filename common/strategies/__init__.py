"""Federated algorithms, one file each, with both the client's half and the server's."""

from ..errors import InputError
from ..parts import find_part
from ..settings import OWN, StrategySettings
from .fedavg import FedAvg


def build_strategy(settings: StrategySettings) -> FedAvg:
    if settings.strategy == OWN:
        raise InputError(
            "This run's strategy is its author's own. Give it in Python, as the strategy of "
            "fedloom.simulate, fedloom.serve or fedloom.join."
        )
    return find_part(__name__, settings.strategy, FedAvg)(settings)
