"""Federated evaluation: each client scores the global model on data that it did not train on."""

import math
from collections.abc import Awaitable, Callable, Sequence

from ...common.deciding_metric import DecidingMetric, check_metric, deciding_metric
from ...common.federation import Federation, ModelBroadcast, Query
from ...common.fits.method import Total
from ...common.job import GlobalState, Row
from ...common.messages import EvaluateRequest, EvaluateResponse, Reply
from ...common.privacy.mechanisms import hides_site_sums
from ...common.privacy.small_counts import has_small_count
from ...common.statistics import Statistic, fixed_point
from ...common.statistics.model_scores import HoldoutTally
from ...common.tasks.metrics import MAX_METRICS, is_metric_name
from ...common.tasks.table_metrics import POOLED_METRICS, TableMetrics
from ...common.tasks.task import Task
from ...common.threshold import as_tensors
from ..coordination.sample_counts import MAX_SAMPLES
from ..coordination.sampling import choose_scorers
from ..evaluation.evaluator import loss_not_finite_error
from ..evaluation.hints import TrainingHints
from ..evaluation.scores import SITES_IN_PREFIX, SITES_SCORED, STANDARD_METRICS, WORST_TENTH_PREFIX
from .round import RoundComponents
from .validation import StatisticWithGlobalModel


async def score_on_clients(
    federation: Federation,
    *,
    ready: Sequence[int],
    components: RoundComponents,
    state: GlobalState,
    task: Task,
    hints: TrainingHints,
    has_test_set: bool,
    sum_over_clients: Callable[[Statistic], Awaitable[Total | None]],
    threshold: float | None = None,
) -> Row:
    """Score the global model on the data that clients held out from training.

    Returns each score's mean over all held-out samples, and its standard deviation between clients.
    A client that fails is left out. So is a score that has no value, or that a site keeps private.
    If the run hides each site's sums by secure aggregation, scores that need counts by class, such
    as AUC, are computed from one securely aggregated sum.

    Raises FedloomError if more than half of the clients report a loss that is not finite. Fewer
    clients cannot end the run, because the cause may be their own data. If the server has no test
    set, this function also refuses a `--metric` that no client computes.
    """
    shards = choose_scorers(ready, components.experiment)
    hints.check_scorer_count(len(shards), len(ready))
    query = Query(
        noun="score",
        round=state.round,
        request=lambda shard: state.request(shard, EvaluateRequest(state.round)),
        result_type=EvaluateResponse,
        check=check_scores,
        broadcast=ModelBroadcast(
            components.layout, components.frozen, state.holdout_weights, as_tensors(threshold)
        ),
    )
    results = (await federation.each(query, shards)).results(EvaluateResponse)
    responses = [result for result in results.values() if result.samples]
    if 2 * sum("loss" in response.undefined for response in responses) > len(responses):
        raise loss_not_finite_error(task.experiment, state.round, "the clients' holdouts")
    if responses and not has_test_set and not task.pooled_metrics:
        check_metric(task.experiment, dict.fromkeys([*_scores_by_name(responses), *task.metrics]))

    pooling = task.pooled_metrics
    pooled, pooled_sites = _pooled_scores(responses, pooling) if pooling else ({}, 0)
    is_masked = hides_site_sums(task.experiment) and any(each.withheld for each in responses)
    if pooling and is_masked and len(responses) > 1:  # Masks do not hide a sum of one part.
        statistic = StatisticWithGlobalModel(
            HoldoutTally(pooling.size), components, state, threshold
        )
        total = await sum_over_clients(statistic)
        tally = [] if total is None else fixed_point.decode(total).tolist()
        if tally and not has_small_count(pooling.rows_by_class(tally)):
            pooled, pooled_sites = pooling.pooled(tally), len(responses)
    hints.warn_withheld(list(results.values()), is_masked=is_masked, has_pooled=bool(pooled))

    row = _combine(responses, pooled, task, hints)
    coverage = {name: len(pairs) for name, pairs in _scores_by_name(responses).items()}
    coverage |= dict.fromkeys(pooled, pooled_sites)
    sites = sum(bool(each.samples or each.withheld) for each in results.values())
    return row | _coverage_columns(row, coverage, sites)


