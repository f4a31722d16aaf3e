"""Reading a row of metrics. The server's test set speaks first, and else the clients' holdouts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.text import count, duration, figure
from ..state import Row

HEADLINE = (
    *("round", "test_accuracy", "test_loss", "holdout_accuracy", "holdout_loss", "train_loss"),
    *("epsilon", "participants", "dropped", "seconds", "staleness", "clock"),
)


def score(row: Mapping[str, Any], name: str) -> float | None:
    """The figure that speaks for a metric, such as "accuracy"."""
    values = (row.get(f"{source}_{name}", math.nan) for source in ("test", "holdout"))
    return next((value for value in values if not math.isnan(value)), None)


def last_scored(rows: Sequence[Row]) -> Row:
    return next((row for row in reversed(rows) if names_in(row)), {})


def names_in(row: Mapping[str, Any]) -> list[str]:
    """Its columns that are scores, and no spread, count or share of one."""
    names = (name for name in row if name.startswith(("test_", "holdout_")))
    details = ("test_accuracy_", "test_classes_never_predicted", "holdout_clients")
    spreads = {f"{name}_std" for name in row if name.startswith("holdout_")}
    return [name for name in names if not (name.startswith(details) or name in spreads)]


def is_ranked(row: Row) -> bool:
    """Of a user's other scores, nobody knows whether more is better."""
    return score(row, "loss") is not None or score(row, "accuracy") is not None


def best_row(rows: Sequence[Row]) -> Row:
    """The first with the highest accuracy, or with the lowest loss if the task has no accuracy."""

    def merit(row: Row) -> float:
        accuracy = score(row, "accuracy")
        return -(score(row, "loss") or 0) if accuracy is None else accuracy

    return max(filter(is_ranked, rows), key=merit, default={})


def headline(row: Row) -> Row:
    """The figures that `describe_round` puts into words, for an event. JSON has no NaN."""
    return {name: row[name] for name in HEADLINE if math.isfinite(row.get(name, math.nan))}


def describe_scores(row: Row) -> list[str]:
    parts = []
    if math.isfinite(row.get("test_accuracy", math.nan)):
        parts += [f"accuracy {row['test_accuracy']:.2%}"]
    if "test_loss" in row:
        parts += [f"test loss {row['test_loss']:.3f}"]
    if "holdout_accuracy" in row:
        spread = 100 * row["holdout_accuracy_std"]
        parts += [f"holdout accuracy {row['holdout_accuracy']:.2%} ± {spread:.1f}"]
    elif "holdout_loss" in row:
        parts += [f"holdout loss {row['holdout_loss']:.3f} ± {row['holdout_loss_std']:.3f}"]
    own = [name for name in names_in(row) if name.partition("_")[2] not in ("accuracy", "loss")]
    finite = sorted((n for n in own if math.isfinite(row[n])), key=lambda n: n[0] != "t")
    return parts + [f"{name.replace('_', ' ', 1)} {figure(row[name])}" for name in finite[:3]]


def describe_round(row: Row, rounds: int) -> str:
    parts = describe_scores(row)
    if "train_loss" in row:
        parts += [f"train loss {row['train_loss']:.3f}"]
    if "epsilon" in row:
        parts += [f"epsilon {row['epsilon']:,.3f}"]
    if row["round"] and "participants" in row:
        parts += [count(row["participants"], "client")]
        parts += [f"{row['dropped']} dropped"] if row["dropped"] else []
        parts += [f"staleness {row['staleness']:.1f}"] if "staleness" in row else []
        parts += [f"clock {row['clock']:,.1f}"] if "clock" in row else []
        parts += [duration(row["seconds"])]
    return f"Round {row['round']}/{rounds}: {', '.join(parts) or 'not evaluated'}"
