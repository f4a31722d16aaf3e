"""The base of the rules that withstand f hostile updates among n.

Every update weighs the same, since a hostile client could claim any number of samples. Buffers take
their median under every rule: distances are between parameters, and would not show a bad buffer.

*Mixing* (Allouah et al., 2023, "Fixing by Mixing") first replaces each update by the mean of the
n - f that lie nearest to it, itself among them. Honest updates of unlike data then lie closer
together, which leaves an attacker less room to hide in.
"""

import numpy as np
import torch
from torch import Tensor

from .held import COLUMNS, Held


class Robust(Held):
    def rule(self, rows: Tensor, f: int) -> Tensor:
        """One row that stands for all."""
        raise NotImplementedError

    def result(self) -> Tensor:
        settings, rows, n = self.plan.experiment.aggregation, self.rows, len(self.updates)
        f = settings.tolerate or max(n // 4, 1)
        if settings.mixing:
            nearest = self.squares.argsort(stable=True)[:, : n - f]
            rows = torch.zeros(n, n).scatter_(1, nearest, 1 / (n - f)) @ rows
        buffers = torch.stack([update.delta[rows.shape[1] :] for update in self.updates])
        return torch.cat([self.rule(rows, f).double(), trimmed_mean(buffers, (n - 1) // 2)])


def trimmed_mean(rows: Tensor, cut: int) -> Tensor:
    """Of each column, without its `cut` highest and its `cut` lowest values."""
    columns = (block.T.contiguous().numpy() for block in torch.split(rows, COLUMNS, 1))
    ranked = (torch.from_numpy(np.sort(block)) for block in columns)  # NumPy's sort is the quicker.
    return torch.cat([block[:, cut : len(rows) - cut].double().mean(1) for block in ranked])
