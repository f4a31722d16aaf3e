"""The coordinate-wise median (Yin, Chen, Ramchandran and Bartlett, 2018, "Byzantine-Robust
Distributed Learning: Towards Optimal Statistical Rates")."""

from torch import Tensor

from .robust import Robust, trimmed_mean


class Median(Robust):
    def rule(self, rows: Tensor, f: int) -> Tensor:
        return trimmed_mean(rows, (len(rows) - 1) // 2)  # That leaves the middle one, or two.
