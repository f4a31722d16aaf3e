"""FedDyn (Acar et al., 2021, "Federated Learning Based on Dynamic Regularization"), with clients
weighted by their samples.

Client k minimizes its loss plus mu <h_k, w> + (mu / 2) |w - w_global|^2, where h_k is the sum of
all its updates so far. The linear term moves the client's optimum to the global one. Then:

    h_k <- h_k + delta_k
    w   <- w + mean(delta_k) + sum_k (n_k / N) h_k        over all clients, with N samples

The server keeps only that last sum. It cannot take out an h_k that is lost with its client's disk,
so the client reports the loss of its state, and all sums are reset to zero.
"""

import torch
from torch import Tensor

from .fedavg import Average, Correction, FedAvg, LocalRound, Vectors


class FedDyn(FedAvg):
    """FedAvg with a dynamic regularizer that aligns each client's optimum with the global one."""

    settings_read = ("mu",)

    def extras(self, parameters: int) -> dict[str, int]:
        """Declare one extra upload: a flag that says the client's sum of updates was lost."""
        return {"lost": 1}

    def correction(self, local: LocalRound) -> Correction:
        """Return the gradient of FedDyn's regularizer, mu (h_k + w - w_global)."""
        mu = self.settings.mu
        return Correction(pull=mu, offset=mu * (_update_sum(local) - local.start))

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """Add the update to the client's sum of updates, and report if the old sum was lost."""
        lost = local.state is None and _is_current(local)
        return {"lost": torch.tensor([float(lost)])}, {"h": _update_sum(local) + delta}

    def broadcast(self, state: Vectors) -> Vectors:
        """Tell the clients the last round in which FedDyn reset their accumulated updates, h_k."""
        return {"since": state.get("since", torch.zeros(1))}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Return FedDyn's change to the global model, and the server's next state.

        The change is this round's mean update plus a correction. The correction is the weighted
        mean, over all clients, of the sum of each client's updates so far. If a client reports that
        it has lost its sum, all sums are reset to zero.
        """
        if average.extras["lost"] > 0:
            return average.delta, {"since": torch.tensor([average.round])}
        total = state.get("total", 0) + average.share * average.population * average.delta
        return average.delta + total / average.population, state | {"total": total}


def _is_current(local: LocalRound) -> bool:
    """Return whether the client's state is from after FedDyn last reset all sums of updates."""
    return bool((local.state_round or 0) > local.received["since"])


def _update_sum(local: LocalRound) -> Tensor:
    """Return h_k, the sum of this client's updates since the last reset."""
    return local.state["h"] if local.state and _is_current(local) else torch.zeros_like(local.start)
