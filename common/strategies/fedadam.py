"""FedAdam (Reddi et al., 2021, "Adaptive Federated Optimization", algorithm 2).

m <- beta1 m + (1 - beta1) delta
v <- beta2 v + (1 - beta2) delta^2         from v = tau^2, and with no bias correction
w <- w + eta m / (sqrt(v) + tau)
"""

import torch
from torch import Tensor

from .fedavg import Average, FedAvg, Vectors


class FedAdam(FedAvg):
    """FedAvg with the Adam optimizer on the server."""

    settings_read = ("server_lr", "server_momentum", "server_beta2", "server_tau")

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Take one Adam step, with the mean update as the negative gradient."""
        beta1 = self.settings.server_momentum
        tau = self.settings.server_tau
        delta = average.delta
        m = beta1 * state.get("m", 0) + (1 - beta1) * delta
        v = self.second_moment(state.get("v", torch.full_like(delta, tau**2)), delta.square())
        return (self.settings.server_lr or 0.01) * m / (v.sqrt() + tau), {"m": m, "v": v}

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        """Return the next second moment v, given the square of the mean update."""
        beta2 = self.settings.server_beta2
        return beta2 * v + (1 - beta2) * square
