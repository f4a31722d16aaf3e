"""Virtual clients: the same driver as over gRPC, with each client's turn a job in a pool."""

import asyncio
import heapq
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ...client.privacy.masking import Masker
from ...client.state import CLIENTS, StateStore
from ...client.workload import Answer
from ...common import comparison
from ...common.errors import Unfit
from ...common.settings import PRIVATE, Checks, Limits
from ...common.text import plain
from ...common.updates.weights import encode
from ...proto import federation_pb2 as pb
from ...server.coordination.absentees import trial_failed
from ...server.coordination.coordinator import Client, State
from ...server.monitoring import status
from ...server.run import Run
from ..failures import Failures
from .clock import on_the_clock
from .jobs import FEATURES, ClientTurn, Setup
from .pool import Pool
from .trials import try_all

SCRATCH = ".features"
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

    def ask(self, request: pb.Request, payload: bytes) -> None:
        self.simulation.enqueue(self, request, payload)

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
        self._queue: list[tuple[int, int, int, VirtualClient, pb.Request, bytes]] = []
        self._waiting = asyncio.Semaphore(0)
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

    def enqueue(self, virtual: VirtualClient, request: pb.Request, payload: bytes) -> None:
        # Of a round's jobs the longest goes first: were it last, the other workers would idle.
        order = request.train.round, -self._samples[virtual.shard], virtual.shard
        heapq.heappush(self._queue, (*order, virtual, request, payload))
        self._waiting.release()

    async def work(self) -> None:
        """Answer requests one after another, until cancelled."""
        while await self._waiting.acquire():
            virtual, request, payload = heapq.heappop(self._queue)[3:]
            self._run.driver.bytes_down += len(payload)
            await self._upload(virtual, await self._turn(virtual, request, payload))

    async def _turn(self, virtual: VirtualClient, request: pb.Request, payload: bytes) -> Answer:
        shard = virtual.shard
        state: bytes | None = b""
        if request.last_counted:
            state = await asyncio.to_thread(self._store(shard).recall, request)
        job = ClientTurn(
            self._setup,
            shard,
            self._split.rows(shard),
            request,
            payload,
            state,
            virtual.masker,
            virtual.client.frozen if payload else "",
            scratch=self.scratch,
        )
        done = await self._pool.run(job) or await self._pool.run(replace(job, frozen=self._frozen))
        assert done
        answer, virtual.masker = done
        if request.HasField("train"):
            self.failures.note(shard, answer.cause, answer.traceback)
        if answer.cause and not self._has_raised:  # A real client would print this itself.
            self._has_raised, text = True, f"{virtual.client} raised {answer.cause}."
            self._run.events.say("raised", text, shard=shard, traceback=answer.traceback)
        if answer.comparison and not self._run.experiment.hears_scores:
            table = comparison.as_csv([comparison.row_of(virtual.client.name, answer.comparison)])
            with self._run.record.folder.writing(CLIENTS):
                self._store(shard).keep_file(comparison.FILE, table)
        if answer.state:
            with self._run.record.folder.writing(CLIENTS):
                await asyncio.to_thread(self._store(shard).keep, request, answer.state)
        return answer

    async def _upload(self, virtual: VirtualClient, answer: Answer) -> None:
        driver = self._run.driver
        virtual.wanted = asyncio.get_running_loop().create_future()
        driver.offer(virtual.client, answer.reply, keep=lambda: None)
        if await virtual.wanted:
            driver.bytes_up += len(answer.upload)
            driver.deliver(virtual.client, answer.reply, answer.upload)

    def _store(self, shard: int) -> StateStore:
        """The same files as under `fedloom run`, so either command can resume the other's run."""
        folder, run = self._run.record.folder, self._run.checkpoint.run
        return StateStore(folder.path / CLIENTS, run, shard, key=shard)

    @cached_property
    def _frozen(self) -> bytes:
        return encode(self._run.parts.frozen.among(self._run.checkpoint.state.weights))
