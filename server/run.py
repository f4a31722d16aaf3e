"""A run from its first round to its last: train, evaluate, checkpoint, and again.

Nothing here knows how clients are reached. A carrier attaches them to `Run.driver`.
"""

import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from ..common.device import choose_device, worker_thread
from ..common.errors import InputError
from ..common.models.own import load_saved
from ..common.privacy.noise import refuse_uncovered
from ..common.settings import Experiment, Limits, Machine, Output
from ..common.strategies import build_strategy
from ..common.strategies.fedavg import FedAvg
from ..common.tasks.problem import Problem
from ..common.text import count
from ..common.updates.layout import Layout, first_difference
from ..common.updates.weights import Weights, checksum, weights_of
from .coordination.coordinator import Coordinator
from .coordination.driver import Driver
from .coordination.events import Events
from .coordination.sample_counts import Census
from .coordination.sampling import participation
from .evaluation.evaluator import evaluate, lanes_for, recalibrate
from .evaluation.hints import Hints, largest_weight
from .evaluation.holdout import score_on_clients
from .evaluation.scores import Row, describe_round, score
from .privacy.budget import Budget, Exhausted
from .privacy.central import central_round
from .privacy.disclosure import Curtain
from .privacy.unmasking import secure_round
from .round import GlobalState, Rules, run_round
from .storage.checkpoint import Checkpoint
from .storage.journal import Journal
from .storage.run_folder import RunFolder, has_run
from .storage.tensorboard import TensorBoard

Play = Callable[[Driver, Rules, GlobalState], Awaitable[tuple[GlobalState, Row]]]

UPLOAD_BUDGET = 64 << 20  # bytes of uploads in flight, though never fewer than two uploads


