"""SCAFFOLD (Karimireddy et al., 2020, "SCAFFOLD: Stochastic Controlled Averaging for Federated
Learning", option II), with clients weighted by their samples.

c_k estimates client k's gradient and c the federation's. A client steps along g - c_k + c, then:

    c_k <- c_k - c - delta_k / (lr a_k)        a_k is the number of steps, adjusted for momentum
    c   <- c + sum_k (n_k / N) (change of c_k)

So c stays the mean of all c_k, over N samples. Two things would break that, and bias every later
step. N changes when a client with its own data joins, so c is rescaled. And a c_k may be lost with
its client's disk. The server cannot take out of c what it never stored, so the client that finds
it missing says so, and all variates start a new generation, from zero.
"""

import torch
from torch import Tensor

from .fedavg import Average, Correction, FedAvg, LocalRound, Vectors


class Scaffold(FedAvg):
    def extras(self, parameters: int) -> dict[str, int]:
        return {"change": parameters, "lost": 1}

    def correction(self, local: LocalRound) -> Correction | None:
        if _lost(local):
            return None
        own, overall = _variates(local)
        return Correction(offset=overall - own)

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        own, overall = _variates(local)
        change = -overall - delta / (local.settings.lr * local.effective_steps)
        extras = {"change": change, "lost": torch.tensor([float(_lost(local))])}
        return extras, {"c": own + change, "generation": _generation(local.received)}

    def broadcast(self, state: Vectors) -> Vectors:
        return {name: vector for name, vector in state.items() if name != "N"}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        if average.extras["lost"] > 0:
            state = {"generation": _generation(state) + 1, "since": torch.tensor([average.round])}
        else:
            n = torch.tensor([average.population], dtype=torch.float64)
            c = state.get("c", 0) * (state.get("N", n) / n)
            state = state | {"c": c + average.share * average.extras["change"], "N": n}
        return (self.settings.server_lr or 1) * average.delta, state


def _generation(vectors: Vectors) -> Tensor:
    return vectors.get("generation", torch.zeros(1))


def _lost(local: LocalRound) -> bool:
    """Whether c_k is missing and is part of c. One from before this generation is not."""
    outdated = local.state_round is not None and local.state_round <= local.received.get("since", 0)
    return local.state is None and not outdated


def _variates(local: LocalRound) -> tuple[Tensor, Tensor]:
    """c_k and c."""
    own = zero = torch.zeros_like(local.start)
    if local.state and _generation(local.state) == _generation(local.received):
        own = local.state["c"]
    return own, local.received.get("c", zero)
