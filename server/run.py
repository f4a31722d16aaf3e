"""A run from its first round to its last: train, evaluate, store, and again.

Read `Run.train` first. Nothing here knows how clients are reached: the gRPC service or a simulation
attaches them to `Run.driver`. Nor does it choose any part, which is `setup.py`'s job.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from ..common.errors import FedloomError
from ..common.settings import Experiment
from ..common.tasks.problem import Problem
from ..common.text import count
from ..common.updates.checks import newly_not_finite
from .base import BaseOffer
from .coordination.absentees import Absentees
from .coordination.driver import Driver
from .coordination.events import Events
from .coordination.sample_counts import SampleCounts
from .coordination.sampling import participation
from .disclosure import Disclosure
from .evaluation.evaluator import Evaluator
from .evaluation.hints import Hints
from .evaluation.holdout import score_on_clients
from .evaluation.scores import describe_round, headline
from .evaluation.stopping import asks_to_stop, early_stop
from .round import Parts
from .state import GlobalState, Row
from .storage.checkpoint import Checkpoint
from .storage.record import Record

Play = Callable[[Driver, Parts, GlobalState], Awaitable[tuple[GlobalState, Row]]]


class Stop(Exception):
    """Something ends the run before its last round. The message says why."""

    event, ending = "stop", "as on_round asked"  # the latter to follow "Finished"


class Budget:
    """Something that rounds use up, and that may end a run early. This one never does."""

    limited = False

    async def afford(self, number: int) -> None:
        """Raises Stop if round `number` must not be run."""

    def columns(self) -> Row:
        """How much is used, for the round's row."""
        return {}


class Epilogue(Protocol):
    """Work that the clients still have to do after the last round."""

    def is_due(self, run: "Run") -> bool: ...
    async def __call__(self, run: "Run") -> None: ...


