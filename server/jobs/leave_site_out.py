"""Leave-one-site-out validation: score each site with a model fitted on all the other sites.

This stage follows a model that is fitted from sums over the sites, such as a regression.
"""

from dataclasses import replace

from ...common import comparison
from ...common.deciding_metric import deciding_metric
from ...common.events import EventBus
from ...common.federation import Federation, ModelBroadcast, Query
from ...common.fits.method import FitState, next_round
from ...common.job import Job, Row, RunState
from ...common.messages import EvaluateRequest, EvaluateResponse, Request
from ...common.threshold import as_tensors, latest_threshold
from ...common.updates.weights import Weights
from .holdout_scoring import check_scores
from .sums import AllSites
from .training import TrainingContext

MAX_SITES_SHOWN = 20


class LeaveSiteOutJob(Job):
    """Performs leave-one-site-out validation of a model such as a regression.

    Each step fits the model again without one site, and scores it on all of that site's rows.
    """

    def __init__(self, context: TrainingContext, initial: Weights) -> None:
        """Store `initial`, the weights from which the model is fitted again without each site."""
        self._context = context
        self._initial = initial

    def is_done(self, state: RunState) -> bool:
        """Return whether leave-one-site-out validation of the current model covers every site."""
        return len(_rows(state)) == len(state.model.schedule.get("sites", ()))

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Fit the model without the next site, and add that site's scores to sites.csv."""
        context = self._context
        sites = AllSites(context, federation)
        names = dict(state.model.schedule["sites"])
        rows = _rows(state)
        left_out = list(names)[len(rows)]
        others = {shard: name for shard, name in names.items() if shard != left_out}

        method = context.task.build_method(others)
        fit = FitState(self._initial)
        while not method.is_done(fit):
            fit = next_round(fit, await sites.run(method.step(fit), list(others)))

        components = context.components
        threshold = as_tensors(latest_threshold(state.metrics))
        query = Query(
            noun="score",
            request=lambda shard: Request(EvaluateRequest(all_rows=True)),
            result_type=EvaluateResponse,
            check=check_scores,
            broadcast=ModelBroadcast(components.layout, components.frozen, fit.weights, threshold),
        )
        response = (await sites.ask(query, left_out)).result
        assert isinstance(response, EvaluateResponse)
        row = comparison.unseen_row(names[left_out], response)
        unseen = {"round": state.model.round, "rows": [*rows, row]}
        return replace(state, results=state.results | {"unseen": unseen})

    async def report(self, state: RunState, events: EventBus) -> None:
        """Announce the scores of the site that was last left out."""
        rows = _rows(state)
        if len(rows) <= MAX_SITES_SHOWN:
            task = self._context.task
            metric = deciding_metric(task.experiment, task.spec.schema)
            text = comparison.describe_unseen(rows[-1], metric.name if metric else "")
            events.emit("comparison", text)
        if self.is_done(state):
            text = (
                f"Those scores are on all of a site's rows. Every metric is in {comparison.FILE}."
            )
            events.emit("comparison", text)


def _rows(state: RunState) -> list[Row]:
    """Return the results so far of scoring each site with a model fitted on all the other sites.

    The list is empty if the global model has been trained further since they were computed.
    """
    unseen = state.results.get("unseen", {})
    return list(unseen["rows"]) if unseen.get("round") == state.model.round else []
