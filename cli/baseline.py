"""Train in one place, on the same data, model and number of samples as the federation would."""

from argparse import Namespace
from typing import Any

from ..common.settings import Checks, Mode, StrategySettings
from ..common.settings.combinations import refuse_combinations
from . import simulate

GROUPS = [group for group in simulate.GROUPS if group not in (Mode, StrategySettings, Checks)]


def main(values: dict[str, Any], arguments: Namespace) -> None:
    refuse_combinations(values := values | {"centralised": True}, values)
    simulate.main(values, arguments)
