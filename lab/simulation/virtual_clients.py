"""Virtual clients: the same driver as over gRPC, with each client's round a job in a pool."""

import asyncio
import heapq
from dataclasses import dataclass, field

from ...client.workload import Memory
from ...common.data.partition import Partition
from ...common.settings import Checks, Limits
from ...common.updates.weights import encode
from ...proto import federation_pb2 as pb
from ...server.coordination.coordinator import Client
from ...server.monitoring import status
from ...server.run import Run
from ..studies.baseline import centralised_round
from .jobs import ClientTurn, Setup
from .pool import Pool


def patient(checks: Checks) -> Limits:
    """A virtual client that waits for a worker is not stalling."""
    return Limits(max_weight=checks.max_weight, stall_timeout=1e9)


async def simulate(run: Run, pool: Pool, setup: Setup) -> None:
    experiment, split = setup.experiment, run.problem.split
    assert split, "a simulation has all the data"
    simulation = Simulation(run, pool, setup, split)
    # One more than the pool runs, so that a worker's next job is waiting when it finishes one.
    tasks = [run.driver.spawn(simulation.work()) for _ in range(pool.size + 1)]
    try:
        if experiment.mode.centralised:
            await run.train(centralised_round(pool, setup, split))
        else:
            await run.train()
        run.events.say("finish", status.result(run))
    finally:
        for task in tasks:
            task.cancel()


@dataclass(eq=False)
class VirtualClient:
    """The driver's Link to a client that exists only as a shard number and a strategy's state."""

    simulation: "Simulation"
    client: Client
    shard: int
    memory: Memory = field(default_factory=Memory)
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
        raise AssertionError(f"a virtual client never leaves, but: {reason}")

    def notify(self, text: str) -> None:
        """Nobody is there to read it."""


class Simulation:
    def __init__(self, run: Run, pool: Pool, setup: Setup, split: Partition) -> None:
        self.driver, self.pool, self.setup, self.split = run.driver, pool, setup, split
        self._samples = run.rules.samples
        weights, frozen = run.checkpoint.state.weights, run.rules.layout.frozen
        self._frozen = encode({n: t for n, t in weights.items() if n in frozen}) if frozen else b""
        self._queue: list[tuple[int, int, VirtualClient, pb.Request, bytes]] = []
        self._waiting = asyncio.Semaphore(0)
        with run.events.muted():  # Ten thousand joins are no news.
            for shard in range(len(self._samples)):
                client = Client(lease=str(shard), name="virtual client")
                self.driver.join(client, VirtualClient(self, client, shard))
                self.driver.loaded(client)

    def enqueue(self, virtual: VirtualClient, request: pb.Request, payload: bytes) -> None:
        # Longest job first: a large shard that started last would leave the other workers idle.
        order = -self._samples[virtual.shard], virtual.shard
        heapq.heappush(self._queue, (*order, virtual, request, payload))
        self._waiting.release()

    async def work(self) -> None:
        while await self._waiting.acquire():
            await self._answer(*heapq.heappop(self._queue)[2:])

    async def _answer(self, virtual: VirtualClient, request: pb.Request, payload: bytes) -> None:
        driver, shard = self.driver, virtual.shard
        asked, rows = request.SerializeToString(), self.split.rows(shard)
        job = ClientTurn(self.setup, shard, rows, asked, payload, self._frozen, virtual.memory)
        answer, update, virtual.memory = await self.pool.run(job)
        driver.bytes_down += len(payload)

        reply = pb.Reply.FromString(answer)
        virtual.wanted = asyncio.get_running_loop().create_future()
        driver.offer(virtual.client, reply, keep=lambda: None)
        if await virtual.wanted:
            driver.bytes_up += len(update)
            driver.deliver(virtual.client, reply, update)
