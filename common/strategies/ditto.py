"""Ditto (Li, Hu, Beirami and Smith, 2021, "Ditto: Fair and Robust Federated Learning Through
Personalization").

The global model w is FedAvg's. Beside it each client keeps a model v of its own, which minimises
its loss plus (mu / 2) |v - w|^2. At mu = 0 that is training alone, and a large mu makes it w.
"""

from .fedavg import Correction, FedAvg, LocalRound


class Ditto(FedAvg):
    def personal(self, local: LocalRound) -> Correction:
        mu = self.settings.mu
        return Correction(pull=mu, offset=-mu * local.start)  # the gradient, mu (v - w)
