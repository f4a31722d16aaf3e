"""Krum (Blanchard, El Mhamdi, Guerraoui and Stainer, 2017, "Machine Learning with Adversaries:
Byzantine Tolerant Gradient Descent"): the one update for which the squared distances to its
n - f - 2 nearest neighbours have the least sum."""

from torch import Tensor

from .robust import RobustAggregator, pairwise_squared_distances


class Krum(RobustAggregator):
    """Selects the one client update that is closest to its nearest neighbors among the others."""

    def rule(self, rows: Tensor, f: int) -> Tensor:
        # Each sorted row begins with the distance of an update to itself.
        nearest = pairwise_squared_distances(rows).sort().values[:, 1 : len(rows) - f - 1]
        return rows[nearest.sum(1).argmin()]
