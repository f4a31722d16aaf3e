"""FedNova (Wang et al., 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous
Federated Optimization").

Under FedAvg a large shard counts twice: it weighs more, and it takes more steps. FedNova averages
the progress per step, and then takes the mean number of steps. With a_k effective steps:

    w <- w + (sum_k p_k a_k) (sum_k p_k delta_k / a_k)
"""

import torch
from torch import Tensor

from .fedavg import Average, FedAvg, LocalRound, Vectors


class FedNova(FedAvg):
    def extras(self, parameters: int) -> dict[str, int]:
        return {"per_step": parameters, "steps": 1}

    def derived_extras(self, delta: Tensor, extras: Vectors) -> Vectors:
        return {"per_step": delta / extras["steps"]}

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        steps = local.effective_steps
        return {"per_step": delta / steps, "steps": torch.tensor([steps])}, {}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        return average.extras["steps"] * average.extras["per_step"], state
