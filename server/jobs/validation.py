"""Scoring the global model on the clients' validation data, and choosing a decision threshold."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from ...common import threshold as thresholds
from ...common.deciding_metric import deciding_metric
from ...common.federation import ModelBroadcast, Query
from ...common.fits.method import Total
from ...common.job import GlobalState, Row
from ...common.statistics import Statistic
from ...common.statistics.model_scores import (
    MEAN_PROBABILITY,
    ModelStatistic,
    ValidationScores,
    ValidationTotal,
)
from ...common.tasks.table_metrics import POOLED_METRICS
from ...common.tasks.task import Task
from ..evaluation.scores import STANDARD_METRICS, VALIDATION_SAMPLES
from .round import RoundComponents

# Returns a statistic's sum over the clients, or None if too few of them have answered.
SumOverClients = Callable[[Statistic], Awaitable[Total | None]]


@dataclass(frozen=True)
class StatisticWithGlobalModel(Statistic):
    """A request for clients to compute a vector, such as validation scores, with the global model.

    It wraps a `ModelStatistic`, and sends the model along with the request.
    """

    statistic: ModelStatistic
    components: RoundComponents
    state: GlobalState
    threshold: float | None = None

    def length(self) -> int:
        """Return the length of the vector that each client computes."""
        return self.statistic.length()

    def query(self, min_replies: int) -> Query:
        """Build the request to the clients, and attach the model that they are to score.

        This is normally the global model. Some models, such as regressions, are fitted on the
        held-out rows too, so scoring them there would be unfair. For those, a second model is sent
        that was fitted without the held-out rows.
        """
        query = self.statistic.query(min_replies)
        broadcast = ModelBroadcast(
            self.components.layout,
            self.components.frozen,
            self.state.holdout_weights,
            thresholds.as_tensors(self.threshold),
        )
        query = query.with_requests(lambda shard, request: self.state.request(shard, request.work))
        return replace(query, noun="score", broadcast=broadcast)


async def validate(
    sum_over_clients: SumOverClients, task: Task, components: RoundComponents, state: GlobalState
) -> Row:
    """Score the global model on the clients' validation data, and return the metrics.

    The metrics are named `validation_*`. If one class is rare, the result also has `threshold`: the
    probability above which that class should be predicted.

    For a model that is fitted without SGD, such as a regression, only the threshold is returned.
    Its fitting algorithm already uses the validation rows, so they cannot give a fair score.
    """
    pooling = task.pooled_metrics
    is_exact = task.experiment.fit.is_exact
    has_threshold = bool(pooling and pooling.may_have_threshold)
    if is_exact and not has_threshold:
        return {}
    statistic = ValidationScores(_averaged_metrics(task), pooling.size if pooling else 0)

    async def score(threshold: float | None) -> ValidationTotal | None:
        total = await sum_over_clients(
            StatisticWithGlobalModel(statistic, components, state, threshold)
        )
        return None if total is None else statistic.read(total)

    total = await score(None)
    row: Row = {}
    if total and pooling and has_threshold and MEAN_PROBABILITY in total.means:
        mean_probability = total.means[MEAN_PROBABILITY]
        if threshold := pooling.choose_threshold(total.tally, total.samples, mean_probability):
            row[thresholds.THRESHOLD] = threshold
            total = None if is_exact else await score(threshold)
    if is_exact:
        return row
    if not total:
        return row | {VALIDATION_SAMPLES: 0}
    scores = total.means | (pooling.pooled(total.tally.tolist()) if pooling else {})
    scores.pop(MEAN_PROBABILITY, None)
    scores |= task.derived_scores(scores)
    columns = {f"validation_{name}": value for name, value in scores.items()}
    return row | {VALIDATION_SAMPLES: total.samples} | columns


def _averaged_metrics(task: Task) -> list[str]:
    """Return the names of the validation metrics that are simply averaged over the clients."""
    deciding = deciding_metric(task.experiment, task.spec.schema)
    names = dict.fromkeys([*STANDARD_METRICS, *task.metrics, deciding.name if deciding else "loss"])
    if not task.pooled_metrics:
        return list(names)
    return [*(name for name in names if name not in POOLED_METRICS), MEAN_PROBABILITY]
