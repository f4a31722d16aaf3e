"""The three sums that boosted trees need: counts for the bins, histograms, and the loss."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..client_data import ClientData
from ..trees.bins import Floats, Integers
from ..trees.forest import Forest, Nodes
from ..trees.model import Ensemble
from ..trees.site_rows import SiteRows
from . import Statistic, fixed_point
from .table_rows import Part, table_rows


@dataclass(frozen=True)
class RowsBelow(Statistic):
    """The number of training rows below each of some thresholds."""

    thresholds: Floats  # Those of the first numeric column, then those of the second, and so on.
    ends: Integers  # For each numeric column, the position at which its thresholds end.

    def length(self) -> int:
        return len(self.thresholds)

    def compute_at(self, client: ClientData) -> Tensor:
        by_column = np.split(self.thresholds, self.ends[:-1])
        return torch.from_numpy(_site_rows(client, "training").count_below(by_column))


@dataclass(frozen=True)
class _WithModel(Statistic):
    """A statistic whose fields begin with the arrays of an `Ensemble`."""

    base: Floats
    categories: Integers
    edges: Floats
    roots: Nodes
    column: NDArray[np.int16]
    child: Nodes
    goes_right: NDArray[np.uint8]
    value: Floats

    @property
    def model(self) -> Ensemble:
        """The trees of all completed rounds."""
        return Ensemble.from_arrays(vars(self))


@dataclass(frozen=True)
class Histograms(_WithModel):
    """The histograms of the training rows in some leaves of the trees that are being grown."""

    # Those trees, as in a `Forest`. Their roots are the first nodes.
    new_column: NDArray[np.int16]
    new_child: Nodes
    new_goes_right: NDArray[np.uint8]
    leaves: Nodes

    def length(self) -> int:
        return 3 * len(self.leaves) * self.model.binning.total

    def compute_at(self, client: ClientData) -> Tensor:
        growing = Forest.of_roots(len(self.base))._replace(
            column=self.new_column, child=self.new_child, goes_right=self.new_goes_right
        )
        histograms = _site_rows(client, "training").histograms(self.model, growing, self.leaves)
        return torch.from_numpy(histograms.ravel())


@dataclass(frozen=True)
class Losses(_WithModel):
    """The number of training rows and their total loss, then the same for the validation rows."""

    def length(self) -> int:
        return 4 * fixed_point.DIGITS

    def compute_at(self, client: ClientData) -> Tensor:
        model = self.model
        parts = _site_rows(client, "training"), _site_rows(client, "validation")
        return fixed_point.encode([[len(rows), rows.loss(model)] for rows in parts])


def _site_rows(client: ClientData, part: Part) -> SiteRows:
    """Return one part of a client's table, with whatever earlier queries have computed for it."""
    rows = table_rows(client, part)
    if "trees" not in rows.cache:
        rows.cache["trees"] = SiteRows(rows.source, rows.indices)
    site_rows: SiteRows = rows.cache["trees"]
    return site_rows
