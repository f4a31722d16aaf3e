"""Settings of the federated algorithm."""

from typing import Annotated, Literal

from pydantic import Field

from .group import Group
from .table import Names

ClassName = Annotated[str, Field(pattern=r"^(.+\.py|[\w.]+):\w+$")]
MU = {"moon": 1.0, "ditto": 0.1}  # where it is not the setting's own default


def is_own_class(strategy: str) -> bool:
    return ":" in strategy


class StrategySettings(Group):
    """Strategy"""

    strategy: Literal[
        "fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fednova", "scaffold",
        "feddyn", "moon", "ditto", "own",
    ] | ClassName = "fedavg"  # fmt: skip
    """The federated algorithm, or your class as in method.py:Mine. own stands for one that is
    given in Python."""
    mu: Annotated[float, Field(ge=0, le=1e30)] = 0.01
    """fedprox, feddyn, moon and ditto: how strongly a client is drawn to the global model. The
    default is 1 for moon, and 0.1 for ditto."""
    server_lr: Annotated[float, Field(gt=0)] | None = None
    """The server's step size. Unset: 1 for fedavgm and scaffold, 0.01 for fedadam and fedyogi."""
    server_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """fedavgm, fedadam and fedyogi: the decay of the server's momentum."""
    server_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """fedadam and fedyogi: the decay of the second moment."""
    server_tau: Annotated[float, Field(gt=0, le=1e30)] = 1e-3
    """fedadam and fedyogi: the floor under the second moment's root."""
    personal: Names | None = None
    """Tensors that each client trains for itself and never sends, by patterns as in 'head.*'.
    Commas separate several."""
