"""Removing from a site's replies the scores that cover fewer than five rows.

A site with fewer than five held-out rows sends no score at all. If one class of a table has from
one to four held-out rows, the site keeps back the metrics that are computed class by class. Such a
metric would describe those few rows, and its denominator would reveal their number. The site also
keeps back its *tally*: the counts from which the metrics are computed.

If secure aggregation hides each site's sums, the counts by class are summed that way too, and no
site sends them openly. Otherwise the server could subtract the open counts from the total, and so
learn the counts that one site has kept back.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ...common.messages import Comparison, EvaluateResponse, ScoreInterval
from ...common.privacy.small_counts import MIN_ROWS_TO_SHARE, has_small_count
from ...common.tasks.table_metrics import POOLED_METRICS, TableMetrics


def metrics_to_withhold(
    metrics: Collection[str],
    rows: int,
    tally: Sequence[float],
    pooling: TableMetrics | None,
    is_masked: bool = False,
) -> list[str]:
    """Return the metrics that a site must keep private, since they cover fewer than five rows."""
    if rows < MIN_ROWS_TO_SHARE:
        return sorted({"loss", *metrics})
    rows_by_class = pooling.rows_by_class(tally) if pooling else ()
    if rows_by_class and (is_masked or has_small_count(rows_by_class)):
        return sorted(name for name in metrics if name in POOLED_METRICS)
    return []


def shareable_scores(
    own: EvaluateResponse, pooling: TableMetrics | None, *, is_masked: bool = False
) -> EvaluateResponse:
    """Return a site's scores without those that cover too few rows to be sent.

    Set `is_masked` if the counts for each class are summed by secure aggregation. The metrics that
    are computed class by class are then removed too, since they would reveal those counts.
    """
    metrics = [*own.scores, *own.undefined]
    withheld = metrics_to_withhold(metrics, own.samples, own.tally, pooling, is_masked)
    if not withheld:
        return own
    scores = {name: score for name, score in own.scores.items() if name not in withheld}
    undefined = [name for name in own.undefined if name not in withheld]
    samples = own.samples if scores or undefined else 0
    return EvaluateResponse(samples, scores, undefined, withheld=withheld)


def shareable_comparison(
    own: Comparison,
    tally: Sequence[float],
    pooling: TableMetrics | None,
    *,
    is_masked: bool = False,
) -> Comparison:
    """Remove scores over too few rows from a site's comparison of the global and its own model.

    `tally` has the counts from which the metrics on the site's holdout were computed.
    """
    metrics = {*own.together, *own.alone}
    withheld = metrics_to_withhold(metrics, own.holdout_samples, tally, pooling)
    if is_masked and not withheld:  # Accuracy, sensitivity and specificity give the class counts.
        others = metrics - {own.judged_by}
        withheld = metrics_to_withhold(others, own.holdout_samples, tally, pooling, is_masked)
    if not withheld:
        return own
    sent = replace(
        own,
        together={name: score for name, score in own.together.items() if name not in withheld},
        alone={name: score for name, score in own.alone.items() if name not in withheld},
        withheld=withheld,
    )
    return replace(sent, judged_by="", gain=ScoreInterval()) if own.judged_by in withheld else sent
