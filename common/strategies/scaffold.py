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

from typing import ClassVar

import torch
from torch import Tensor

from ..traits import Trait
from .fedavg import Average, Correction, FedAvg, LocalRound, Vectors


class Scaffold(FedAvg):
    """FedAvg with control variates that correct each client's drift."""

    settings_read = ("server_lr",)
    forbids: ClassVar = {
        Trait.NON_SGD_OPTIMIZER: "its formulas hold only for SGD. Leave out the optimizer."
    }

    def extras(self, parameters: int) -> dict[str, int]:
        """Declare two extra uploads: the control variate's change, and whether it was lost."""
        return {"change": parameters, "lost": 1}

    def correction(self, local: LocalRound) -> Correction | None:
        """Return the server's control variate minus the client's, or nothing if that was lost."""
        if _is_lost(local):
            return None
        client_c, server_c = _variates(local)
        return Correction(offset=server_c - client_c)

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """Compute the client's new control variate c_k, keep it, and upload its change."""
        client_c, server_c = _variates(local)
        change = -server_c - delta / (local.settings.lr * local.effective_steps)
        extras = {"change": change, "lost": torch.tensor([float(_is_lost(local))])}
        return extras, {"c": client_c + change, "generation": _generation(local.received)}

    def broadcast(self, state: Vectors) -> Vectors:
        """Send the server's control variate c, and how many times all variates have been reset."""
        return {name: vector for name, vector in state.items() if name != "N"}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Apply the mean update and update the server's control variate c.

        If a client has lost its own control variate, all of them are reset to zero.
        """
        if average.extras["lost"] > 0:
            state = {"generation": _generation(state) + 1, "since": torch.tensor([average.round])}
        else:
            n = torch.tensor([average.population], dtype=torch.float64)
            c = state.get("c", 0) * (state.get("N", n) / n)
            state = state | {"c": c + average.share * average.extras["change"], "N": n}
        return (self.settings.server_lr or 1) * average.delta, state


def _generation(vectors: Vectors) -> Tensor:
    """Return how many times all control variates have been reset to zero."""
    return vectors.get("generation", torch.zeros(1))


def _is_lost(local: LocalRound) -> bool:
    """Return whether the client has lost its control variate, SCAFFOLD's gradient estimate.

    A missing variate does not count as lost if it dates from before the server last reset all
    variates, since the server's mean then no longer includes it.
    """
    outdated = local.state_round is not None and local.state_round <= local.received.get("since", 0)
    return local.state is None and not outdated


def _variates(local: LocalRound) -> tuple[Tensor, Tensor]:
    """Return the client's control variate c_k and the server's c."""
    client_c = zero = torch.zeros_like(local.start)
    if local.state and _generation(local.state) == _generation(local.received):
        client_c = local.state["c"]
    return client_c, local.received.get("c", zero)
