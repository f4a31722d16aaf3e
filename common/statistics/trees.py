"""The statistics that sites compute for boosted trees: row counts, histograms and the loss."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..client_data import ClientData
from ..trees.bins import Floats, Integers
from ..trees.forest import Forest
from ..trees.model import Ensemble
from ..trees.site_rows import SiteRows
from . import Statistic, fixed_point
from .table_rows import Part, table_rows

Packed = NDArray[np.uint8]  # Named arrays, in the safetensors format.


@dataclass(frozen=True)
class RowsBelow(Statistic):
    """The number of training rows below each given threshold, from which bin edges are chosen."""

    thresholds: Floats  # Those of the first numeric column, then those of the second, and so on.
    ends: Integers  # For each numeric column, the position at which its thresholds end.

    def length(self) -> int:
        return len(self.thresholds)

    def compute_at(self, client: ClientData) -> Tensor:
        by_column = np.split(self.thresholds, self.ends[:-1])
        return torch.from_numpy(_site_rows(client, "training").count_below(by_column))


@dataclass(frozen=True)
class Histograms(Statistic):
    """The gradient histograms of the training rows in some leaves of the trees being grown."""

    model: Packed  # The `Ensemble` of all completed rounds.
    growing: Packed  # The `Forest` of this round.
    leaves: list[int]
    num_bins: int

    def length(self) -> int:
        return len(self.leaves) * self.num_bins * 3

    def compute_at(self, client: ClientData) -> Tensor:
        model, growing = _model(client, self.model), Forest(**_unpack(self.growing))
        histograms = _site_rows(client, "training").histograms(model, growing, self.leaves)
        return torch.from_numpy(histograms.ravel())


@dataclass(frozen=True)
class Losses(Statistic):
    """The number of training rows and their total loss, then the same for the validation rows."""

    model: Packed

    def length(self) -> int:
        return 4 * fixed_point.DIGITS

    def compute_at(self, client: ClientData) -> Tensor:
        model = _model(client, self.model)
        parts = _site_rows(client, "training"), _site_rows(client, "validation")
        return fixed_point.encode([[len(rows), rows.loss(model)] for rows in parts])


def pack(arrays: dict[str, Any]) -> Packed:
    """Serialize named arrays into one array of bytes, to send in a request.

    A site can quickly compare those bytes with the previous request's.
    """
    return np.frombuffer(safetensors.numpy.save(arrays), np.uint8)


def _unpack(packed: Packed) -> dict[str, Any]:
    return safetensors.numpy.load(packed.tobytes())


def _model(client: ClientData, packed: Packed) -> Ensemble:
    """Deserialize the boosted trees in a request, or reuse them if they have not changed."""
    if not np.array_equal(client.cache.get("packed trees", ()), packed):
        client.cache["trees"] = Ensemble.from_arrays(_unpack(packed))
        client.cache["packed trees"] = packed
    model: Ensemble = client.cache["trees"]
    return model


def _site_rows(client: ClientData, part: Part) -> SiteRows:
    """Return some of a client's rows, such as those for training, with cached tree predictions."""
    rows = table_rows(client, part)
    if "trees" not in rows.cache:
        rows.cache["trees"] = SiteRows(rows.source, rows.indices)
    site_rows: SiteRows = rows.cache["trees"]
    return site_rows
