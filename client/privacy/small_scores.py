"""Removing from a site's replies the scores that cover fewer than five rows.

A holdout of fewer than five rows gives no score at all. If one class of a table's holdout has from
one to four rows, the tally stays at the site, and so do the metrics that are computed class by
class: each would describe those few rows, and its denominator would give their number.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...common.messages import Comparison, EvaluateResponse, ScoreInterval
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE, has_small_count
from ...common.tasks.table_metrics import POOLED_METRICS, TableMetrics


def metrics_to_withhold(
    metrics: Collection[str], rows: int, tally: Sequence[float], pooling: TableMetrics | None
) -> list[str]:
    """Return those of a holdout's metrics that may not leave the site."""
    if rows < MIN_ROWS_TO_SHARE:
        return sorted({"loss", *metrics})
    if pooling and has_small_count(pooling.rows_by_class(tally)):
        return sorted(name for name in metrics if name in POOLED_METRICS)
    return []


def shareable_scores(own: EvaluateResponse, pooling: TableMetrics | None) -> EvaluateResponse:
    """Return the part of a site's holdout scores that it may send."""
    withheld = metrics_to_withhold([*own.scores, *own.undefined], own.samples, own.tally, pooling)
    if not withheld:
        return own
    scores = {name: score for name, score in own.scores.items() if name not in withheld}
    undefined = [name for name in own.undefined if name not in withheld]
    samples = own.samples if scores or undefined else 0
    return EvaluateResponse(samples, scores, undefined, withheld=withheld)


def shareable_comparison(
    own: Comparison, tally: Sequence[float], pooling: TableMetrics | None
) -> Comparison:
    """Return the part of a site's comparison that it may send. `tally` is that of its holdout."""
    withheld = metrics_to_withhold({*own.together, *own.alone}, own.holdout_samples, tally, pooling)
    if not withheld:
        return own
    sent = replace(
        own,
        together={name: score for name, score in own.together.items() if name not in withheld},
        alone={name: score for name, score in own.alone.items() if name not in withheld},
        withheld=withheld,
    )
    return replace(sent, judged_by="", gain=ScoreInterval()) if own.judged_by in withheld else sent
