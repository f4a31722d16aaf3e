"""Train in one place, on the same data, model and number of samples as the federation would."""

from argparse import Namespace
from typing import Any

from ..common.combination_checks import check_settings
from ..common.errors import InputError
from ..common.settings import BaselineSettings, StrategySettings, UpdateLimits
from . import simulate

GROUPS = [
    group
    for group in simulate.GROUPS
    if group not in (BaselineSettings, StrategySettings, UpdateLimits)
]


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Run `fedloom simulate` with all training data in one place."""
    if values.get("model") == "trees" or values.get("time") or values.get("solver") == "exact":
        raise InputError(
            "baseline trains by SGD, and so cannot fit trees or an exact regression. Those need no "
            "baseline: `fedloom simulate` fits them from sums over the rows of all sites."
        )
    values = values | {"centralised": True}
    check_settings(values)
    simulate.main(values, arguments)
