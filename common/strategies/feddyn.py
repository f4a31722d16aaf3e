"""FedDyn (Acar et al., 2021, "Federated Learning Based on Dynamic Regularization"), with clients
weighted by their samples.

Client k minimises its loss plus mu <h_k, w> + (mu / 2) |w - w_global|^2, where h_k is the sum of
all its updates so far. The linear term moves its own optimum to the federation's. Then:

    h_k <- h_k + delta_k
    w   <- w + mean(delta_k) + sum_k (n_k / N) h_k        over all clients, with N samples

The server keeps only that last sum. It cannot take out an h_k that is lost with its client's disk,
so that client says so, and all sums start again from zero.
"""

import torch
from torch import Tensor

from .fedavg import Average, Correction, FedAvg, LocalRound, Vectors


class FedDyn(FedAvg):
    def extras(self, parameters: int) -> dict[str, int]:
        return {"lost": 1}

    def correction(self, local: LocalRound) -> Correction:
        mu = self.settings.mu
        return Correction(pull=mu, offset=mu * (_own_sum(local) - local.start))

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        lost = local.state is None and _is_current(local)
        return {"lost": torch.tensor([float(lost)])}, {"h": _own_sum(local) + delta}

    def broadcast(self, state: Vectors) -> Vectors:
        return {"since": state.get("since", torch.zeros(1))}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        if average.extras["lost"] > 0:
            return average.delta, {"since": torch.tensor([average.round])}
        total = state.get("total", 0) + average.share * average.population * average.delta
        return average.delta + total / average.population, state | {"total": total}


def _is_current(local: LocalRound) -> bool:
    """Whether its state is from after the last fresh start."""
    return bool((local.state_round or 0) > local.received["since"])


def _own_sum(local: LocalRound) -> Tensor:
    return local.state["h"] if local.state and _is_current(local) else torch.zeros_like(local.start)
