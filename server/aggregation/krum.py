"""Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, 2017, "Machine Learning with Adversaries:
Byzantine Tolerant Gradient Descent"): the one update for which the squared distances to its
n - f - 2 nearest neighbours have the least sum."""

from torch import Tensor

from .held import squared_distances
from .robust import Robust


class Krum(Robust):
    def rule(self, rows: Tensor, f: int) -> Tensor:
        nearest = squared_distances(rows).sort().values[:, 1 : len(rows) - f - 1]  # 0 is itself.
        return rows[nearest.sum(1).argmin()]
