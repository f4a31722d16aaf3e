"""Federated learning with PyTorch across real processes, over gRPC.

The public Python names are those in `__all__`. Submodules are internal.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

from .common.errors import FedloomError, InputError

if TYPE_CHECKING:
    from .common.strategies.fedavg import (
        Average,
        ClientInfo,
        ClientUpdate,
        Correction,
        FedAvg,
        LocalRound,
    )
    from .functions import Result, join, serve, simulate

__version__ = version("fedloom")
__all__ = [
    "Average",
    "ClientInfo",
    "ClientUpdate",
    "Correction",
    "FedAvg",
    "FedloomError",
    "InputError",
    "LocalRound",
    "Result",
    "__version__",
    "join",
    "serve",
    "simulate",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """Import a public name on first use, so that `fedloom --help` does not load PyTorch."""
        if name in ("Result", "join", "serve", "simulate"):
            return getattr(import_module(".functions", __name__), name)
        if name in __all__:
            return getattr(import_module(".common.strategies.fedavg", __name__), name)
        raise AttributeError(f"module 'fedloom' has no attribute {name!r}")

    def __dir__():
        """List the public names, including those that have not been imported yet."""
        return __all__
