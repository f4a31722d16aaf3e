"""Virtual clients: the same driver as over gRPC, with the clients' turns as jobs in a pool."""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from ...client.privacy.masking import Masker
from ...client.state import CLIENTS, StateStore
from ...common import comparison
from ...common.errors import Unfit
from ...common.settings import PRIVATE, Checks, Limits
from ...common.text import plain
from ...common.updates.weights import encode
from ...common.wire import Payload
from ...proto import federation_pb2 as pb
from ...server.coordination.absentees import trial_failed
from ...server.coordination.coordinator import Client, State
from ...server.intake import Intake
from ...server.monitoring import status
from ...server.run import Run
from ..failures import Failures
from .clock import on_the_clock
from .dealing import deal
from .jobs import Setup
from .pool import Pool
from .trials import try_all
from .turns import FEATURES, MOST_STATE, ClientTurn, Result, Taken, Turns

SCRATCH = ".features"
TURN_COST = 10  # what a turn takes besides its training, as a number of samples
MOST_NAMED = 100  # sites whose joining is announced


def patient(checks: Checks) -> Limits:
    """A virtual client that waits for a worker is not stalling."""
    return Limits(**checks.model_dump(exclude_unset=True), stall_timeout=1e9)


async def simulate(run: Run, pool: Pool, setup: Setup) -> None:
    """Carry `run` to its end, with a virtual client for each shard."""
    simulation = Simulation(run, pool, setup, await try_all(run, pool, setup))
    play = on_the_clock(run.play, run.experiment, run.sample_counts.samples)
    run.play = simulation.failures.explaining(play)
    # One more than the pool runs, so that a worker's next job is waiting when it finishes one.
    tasks = [run.driver.spawn(simulation.work()) for _ in range(pool.size + 1)]
    try:
        await run.train()
        status.announce_result(run)
    finally:
        for task in tasks:
            task.cancel()
        if simulation.scratch:
            shutil.rmtree(simulation.scratch, ignore_errors=True)


@dataclass(eq=False)
class VirtualClient:
    """The driver's Link to a client that is little more than a shard's number."""

    simulation: "Simulation"
    client: Client
    shard: int
    masker: Masker = field(default_factory=Masker)
    wanted: asyncio.Future[bool] | None = None

    def ask(self, request: pb.Request, payload: Payload) -> None:
        self.simulation.enqueue(Asked(self, request, payload))

    def proceed(self, exchange: str) -> None:
        self._answer(True)

    def cancel(self, exchange: str, reason: str) -> None:
        self._answer(False)

    def _answer(self, wanted: bool) -> None:
        if self.wanted and not self.wanted.done():
            self.wanted.set_result(wanted)

    def welcome(self, shard: int) -> None:
        assert shard == self.shard, "virtual clients join in order"

    def drop(self, reason: str) -> None:
        assert self.client.state is State.LOADING, f"a virtual client left: {reason}"

    def notify(self, text: str) -> None:
        """Nobody is there to read it."""


class Asked(NamedTuple):
    virtual: VirtualClient
    request: pb.Request
    payload: Payload


