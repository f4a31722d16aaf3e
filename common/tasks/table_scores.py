"""A table's metrics, and the tallies from which the server has them for all holdouts together.

The mean of the sites' AUCs is not the AUC of their rows, and no more is that so for balanced
accuracy, RMSE or R². So a site also sends counts or sums, which do add up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..tables.schema import FEWEST_ROWS, Schema
from .scoring import Metric

EDGES = np.linspace(-8, 8, 101)[1:-1]  # between 100 bins of log-odds
BINS = len(EDGES) + 1
POOLED = ("balanced_accuracy", "auc", "rmse", "r2")  # never the mean of the sites' scores


@dataclass(frozen=True)
class TableScores:
    schema: Schema

    @property
    def metrics(self) -> dict[str, Metric]:
        if classes := len(self.schema.classes):
            return {"balanced_accuracy": _balanced} | ({"auc": _auc} if classes == 2 else {})
        return {name: partial(_of_numbers, name, self.schema.target.scale) for name in SKLEARNS}

    @property
    def size(self) -> int:
        classes = len(self.schema.classes)
        return 2 * classes + 2 * BINS * (classes == 2) if classes else 4

    def tally(self, outputs: Tensor, targets: Tensor) -> list[float]:
        """For each class its rows and its right answers, and with two, a histogram of each one's
        scores. For a number: the rows, and sums of targets, their squares and squared errors."""
        if len(targets) < FEWEST_ROWS:
            return []
        if not (classes := len(self.schema.classes)):
            given, true = outputs.double(), targets.double()
            return [len(true), *(float(x.sum()) for x in (true, true**2, (given - true) ** 2))]
        labels = targets.numpy()
        right = labels[outputs.argmax(1).numpy() == labels]
        parts = [np.bincount(some, minlength=classes) for some in (labels, right)]
        if classes == 2:
            bins = np.searchsorted(EDGES, _log_odds(outputs))
            parts += [np.bincount(bins[labels == label], minlength=BINS) for label in (0, 1)]
        return list(np.concatenate(parts).astype(float).tolist())

    def pooled(self, total: Sequence[float]) -> dict[str, float]:
        """Those scores that have a value, from the sum of the tallies."""
        if not (classes := len(self.schema.classes)):
            rows, sums, squares, errors = total
            if not (rows > 0 and errors >= 0):
                return {}
            spread = squares - sums**2 / rows
            rmse = {"rmse": math.sqrt(errors / rows) * self.schema.target.scale}
            return rmse | ({"r2": 1 - errors / spread} if spread > 1e-9 * rows else {})
        seen, right, low, high = np.split(np.array(total), np.cumsum([classes, classes, BINS]))
        if not (seen > 0).any():
            return {}
        scores = {"balanced_accuracy": float(np.mean(right[seen > 0] / seen[seen > 0]))}
        if low.sum() > 0 < high.sum():  # Within a bin, half of the pairs are in the right order.
            scores["auc"] = float(high @ (low.cumsum() - low / 2) / (low.sum() * high.sum()))
        return scores


SKLEARNS = {"mae": "mean_absolute_error", "rmse": "root_mean_squared_error", "r2": "r2_score"}


def _log_odds(outputs: Tensor) -> NDArray[np.float64]:
    return (outputs[:, 1].double() - outputs[:, 0]).numpy()


def _balanced(outputs: Tensor, targets: Tensor) -> float:
    """The mean recall of the classes that are there."""
    from sklearn.metrics import recall_score

    true, given = targets.numpy(), outputs.argmax(1).numpy()
    return float(recall_score(true, given, labels=np.unique(true), average="macro"))


def _auc(outputs: Tensor, targets: Tensor) -> float:
    from sklearn.metrics import roc_auc_score

    if targets.min() == targets.max():
        raise ValueError("all rows are of one class")
    return float(roc_auc_score(targets.numpy(), _log_odds(outputs)))


def _of_numbers(name: str, scale: float, outputs: Tensor, targets: Tensor) -> float:
    from sklearn import metrics

    if name == "r2" and targets.min() == targets.max():
        raise ValueError("all rows have one value")
    true, given = (each.double().numpy() * scale for each in (targets, outputs))
    return float(getattr(metrics, SKLEARNS[name])(true, given))
