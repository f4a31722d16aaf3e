"""An aggregator that takes the median of the clients' updates, separately for each weight.

This is the coordinate-wise median of Yin, Chen, Ramchandran and Bartlett, 2018, "Byzantine-Robust
Distributed Learning: Towards Optimal Statistical Rates".
"""

from torch import Tensor

from .robust import RobustAggregator, trimmed_mean


class Median(RobustAggregator):
    """Takes the median of the updates, separately for each weight."""

    def rule(self, rows: Tensor, f: int) -> Tensor:
        return trimmed_mean(rows, (len(rows) - 1) // 2)  # This leaves one or two middle values.
