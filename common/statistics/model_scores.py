"""Statistics that clients compute with the global model, such as its validation scores.

Each client sends a vector, and the server needs only the sum of these vectors. Secure aggregation
can therefore hide each client's part, which it cannot do for scores that are reported by client.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..client_data import ClientData
from ..data.shard import OnStep, Shard
from ..errors import BadReplyError
from ..messages import EvaluateResponse
from ..privacy.mechanisms import hides_site_sums
from ..settings import Experiment
from . import Statistic, fixed_point

MEAN_PROBABILITY = "mean_probability"  # Of a table's second class. It needs no row's label.


@dataclass(frozen=True)
class LoadedModel:
    """The global model as loaded on a client, with the means to score it on that client's data."""

    module: nn.Module
    device: torch.device
    evaluate: Callable[[Shard], EvaluateResponse]  # Returns only what the client may send.
    on_step: OnStep = lambda done: None
    tally: Callable[[Shard], Sequence[float]] = lambda data: ()  # It may be sent only under masks.


@dataclass(frozen=True)
class ModelStatistic(Statistic):
    """A statistic of the global model, which the server sends with the request."""

    def compute_for_model(self, client: ClientData, model: LoadedModel) -> Tensor:
        """Compute this statistic, as an int64 vector, for one client's data and the model."""
        raise NotImplementedError


@dataclass(frozen=True)
class HoldoutTally(ModelStatistic):
    """The counts, such as correct predictions by class, that score a model on held-out rows.

    A site sends them under secure aggregation, so the server sees only the sum over all sites.
    """

    tally_size: int

    def length(self) -> int:
        """Return the length of the integer vector that encodes a site's counts on held-out rows."""
        return fixed_point.DIGITS * self.tally_size

    def check(self, experiment: Experiment) -> None:
        """Raise BadReplyError unless a site may send its counts by class on held-out rows.

        The run must let sites send scores, and secure aggregation must hide each site's counts.
        """
        if not (experiment.receives_scores and hides_site_sums(experiment)):
            raise BadReplyError("it sends its holdout's counts by class only under masks")

    def compute_for_model(self, client: ClientData, model: LoadedModel) -> Tensor:
        """Score the model on a site's held-out rows, and encode the resulting counts as integers.

        The counts, such as correct predictions by class, are all zero if there are fewer than five
        held-out rows.
        """
        return fixed_point.encode(model.tally(client.part("holdout")) or np.zeros(self.tally_size))


class ValidationTotal(NamedTuple):
    """The scores on all clients' validation samples together."""

    samples: int
    means: dict[str, float]  # Each score's mean over the clients that have one, weighted by size.
    tally: NDArray[np.float64]  # For a table, the counts and sums behind scores such as AUC.


@dataclass(frozen=True)
class ValidationScores(ModelStatistic):
    """A client's validation scores, weighted by its sample count so that they can be summed."""

    metrics: Sequence[str]
    tally_size: int

    def length(self) -> int:
        """Return the length of the integer vector that encodes a client's validation scores.

        It holds the sample count, a weight and a weighted score for each metric, and the counts
        from which metrics such as AUC are computed over all sites.
        """
        return fixed_point.DIGITS * (1 + 2 * len(self.metrics) + self.tally_size)

    def compute_for_model(self, client: ClientData, model: LoadedModel) -> Tensor:
        """Score the model on a client's validation samples, and encode the scores as integers.

        A score that the site must not share is sent as zeros.
        """
        sent = model.evaluate(client.part("validation"))
        size = sent.tokens or sent.samples
        weights = np.array([size * (name in sent.scores) for name in self.metrics])
        sums = weights * [sent.scores.get(name, 0) for name in self.metrics]
        tally = sent.tally or np.zeros(self.tally_size)
        return fixed_point.encode(sent.samples, weights, sums, tally)

    def read(self, total: NDArray[np.int64]) -> ValidationTotal:
        """Decode the validation scores over all clients from the sum of their vectors."""
        sections = np.cumsum([1, len(self.metrics), len(self.metrics)])
        samples, weights, sums, tally = np.split(fixed_point.decode(total), sections)
        means = {
            name: float(weighted_sum / weight)
            for name, weight, weighted_sum in zip(self.metrics, weights, sums, strict=True)
            if weight > 0
        }
        return ValidationTotal(int(samples[0]), means, tally)
