"""A table's metrics, and how the server computes them over the holdouts of all sites together.

The mean of the sites' AUCs is not the AUC of their pooled rows, and the same goes for balanced
accuracy, RMSE and R². So each site also sends a *tally*: counts and sums that can be added up.

Of two classes, the second is the positive one, as in scikit-learn.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..tables.schema import MIN_ROWS_TO_SHARE, Schema
from ..threshold import BIN_EDGES, choose_threshold, predicted_labels
from .metrics import Metric

Counts = NDArray[Any]

BINS = len(BIN_EDGES) + 1
# These are computed from the summed tallies, and never as the mean of the sites' values.
POOLED_METRICS = (
    *("balanced_accuracy", "auc", "average_precision", "sensitivity", "specificity"),
    *("rmse", "r2", "concordance"),
)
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
    has_first_defaults: bool = False  # A run that an earlier release began keeps its metrics.
    threshold: float | None = None  # See `common/threshold.py`.

    @property
    def metrics(self) -> dict[str, Metric]:
        """Return the metric functions, by name, that suit the table's target."""
        classes = len(self.schema.classes)
        if not classes:
            scale = self.schema.target.scale
            return {name: partial(_regression_metric, name, scale) for name in REGRESSION_METRICS}
        metrics: dict[str, Metric] = {"balanced_accuracy": self._balanced_accuracy}
        if classes == 2:
            metrics["auc"] = partial(_ranking_metric, _auc)
        if classes == 2 and not self.has_first_defaults:
            metrics["average_precision"] = partial(_ranking_metric, _average_precision)
            metrics["sensitivity"] = partial(self._recall, 1)
            metrics["specificity"] = partial(self._recall, 0)
        return metrics

    @property
    def may_have_threshold(self) -> bool:
        """Return whether the run may tune the decision threshold, in case a class is rare."""
        return len(self.schema.classes) == 2 and not self.schema.is_text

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
        correct = labels[predicted_labels(outputs, self.threshold).numpy() == labels]
        counts = [np.bincount(labels, minlength=classes), np.bincount(correct, minlength=classes)]
        if classes == 2:
            bins = np.searchsorted(BIN_EDGES, _log_odds(outputs))
            counts += [np.bincount(bins[labels == label], minlength=BINS) for label in (0, 1)]
        return list(np.concatenate(counts).astype(float).tolist())

    def rows_by_class(self, tally: Sequence[float]) -> Sequence[float]:
        """Return the number of rows in each class, from a site's counts for the metrics.

        Those counts come from the method `tally`. For a regression, the result is empty.
        """
        return tally[: len(self.schema.classes)]

    def pooled(self, total: Sequence[float]) -> dict[str, float]:
        """Compute metrics such as AUC over all sites' rows, from their summed counts and sums.

        Metrics that are undefined on those rows are left out.
        """
        classes = len(self.schema.classes)
        if not classes:
            return self._pooled_regression(total)
        rows, correct, negatives, positives = self._sections(total)
        occurs = rows > 0
        if occurs.sum() < 2:
            return {}
        scores = {"balanced_accuracy": float(np.mean(correct[occurs] / rows[occurs]))}
        if negatives.sum() > 0 and positives.sum() > 0:
            scores["auc"] = _auc(negatives, positives)
            scores["average_precision"] = _average_precision(negatives, positives, are_bins=True)
            scores["sensitivity"] = float(correct[1] / rows[1])
            scores["specificity"] = float(correct[0] / rows[0])
        return {name: score for name, score in scores.items() if name in self.metrics}

    def mean_probability(self, tally: Sequence[float]) -> float:
        """Return the mean probability that the model predicts for the second of two classes.

        It is estimated from the histograms of predicted log-odds in `tally`.
        """
        _, _, negatives, positives = self._sections(tally)
        half_width = (BIN_EDGES[1] - BIN_EDGES[0]) / 2
        centers = np.append(BIN_EDGES - half_width, BIN_EDGES[-1] + half_width)
        return float(np.average(1 / (1 + np.exp(-centers)), weights=negatives + positives))

    def choose_threshold(
        self, total: NDArray[np.float64], num_rows: int, mean_probability: float
    ) -> float | None:
        """Return the probability above which to predict the second class, if either is rare.

        Otherwise return None. The threshold is chosen from the sites' summed histograms of
        predictions in `total`, and from the second class's share of the rows.

        A site with very few rows of a class withholds its counts, so `total` may cover fewer than
        `num_rows` rows. The share is then estimated by `mean_probability`, the model's mean
        prediction on all rows.
        """
        rows, _, negatives, positives = self._sections(total.tolist())
        is_complete = rows.sum() == num_rows and rows.min() > 0
        share = rows[1] / num_rows if is_complete else mean_probability
        return choose_threshold(negatives, positives, float(share))

    def _sections(self, tally: Sequence[float]) -> list[NDArray[np.float64]]:
        """Split the vector of counts that a site sends for classification metrics into its parts.

        They are each class's rows, each class's correct predictions, and two histograms of
        log-odds.
        """
        classes = len(self.schema.classes)
        return np.split(np.array(tally), np.cumsum([classes, classes, BINS]))

    def _recall(self, label: int, outputs: Tensor, targets: Tensor) -> float:
        """Return the share of a class's rows that are predicted as it. Raise ValueError if none."""
        predictions = predicted_labels(outputs[targets == label], self.threshold)
        if not len(predictions):
            raise ValueError("all rows are of one class")
        return float((predictions == label).double().mean())

    def _balanced_accuracy(self, outputs: Tensor, targets: Tensor) -> float:
        """Return the mean recall of the classes that occur among the targets.

        Raises ValueError if only one class occurs, since the result would be the plain accuracy.
        """
        labels = np.unique(targets.numpy()).tolist()
        if len(labels) < 2:
            raise ValueError("all rows are of one class")
        return float(np.mean([self._recall(label, outputs, targets) for label in labels]))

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