class Run:
    def __init__(
        self,
        experiment: Experiment,
        problem: Problem,
        limits: Limits,
        machine: Machine,
        output: Output,
        strategy: FedAvg | None = None,
        *,
        keep_leases: bool = True,
    ) -> None:
        """Open the run folder, new or to resume. Use as a context manager, which releases it.

        Without `keep_leases`, no shard is reserved for the clients of before a restart.
        """
        self.curtain = Curtain(drawn=experiment.privacy.dp == "central")
        self.experiment, self.problem, self.events = experiment, problem, Events(self.curtain.event)
        self.exhausted = False  # whether the privacy budget has ended the run
        self.output, self.device = output, choose_device(machine)
        self._lanes = lanes_for(experiment, machine, self.device)
        self.model = problem.task.initial_model(experiment.schedule.seed)
        strategy = strategy or build_strategy(experiment.strategy)
        layout = Layout.of(self.model)
        if not layout.parameters:
            raise InputError("The model has no parameter to train: all are frozen.")
        update = layout.with_extras(strategy.extras(layout.parameters))
        if experiment.privacy.dp != "none":
            refuse_uncovered(update)
        path, init = output.out or Path("runs", experiment.folder_name()), experiment.files.init
        if init and (init.exists() or not has_run(path)):  # A resumed run can do without it.
            load_saved(self.model, init)
        first = weights_of(self.model)
        self.signature = layout.signature(first)

        with ExitStack() as stack:
            self.folder = RunFolder(path)
            stack.callback(self.folder.close)
            saved = self.folder.resume(experiment, problem.partition_hash)
            if saved:
                self._refuse_another_model(saved, layout, first)
            journal = Journal(saved.notes if saved else {}, lambda: self._save(self.checkpoint))
            budget = Budget(experiment, journal)
            self._board = TensorBoard(path / "tensorboard") if output.tensorboard else None
            if self._board:
                stack.callback(self._board.close)
            self._worker, self._scribe = worker_thread(machine), ThreadPoolExecutor(1)
            stack.callback(self._worker.shutdown, cancel_futures=True)
            stack.callback(self._scribe.shutdown)
            self._cleanup = stack.pop_all()

        state = saved.state if saved else GlobalState(0, first)
        self.census = Census(problem, experiment.data.holdout, saved.counts if saved else {})
        self.rules = Rules(
            experiment, strategy, update, self.census.samples, limits.max_weight, budget, journal
        )
        rounds = max(experiment.schedule.rounds, state.round)
        if "noise_multiplier" in journal.notes and saved and experiment.privacy.dp_epsilon:
            rounds = saved.settings["rounds"]  # those for which the noise was calibrated
        self.checkpoint = Checkpoint(
            run=saved.run if saved else secrets.token_hex(8),
            settings=experiment.flat() | {"rounds": rounds},
            partition_hash=problem.partition_hash,
            state=state,
            metrics=saved.metrics if saved else (),
            leases=saved.leases if saved and keep_leases else {},
            classes=list(problem.classes) if problem.of_images else [],
        )
        coordinator = Coordinator(
            len(self.rules.samples),
            experiment.min_clients,
            limits,
            time.monotonic(),
            boot=secrets.token_hex(8),
            upload_slots=max(2, UPLOAD_BUDGET // update.max_bytes),
            reserved=self.checkpoint.leases,
            begun=state.round > 0,
        )
        self.driver = Driver(coordinator, self.events, self._worker, self.curtain.reason)
        self.events.listeners.append(self.folder.record)
        self.events.listeners.append(lambda _: self._flush_events())
        self._hints = Hints(experiment, len(problem.classes), self.events)
        self._lagging: list[str] = []
        self._covered = len(self.rules.samples)

    def _refuse_another_model(self, saved: Checkpoint, layout: Layout, first: Weights) -> None:
        stored, init = layout.signature(saved.state.weights), self.experiment.files.init
        difference = first_difference(self.signature, stored, "this one")
        if init and init.exists() and saved.metrics[0]["model_sha256"] != checksum(first):
            difference = difference or f"it began from other weights than {init} has now"
        if difference:
            raise InputError(
                f"{self.folder.path} holds another model: {difference}. Choose another --out."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.events.listeners.clear()
        self._cleanup.close()

    @property
    def finished(self) -> bool:
        rows = self.checkpoint.metrics
        return self.exhausted or (bool(rows) and self._is_last(rows[-1]))

    @property
    def _budgeted(self) -> bool:
        return self.experiment.privacy.dp_epsilon is not None

    def _is_last(self, row: Row) -> bool:
        return bool(row["round"] >= self.experiment.schedule.rounds) or self.on_target(row)

    def on_target(self, row: Row) -> bool:
        target = self.experiment.schedule.target_accuracy
        return bool(target and (score(row, "accuracy") or 0) >= target)

    async def train(self, play: Play | None = None) -> None:
        privacy = self.experiment.privacy
        usual: Play = secure_round if privacy.secure_aggregation else run_round
        play = play or (central_round if privacy.dp == "central" else usual)
        clock = self.driver.spawn(self.driver.keep_time())
        try:
            await self._begin()
            while not self.finished:
                try:
                    await self._round(play)
                except Exhausted:
                    await self._stop_at_budget()
            if lagging := await self.driver.compute(self.folder.catch_up):
                text = f"Still cannot write {', '.join(lagging)}. Run the same command to catch up."
                self.events.say("warning", text)
        except Exception as error:
            self.events.say("error", str(error))
            raise
        finally:
            clock.cancel()

    async def _begin(self) -> None:
        self.model.to(self.device)
        self.folder.describe(self.checkpoint.settings)
        done, rounds = self.checkpoint.state.round, self.experiment.schedule.rounds
        if not self.checkpoint.metrics:
            self.events.say("start", f"Starting a run of {count(rounds, 'round')}.")
            nothing = ("participants", "dropped", "samples", "bytes_up", "bytes_down")
            await self._complete(self.checkpoint.state, dict.fromkeys(nothing, 0), time.monotonic())
            return
        if self.finished:
            text = "This run is already finished. "
            if not (self.on_target(self.checkpoint.metrics[-1]) or self._budgeted):
                text += f"Raise --rounds above {done} to extend it. "
            text += "To run afresh, choose another --out or delete its folder."
        else:
            text = f"Resuming after round {done} of {rounds}."
        self.events.say("resume", text, round=done)
        await self._store(self.checkpoint)

    async def _round(self, play: Play) -> None:
        driver, everyone = self.driver, range(len(self.rules.samples))
        await self.rules.budget.afford(self.checkpoint.state.round + 1, everyone)
        self._mention_coverage(await driver.quorum())
        began, up, down = time.monotonic(), driver.bytes_up, driver.bytes_down
        state, figures = await play(driver, self.rules, self.checkpoint.state)
        if withheld := self.problem.withheld:
            measure = partial(recalibrate, self.model, state.weights, withheld, self.device)
            state = replace(state, weights=await driver.compute(measure))
        if self.experiment.data.holdout and self._is_scored(state.round):
            figures |= await score_on_clients(driver, self.rules, state)
        traffic = {"bytes_up": driver.bytes_up - up, "bytes_down": driver.bytes_down - down}
        await self._complete(state, figures | traffic, began)

    async def _complete(self, state: GlobalState, figures: Row, began: float) -> None:
        schedule, number = self.experiment.schedule, state.round
        shards = figures.pop("shards", [])
        row = figures | await self._measure(state, self._is_scored(number))
        row |= {
            "round": number,
            "seconds": round(time.monotonic() - began, 3),
            "lr": self.experiment.lr_in(number),
            "local_epochs": self.experiment.training.local_epochs,
            "fraction": participation(number, self.experiment),
            "alpha": self.experiment.data.alpha,
            "seed": schedule.seed,
            "partition_hash": self.problem.partition_hash,
        }
        leases = self.driver.coordinator.leases
        held = {} if self._is_last(row) else leases.reserved | leases.held  # At the end, all exit.
        row = self.curtain.row(row)
        metrics = (*self.checkpoint.metrics, row)
        await self._store(replace(self.checkpoint, state=state, metrics=metrics, leases=held))
        self.events.say("round", describe_round(row, schedule.rounds), round=number, shards=shards)
        self._hints.review(metrics)

    async def _stop_at_budget(self) -> None:
        """The last row gets its scores, and any spending that a crash or a retry has wasted."""
        *earlier, last = self.checkpoint.metrics
        last = last | self.curtain.row(await self._measure(self.checkpoint.state, scored=True))
        await self._store(replace(self.checkpoint, metrics=(*earlier, last), leases={}))
        limit, self.exhausted = self.experiment.privacy.dp_epsilon, True
        self.events.say("budget", f"Stopping: one more round would take epsilon past {limit:g}.")

    async def _measure(self, state: GlobalState, scored: bool) -> Row:
        problem, budget = self.problem, self.rules.budget

        def measure() -> Row:
            row: Row = {"model_sha256": checksum(state.weights)}
            row["largest_weight"] = largest_weight(state.weights, self.rules.layout)
            if budget.noise_multiplier:
                row |= {"epsilon": budget.epsilon, "noise_multiplier": budget.noise_multiplier}
            if problem.test is not None and scored:
                where = self.device, self._lanes
                row |= evaluate(problem.task, self.model, state.weights, problem.test, *where)
            return row

        return await self.driver.compute(measure)

    def _is_scored(self, number: int) -> bool:
        schedule = self.experiment.schedule
        return number % schedule.eval_every == 0 or number >= schedule.rounds

    async def _save(self, checkpoint: Checkpoint) -> None:
        counts, notes = self.curtain.counts(self.census.counts), self.rules.journal.notes
        checkpoint = self.curtain.checkpoint(replace(checkpoint, counts=counts, notes=notes))
        await self.driver.compute(partial(self.folder.save, checkpoint))
        self.checkpoint = checkpoint

    async def _store(self, checkpoint: Checkpoint) -> None:
        await self._save(checkpoint)
        lagging = await self.driver.compute(
            partial(self.folder.publish, self.checkpoint, self.output.keep_every)
        )
        for name in set(lagging) - set(self._lagging):
            text = f"Cannot write {name}; is it open in another program? It will catch up."
            self.events.say("warning", text)
        self._lagging = lagging
        if self._board:
            await self.driver.compute(partial(self._board.catch_up, checkpoint.metrics))

    def _flush_events(self) -> None:
        self._scribe.submit(self.folder.flush_events)

    def _mention_coverage(self, ready: list[int]) -> None:
        samples = self.rules.samples
        if len(ready) not in (self._covered, len(samples)):
            share = sum(samples[shard] for shard in ready) / sum(samples)
            text = (
                f"Training on {len(ready)} of {len(samples)} shards, {share:.0%} of the data. "
                f"Start more clients, or set FEDLOOM_CLIENTS={len(ready)} to use it all."
            )
            if self.problem.told:
                text = f"Training with {len(ready)} of {len(samples)} clients. Others may join."
            self.events.say("coverage", text)
        self._covered = len(ready)
