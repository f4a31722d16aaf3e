"""Reading a row of metrics. The server's test set speaks first, and else the clients' holdouts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.text import count, duration
from ..state import Row

HEADLINE = (
    *("round", "test_accuracy", "test_loss", "holdout_accuracy", "holdout_loss", "train_loss"),
    *("epsilon", "participants", "dropped", "seconds"),
)


def score(row: Mapping[str, Any], name: str) -> float | None:
    """The figure that speaks for a metric, such as "accuracy"."""
    value: float | None = row.get(f"test_{name}", row.get(f"holdout_{name}"))
    return value


def last_scored(rows: Sequence[Row]) -> Row:
    return next((row for row in reversed(rows) if score(row, "loss") is not None), {})


def best_row(rows: Sequence[Row]) -> Row:
    """The first with the highest accuracy, or with the lowest loss if the task has no accuracy."""

    def merit(row: Row) -> float:
        accuracy = score(row, "accuracy")
        return -(score(row, "loss") or 0) if accuracy is None else accuracy

    return max((row for row in rows if score(row, "loss") is not None), key=merit, default={})


def headline(row: Row) -> Row:
    """The figures that `describe_round` puts into words, for an event. JSON has no NaN."""
    return {name: row[name] for name in HEADLINE if math.isfinite(row.get(name, math.nan))}


def describe_scores(row: Row) -> list[str]:
    parts = []
    if "test_accuracy" in row:
        parts += [f"accuracy {row['test_accuracy']:.2%}"]
    if "test_loss" in row:
        parts += [f"test loss {row['test_loss']:.3f}"]
    if "holdout_accuracy" in row:
        spread = 100 * row["holdout_accuracy_std"]
        parts += [f"holdout accuracy {row['holdout_accuracy']:.2%} ± {spread:.1f}"]
    elif "holdout_loss" in row:
        parts += [f"holdout loss {row['holdout_loss']:.3f} ± {row['holdout_loss_std']:.3f}"]
    return parts


def describe_round(row: Row, rounds: int) -> str:
    parts = describe_scores(row)
    if "train_loss" in row:
        parts += [f"train loss {row['train_loss']:.3f}"]
    if "epsilon" in row:
        parts += [f"epsilon {row['epsilon']:,.3f}"]
    if row["round"] and "participants" in row:
        parts += [count(row["participants"], "client")]
        parts += [f"{row['dropped']} dropped"] if row["dropped"] else []
        parts += [duration(row["seconds"])]
    return f"Round {row['round']}/{rounds}: {', '.join(parts) or 'not evaluated'}"
