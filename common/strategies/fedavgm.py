"""FedAvgM (Hsu, Qi and Brown, 2019, "Measuring the Effects of Non-Identical Data Distribution
for Federated Visual Classification"): momentum on the server.

    v <- beta v + delta        w <- w + eta v
"""

from torch import Tensor

from .fedavg import Average, FedAvg, Vectors


class FedAvgM(FedAvg):
    """FedAvg with SGD momentum on the server."""

    settings_read = ("server_lr", "server_momentum")

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Add the mean update to the velocity, and step along the velocity."""
        velocity = self.settings.server_momentum * state.get("velocity", 0) + average.delta
        return (self.settings.server_lr or 1) * velocity, {"velocity": velocity}
