"""The geometric median (Pillutla, Kakade and Harchaoui, 2022, "Robust Aggregation for Federated
Learning"): the point z with the least sum of distances to the updates x_i.

Weiszfeld's iteration finds it, as z = sum_i w_i x_i with w_i in proportion to 1 / |x_i - z|. It
needs only the updates' squared distances D from each other, since |x_i - z|^2 = (Dw)_i - w.Dw / 2.
"""

import torch
from torch import Tensor

from .robust import BLOCK_COLUMNS, RobustAggregator, pairwise_squared_distances

ITERATIONS = 200
MIN_DISTANCE = 1e-9  # A smaller distance to z is raised to this, to keep the weights finite.


class GeometricMedian(RobustAggregator):
    """Finds the point with the least sum of distances to the updates."""

    def rule(self, rows: Tensor, f: int) -> Tensor:
        squares = pairwise_squared_distances(rows)
        w = torch.full_like(squares[0], 1 / len(rows))
        for _ in range(ITERATIONS):
            to_all = squares @ w
            w = (to_all - w @ to_all / 2).clamp(min=MIN_DISTANCE**2).rsqrt()
            w /= w.sum()
        return torch.cat([w @ block.double() for block in torch.split(rows, BLOCK_COLUMNS, 1)])
