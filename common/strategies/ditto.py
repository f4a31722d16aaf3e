"""Ditto (Li, Hu, Beirami and Smith, 2021, "Ditto: Fair and Robust Federated Learning Through
Personalization").

The global model w is FedAvg's. Beside it each client keeps a model v of its own, which minimizes
its loss plus (mu / 2) |v - w|^2. At mu = 0 that is training alone. A large mu makes v equal w.
"""

from typing import ClassVar

from ..traits import Trait
from .fedavg import Correction, FedAvg, LocalRound
from .fedprox import proximal_gradient


class Ditto(FedAvg):
    """FedAvg, with a personal model on each client that is pulled towards the global one."""

    settings_read = ("mu",)
    forbids: ClassVar = {
        Trait.PERSONAL_LAYERS: "each client's whole model is personal already. Leave out personal."
    }

    def personal(self, local: LocalRound) -> Correction:
        """Return the gradient of the personal model's proximal term, mu (v - w)."""
        return proximal_gradient(self.settings.mu, local)
