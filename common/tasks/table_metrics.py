"""A table's metrics, and how the server computes them over the holdouts of all sites together.

The mean of the sites' AUCs is not the AUC of their pooled rows, and the same goes for balanced
accuracy, RMSE and R². So each site also sends a *tally*: counts and sums that can be added up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..tables.schema import MIN_ROWS_TO_SHARE, Schema
from .metrics import Metric

BIN_EDGES = np.linspace(-8, 8, 101)[1:-1]  # The inner edges of a histogram of log-odds.
BINS = len(BIN_EDGES) + 1
# These are computed from the summed tallies, and never as the mean of the sites' values.
POOLED_METRICS = ("balanced_accuracy", "auc", "rmse", "r2")
# The function in sklearn.metrics for each regression metric.
REGRESSION_METRICS = {
    "mae": "mean_absolute_error",
    "rmse": "root_mean_squared_error",
    "r2": "r2_score",
}


@dataclass(frozen=True)
class TableMetrics:
    """Computes a table's classification or regression metrics, at one site or across sites."""

    schema: Schema

    @property
    def metrics(self) -> dict[str, Metric]:
        """Return the metric functions, by name, that suit the table's target."""
        classes = len(self.schema.classes)
        if classes == 2:
            return {"balanced_accuracy": _balanced_accuracy, "auc": _auc}
        if classes:
            return {"balanced_accuracy": _balanced_accuracy}
        scale = self.schema.target.scale
        return {name: partial(_regression_metric, name, scale) for name in REGRESSION_METRICS}

    @property
    def size(self) -> int:
        """Return how many counts and sums a site sends for metrics that are pooled over sites."""
        classes = len(self.schema.classes)
        if classes == 2:
            return 2 * classes + 2 * BINS
        return 2 * classes if classes else 4

    def tally(self, outputs: Tensor, targets: Tensor) -> list[float]:
        """Return the counts and sums from which the server computes metrics over all sites.

        A site with too few rows sends nothing. For classification, they are each class's rows and
        correct predictions. With two classes, a histogram of each class's log-odds follows. For
        regression, they are the number of rows and the sums of the targets, the squared targets and
        the squared errors.
        """
        if len(targets) < MIN_ROWS_TO_SHARE:
            return []
        classes = len(self.schema.classes)
        if not classes:
            actual = targets.double()
            squared_errors = (outputs.double() - actual) ** 2
            return [len(actual), *(float(x.sum()) for x in (actual, actual**2, squared_errors))]
        labels = targets.numpy()
        correct = labels[outputs.argmax(1).numpy() == labels]
        counts = [np.bincount(labels, minlength=classes), np.bincount(correct, minlength=classes)]
        if classes == 2:
            bins = np.searchsorted(BIN_EDGES, _log_odds(outputs))
            counts += [np.bincount(bins[labels == label], minlength=BINS) for label in (0, 1)]
        return list(np.concatenate(counts).astype(float).tolist())

    def rows_by_class(self, tally: Sequence[float]) -> Sequence[float]:
        """Return each class's number of rows in a tally. A regression has no classes."""
        return tally[: len(self.schema.classes)]

    def pooled(self, total: Sequence[float]) -> dict[str, float]:
        """Compute metrics such as AUC over all sites' rows, from their summed counts and sums.

        Metrics that are undefined on those rows are left out.
        """
        classes = len(self.schema.classes)
        if not classes:
            return self._pooled_regression(total)
        sections = np.cumsum([classes, classes, BINS])
        rows, correct, negatives, positives = np.split(np.array(total), sections)
        occurs = rows > 0
        if occurs.sum() < 2:
            return {}
        scores = {"balanced_accuracy": float(np.mean(correct[occurs] / rows[occurs]))}
        if negatives.sum() > 0 and positives.sum() > 0:
            # AUC is the share of (positive, negative) pairs that are ranked correctly. Of the
            # pairs within one bin, half are counted as correct.
            correct_pairs = positives @ (negatives.cumsum() - negatives / 2)
            scores["auc"] = float(correct_pairs / (negatives.sum() * positives.sum()))
        return scores

    def _pooled_regression(self, total: Sequence[float]) -> dict[str, float]:
        """Compute RMSE, in the target's own unit, and R² from the sites' summed counts and sums."""
        rows, target_sum, target_squares, squared_errors = total
        if not (rows > 0 and squared_errors >= 0):
            return {}
        scores = {"rmse": math.sqrt(squared_errors / rows) * self.schema.target.scale}
        squared_deviations = target_squares - target_sum**2 / rows
        if squared_deviations > 1e-9 * rows:
            scores["r2"] = 1 - squared_errors / squared_deviations
        return scores


def _log_odds(outputs: Tensor) -> NDArray[np.float64]:
    """Return the log-odds of the second class, from the logits of two classes."""
    return (outputs[:, 1].double() - outputs[:, 0]).numpy()


def _balanced_accuracy(outputs: Tensor, targets: Tensor) -> float:
    """Return the mean recall of the classes that occur among the targets.

    Raises ValueError if only one class occurs, since the result would be the plain accuracy.
    """
    from sklearn.metrics import recall_score

    if targets.min() == targets.max():
        raise ValueError("all rows are of one class")
    labels = targets.numpy()
    predictions = outputs.argmax(1).numpy()
    return float(recall_score(labels, predictions, labels=np.unique(labels), average="macro"))


def _auc(outputs: Tensor, targets: Tensor) -> float:
    """Return the area under the ROC curve. Raise ValueError if only one class occurs."""
    from sklearn.metrics import roc_auc_score

    if targets.min() == targets.max():
        raise ValueError("all rows are of one class")
    return float(roc_auc_score(targets.numpy(), _log_odds(outputs)))


def _regression_metric(name: str, scale: float, outputs: Tensor, targets: Tensor) -> float:
    """Return a regression metric. `scale` converts standardized values to the target's unit."""
    from sklearn import metrics

    if name == "r2" and targets.min() == targets.max():
        raise ValueError("all rows have one value")
    actual = targets.double().numpy() * scale
    predicted = outputs.double().numpy() * scale
    return float(getattr(metrics, REGRESSION_METRICS[name])(actual, predicted))
