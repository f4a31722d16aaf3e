"""The verdict of --compare-alone in plain words: which sites gain from the federated model.

The input is the rows of sites.csv. The terminal, the dashboard and the report show these sentences.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...common.comparison import (
    TRAINING_MODES,
    compared_metrics,
    format_score,
    no_verdict_cause,
    verdict,
)
from ...common.job import Row
from ...common.metric_info import metric_info
from ...common.text import align_columns, format_list, join_words

MAX_SITES_NAMED = 6
MAX_SITES_PRINTED = 20
TABLE_HEADING = "Each site has scored the federated model (together) and its own model (alone):"


def describe_verdict(sites: Sequence[Row]) -> str:
    """Return sentences that name the sites at which the federated model is better or worse."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in sites:
        if not row["better"]:
            groups["unknown", no_verdict_cause(row)].append(row["site"])
        else:
            groups[row["better"], "clear" if clear_winner(row) else "unclear"].append(row["site"])
    at = {key: name_sites(names) for key, names in groups.items()}

    sentences = []
    if any(row["better"] for row in sites):
        metrics = " or ".join(metric_info(name).label for name in deciding_metrics(sites))
        better, worse = (at.get((mode, "clear")) for mode in TRAINING_MODES)
        finding = "not clearly better or worse than training alone at any site"
        if better:
            finding = f"clearly better than training alone at {better}"
            if worse:
                finding += f", and clearly worse at {worse}"
        elif worse:
            finding = f"clearly worse than training alone at {worse}"
        sentences.append(f"By {metrics}, the federated model is {finding}.")
    unclear = [r["site"] for r in sites if r["better"] in TRAINING_MODES and not clear_winner(r)]
    if unclear:
        sentences.append(f"The difference at {name_sites(unclear)} could be chance.")
    if tied := at.get(("neither", "unclear")):
        sentences.append(f"Both models score the same at {tied}.")
    for (kind, cause), names in at.items():
        if kind == "unknown":
            sentences.append(f"There is no verdict for {names}, as {cause}.")
    return " ".join(sentences)


def name_sites(names: Sequence[str]) -> str:
    """Return "north and south" for a few sites, or the number and the first names of many."""
    if len(names) <= MAX_SITES_NAMED:
        return join_words(names)
    return f"{len(names):,} sites ({format_list(names, 3)})"


def table_lines(sites: Sequence[Row]) -> list[str]:
    """Return a table for the terminal, with each site's two scores in the deciding metric."""
    metrics = main_metrics(sites)
    modes = TRAINING_MODES if metrics else ()
    label = " or ".join(metric_info(name).label for name in metrics)
    table = [["site", "holdout", *(f"{label} {mode} (95% CI)" for mode in modes), "verdict"]]
    for row in select_sites(sites, MAX_SITES_PRINTED):
        scores = [format_score(row, row["judged_by"] or metrics[0], mode) for mode in modes]
        table.append([row["site"], f"{row['holdout_samples']:,}", *scores, verdict(row)])
    lines = align_columns(table)
    if len(sites) > MAX_SITES_PRINTED:
        lines.append(f"and {len(sites) - MAX_SITES_PRINTED:,} more")
    return [f"  {line}" for line in lines]


def select_sites(sites: Sequence[Row], limit: int) -> list[Row]:
    """Choose up to `limit` sites to show, preferring those whose own model beat the global one.

    The sites stay in their given order.
    """

    def priority(index: int) -> tuple[bool, bool]:
        return clear_winner(sites[index]) != "alone", sites[index]["better"] != "alone"

    selected = sorted(range(len(sites)), key=priority)[:limit]
    return [sites[index] for index in sorted(selected)]


def deciding_metrics(sites: Sequence[Row]) -> list[str]:
    """Return the metrics by which sites judged the federated model against training alone.

    Normally all sites use the same one.
    """
    return list(dict.fromkeys(row["judged_by"] for row in sites if row["judged_by"]))


def main_metrics(sites: Sequence[Row]) -> list[str]:
    """Return the deciding metrics to show for the sites, or their first metric if none decided.

    If the sites have kept the deciding metric private, the list is empty. Accuracy is not shown in
    its place, since it says little about a rare class.
    """
    metrics = deciding_metrics(sites)
    if metrics or any(row.get("withheld") for row in sites):
        return metrics
    return compared_metrics(sites)[:1]


def clear_winner(row: Row) -> str:
    """Return "together" or "alone" if that model is better beyond chance at a site, or else ""."""
    return str(row["better"]) if row["beyond_chance"] == "yes" else ""
