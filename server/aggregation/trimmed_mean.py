"""The trimmed mean (Yin et al., 2018, "Byzantine-Robust Distributed Learning: Towards Optimal
Statistical Rates")."""

from torch import Tensor

from .robust import RobustAggregator, trimmed_mean


class TrimmedMean(RobustAggregator):
    """Averages each weight over the updates, without its f highest and f lowest values.

    f is the number of hostile clients to withstand.
    """

    def rule(self, rows: Tensor, f: int) -> Tensor:
        return trimmed_mean(rows, f)