def _coverage_columns(row: Row, coverage: dict[str, int], sites: int) -> Row:
    """Return metrics.csv columns with the number of sites behind each score that omits some."""
    columns = {
        SITES_IN_PREFIX + name: covered
        for name, covered in coverage.items()
        if covered < sites and f"holdout_{name}" in row
    }
    return {SITES_SCORED: sites} | columns if columns else {}


def _combine(
    responses: list[EvaluateResponse], pooled: dict[str, float], task: Task, hints: TrainingHints
) -> Row:
    scores = _scores_by_name(responses)
    # For each metric, the number of clients that its value covers.
    coverage = {name: len(responses if name in pooled else pairs) for name, pairs in scores.items()}
    if task.pooled_metrics:
        # A mean over the clients must not pass for a metric, such as AUC, that is no such mean.
        scores = {n: pairs for n, pairs in scores.items() if n in pooled or n not in POOLED_METRICS}
        if not all(response.tally for response in responses):  # That has its own warning.
            coverage |= dict.fromkeys(POOLED_METRICS, len(responses))
        if too_small := sum(not (each.tally or each.withheld) for each in responses):
            affected = [name for name in POOLED_METRICS if name in task.metrics]
            hints.warn_small_holdouts(affected, too_small, len(responses))
    hints.check_holdout_metrics(coverage, len(responses))

    row: Row = {"holdout_clients": len(responses)}
    for name, pairs in scores.items():
        if total := sum(samples for samples, _ in pairs):
            mean = math.fsum(samples * score for samples, score in pairs) / total
            variance = math.fsum(samples * (score - mean) ** 2 for samples, score in pairs) / total
            row[f"holdout_{name}"] = mean
            if len(pairs) > 1:
                row[f"holdout_{name}_std"] = math.sqrt(variance)
    derived = task.derived_scores({name.removeprefix("holdout_"): row[name] for name in row})
    row |= {f"holdout_{name}": score for name, score in (pooled | derived).items()}
    return row | _worst_tenth(scores, task)


def _worst_tenth(scores: dict[str, list[tuple[int, float]]], task: Task) -> Row:
    """Return the mean score of the worst tenth of the clients, rounded up to whole clients.

    The score is the metric that picks the best round if clients have sent it, or else the accuracy
    or the loss. A run that an earlier release began keeps its columns, and gets no such score.
    """
    if task.experiment.data.defaults_version == 1:
        return {}
    deciding = deciding_metric(task.experiment, task.spec.schema)
    for metric in filter(None, (deciding, *map(DecidingMetric.parse, STANDARD_METRICS))):
        if values := [score for _, score in scores.get(metric.name, ())]:
            values.sort(reverse=not metric.higher_is_better)
            worst = values[: math.ceil(len(values) / 10)]
            return {WORST_TENTH_PREFIX + metric.name: math.fsum(worst) / len(worst)}
    return {}


def _scores_by_name(responses: list[EvaluateResponse]) -> dict[str, list[tuple[int, float]]]:
    """Return for each metric the weight and the score of every client that has a value."""
    scores: dict[str, list[tuple[int, float]]] = {}
    for response in responses:
        for name in *response.scores, *response.undefined:
            pairs = scores.setdefault(name, [])
            if abs(score := response.scores.get(name, math.nan)) < 1e100:
                pairs.append((response.tokens or response.samples, score))
    return dict(sorted(scores.items())[:MAX_METRICS])


def _pooled_scores(
    responses: list[EvaluateResponse], pooling: TableMetrics
) -> tuple[dict[str, float], int]:
    """Compute metrics such as AUC over all clients' holdouts, from the counts that they send.

    Also returns the number of clients whose counts were used.
    """
    tallies = [
        response.tally
        for response in responses
        if len(response.tally) == pooling.size and all(abs(n) < 1e100 for n in response.tally)
    ]
    total = [*map(math.fsum, zip(*tallies, strict=True))]
    return pooling.pooled(total) if tallies else {}, len(tallies)


def check_scores(shard: int, reply: Reply) -> str | None:
    """Return the reason to refuse a client's scores, if there is one."""
    response = reply.result
    assert isinstance(response, EvaluateResponse)
    if max(response.samples, response.tokens) > MAX_SAMPLES:
        return "it is not a set of scores"
    names = [*response.scores, *response.undefined, *response.withheld]
    if len(names) > MAX_METRICS or not all(map(is_metric_name, names)):
        return f"it may have {MAX_METRICS} scores, each named by up to 40 letters and digits"
    return None
