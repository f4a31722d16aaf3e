"""The stage of a run that fits a regression or boosted trees from sums over all sites' rows.

No site runs SGD. Each step of this stage is one round of the fitting algorithm.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...common.events import EventBus
from ...common.federation import Federation
from ...common.fits.method import FitState, Method, Total, next_round
from ...common.job import GlobalState, Row, RunState
from ...common.statistics import Statistic
from .sums import AllSites
from .training import TrainingContext, TrainingJob


class FitJob(TrainingJob):
    """Fits a regression or boosted trees from sums over the sites, one round at a time.

    The algorithm is the task's `Method`. Its model is scored and stored as in training by SGD.
    """

    def __init__(self, context: TrainingContext) -> None:
        super().__init__(context)
        self._new_messages: Sequence[str] = ()

    def is_done(self, state: RunState) -> bool:
        """Return whether the algorithm that fits the regression or the trees has finished."""
        if self.stopped:
            return True
        return bool(state.model.round) and self._method(state.model).is_done(as_fit(state.model))

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Run one round of the fitting algorithm, and store results such as coefficients."""
        after = await super().step(federation, state)
        fit = as_fit(after.model)
        self._new_messages = fit.messages[len(as_fit(state.model).messages) :]
        tables = {name: rows for name, rows in fit.notes.items() if name.endswith(".csv")}
        notes = {name: value for name, value in fit.notes.items() if name not in tables}
        summary = notes | {"messages": list(fit.messages)}
        return replace(after, results=after.results | tables | {"fit": summary})

    async def report(self, state: RunState, events: EventBus) -> None:
        """Print the fitting algorithm's new messages for the user, and then the round's metrics."""
        for text in self._new_messages:
            events.emit("fit", text, round=state.model.round)
        await super().report(state, events)

    async def train_round(
        self, federation: Federation, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        """Run one round of the fitting algorithm, and return the new model and its metrics."""
        sites = AllSites(self.context, federation)
        if not state.round:
            state = replace(state, schedule={"sites": list((await sites.names()).items())})
        method = self._method(state)
        shards = list(method.sites)
        before = as_fit(state)
        fit = next_round(before, await sites.run(method.step(before), shards, state.round + 1))
        model = GlobalState(
            round=fit.round,
            weights=fit.weights,
            strategy=fit.tensors | GlobalState.as_holdout_tensors(fit.holdout_weights),
            schedule=state.schedule | {"notes": fit.notes, "messages": list(fit.messages)},
        )
        samples = sum(self.context.sample_counts.samples[shard] for shard in shards)
        metrics = {"participants": len(shards), "dropped": 0, "samples": samples, "shards": shards}
        return model, metrics | fit.metrics | {"fit_done": int(method.is_done(fit))}

    async def sum_over_clients(
        self, federation: Federation, number: int, statistic: Statistic
    ) -> Total:
        """Have every site compute `statistic` on its rows in round `number`, and return the sum."""
        sites = AllSites(self.context, federation)
        return await sites.sum(statistic, sites.shards, number)

    def is_scored(self, model: GlobalState) -> bool:
        """Return whether to score this round's model. The first and the last are always scored."""
        if not model.round:
            return True
        method, fit = self._method(model), as_fit(model)
        return method.is_done(fit) or method.is_scored(fit)

    async def _score_on_clients(
        self, federation: Federation, model: GlobalState, threshold: float | None = None
    ) -> Row:
        """Score the model on every site's held-out data, and return the metrics.

        If a site disconnects meanwhile, wait for it to return, and ask all sites again.
        """
        sites = AllSites(self.context, federation)
        coordinator = self.context.client_manager.coordinator
        while True:
            await sites.wait_for(sites.shards)
            asked = dict(coordinator.ready)
            row = await super()._score_on_clients(federation, model, threshold)
            if all(coordinator.ready.get(shard) is client for shard, client in asked.items()):
                return row

    def _method(self, state: GlobalState) -> Method:
        """Build the algorithm that fits the model, such as Newton's method for a regression.

        It is given the sites that were recorded in `state` when fitting began.
        """
        return self.context.task.build_method(dict(state.schedule["sites"]))


def as_fit(state: GlobalState) -> FitState:
    """Convert a saved global state into the `FitState` of a regression or of boosted trees."""
    return FitState(
        weights=state.weights,
        round=state.round,
        tensors={n: t for n, t in state.strategy.items() if n not in state.holdout_tensors},
        notes=state.schedule.get("notes", {}),
        messages=tuple(state.schedule.get("messages", ())),
    )
