"""The weighted mean of a round's updates, as a running sum of fixed-point integers.

    mean = sum_k rint(n_k * delta_k * 2^24) / (2^24 * sum_k n_k)

Integer addition is associative and floating-point addition is not. So the order in which updates
arrive cannot change a bit of the result, and each can be forgotten as soon as it is added.
"""

import torch
from torch import Tensor

from ...common.updates.checks import BLOCK, SCALE, fixed_point


class WeightedSum:
    def __init__(self, size: int, most_samples: int) -> None:
        self.samples = 0
        # If no value of any delta is beyond this, the sum stays within int64.
        self.max_change = 2**62 / SCALE / max(most_samples, 1)
        self.total = torch.zeros(size, dtype=torch.int64)

    def add(self, delta: Tensor, samples: int) -> None:
        for start in range(0, len(delta), BLOCK):
            block = slice(start, start + BLOCK)
            self.total[block].add_(fixed_point(delta[block], samples))
        self.samples += samples

    def mean(self) -> Tensor:
        # Dividing by the samples of those who answered, not of all, keeps the weights' sum at one.
        return self.total.double().div_(float(self.samples * SCALE))
