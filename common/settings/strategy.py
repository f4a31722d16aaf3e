"""Settings of the federated algorithm."""

from typing import Annotated, Literal

from pydantic import Field

from .group import Group


class StrategySettings(Group):
    """Strategy"""

    strategy: Literal[
        "fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fednova", "scaffold", "own"
    ] = "fedavg"
    """The federated algorithm. own stands for one that is given in Python."""
    mu: Annotated[float, Field(ge=0, le=1e30)] = 0.01
    """fedprox: how strongly a client is pulled back to the global model."""
    server_lr: Annotated[float, Field(gt=0)] | None = None
    """The server's step size. Unset: 1 for fedavgm and scaffold, 0.01 for fedadam and fedyogi."""
    server_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """fedavgm, fedadam and fedyogi: the decay of the server's momentum."""
    server_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """fedadam and fedyogi: the decay of the second moment."""
    server_tau: Annotated[float, Field(gt=0, le=1e30)] = 1e-3
    """fedadam and fedyogi: the floor under the second moment's root."""
