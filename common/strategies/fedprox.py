"""FedProx (Li et al., 2020, "Federated Optimization in Heterogeneous Networks").

A client minimizes its loss plus (mu / 2) |w - w_global|^2, which keeps it near the global model.
"""

from .fedavg import Correction, FedAvg, LocalRound


class FedProx(FedAvg):
    """FedAvg with a proximal term that keeps each client near the global model."""

    settings_read = ("mu",)

    def correction(self, local: LocalRound) -> Correction:
        """Add the proximal term to each training step."""
        return proximal_gradient(self.settings.mu, local)


def proximal_gradient(mu: float, local: LocalRound) -> Correction:
    """Return the gradient of the proximal term, mu (w - w_global)."""
    return Correction(pull=mu, offset=-mu * local.start)
