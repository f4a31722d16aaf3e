"""The name, explanation and number format of each metric, for people to read.

The terminal, the report and the dashboard all take them from `metric_info`. Files and settings use
a metric's key instead, such as `balanced_accuracy`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

# The data that a score was measured on, by the first word of its column in metrics.csv.
SOURCE_NAMES = {
    "test": "the test set",
    "holdout": "the sites' holdouts",
    "validation": "the validation sets",
    "train": "the training data",
}


@dataclass(frozen=True)
class MetricInfo:
    """How to name, explain and format one metric."""

    key: str
    label: str  # The name inside a sentence, such as "balanced accuracy" or "AUC".
    meaning: str
    higher_is_better: bool | None  # None for a user's own metric.
    # A "share" is shown as a percentage. An "index" also lies between 0 and 1, but is not a share
    # of the samples, and is shown as a plain number.
    kind: Literal["share", "index", "number"] = "number"

    @property
    def title(self) -> str:
        """Return the name for a heading or an axis. A user's metric keeps its spelling."""
        return self.label[0].upper() + self.label[1:] if self.key in METRICS else self.label

    @property
    def direction(self) -> str:
        """Return "higher is better" or "lower is better", or "" if that is not known."""
        if self.higher_is_better is None:
            return ""
        return "higher is better" if self.higher_is_better else "lower is better"

    @property
    def explanation(self) -> str:
        """Return one line that says what the metric measures, and which direction is better."""
        return f"{self.meaning} {self.direction.capitalize()}." if self.direction else self.meaning

    @property
    def is_percent(self) -> bool:
        """Return whether the metric is shown as a percentage."""
        return self.kind == "share"

    @property
    def is_between_0_and_1(self) -> bool:
        """Return whether every value of the metric lies between 0 and 1."""
        return self.kind != "number"

    def digits(self, value: float) -> str:
        """Format a value without its unit, for a table whose heading has it: "91.2" or "0.912"."""
        if self.is_percent:
            return f"{100 * value:.1f}"
        size = abs(value)
        if 999.95 <= size < 1e12:
            return f"{value:,.0f}"
        if size < 1 and (size == 0 or self.kind == "index" or self.key == "r2"):
            return f"{value:.3f}"
        return f"{value:#.3g}" if size < 0.9995 else f"{value:#.4g}"

    def format(self, value: float) -> str:
        """Format a value: "91.2%" for an accuracy, and "0.912" for an AUC."""
        return f"{self.digits(value)}%" if self.is_percent else self.digits(value)

    def format_interval(self, low: float, high: float) -> str:
        """Format the ends of a confidence interval: "65.2% to 89.5%"."""
        return f"{self.format(low)} to {self.format(high)}"

    def format_difference(self, value: float) -> str:
        """Format a difference or a standard deviation: "2.5 percentage points" or "0.025"."""
        return f"{self.digits(value)} percentage points" if self.is_percent else self.digits(value)


# The built-in metrics, in the order in which pages show them.
METRICS = {
    info.key: info
    for info in (
        MetricInfo(
            "accuracy", "accuracy", "The share of predictions that are right.", True, "share"
        ),
        MetricInfo("loss", "loss", "The prediction error that training minimizes.", False),
        MetricInfo(
            "perplexity",
            "perplexity",
            "Roughly how many tokens the model is choosing between at each step. 1 is perfect.",
            False,
        ),
        MetricInfo(
            "balanced_accuracy",
            "balanced accuracy",
            "The mean of the classes' accuracies, so a rare class counts as much as a common one.",
            True,
            "share",
        ),
        MetricInfo(
            "auc",
            "AUC",
            "How often a positive case ranks above a negative one: 0.5 is chance, 1 is perfect.",
            True,
            "index",
        ),
        MetricInfo(
            "average_precision",
            "average precision",
            "How many of the top-ranked cases are truly positive, averaged over all thresholds.",
            True,
            "index",
        ),
        MetricInfo(
            "sensitivity",
            "sensitivity",
            "The share of positive cases that the model finds.",
            True,
            "share",
        ),
        MetricInfo(
            "specificity",
            "specificity",
            "The share of negative cases that the model calls negative.",
            True,
            "share",
        ),
        MetricInfo(
            "concordance",
            "concordance",
            "How often the case with the earlier event is given the higher risk: 0.5 is chance.",
            True,
            "index",
        ),
        MetricInfo("mae", "MAE", "The mean absolute error, in the target's units.", False),
        MetricInfo(
            "rmse",
            "RMSE",
            "The root mean squared error, in the target's units. Large errors count more.",
            False,
        ),
        MetricInfo(
            "r2",
            "R²",
            "How much of the target's variance the model explains: 0 is none, 1 is all.",
            True,
        ),
    )
}


def metric_info(key: str) -> MetricInfo:
    """Return how to show the metric `key`. A user's own metric is a plain number under its key."""
    return METRICS.get(key) or MetricInfo(key, key, "A metric that your own code defines.", None)


def describe_cases(key: str, positive_class: str) -> str:
    """Say which rows a sensitivity or specificity is measured on. Other metrics give ""."""
    word = {"sensitivity": "with", "specificity": "without"}.get(key)
    return f"among rows {word} {positive_class}" if word and positive_class else ""


def format_scores(scores: Mapping[str, float], limit: int | None = None) -> str:
    """Return a list such as "accuracy 91.2%, loss 0.312", with at most `limit` metrics.

    A user's own metrics come first.
    """
    keys = [*(key for key in scores if key not in METRICS), *(k for k in METRICS if k in scores)]
    return ", ".join(
        f"{info.label} {info.format(scores[info.key])}"
        if math.isfinite(scores[info.key])
        else f"no {info.label}"
        for info in map(metric_info, keys[:limit])
    )
