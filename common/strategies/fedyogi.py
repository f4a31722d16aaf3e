"""FedYogi (Reddi et al., 2021, "Adaptive Federated Optimization", algorithm 2).

FedAdam with a second moment that changes by addition, so it does not collapse in quiet rounds:

    v <- v - (1 - beta2) delta^2 sign(v - delta^2)
"""

from torch import Tensor

from .fedadam import FedAdam


class FedYogi(FedAdam):
    """FedAvg with the Yogi optimizer on the server."""

    def second_moment(self, v: Tensor, square: Tensor) -> Tensor:
        """Move the second moment v towards the square of the mean update by an additive step."""
        return v - (1 - self.settings.server_beta2) * square * (v - square).sign()
