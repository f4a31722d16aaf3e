"""FedNova (Wang et al., 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous
Federated Optimization").

Under FedAvg a large shard counts twice: it weighs more, and it takes more steps. FedNova averages
the progress per step, and then takes the mean number of steps. With a_k effective steps:

    w <- w + (sum_k p_k a_k) (sum_k p_k delta_k / a_k)
"""

from typing import ClassVar

import torch
from torch import Tensor

from ..traits import Trait
from .fedavg import Average, FedAvg, LocalRound, Vectors


class FedNova(FedAvg):
    """FedAvg that corrects for clients taking different numbers of local steps."""

    forbids: ClassVar = {
        Trait.NON_SGD_OPTIMIZER: "its formulas hold only for SGD. Leave out the optimizer.",
        Trait.CUSTOM_TRAINING_LOOP: (
            "it counts the steps of fedloom's own loop. Give training_step instead, or choose "
            "another strategy."
        ),
        Trait.COMPRESSES_UPDATES: "it steps by its extras, which stay whole. Leave one out.",
    }

    def extras(self, parameters: int) -> dict[str, int]:
        """Declare two extra uploads: the update per local step, and the number of steps."""
        return {"per_step": parameters, "steps": 1}

    def derived_extras(self, delta: Tensor, extras: Vectors) -> Vectors:
        """Compute the update per step from the update and the number of steps."""
        return {"per_step": delta / extras["steps"]}

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """Return the update per step and the effective number of steps, as extra uploads."""
        steps = local.effective_steps
        return {"per_step": delta / steps, "steps": torch.tensor([steps])}, {}

    def step(self, state: Vectors, average: Average) -> tuple[Tensor, Vectors]:
        """Multiply the mean update per step by the mean number of steps."""
        return average.extras["steps"] * average.extras["per_step"], state