class Simulation:
    def __init__(self, run: Run, pool: Pool, setup: Setup, unfit: Mapping[int, Unfit]) -> None:
        assert run.problem.split, "a simulation has all the data"
        self.failures, self._has_raised = Failures(), False
        self._run, self._pool, self._setup, self._split = run, pool, setup, run.problem.split
        self.scratch: Path | None = None
        if run.problem.task.tuning:
            with run.record.folder.writing(SCRATCH) as folder:
                shutil.rmtree(folder, ignore_errors=True)  # what a killed run has left
                folder.mkdir(exist_ok=True)
                self.scratch = folder.resolve()
        self._samples = run.sample_counts.samples
        self._asked: list[Asked] = []  # and not yet dealt
        self._hands = asyncio.PriorityQueue[tuple[int, int, int, list[Asked], Intake | None]]()
        # A real client builds the same frozen parameters, unless the server's are from a file.
        held = "" if setup.experiment.files.init else run.parts.frozen.sha256
        names = run.problem.sites or ["virtual client"] * len(self._samples)
        clients = [
            Client(str(shard), plain(name, 64), features=FEATURES, frozen=held)
            for shard, name in enumerate(names)
        ]
        # Ten thousand joins are no news.
        with nullcontext() if 0 < len(run.problem.sites) <= MOST_NAMED else run.events.muted():
            for shard, client in enumerate(clients):
                run.driver.join(client, VirtualClient(self, client, shard))
        for shard, client in enumerate(clients):
            if shard not in unfit:
                run.driver.loaded(client)
                continue
            if not run.problem.sites:
                client.name = f"virtual client {shard}"
            run.driver.leave(client, trial_failed(str(unfit[shard])), "refused")
            if setup.experiment.data.dataset == PRIVATE:  # A server would never have heard of it.
                self._samples[shard] = 0
        run.sample_counts.covered -= len(unfit)
        run.driver.start_now()

    def enqueue(self, asked: Asked) -> None:
        if not self._asked:  # By then the driver has asked all the clients of an exchange.
            asyncio.get_running_loop().call_soon(self._deal)
        self._asked.append(asked)

    def _deal(self) -> None:
        """Uploads that the server needs singly come back singly, so that few are in memory."""
        alike = defaultdict[tuple[str, Payload], dict[int, Asked]](dict)
        for each in self._asked:
            alike[each.request.exchange, each.payload][each.virtual.shard] = each
        for (exchange, _), asked in alike.items():
            costs = {shard: self._samples[shard] + TURN_COST for shard in asked}
            request = next(iter(asked.values())).request
            is_crowded = len(asked) > self._pool.size
            intake = self._run.driver.intake_of(exchange) if is_crowded else None
            in_one = intake or request.HasField("evaluate")
            for hand in deal(costs, self._pool.size) if in_one else ([shard] for shard in asked):
                # Of a round's jobs the longest goes first: were it last, other workers would idle.
                order = request.train.round, -sum(costs[shard] for shard in hand), hand[0]
                self._hands.put_nowait((*order, [asked[shard] for shard in hand], intake))
        self._asked = []

    async def work(self) -> None:
        """Answer requests, a hand at a time, until cancelled."""
        while True:
            await self._play(*(await self._hands.get())[3:])

    async def _play(self, hand: Sequence[Asked], intake: Intake | None) -> None:
        driver = self._run.driver
        while hand:
            result = await self._job(hand, intake)
            done, hand = list(zip(hand, result.taken, strict=False)), hand[len(result.taken) :]
            for asked, taken in done:
                await self._keep(asked, taken)
            if intake and result.partial_sum:
                await driver.compute(partial(intake.merge, result.partial_sum, result.accepted))
            del result  # before the round goes on
            for asked, taken in done:
                await self._answer(asked, taken, is_summed=bool(intake))

    async def _job(self, hand: Sequence[Asked], intake: Intake | None) -> Result:
        first, parts, room, turns = hand[0], self._run.parts, MOST_STATE, []
        for virtual, request, _ in hand:
            shard, rows = virtual.shard, self._split.rows(virtual.shard)
            state: bytes | None = b""
            if request.last_counted:
                state = await asyncio.to_thread(self._store(shard).recall, request)
            weight = parts.shard_weight(shard)
            turns.append(ClientTurn(shard, rows, weight, request, state, virtual.masker))
            if (room := room - len(state or b"")) <= 0:
                break
        job = Turns(
            self._setup,
            turns,
            first.payload[:],
            first.virtual.client.frozen if first.payload else "",
            scratch=self.scratch,
            summing=(parts.aggregator, intake.bounds) if intake else None,
        )
        done = await self._pool.run(job) or await self._pool.run(replace(job, frozen=self._frozen))
        assert done
        return done

    async def _keep(self, asked: Asked, taken: Taken) -> None:
        """What a real client would print or store before it replies."""
        (virtual, request, _), answer = asked, taken.answer
        shard, virtual.masker = virtual.shard, taken.masker
        if request.HasField("train"):
            self.failures.note(shard, answer.cause, answer.traceback)
        if answer.cause and not self._has_raised:
            self._has_raised, text = True, f"{virtual.client} raised {answer.cause}."
            self._run.events.say("raised", text, shard=shard, traceback=answer.traceback)
        if answer.comparison and not self._run.experiment.hears_scores:
            table = comparison.as_csv([comparison.row_of(virtual.client.name, answer.comparison)])
            with self._run.record.folder.writing(CLIENTS):
                self._store(shard).keep_file(comparison.FILE, table)
        if answer.state:
            with self._run.record.folder.writing(CLIENTS):
                await asyncio.to_thread(self._store(shard).keep, request, answer.state)

    async def _answer(self, asked: Asked, taken: Taken, is_summed: bool) -> None:
        driver, virtual, reply = self._run.driver, asked.virtual, taken.answer.reply
        driver.bytes_down += len(asked.payload)
        virtual.wanted = asyncio.get_running_loop().create_future()
        driver.offer(virtual.client, reply, keep=lambda: None)
        if not await virtual.wanted:
            # A simulation has no deadline, and the worker has made the same objections.
            assert not is_summed or taken.refusal or reply.HasField("failure"), "it is in the sum"
            return
        driver.bytes_up += reply.size
        if is_summed:
            driver.vouch(virtual.client, reply, taken.refusal)
        else:
            driver.deliver(virtual.client, reply, taken.answer.upload)

    def _store(self, shard: int) -> StateStore:
        """The same files as under `fedloom run`, so either command can resume the other's run."""
        folder, run = self._run.record.folder, self._run.checkpoint.run
        return StateStore(folder.path / CLIENTS, run, shard, key=shard)

    @cached_property
    def _frozen(self) -> bytes:
        return encode(self._run.parts.frozen.among(self._run.checkpoint.state.weights))
