"""The sums behind a table model's calibration plot and the importance of its columns.

For calibration, a site sorts its rows by their prediction and cuts them into groups of five or
more. Each group's size, summed prediction and summed outcome go to the bin of its mean prediction.

A column's importance is the rise in the loss when each row takes that column's value from another
row of the same site (Breiman, "Random Forests", 2001).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .. import seeds
from ..client_data import ClientData
from ..data.shard import Shard
from ..errors import BadReplyError
from ..privacy.mechanisms import hides_site_sums
from ..privacy.small_counts import MIN_ROWS_TO_SHARE, has_small_count
from ..regression.cox import partial_likelihood_loss
from ..settings import Experiment
from ..tables.schema import Schema
from ..tables.source import TableSource
from ..threshold import BIN_EDGES
from . import fixed_point
from .model_scores import LoadedModel, ModelStatistic

BINS = len(BIN_EDGES) + 1
MAX_GROUPS = 100  # A site with many rows makes its groups larger than five.
MAX_POINTS = 10  # In the calibration plot.
MIN_POINT_ROWS = 20
# A site shuffles each column up to this often, but for at most this many rows and feature values.
MAX_SHUFFLES = 10
MAX_SHUFFLED_ROWS = 4000
MAX_SHUFFLED_VALUES = 4_000_000
BATCH_SIZE = 1024

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Diagnostics(ModelStatistic):
    """The sums for a model's calibration plot and permutation importance, on one site's rows."""

    part: str
    columns: int
    seed: int
    is_hidden: bool = False  # Whether masks hide the site's part, so that it withholds no class.

    def check(self, experiment: Experiment) -> None:
        """Raise BadReplyError if the request wrongly claims that secure aggregation is used.

        A request with `is_hidden` asks for sums that may cover very few rows of a class. A site
        sends those only if secure aggregation hides them from the server.
        """
        if self.is_hidden and not hides_site_sums(experiment):
            raise BadReplyError("it sends sums over a small class only under masks")

    def length(self) -> int:
        """Return the length of a client's vector of calibration and feature importance sums.

        It has three sums for each calibration bin, the row count, and a sum for each column.
        """
        return fixed_point.DIGITS * (3 * BINS + 1 + self.columns)

    def compute_for_model(self, client: ClientData, model: LoadedModel) -> Tensor:
        """Compute the sums for calibration and feature importance on a client's rows."""
        return self.compute_on(
            client.part(self.part), model, is_site=client.is_site and not self.is_hidden
        )

    @torch.no_grad()
    def compute_on(self, data: Shard, model: LoadedModel, *, is_site: bool) -> Tensor:
        """Compute the sums for calibration and feature importance on the given rows.

        A sum that would cover fewer than five rows is zero, for privacy.
        """
        source = data.table
        if len(data) < MIN_ROWS_TO_SHARE or not isinstance(source, TableSource):
            return torch.zeros(self.length(), dtype=torch.int64)
        model.module.eval()
        calibration = np.zeros((3, BINS))
        is_withheld = is_site and has_small_count(source.class_counts(data.rows))
        if not (is_withheld or source.schema.time):  # A hazard has no outcome to compare it with.
            calibration = _calibration_sums(data, source.schema, model)
        rises = self._loss_rises(data, source.schema, model)
        return fixed_point.encode(calibration, len(data), len(data) * rises)

    def read(self, total: NDArray[np.int64], schema: Schema) -> tuple[Rows, Rows]:
        """Return the rows of calibration.csv and of importance.csv, from the sum over the sites."""
        bins, [rows], rises = np.split(fixed_point.decode(total), [3 * BINS, 3 * BINS + 1])
        if not rows:
            return [], []
        importance = [
            {"column": schema.columns[index].name, "importance": float(rises[index] / rows)}
            for index in np.argsort(-rises, kind="stable")
        ]
        return _calibration_points(bins.reshape(3, BINS), schema), importance

    @staticmethod
    def count_rows(total: NDArray[np.int64]) -> int:
        """Return the number of rows on which the sites have measured feature importance.

        `total` is the sum of the sites' vectors. The calibration plot may cover fewer rows.
        """
        return int(fixed_point.decode(total)[3 * BINS])

    def _loss_rises(self, data: Shard, schema: Schema, model: LoadedModel) -> NDArray[np.float64]:
        """Return for each column how much the mean loss rises when that column is shuffled."""
        most = min(MAX_SHUFFLED_ROWS, MAX_SHUFFLED_VALUES // schema.num_features)
        size = min(MAX_SHUFFLES * len(data), most)
        rng = seeds.generator(self.seed, "importance")
        positions = np.resize(rng.permutation(len(data)), size)
        inputs, targets = next(data.batches_at(positions, size, model.device, None)).content
        donors = torch.from_numpy(rng.permutation(size))
        loss_function: Callable[[Tensor, Tensor], Tensor] = functional.mse_loss
        if schema.classes or schema.time:
            loss_function = partial_likelihood_loss if schema.time else functional.cross_entropy

        def loss() -> float:
            model.on_step(0)
            outputs = model.module(inputs).cpu().double()
            return float(
                loss_function(
                    outputs, targets.cpu().to(torch.long if schema.classes else outputs.dtype)
                )
            )

        unshuffled = loss()
        rises = []
        for features in inputs.split([column.num_features for column in schema.columns], dim=1):
            own = features.clone()
            features.copy_(own[donors])  # It is a view of `inputs`.
            rises.append(loss() - unshuffled)
            features.copy_(own)
        return np.array(rises)


def _calibration_sums(data: Shard, schema: Schema, model: LoadedModel) -> NDArray[np.float64]:
    """Return the row count, summed predictions and summed outcomes of each calibration bin."""
    pairs = []
    for batch in data.batches(BATCH_SIZE, model.device):
        model.on_step(0)
        inputs, targets = batch.content
        pairs.append(_predicted_and_observed(model.module(inputs).cpu().double(), targets.cpu()))
    predicted, observed = (
        torch.cat(column).double().numpy() for column in zip(*pairs, strict=True)
    )

    # A number is standardized, so the bins cover four standard deviations on each side.
    edges = 1 / (1 + np.exp(-BIN_EDGES)) if schema.classes else BIN_EDGES / 2
    sums = np.zeros((3, BINS))
    num_groups = min(len(data) // MIN_ROWS_TO_SHARE, MAX_GROUPS)
    for group in np.array_split(np.argsort(predicted, kind="stable"), num_groups):
        index = np.searchsorted(edges, predicted[group].mean())
        sums[:, index] += len(group), predicted[group].sum(), observed[group].sum()
    return sums


def _predicted_and_observed(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's predicted value and observed value, for a calibration plot.

    For a regression, these are the prediction and the target. For two classes, they are the
    probability of the second class, and whether the row belongs to it. For more classes, they are
    the probability of the most likely class, and whether that class is correct.
    """
    if outputs.shape[1] == 1:
        return outputs[:, 0], targets[:, 0]
    probabilities = outputs.softmax(1)
    if outputs.shape[1] == 2:
        return probabilities[:, 1], targets
    confidence, labels = probabilities.max(1)
    return confidence, labels == targets


def _calibration_points(bins: NDArray[np.float64], schema: Schema) -> Rows:
    """Merge calibration bins into groups of about equal size, and return the points to plot."""
    bins = bins[:, bins[0] > 0]
    sizes = bins[0]
    num_points = int(np.clip(sizes.sum() // MIN_POINT_ROWS, 1, MAX_POINTS))
    point_of_bin = ((sizes.cumsum() - sizes / 2) / sizes.sum() * num_points).astype(int)
    target = schema.target  # For classes, its mean is 0 and its scale is 1.
    points = []
    for point in np.unique(point_of_bin):
        rows, predicted, observed = bins[:, point_of_bin == point].sum(1).tolist()
        points.append(
            {
                "rows": int(rows),
                "predicted": target.mean + target.scale * predicted / rows,
                "observed": target.mean + target.scale * observed / rows,
            }
        )
    return points
