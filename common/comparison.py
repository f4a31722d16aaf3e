"""A site's scores together and alone: as a row of sites.csv, and in words."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .messages import Comparison
from .spreadsheets import csv_bytes

FILE = "sites.csv"
WAYS = ("together", "alone")
SHARES = ("accuracy", "balanced_accuracy")  # shown as percentages
ORDER = (*SHARES, "auc", "mae", "rmse", "r2")
CAVEAT = (
    "The brackets hold 95% intervals. A small holdout proves little: on 40 rows, an accuracy of "
    "80% may really be anything from 65 to 90%."
)

Row = dict[str, Any]


def row_of(site: str, told: Comparison) -> Row:
    """A cell that has no value is None."""
    both = told.together.keys() & told.alone.keys()
    names = [*(name for name in ORDER if name in both), *sorted(both - {*ORDER})]
    scores = {f"{name}_{way}": getattr(told, way)[name] for name in names for way in WAYS}
    figures = {column: score.value for column, score in scores.items()}
    figures |= {f"{c}_{end}": getattr(s, end) for c, s in scores.items() for end in ("low", "high")}
    gain, judged = told.gain, told.judged_by in both and not math.isnan(told.gain.value)
    better = "together" if gain.value > 0 else "alone" if gain.value < 0 else "neither"
    return {
        "site": site,
        "samples": told.samples,
        "holdout_samples": told.holdout_samples,
        **{column: value if abs(value) < 1e100 else None for column, value in figures.items()},
        "judged_by": told.judged_by if judged else None,
        "better": better if judged else None,
        "beyond_chance": ("yes" if gain.low > 0 or gain.high < 0 else "no") if judged else None,
    }


def metrics_in(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    columns = dict.fromkeys(column for row in rows for column in row)
    return [c.removesuffix("_together") for c in columns if c.endswith("_together")]


def as_csv(rows: Sequence[Row]) -> bytes:
    names = list(dict.fromkeys(column for row in rows for column in row))
    return csv_bytes(names, ([row.get(name) for name in names] for row in rows))


def with_interval(row: Mapping[str, Any], metric: str, way: str) -> str:
    value, low, high = (row.get(f"{metric}_{way}{end}") for end in ("", "_low", "_high"))
    if value is None:
        return "none"
    form = ".1%" if metric in SHARES else ",.0f" if 1000 <= abs(value) < 1e12 else "#.3g"
    interval = "" if low is None or high is None else f" [{low:{form}}, {high:{form}}]"
    return f"{value:{form}}{interval}"


def verdict(row: Mapping[str, Any]) -> str:
    if row.get("better") not in WAYS:
        return "no difference" if row.get("better") else "no verdict"
    doubt = "" if row["beyond_chance"] == "yes" else ", but it may be chance"
    return f"better off {row['better']}{doubt}"


def describe(row: Row) -> str:
    """By the metric that decides."""
    metrics = [row["judged_by"]] if row["judged_by"] else metrics_in([row])[:1]
    scores = "".join(f"{_both(row, name)}: " for name in metrics)
    return f"{row['site']}, on {row['holdout_samples']:,} held out: {scores}{verdict(row)}."


def in_full(row: Row) -> list[str]:
    """For the site itself."""
    if not (metrics := metrics_in([row])):
        return ["This site has no scores on a holdout, by which to compare with training alone."]
    by = f"By {row['judged_by']}" if row["judged_by"] else "Without an accuracy or a loss"
    return [
        f"On this site's holdout of {row['holdout_samples']:,}:",
        *(f"  {_both(row, name)}" for name in metrics),
        f"{by}: {'this site is ' * (row['better'] in WAYS)}{verdict(row)}.",
        CAVEAT,
    ]


def _both(row: Row, metric: str) -> str:
    return f"{metric} " + ", ".join(f"{with_interval(row, metric, way)} {way}" for way in WAYS)
