"""Format a site's comparison of federated and local training, as text and for sites.csv.

A site scores two models on its holdout: the federation's ("together") and one that it trained on
its own data ("alone"). A row has the columns METRIC_MODE, METRIC_MODE_low and METRIC_MODE_high for
each score and its 95% confidence interval. If the site has withheld metrics, `withheld` names them.
With --leave-site-out, METRIC_unseen is the score on all its rows of a model that never saw it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from .messages import Comparison, EvaluateResponse
from .metric_info import metric_info
from .privacy.small_counts import MIN_ROWS_TO_SHARE
from .safe_csv import csv_bytes
from .text import align_columns

FILE = "sites.csv"
TRAINING_MODES = ("together", "alone")
# The order of the columns of sites.csv. Other metrics follow alphabetically.
METRIC_ORDER = (
    *("accuracy", "balanced_accuracy", "sensitivity", "specificity"),
    *("auc", "average_precision", "concordance", "mae", "rmse", "r2"),
)
CAVEAT = "Brackets give the 95% confidence interval (CI), which is wide where a holdout is small."

SiteRow = Mapping[str, Any]


def row_of(site: str, comparison: Comparison) -> dict[str, Any]:
    """Convert a site's scores with federated and local training to a row of sites.csv.

    A score that is not finite becomes None.
    """
    shared = comparison.together.keys() & comparison.alone.keys()
    metrics = [name for name in METRIC_ORDER if name in shared] + sorted(shared - {*METRIC_ORDER})
    scores = {
        f"{metric}_{mode}": getattr(comparison, mode)[metric]
        for metric in metrics
        for mode in TRAINING_MODES
    }
    values = {column: score.value for column, score in scores.items()}
    for column, score in scores.items():
        values |= {f"{column}_low": score.low, f"{column}_high": score.high}
    row = {
        "site": site,
        "samples": comparison.samples,
        "holdout_samples": comparison.holdout_samples,
        **{column: value if abs(value) < 1e100 else None for column, value in values.items()},
    }
    if comparison.withheld:
        row["withheld"] = " ".join(comparison.withheld)

    gain = comparison.gain
    judged_by = comparison.judged_by if comparison.judged_by in shared else None
    if not judged_by or math.isnan(gain.value):
        return row | {"judged_by": judged_by, "better": None, "beyond_chance": None}
    better = "neither"
    if gain.value:
        better = "together" if gain.value > 0 else "alone"
    beyond_chance = "yes" if gain.low > 0 or gain.high < 0 else "no"
    return row | {
        "judged_by": comparison.judged_by,
        "better": better,
        "beyond_chance": beyond_chance,
    }


def unseen_row(site: str, scores: EvaluateResponse) -> dict[str, Any]:
    """Return one site's entries in sites.csv for `--leave-site-out`.

    That option fits a model on all the other sites, and scores it at this site. Each score goes
    into a column named METRIC_unseen.
    """
    names = {*scores.scores, *scores.undefined, *scores.withheld}
    metrics = [name for name in METRIC_ORDER if name in names] + sorted(names - {*METRIC_ORDER})
    row: dict[str, Any] = {"site": site, "unseen_samples": scores.samples}
    for metric in metrics:
        value = scores.scores.get(metric, math.nan)
        row[f"{metric}_unseen"] = value if abs(value) < 1e100 else None
    return row | ({"unseen_withheld": " ".join(scores.withheld)} if scores.withheld else {})


def unseen_scores(row: SiteRow) -> dict[str, str]:
    """Format a site's scores with a model that was fitted only on the other sites, by metric."""
    row = {**row, "withheld": row.get("unseen_withheld", "")}
    metrics = (column.removesuffix("_unseen") for column in row if column.endswith("_unseen"))
    return {metric: format_score(row, metric, "unseen") for metric in metrics}


def describe_unseen(row: SiteRow, first: str) -> str:
    """Describe a site's scores with a model that was fitted only on the other sites.

    The metric `first` is named first.
    """
    by_metric = sorted(unseen_scores(row).items(), key=lambda pair: pair[0] != first)
    scores = [f"{metric_info(metric).label} {text}" for metric, text in by_metric]
    return f"{row['site']}, with a model fitted on the other sites: {', '.join(scores[:3])}."


