"""The probability above which a model of two classes predicts the second one.

A rare class is seldom more likely than the other, so at a threshold of 0.5 a model never predicts
it. The run then chooses a lower one on the validation rows. None stands for 0.5 throughout.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .errors import InputError
from .updates.layout import EXTRA

# The name of its column in metrics.csv, of its tensor beside a model, and of its file metadata.
THRESHOLD = "threshold"
RARE_SHARE = 0.1  # A class is rare if it has less than this share of the rows.
MIN_ROWS_OF_CLASS = 20  # With fewer, the best threshold on the rows is mostly chance.
BIN_EDGES = np.linspace(-8, 8, 101)[1:-1]  # The inner edges of a histogram of log-odds.


def logit(probability: float) -> float:
    """Return the log-odds of a probability."""
    return math.log(probability / (1 - probability))


def predicted_labels(logits: Tensor, threshold: float | None) -> Tensor:
    """Return the label that a classifier predicts for each row of logits."""
    if threshold is None:
        return logits.argmax(1)
    return (logits[:, 1].double() - logits[:, 0] > logit(threshold)).long()


def choose_threshold(
    negatives: NDArray[np.float64], positives: NDArray[np.float64], share: float
) -> float | None:
    """Return the probability above which to predict the second class, or None if neither is rare.

    The threshold maximizes the balanced accuracy, which is the mean of the two classes' recalls. If
    a class has too few rows for that search, the result is `share`. That is the best threshold for
    a model whose predicted probabilities are accurate.

    Args:
        negatives: The histogram of the log-odds that the model gives to rows of the first class.
        positives: The same for the second class.
        share: The second class's share of the rows.
    """
    if not min(share, 1 - share) < RARE_SHARE:
        return None
    log_odds = logit(min(max(share, 1e-6), 1 - 1e-6))
    if min(negatives.sum(), positives.sum()) >= MIN_ROWS_OF_CLASS:
        # Youden's J at each edge: the specificity, less the share of positives that are missed.
        youden = (negatives.cumsum() / negatives.sum() - positives.cumsum() / positives.sum())[:-1]
        if youden.max() > 0:
            tied = BIN_EDGES[youden == youden.max()]
            log_odds = tied[len(tied) // 2]
    nearer_end = float(f"{1 / (1 + math.exp(abs(log_odds))):.3g}")
    return nearer_end if log_odds < 0 else round(1 - nearer_end, 12)


def latest_threshold(rows: Sequence[Mapping[str, Any]]) -> float | None:
    """Return the decision threshold of the last scored round in these rows of metrics.csv."""
    scored = (row for row in reversed(rows) if THRESHOLD in row or "validation_samples" in row)
    return next((row.get(THRESHOLD) for row in scored), None)


def as_tensors(threshold: float | None) -> dict[str, Tensor]:
    """Return a decision threshold as tensors, to send to clients with the global model."""
    if threshold is None:
        return {}
    return {EXTRA + THRESHOLD: torch.tensor([threshold], dtype=torch.float64)}


def as_metadata(threshold: float | None) -> dict[str, str]:
    """Return a classifier's decision threshold as metadata for a safetensors or ONNX file."""
    return {} if threshold is None else {THRESHOLD: repr(threshold)}


def single_answer_notes(
    answers: Collection[str | None], classes: Sequence[str], count: int
) -> list[str]:
    """Return a warning if a model of two classes with no threshold gives one answer to many inputs.

    `answers` are the different classes that it has predicted for `count` inputs.
    """
    if len(classes) != 2 or count < MIN_ROWS_OF_CLASS or len(answers) != 1 or None in answers:
        return []
    [answer] = answers
    return [
        f"Warning: all {count:,} predictions are {answer}. The model has no stored threshold, so "
        f"it predicts {classes[1]} only above a probability of 0.5. If a class is rare, give "
        f"--threshold, such as the share of {classes[1]} in your data."
    ]


def describe_threshold(threshold: float, classes: Sequence[str]) -> str:
    """Return a sentence that says which class a model predicts at this threshold.

    Raises InputError unless there are two classes.
    """
    if len(classes) != 2:
        raise InputError("--threshold is for a model with two named classes. Leave it out.")
    negative, positive = classes
    return (
        f"The prediction is {positive} where its probability is above {threshold:g}, and "
        f"otherwise {negative}."
    )
