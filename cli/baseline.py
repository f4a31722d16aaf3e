"""Train on all the data in one place, for comparison.

It uses the same data, model and number of samples as a federated run with these settings.
"""

from argparse import Namespace
from typing import Any

from ..common.combination_checks import check_settings
from ..common.errors import InputError
from ..common.settings import BaselineSettings, StrategySettings, UpdateLimits
from . import simulate
from .help_screens import CommandHelp

GROUPS = [
    group
    for group in simulate.GROUPS
    if group not in (BaselineSettings, StrategySettings, UpdateLimits)
]
HELP = CommandHelp(
    usage="[options]",
    examples=(
        "fedloom baseline --dataset digits",
        "fedloom baseline --dataset mnist --model mlp --rounds 10",
        "fedloom baseline --dataset digits --lr 0.05 --out runs/baseline",
    ),
    main_arguments=(
        "--dataset --target --model --rounds --fraction --local-epochs --batch-size --lr "
        "--seed --device --out --config"
    ),
)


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
