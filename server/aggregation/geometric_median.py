"""The geometric median (Pillutla, Kakade and Harchaoui, 2022, "Robust Aggregation for Federated
Learning"): the point z with the least sum of distances to the updates x_i.

Weiszfeld's iteration finds it, as z = sum_i w_i x_i with w_i in proportion to 1 / |x_i - z|. It
needs only the updates' squared distances D from each other, since |x_i - z|^2 = (Dw)_i - w.Dw / 2.
"""

import torch
from torch import Tensor

from .held import COLUMNS, squared_distances
from .robust import Robust

STEPS = 200
NEAREST = 1e-9  # An update that lies closer to z than this weighs no more.


class GeometricMedian(Robust):
    def rule(self, rows: Tensor, f: int) -> Tensor:
        squares = squared_distances(rows)
        w = torch.full_like(squares[0], 1 / len(rows))
        for _ in range(STEPS):
            to_all = squares @ w
            w = (to_all - w @ to_all / 2).clamp(min=NEAREST**2).rsqrt()
            w /= w.sum()
        return torch.cat([w @ block.double() for block in torch.split(rows, COLUMNS, 1)])
