"""The stage of a run that trains the model. Each step runs one round and records its metrics."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...common.advice import smaller_steps
from ...common.deciding_metric import deciding_metric
from ...common.errors import FedloomError
from ...common.events import EventBus
from ...common.federation import Federation, UnrecoverableSum
from ...common.fits.method import Total
from ...common.job import GlobalState, Job, Row, RunState
from ...common.statistics import Statistic
from ...common.tasks.data import ServerData
from ...common.tasks.task import Task
from ...common.threshold import THRESHOLD, latest_threshold
from ...common.updates.checks import VECTOR, newly_not_finite
from ...common.updates.weights import Weights
from ..coordination.client_manager import ClientManager
from ..coordination.participation_record import MAX_SHARDS_SHOWN
from ..coordination.sample_counts import SampleCounts
from ..coordination.sampling import choose_scorers_for_sum, participation
from ..evaluation.evaluator import Evaluator
from ..evaluation.hints import TrainingHints
from ..evaluation.score_text import describe_round
from ..evaluation.scores import (
    VALIDATION_SAMPLES,
    callback_requests_stop,
    early_stop_reason,
    event_fields,
)
from .client_errors import ClientErrors
from .holdout_scoring import score_on_clients
from .round import RoundComponents, run_round
from .validation import validate


class StopTraining(Exception):
    """Training must end before its last round. The message says why."""

    event = "stop"  # The kind of event that announces it.


class RoundBudget:
    """The base class of limits that training uses up, such as a largest epsilon.

    This class itself sets no limit.
    """

    limited = False

    async def check_round(self, number: int) -> None:
        """Raise StopTraining if too little of the run's budget is left for round `number`."""

    def columns(self) -> Row:
        """Return how much of the run's budget, such as epsilon, is used, as metrics."""
        return {}


@dataclass(frozen=True)
class TrainingContext:
    """The server objects that training uses, such as the data, the clients and the evaluator."""

    components: RoundComponents
    task: Task
    data: ServerData
    client_manager: ClientManager
    evaluator: Evaluator  # Scores the global model on the server's test set.
    hints: TrainingHints  # Advises a user whose training goes badly.
    sample_counts: SampleCounts
    budget: RoundBudget
    client_errors: ClientErrors
    checksum: Callable[[Weights], str]  # Computes the column model_sha256.
    redact_row: Callable[[Row], Row]  # Removes the columns that the run must not show.
    round_pause: float  # Seconds to wait between rounds.


