"""Federated evaluation: each client scores the global model on data that it did not train on."""

import math
from collections.abc import Sequence

from ...common.deciding_metric import DecidingMetric, check_metric, deciding_metric
from ...common.federation import Federation, ModelBroadcast, Query
from ...common.job import GlobalState, Row
from ...common.messages import EvaluateRequest, EvaluateResponse, Reply
from ...common.tasks.metrics import MAX_METRICS, is_metric_name
from ...common.tasks.table_metrics import POOLED_METRICS, TableMetrics
from ...common.tasks.task import Task
from ...common.threshold import as_tensors
from ..coordination.sample_counts import MAX_SAMPLES
from ..coordination.sampling import choose_scorers
from ..evaluation.evaluator import loss_not_finite_error
from ..evaluation.hints import TrainingHints
from ..evaluation.scores import STANDARD_METRICS, WORST_TENTH_PREFIX
from .round import RoundComponents


async def score_on_clients(
    federation: Federation,
    *,
    ready: Sequence[int],
    components: RoundComponents,
    state: GlobalState,
    task: Task,
    hints: TrainingHints,
    has_test_set: bool,
    threshold: float | None = None,
) -> Row:
    """Score the global model on the clients' holdouts.

    Returns each score's mean over all held-out samples, and its standard deviation between
    clients. A client that fails is left out, and so is a score that has no value or
    that a site withholds.

    Raises FedloomError if the loss is not finite at most clients. A minority cannot end the run,
    because the cause may be their own data. Without a test set on the server, this is also where
    a `--metric` that no client computes is refused.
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
    hints.warn_withheld(list(results.values()))
    responses = [result for result in results.values() if result.samples]
    if 2 * sum("loss" in response.undefined for response in responses) > len(responses):
        raise loss_not_finite_error(state.round, "the clients' holdouts")
    if responses and not has_test_set and not task.pooled_metrics:
        check_metric(task.experiment, dict.fromkeys([*_scores_by_name(responses), *task.metrics]))
    return _combine(responses, task, hints)


def _combine(responses: list[EvaluateResponse], task: Task, hints: TrainingHints) -> Row:
    scores = _scores_by_name(responses)
    pooled = _pooled_scores(responses, task.pooled_metrics) if task.pooled_metrics else {}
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
            row[f"holdout_{name}_std"] = math.sqrt(variance)
    pooled |= task.derived_scores({name.removeprefix("holdout_"): row[name] for name in row})
    row |= {f"holdout_{name}": score for name, score in pooled.items()}
    return row | _worst_tenth(scores, task)


def _worst_tenth(scores: dict[str, list[tuple[int, float]]], task: Task) -> Row:
    """Return the mean score of the worst tenth of the clients, rounded up to whole clients.

    The score is the deciding metric if clients have sent it, or else the accuracy or the loss.
    """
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


def _pooled_scores(responses: list[EvaluateResponse], pooling: TableMetrics) -> dict[str, float]:
    """Compute metrics such as AUC over all clients' holdouts, by adding up the counts they send."""
    tallies = [
        response.tally
        for response in responses
        if len(response.tally) == pooling.size and all(abs(n) < 1e100 for n in response.tally)
    ]
    return pooling.pooled([*map(math.fsum, zip(*tallies, strict=True))]) if tallies else {}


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