def merge_rows(compared: Sequence[SiteRow], unseen: Sequence[SiteRow]) -> list[dict[str, Any]]:
    """Join the sites' --compare-alone and --leave-site-out scores into one row for each site."""
    others = list(compared)
    rows = []
    for row in unseen:
        index = next((i for i, other in enumerate(others) if other["site"] == row["site"]), None)
        rows.append({**({} if index is None else others.pop(index)), **row})
    return [*rows, *map(dict, others)]


def as_csv(rows: Sequence[SiteRow]) -> bytes:
    """Return the sites' scores as the content of sites.csv. A missing score is an empty cell."""
    columns = _all_columns(rows)
    return csv_bytes(columns, ([row.get(column) for column in columns] for row in rows))


def compared_metrics(rows: Sequence[SiteRow]) -> list[str]:
    """Return the names of the metrics that any of the rows of sites.csv has."""
    return [c.removesuffix("_together") for c in _all_columns(rows) if c.endswith("_together")]


def _all_columns(rows: Sequence[SiteRow]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def format_score(row: SiteRow, metric: str, mode: str) -> str:
    """Format a site's score with its confidence interval, as in "80.0% (65.2% to 89.5%)".

    The score is that of the federated model ("together") or of the site's own ("alone").
    """
    value, low, high = (row.get(f"{metric}_{mode}{end}") for end in ("", "_low", "_high"))
    if value is None:
        return "withheld" if metric in row.get("withheld", "").split() else "none"
    info = metric_info(metric)
    if low is None or high is None:
        return info.format(value)
    return f"{info.format(value)} ({info.format_interval(low, high)})"


def format_both_scores(row: SiteRow, metric: str) -> str:
    """Format a site's scores with the federated model and with its own model, in one metric.

    An example is "0.850 (0.707 to 0.994) together, 0.848 (0.679 to 1.000) alone".
    """
    return ", ".join(f"{format_score(row, metric, mode)} {mode}" for mode in TRAINING_MODES)


def verdict(row: SiteRow) -> str:
    """Return a short phrase that says whether a site does better with the federation or alone."""
    if row.get("better") not in TRAINING_MODES:
        return "no difference" if row.get("better") else "no verdict"
    if row["beyond_chance"] == "yes":
        return f"clearly better {row['better']}"
    return "no clear difference"


def no_verdict_cause(row: SiteRow) -> str:
    """Return why a site has no verdict, as a phrase that can follow "as"."""
    if row["holdout_samples"] < MIN_ROWS_TO_SHARE:
        return f"the holdout has fewer than {MIN_ROWS_TO_SHARE} rows"
    # A site that has the deciding metric, and yet no verdict, has withheld the verdict.
    if row.get("withheld") or row.get(f"{row['judged_by']}_together") is not None:
        return f"a class in the holdout has fewer than {MIN_ROWS_TO_SHARE} rows"
    return "the deciding metric has no value there (the holdout may have only one class)"


def describe_for_site(row: SiteRow) -> list[str]:
    """Return the lines in which a client compares the federated model with training alone."""
    if not (metrics := compared_metrics([row])):
        return ["This site has no scores on a holdout, so it cannot compare with training alone."]
    table = [["metric", *(f"{mode} (95% CI)" for mode in TRAINING_MODES)]]
    for metric in metrics:
        scores = [format_score(row, metric, mode) for mode in TRAINING_MODES]
        table.append([metric_info(metric).label, *scores])
    conclusion = f"There is no verdict, as {no_verdict_cause(row)}."
    if row["better"]:
        conclusion = f"Verdict by {metric_info(row['judged_by']).label}: {verdict(row)}."
    return [
        "The federated model (together) and this site's own (alone), on its holdout of "
        f"{row['holdout_samples']:,}:",
        *(f"  {line}" for line in align_columns(table)),
        CAVEAT,
        conclusion,
    ]
