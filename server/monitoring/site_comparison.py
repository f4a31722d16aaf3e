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
from ...common.privacy.mechanisms import privacy_of
from ...common.settings import Experiment
from ...common.text import format_list, pluralize
from ..evaluation.scores import MAX_EXTRA_METRICS, STANDARD_METRICS, metric_title

MAX_TABLE_SITES = 50
MAX_TABLE_METRICS = len(STANDARD_METRICS) + MAX_EXTRA_METRICS
METHOD_NOTE = (
    "Each site scores two models on its own holdout: the federation's, and one that it has trained "
    "alone. The verdict pairs them on the same rows, so it can be firm where the intervals overlap."
)
CAVEAT_WITHOUT_ACCURACY = "The brackets hold 95% intervals. A holdout of 40 rows proves little."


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
            f"Under {mechanism} only a site sees how it does alone, so the run has no rows. Each "
            f"has its own {FILE}: beside its model, or in a simulation below clients/ in the run "
            "folder."
        )
    if sites is None:
        return SiteComparison(
            "There is no answer yet: each site trains alone after the last round."
        )
    if not sites:
        return SiteComparison("No site has told how it does alone.")

    metrics = compared_metrics(sites)
    shown_metrics = metrics[:MAX_TABLE_METRICS]
    shown_sites = select_sites(sites, MAX_TABLE_SITES)
    notes = [CAVEAT if "accuracy" in metrics else CAVEAT_WITHOUT_ACCURACY, METHOD_NOTE]
    if len(shown_sites) < len(sites):
        notes.append(
            f"The table has {len(shown_sites)} of {len(sites):,} sites, with room first for those "
            f"that did better alone. {FILE} has all."
        )
    if omitted := len(metrics) - len(shown_metrics):
        notes.append(f"{FILE} has {pluralize(omitted, 'more metric')}.")
    warning = ""
    if better_alone := [row["site"] for row in sites if _clear_winner(row) == "alone"]:
        warning = f"Better off alone, beyond chance: {format_list(better_alone)}."
    return SiteComparison(
        text=_conclusion(sites),
        warning=warning,
        notes=notes,
        metric_titles=[metric_title(metric) for metric in shown_metrics],
        rows=[_format_row(row, shown_metrics) for row in shown_sites],
    )


def select_sites(sites: Sequence[Row], limit: int) -> list[Row]:
    """Choose up to `limit` sites to show, preferring those whose own model beat the global one.

    The sites stay in their given order.
    """

    def priority(index: int) -> tuple[bool, bool]:
        return _clear_winner(sites[index]) != "alone", sites[index]["better"] != "alone"

    selected = sorted(range(len(sites)), key=priority)[:limit]
    return [sites[index] for index in sorted(selected)]


def deciding_metrics(sites: Sequence[Row]) -> list[str]:
    """Return the metrics by which sites judged the federated model against training alone.

    Normally all sites use the same one.
    """
    return list(dict.fromkeys(row["judged_by"] for row in sites if row["judged_by"]))


def _clear_winner(row: Row) -> str:
    return str(row["better"]) if row["beyond_chance"] == "yes" else ""


def _conclusion(sites: Sequence[Row]) -> str:
    if not (metrics := deciding_metrics(sites)):
        return "There is no verdict: no site has sent a value of the deciding metric."
    together, alone = (sum(row["better"] == mode for row in sites) for mode in TRAINING_MODES)
    titles = " or ".join(metric_title(metric, capitalize=False) for metric in metrics)
    text = (
        f"By {titles}, {together:,} of {pluralize(len(sites), 'site')} did better together and "
        f"{alone:,} alone."
    )
    if uncertain := together + alone - sum(_clear_winner(row) in TRAINING_MODES for row in sites):
        text += f" For {uncertain:,} of them the difference may be chance."
    if undecided := sum(not row["better"] for row in sites):
        text += f" There is no verdict for {pluralize(undecided, 'site')}."
    return text


def _format_row(row: Row, metrics: Sequence[str]) -> SiteComparisonRow:
    held_out = row["holdout_samples"]
    return SiteComparisonRow(
        site=row["site"],
        size=f"{held_out:,} of {held_out + row['samples']:,} held out",
        scores=[[format_score(row, metric, mode) for mode in TRAINING_MODES] for metric in metrics],
        verdict=verdict(row),
        clear_winner=_clear_winner(row),
    )
