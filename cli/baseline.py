"""Train in one place, on the same data, model and number of samples as the federation would."""

from argparse import Namespace
from typing import Any

from ..common.combination_checks import check_settings
from ..common.settings import BaselineSettings, StrategySettings, UpdateLimits
from . import simulate

GROUPS = [
    group
    for group in simulate.GROUPS
    if group not in (BaselineSettings, StrategySettings, UpdateLimits)
]


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Run `fedloom simulate` with all training data in one place."""
    values = values | {"centralised": True}
    check_settings(values)
    simulate.main(values, arguments)
