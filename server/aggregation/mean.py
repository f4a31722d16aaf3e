"""The weighted mean of a round's updates, as a running sum of fixed-point integers.

    mean = sum_k rint(n_k * delta_k * 2^24) / (2^24 * sum_k n_k)

Integer addition is associative and floating-point addition is not. So neither the order in which
updates arrive nor their grouping into partial sums can change a bit of the result, and each can be
forgotten as soon as it is added.
"""

from typing import Self

import torch
from torch import Tensor

from ...common.updates.checks import SCALE, fixed_point
from ...common.updates.layout import blocks
from .aggregator import Aggregator, Plan, Update


class ExactMean(Aggregator):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.total = torch.zeros(plan.layout.size, dtype=torch.int64)
        self.samples = 0

    def add(self, update: Update) -> None:
        for block in blocks(0, len(self.total)):
            self.total[block].add_(fixed_point(update.values[block], update.samples))
        self.samples += update.samples

    def merge(self, other: Self) -> None:
        self.total.add_(other.total)
        self.samples += other.samples

    def result(self) -> Tensor:
        # Dividing by the samples of those who answered, not of all, keeps the weights' sum at one.
        return self.total.double().div_(float(self.samples * SCALE))
