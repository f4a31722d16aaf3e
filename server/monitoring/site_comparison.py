"""Summarize --compare-alone: does each site do better with the federation, or training alone?

The input is the rows of sites.csv. The terminal, the dashboard and the report show the same text.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...common.comparison import (
    CAVEAT,
    FILE,
    TRAINING_MODES,
    compared_metrics,
    format_score,
    verdict,
)
from ...common.job import Row
from ...common.metric_info import metric_info
from ...common.privacy.mechanisms import privacy_of
from ...common.settings import Experiment
from ...common.text import pluralize
from ..evaluation.scores import MAX_EXTRA_METRICS, STANDARD_METRICS
from ..evaluation.site_verdict import clear_winner, describe_verdict, name_sites, select_sites

MAX_TABLE_SITES = 50
MAX_TABLE_METRICS = len(STANDARD_METRICS) + MAX_EXTRA_METRICS
METHOD_NOTE = (
    "Each site scores two models on its own holdout: the federated model (together), and one that "
    "it has trained only on its own data (alone). The verdict compares them on the same rows, so "
    "it can be clear even where the two intervals overlap."
)


@dataclass(frozen=True)
class SiteComparisonRow:
    """One site's scores with the federation and alone, formatted for a table."""

    site: str
    size: str  # For example, "40 of 200 held out".
    scores: list[list[str]]  # For each metric, the score together and then the score alone.
    verdict: str
    clear_winner: str  # "together" or "alone" if the difference is beyond chance, or else "".


@dataclass(frozen=True)
class SiteComparison:
    """The text and the table that compare federated training with each site training alone."""

    text: str  # The conclusion, or the reason why there is none.
    warning: str = ""
    notes: list[str] = field(default_factory=list)
    metric_titles: list[str] = field(default_factory=list)
    rows: list[SiteComparisonRow] = field(default_factory=list)


def compare_sites(experiment: Experiment, sites: Sequence[Row] | None) -> SiteComparison | None:
    """Summarize whether each site scores better with the federated model or with its own.

    `sites` has the rows of sites.csv, or is None while the sites have not yet been asked. Returns
    None if the run has no --compare-alone.
    """
    if not experiment.schedule.compare_alone:
        return None
    if not experiment.receives_scores:
        has_noise = privacy_of(experiment).adds_noise
        mechanism = "differential privacy" if has_noise else "secure aggregation"
        return SiteComparison(
            f"Under {mechanism} only a site sees how it does alone, so there is no verdict here. "
            f"Each site has its own {FILE} beside its model. In a simulation, those files are "
            "below clients/ in the run folder."
        )
    if sites is None:
        return SiteComparison(
            "There is no answer yet: each site trains alone after the last round."
        )
    if not sites:
        return SiteComparison("No site has sent its comparison with training alone.")

    metrics = compared_metrics(sites)
    shown_metrics = metrics[:MAX_TABLE_METRICS]
    shown_sites = select_sites(sites, MAX_TABLE_SITES)
    notes = [CAVEAT, METHOD_NOTE]
    if len(shown_sites) < len(sites):
        notes.append(
            f"The table has {len(shown_sites)} of {len(sites):,} sites, and prefers those "
            f"that did better alone. {FILE} has all."
        )
    if omitted := len(metrics) - len(shown_metrics):
        notes.append(f"{FILE} has {pluralize(omitted, 'more metric')}.")
    warning = ""
    if better_alone := [row["site"] for row in sites if clear_winner(row) == "alone"]:
        warning = f"Training alone is clearly better at {name_sites(better_alone)}."
    return SiteComparison(
        text=describe_verdict(sites),
        warning=warning,
        notes=notes,
        metric_titles=[metric_info(metric).title for metric in shown_metrics],
        rows=[_format_row(row, shown_metrics) for row in shown_sites],
    )


def _format_row(row: Row, metrics: Sequence[str]) -> SiteComparisonRow:
    held_out = row["holdout_samples"]
    return SiteComparisonRow(
        site=row["site"],
        size=f"{held_out:,} of {held_out + row['samples']:,} held out",
        scores=[[format_score(row, metric, mode) for mode in TRAINING_MODES] for metric in metrics],
        verdict=verdict(row),
        clear_winner=clear_winner(row),
    )
