"""The trimmed mean (Yin et al., 2018, as for the median): for each weight, the mean of the updates
without the f highest and the f lowest."""

from torch import Tensor

from .robust import Robust, trimmed_mean


class TrimmedMean(Robust):
    def rule(self, rows: Tensor, f: int) -> Tensor:
        return trimmed_mean(rows, f)