class TrainingJob(Job):
    """Trains the global model in synchronous rounds. Subclasses override `train_round`."""

    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.experiment = context.components.experiment
        self.metric = deciding_metric(self.experiment, context.task.spec.schema)
        self.stopped: StopTraining | None = None  # Why training has ended early, if it has.
        self._stop_requested = False
        self._event_fields: Row = {}  # Details of the last round that are not columns.
        self._unready_shards: list[int] = []  # Those without a ready client when that round began.

    def is_done(self, state: RunState) -> bool:
        """Return whether the last round has been run, or training has stopped early."""
        return bool(self.stopped) or self._is_last(state.metrics)

    async def step(self, federation: Federation, state: RunState) -> RunState:
        """Run the next round. The first step only scores the untrained model, as round 0."""
        if not state.metrics:
            scores = {}
            if self.context.task.scores_initial_model and self.experiment.receives_scores:
                await self.context.components.schedule.wait(state.model)
                scores = await self._score_on_clients(federation, state.model)
            # What has been sent so far belongs to no round.
            self.context.client_manager.take_traffic()
            zeros = dict.fromkeys(
                ("participants", "dropped", "samples", "bytes_up", "bytes_down"), 0
            )
            if self.experiment.data.validation and not self.experiment.fit.is_exact:
                zeros[VALIDATION_SAMPLES] = 0  # The test set must not rank this round either.
            return await self._add_row(state, state.model, scores | zeros, time.monotonic())
        try:
            if self._stop_requested:
                raise StopTraining("on_round has returned True")
            return await self._run_and_score(federation, state)
        except StopTraining as stop:
            return await self._stop_early(state, stop)

    async def report(self, state: RunState, events: EventBus) -> None:
        """Announce the round that has just ended, and pass its metrics to the user's `on_round`."""
        context = self.context
        row = state.metrics[-1]
        if self.stopped:
            events.emit(self.stopped.event, f"Stopping: {self.stopped}.", **event_fields(row))
            return
        text = describe_round(row, self.experiment, self.metric)
        fields = event_fields(row) | self._event_fields
        coordinator = context.client_manager.coordinator
        if earlier := coordinator.replaced_contributors(fields.get("shards", ())):
            fields["earlier_clients"] = earlier
        if self._unready_shards:
            fields["unready_shards"] = self._unready_shards
        events.emit("round", text, **fields)
        context.hints.check_rounds(state.metrics)
        if on_round := context.task.code.on_round:
            self._stop_requested = await context.client_manager.compute(
                partial(callback_requests_stop, on_round, row)
            )
        if row["round"] and not (self._stop_requested or self.is_done(state)):
            await asyncio.sleep(context.round_pause)

    async def train_round(
        self, federation: Federation, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        """Return the global model after one more round, and that round's training metrics."""
        try:
            return await run_round(federation, self.context.components, state)
        except UnrecoverableSum as lost:
            number = state.round + 1
            text = f"Round {number} is aborted, and leaves the model as it was: {lost}."
            events = self.context.client_manager.events
            events.emit("abort", text, round=number, cause=str(lost), forfeited=True)
            metrics = {"participants": 0, "dropped": lost.asked, "samples": 0}
            return replace(state, round=number), metrics

    def is_scored(self, model: GlobalState) -> bool:
        """Return whether the model of this round is to be scored."""
        return self.context.evaluator.is_due(model.round)

    async def sum_over_clients(
        self, federation: Federation, number: int, statistic: Statistic
    ) -> Total | None:
        """Have the clients that score the model compute `statistic`, and return their sum.

        `number` is the current round. The result is None if too few clients answer.
        """
        client_manager = self.context.client_manager
        await client_manager.wait_until_idle()
        shards = choose_scorers_for_sum(list(client_manager.coordinator.ready), self.experiment)
        query = replace(statistic.query(self.experiment.min_clients), round=number)
        try:
            total = await federation.sum(query, shards)
        except UnrecoverableSum:
            return None
        return total.totals[VECTOR][:-1].numpy() if total.totals else None

    async def _run_and_score(self, federation: Federation, state: RunState) -> RunState:
        context = self.context
        client_manager = context.client_manager
        before = state.model
        await context.budget.check_round(before.round + 1)
        ready = await context.components.schedule.wait(before)
        coordinator = client_manager.coordinator
        shown = range(min(coordinator.shards, MAX_SHARDS_SHOWN))
        self._unready_shards = [shard for shard in shown if shard not in coordinator.ready]
        connected = len(coordinator.leases.held)
        context.sample_counts.report_coverage(
            ready, connected, before.round + 1, client_manager.events
        )
        began = time.monotonic()

        with context.client_errors.explain_round(before.round + 1):
            model, metrics = await self.train_round(federation, before)
        if model.weights is not before.weights:  # An aborted round leaves the weights alone.
            # If the server has data for it, BatchNorm's statistics are measured again.
            model = await client_manager.compute(partial(context.evaluator.recalibrate, model))
        if name := await client_manager.compute(
            partial(newly_not_finite, model.weights, before.weights)
        ):
            raise FedloomError(
                f"Round {model.round} made the global model's {name} infinite or NaN, so the run "
                f"stops with the model of round {before.round}. Check the strategy's step. "
                f"{smaller_steps(self.experiment)}".strip()
            )
        if self.experiment.data.validation and self.is_scored(model):
            sum_over_clients = partial(self.sum_over_clients, federation, model.round)
            metrics |= await validate(sum_over_clients, context.task, context.components, model)
        if self.experiment.receives_scores and self.is_scored(model):
            metrics |= await self._score_on_clients(federation, model, metrics.get(THRESHOLD))
        if context.task.weighs_by_tokens and "shards" in metrics:  # `samples` has counted those.
            metrics["samples"] = sum(context.sample_counts.samples[s] for s in metrics["shards"])
        return await self._add_row(state, model, metrics | client_manager.take_traffic(), began)

    async def _score_on_clients(
        self, federation: Federation, model: GlobalState, threshold: float | None = None
    ) -> Row:
        context = self.context
        await context.client_manager.wait_until_idle()
        return await score_on_clients(
            federation,
            ready=list(context.client_manager.coordinator.ready),
            components=context.components,
            state=model,
            task=context.task,
            hints=context.hints,
            has_test_set=context.evaluator.has_test_set,
            sum_over_clients=partial(self.sum_over_clients, federation, model.round),
            threshold=threshold,
        )

    async def _add_row(
        self, state: RunState, model: GlobalState, metrics: Row, began: float
    ) -> RunState:
        experiment = self.experiment
        self._event_fields = {"shards": metrics.pop("shards", [])} | metrics.pop("event_fields", {})
        row = metrics | await self._measure(model, self.is_scored(model), metrics.get(THRESHOLD))
        row |= {
            "round": model.round,
            "seconds": round(time.monotonic() - began, 3),
            "lr": experiment.lr_in_round(model.round),
            "local_epochs": experiment.training.local_epochs,
            "fraction": participation(model.round, experiment),
            "alpha": experiment.data.alpha,
            "seed": experiment.schedule.seed,
            "partition_hash": self.context.data.partition_hash,
        }
        return replace(state, model=model, metrics=(*state.metrics, self.context.redact_row(row)))

    async def _stop_early(self, state: RunState, stop: StopTraining) -> RunState:
        """End training early, and add the model's scores to the last completed round's metrics.

        The budget in those metrics, such as epsilon, is updated too. A crash or a failed attempt
        may have spent more of it since that round ended.
        """
        *earlier, last = state.metrics
        scores = await self._measure(state.model, True, latest_threshold(state.metrics))
        last = last | self.context.redact_row(scores)
        self.stopped = stop
        return replace(state, metrics=(*earlier, last))

    async def _measure(self, model: GlobalState, scored: bool, threshold: float | None) -> Row:
        context = self.context
        sha256 = await context.client_manager.compute(partial(context.checksum, model.weights))
        row = await context.client_manager.compute(
            partial(context.evaluator.measure, model, scored, threshold)
        )
        first_columns = {"model_sha256": sha256, "largest_weight": row["largest_weight"]}
        return first_columns | context.budget.columns() | row

    def _is_last(self, rows: Sequence[Row]) -> bool:
        schedule = self.experiment.schedule
        if rows and rows[-1]["round"] >= schedule.rounds:
            return True
        return bool(early_stop_reason(schedule, rows, self.metric))
