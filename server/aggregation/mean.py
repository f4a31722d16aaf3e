"""The weighted mean of a round's updates, as a running sum of fixed-point integers.

    mean = sum_k rint(n_k * delta_k * 2^24) / (2^24 * sum_k n_k)

Integer addition is associative and floating-point addition is not. So neither the order in which
updates arrive nor their grouping into partial sums can change a bit of the result, and each update
can be freed as soon as it is added.
"""

import torch
from torch import Tensor

from ...common.updates.checks import SCALE, VECTOR, fixed_point
from ...common.updates.layout import blocks
from .aggregator import Aggregator, DecodedUpdate, RoundInfo


class ExactMean(Aggregator):
    """The mean of the updates, weighted by their sample counts and summed without rounding."""

    is_additive = True

    def __init__(self, plan: RoundInfo) -> None:
        super().__init__(plan)
        self.total.totals[VECTOR] = torch.zeros(plan.layout.size, dtype=torch.int64)

    def add(self, update: DecodedUpdate) -> None:
        vector = self.total.totals[VECTOR]
        for block in blocks(0, len(vector)):
            vector[block].add_(fixed_point(update.values[block], update.samples))
        self.total.weight += update.samples

    def result(self) -> Tensor:
        # Dividing by the samples of the clients that answered keeps the sum of the weights at one.
        return self.total.totals[VECTOR].double().div_(float(self.total.weight * SCALE))
