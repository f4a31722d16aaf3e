"""The job that fits a table's model from sums over all sites. Each step is a round of the fit."""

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
    """Runs the task's `Method`, and scores and stores its model as for training by SGD."""

    def __init__(self, context: TrainingContext) -> None:
        super().__init__(context)
        self._new_messages: Sequence[str] = ()

    def is_done(self, state: RunState) -> bool:
        """Return whether the method needs no more rounds."""
        if self.stopped:
            return True
        return bool(state.model.round) and self._method(state.model).is_done(as_fit(state.model))

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Run the next round, and publish the method's notes and tables as the run's results."""
        after = await super().step(federation, state)
        fit = as_fit(after.model)
        self._new_messages = fit.messages[len(as_fit(state.model).messages) :]
        tables = {name: rows for name, rows in fit.notes.items() if name.endswith(".csv")}
        notes = {name: value for name, value in fit.notes.items() if name not in tables}
        summary = notes | {"messages": list(fit.messages)}
        return replace(after, results=after.results | tables | {"fit": summary})

    async def report(self, state: RunState, events: EventBus) -> None:
        """Announce what the method has to say, and then the round."""
        for text in self._new_messages:
            events.emit("fit", text, round=state.model.round)
        await super().report(state, events)

    async def train_round(
        self, federation: Federation, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        """Return the model after one more round of the method, and that round's metrics."""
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
        """Return a statistic of round `number`, summed over all sites."""
        sites = AllSites(self.context, federation)
        return await sites.sum(statistic, sites.shards, number)

    def is_scored(self, model: GlobalState) -> bool:
        """Return whether this round's model is the initial one, the last, or one to score."""
        if not model.round:
            return True
        method, fit = self._method(model), as_fit(model)
        return method.is_done(fit) or method.is_scored(fit)

    async def _score_on_clients(
        self, federation: Federation, model: GlobalState, threshold: float | None = None
    ) -> Row:
        """Score the model on all sites' holdouts, and do so again if a site has dropped out."""
        sites = AllSites(self.context, federation)
        coordinator = self.context.client_manager.coordinator
        while True:
            await sites.wait_for(sites.shards)
            asked = dict(coordinator.ready)
            row = await super()._score_on_clients(federation, model, threshold)
            if all(coordinator.ready.get(shard) is client for shard, client in asked.items()):
                return row

    def _method(self, state: GlobalState) -> Method:
        """Return the method, for the sites with which the fit began."""
        return self.context.task.build_method(dict(state.schedule["sites"]))


def as_fit(state: GlobalState) -> FitState:
    """Return the state of a fit, from the form in which a checkpoint holds it."""
    return FitState(
        weights=state.weights,
        round=state.round,
        tensors={n: t for n, t in state.strategy.items() if n not in state.holdout_tensors},
        notes=state.schedule.get("notes", {}),
        messages=tuple(state.schedule.get("messages", ())),
    )