@dataclass
class Run:
    """All that a server works with. `setup.open_run` makes one."""

    experiment: Experiment  # the settings that decide the result
    problem: Problem  # the model's builder, the test set, and how the data is split
    parts: Parts
    play: Play  # `round.run_round`, or something in its place
    driver: Driver
    events: Events  # for the terminal, the dashboard and the log
    record: Record  # the run folder
    evaluator: Evaluator
    hints: Hints  # advice for a user whose training goes badly
    sample_counts: SampleCounts
    budget: Budget
    disclosure: Disclosure  # what may be shown and stored
    absentees: Absentees
    base: BaseOffer
    prologue: Callable[["Run"], Awaitable[None]] | None = None  # what must precede round 0
    epilogue: Epilogue | None = None
    stopped: Stop | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        """The run as it stands after its last complete round."""
        return self.record.checkpoint

    @property
    def trained(self) -> bool:
        return bool(self.stopped) or self._ends_with(self.checkpoint.metrics)

    @property
    def finished(self) -> bool:
        return self.trained and not (self.epilogue and self.epilogue.is_due(self))

    async def train(self) -> None:
        """Run the rounds that are left. Whatever it raises, the run can resume."""
        self.driver.spawn(self.driver.keep_time())
        self.driver.spawn(self.record.watch())
        try:
            try:
                await self._begin()
                self.driver.take_traffic()
                while not self.trained:
                    await self._round()
            except Stop as stop:
                await self._stop_early(stop)
            if self.epilogue and not self.finished:
                await self.epilogue(self)
            await self.record.catch_up()
        except Exception as error:
            self.events.say("error", str(error), error=type(error).__name__)
            raise
        finally:
            self.driver.cancel_tasks()

    async def _begin(self) -> None:
        state, rounds = self.checkpoint.state, self.experiment.schedule.rounds
        if not self.checkpoint.metrics:  # Round 0 is the untrained model.
            self.events.say("start", f"Starting a run of {count(rounds, 'round')}.", rounds=rounds)
            for line in self.problem.warnings:
                self.events.say("warning", line, about="schema")
            if self.prologue:
                await self.prologue(self)
            nothing = ("participants", "dropped", "samples", "bytes_up", "bytes_down")
            await self._complete(self.checkpoint.state, dict.fromkeys(nothing, 0), time.monotonic())
            return
        text = f"Resuming after round {state.round} of {rounds}."
        if self.finished:
            text = "This run is already finished. "
            schedule = self.experiment.schedule
            is_over = early_stop(schedule, self.checkpoint.metrics) or rounds == schedule.lr_horizon
            if not (is_over or self.budget.limited):
                text += f"Raise --rounds above {state.round} to extend it. "
            text += "To run afresh, choose another --out or delete its folder."
        self.events.say("resume", text, round=state.round, rounds=rounds, finished=self.finished)
        await self.record.store(self.checkpoint)

    async def _round(self) -> None:
        driver, parts, before = self.driver, self.parts, self.checkpoint.state
        await self.budget.afford(before.round + 1)
        ready, connected = await parts.schedule.wait(before), len(driver.coordinator.leases.held)
        self.sample_counts.mention_coverage(ready, connected, before.round + 1, self.events)
        began = time.monotonic()

        state, figures = await self.play(driver, parts, before)
        if state.weights is not before.weights:  # A round that is given up leaves them alone.
            # If the server has data for it, BatchNorm's statistics are measured again.
            state = await driver.compute(lambda: self.evaluator.recalibrate(state))
        if name := await driver.compute(lambda: newly_not_finite(state.weights, before.weights)):
            raise FedloomError(
                f"Round {state.round} made the global model's {name} infinite or NaN, so the run "
                f"stops with the model of round {before.round}. Check the strategy's step, or "
                "lower --server-lr or --lr."
            )
        if self.experiment.hears_scores and self.evaluator.is_due(state.round):
            figures |= await score_on_clients(driver, parts, state, self.problem.task, self.hints)
        await self._complete(state, figures | driver.take_traffic(), began)
        if not self.trained:
            await asyncio.sleep(self.record.output.round_pause)

    async def _complete(self, state: GlobalState, figures: Row, began: float) -> None:
        """Score the new model, store it with its row, and tell everyone."""
        experiment, facts = self.experiment, {"shards": figures.pop("shards", [])}
        facts |= figures.pop("facts", {})  # of single clients: for the event, and not for columns
        row = figures | await self._measure(state, self.evaluator.is_due(state.round))
        row |= {
            "round": state.round,
            "seconds": round(time.monotonic() - began, 3),
            "lr": experiment.lr_in(state.round),
            "local_epochs": experiment.training.local_epochs,
            "fraction": participation(state.round, experiment),
            "alpha": experiment.data.alpha,
            "seed": experiment.schedule.seed,
            "partition_hash": self.problem.partition_hash,
        }
        # Stored with the round: which client holds which shard, to keep it for them in a restart.
        row, leases = self.disclosure.row(row), self.driver.coordinator.leases
        metrics = (*self.checkpoint.metrics, row)
        held = {} if self._ends_with(metrics) else leases.lasting()
        await self.record.store(replace(self.checkpoint, state=state, metrics=metrics, leases=held))
        text = describe_round(row, experiment.schedule.rounds)
        self.events.say("round", text, **headline(row), **facts)
        self.hints.review(metrics)
        hear, compute = self.problem.on_round, self.driver.compute
        stops = await compute(partial(asks_to_stop, hear, row)) if hear else False
        if stops and not self.trained:
            raise Stop("on_round has returned True")

    async def _stop_early(self, stop: Stop) -> None:
        """The last row gets its scores, and any spending that a crash or a retry has wasted."""
        *earlier, last = self.checkpoint.metrics
        last = last | self.disclosure.row(await self._measure(self.checkpoint.state, scored=True))
        await self.record.store(replace(self.checkpoint, metrics=(*earlier, last), leases={}))
        self.stopped = stop
        self.events.say(stop.event, f"Stopping: {stop}.", **headline(last))

    async def _measure(self, state: GlobalState, scored: bool) -> Row:
        sha256 = await self.driver.compute(lambda: self.checkpoint.checksum(state.weights))
        row = await self.driver.compute(lambda: self.evaluator.measure(state, scored))
        first = {"model_sha256": sha256, "largest_weight": row["largest_weight"]}
        return first | self.budget.columns() | row

    def _ends_with(self, rows: Sequence[Row]) -> bool:
        schedule = self.experiment.schedule
        return bool(rows and (rows[-1]["round"] >= schedule.rounds or early_stop(schedule, rows)))