def _ranking_metric(
    of_counts: Callable[[Counts, Counts], float], outputs: Tensor, targets: Tensor
) -> float:
    """Return a metric that ranks rows by their log-odds. Raise ValueError if one class occurs."""
    if targets.min() == targets.max():
        raise ValueError("all rows are of one class")
    log_odds = _log_odds(outputs)
    if np.isnan(log_odds).any():
        raise ValueError("an output is NaN")
    ranks = np.unique(log_odds, return_inverse=True)[1]
    labels = targets.numpy()
    return of_counts(np.bincount(ranks, 1 - labels), np.bincount(ranks, labels))


def _auc(negatives: Counts, positives: Counts) -> float:
    """Return the area under the ROC curve, from each class's row counts at each score.

    The scores are in ascending order. The area is the share of (positive, negative) pairs that are
    ranked correctly. A tie counts half.
    """
    correct_pairs = positives @ (negatives.cumsum() - negatives / 2)
    return float(correct_pairs / (negatives.sum() * positives.sum()))


def _average_precision(negatives: Counts, positives: Counts, are_bins: bool = False) -> float:
    """Return the average precision, which summarizes a classifier's precision-recall curve.

    `negatives` and `positives` count each class's rows at each score, in ascending order of score.
    Each positive row contributes the precision among all rows that score at least as high. With
    `are_bins`, the counts are of histogram bins, and each row is taken to rank in the middle of its
    bin.
    """
    positives, rows = positives[::-1], (negatives + positives)[::-1]
    found, flagged = positives.cumsum(), rows.cumsum()
    if are_bins:
        found, flagged = found - (positives - 1) / 2, flagged - (rows - 1) / 2
    return float(positives @ (found / flagged) / positives.sum())


def _regression_metric(name: str, scale: float, outputs: Tensor, targets: Tensor) -> float:
    """Return a regression metric. `scale` converts standardized values to the target's unit."""
    from sklearn import metrics

    if name == "r2" and targets.min() == targets.max():
        raise ValueError("all rows have one value")
    actual = targets.double().numpy() * scale
    predicted = outputs.double().numpy() * scale
    return float(getattr(metrics, REGRESSION_METRICS[name])(actual, predicted))
