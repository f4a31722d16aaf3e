"""The transport of a simulation: virtual clients, whose requests are answered by a worker pool.

They connect to the same client manager as real clients do, so the server's jobs cannot tell them
apart.
"""

import asyncio
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...client.privacy.secure_aggregation import SecureAggregationClient
from ...client.state import CLIENTS_FOLDER, StateStore
from ...common import comparison, wire
from ...common.errors import PreflightError
from ...common.federation import UploadAccumulator, VectorSum
from ...common.messages import EvaluateRequest, GlobalModel, Request, TrainRequest
from ...common.privacy.mechanisms import privacy_of
from ...common.settings import PRIVATE, ServerLimits, UpdateLimits
from ...common.short_names import shorten_names
from ...common.text import sanitize
from ...server.coordination.coordinator import ClientPhase, ConnectedClient
from ...server.coordination.participation_record import describe_preflight_failure
from ...server.jobs.round import UpdateAccumulator
from ...server.jobs.training import TrainingJob
from ...server.monitoring import status
from ...server.monitoring.view import SIMULATED_NOTE
from ...server.run import Run
from .client_rounds import (
    MAX_STATE_BYTES,
    ClientGroup,
    ClientOutput,
    GroupOutput,
    SumSettings,
)
from .engines import Engine, choose_engine
from .pool import Pool
from .preflight import preflight_all
from .timing import assign_to_workers, job_with_clock
from .work_items import ClientInput, WorkerSetup

FEATURE_CACHE = (
    ".features"  # A temporary folder in the run folder, for a frozen backbone's outputs.
)
OVERHEAD_SAMPLES = 10  # A client's fixed cost in a round, as a number of training samples.
ADDED_ON_WORKERS = UpdateAccumulator | VectorSum  # The sums that a worker can take part of.
MAX_ANNOUNCED_SITES = 100  # With more sites than this, their joining is not announced.


def simulation_limits(checks: UpdateLimits) -> ServerLimits:
    """Return the server's limits for a simulation, in which no client is dropped for being slow.

    A simulated client may wait long for a free worker.
    """
    return ServerLimits(**checks.model_dump(exclude_unset=True), stall_timeout=1e9)


async def simulate(
    run: Run,
    pool: Pool,
    setup: WorkerSetup,
    training_job: TrainingJob | None = None,
    wanted_engine: str = "auto",
) -> None:
    """Execute a run to its end, with a virtual client for each shard."""
    failed = await preflight_all(run, pool, setup)
    engine = await choose_engine(run, pool, setup, wanted_engine)
    simulation = Simulation(run, pool, setup, engine, failed)
    # One more than the pool runs, so that a worker's next item is waiting when it finishes one.
    tasks = [run.client_manager.spawn(simulation.feed_pool()) for _ in range(pool.size + 1)]
    try:
        await run.execute(training_job or job_with_clock(run.context))
        status.announce_result(run)
    finally:
        for task in tasks:
            task.cancel()
        if simulation.scratch:
            shutil.rmtree(simulation.scratch, ignore_errors=True)


@dataclass(eq=False)
class VirtualClient:
    """The server's connection to a simulated client, which passes its requests to the pool."""

    simulation: "Simulation"
    client: ConnectedClient
    shard: int
    masker: SecureAggregationClient = field(default_factory=SecureAggregationClient)
    upload_wanted: asyncio.Future[bool] | None = None

    def ask(self, request: Request) -> None:
        self.simulation.enqueue(_PendingRequest(self, request))

    def proceed(self, exchange: str) -> None:
        self._set_upload_wanted(True)

    def cancel(self, exchange: str, reason: str) -> None:
        self._set_upload_wanted(False)

    def welcome(self, shard: int) -> None:
        assert shard == self.shard, "virtual clients join in order"

    def drop(self, reason: str) -> None:
        assert self.client.state is ClientPhase.LOADING, f"a virtual client left: {reason}"

    def notify(self, text: str) -> None:
        """Ignore a message for the client's user, since a virtual client has no terminal."""

    def _set_upload_wanted(self, wanted: bool) -> None:
        if self.upload_wanted and not self.upload_wanted.done():
            self.upload_wanted.set_result(wanted)


class _PendingRequest(NamedTuple):
    virtual: VirtualClient
    request: Request
    stack: int = 0


@dataclass(order=True)
class _QueuedGroup:
    priority: tuple[int, int, int]
    requests: list[_PendingRequest] = field(compare=False)
    accumulator: UploadAccumulator | None = field(compare=False)  # If the worker is to add them.


class Simulation:
    """Batches the requests to virtual clients into tasks for workers, and delivers the replies."""

    def __init__(
        self,
        run: Run,
        pool: Pool,
        setup: WorkerSetup,
        engine: Engine,
        failed: Mapping[int, PreflightError],
    ) -> None:
        """Set up a simulation. `failed` has the errors of shards that failed a startup check."""
        assert run.data.partition, "a simulation has all the data"
        self._run = run
        self._pool = pool
        self._setup = setup
        self._engine = engine
        self._partition = run.data.partition
        self._samples = run.sample_counts.samples
        self._ungrouped: list[_PendingRequest] = []
        self._groups = asyncio.PriorityQueue[_QueuedGroup]()
        self._sized_request = Request(), 0
        self._has_shown_error = False
        self._has_shown_batching_error = False
        self.scratch: Path | None = None
        if run.task.tuning:
            with run.folder.writing(FEATURE_CACHE) as folder:
                shutil.rmtree(folder, ignore_errors=True)  # A killed run may have left one.
                folder.mkdir(run.folder.files.folder_mode, exist_ok=True)
                self.scratch = folder.resolve()
        if not run.finished:
            run.folder.journal.notes = run.folder.journal.notes | {SIMULATED_NOTE: True}
        # What a privacy mechanism has released cannot be repeated, and `on_round` is promised a
        # round that is stored.
        has_privacy = privacy_of(run.experiment).mechanisms
        run.folder.writes_in_background = not (has_privacy or run.task.code.on_round)
        self._connect_clients(failed)

    def _connect_clients(self, failed: Mapping[int, PreflightError]) -> None:
        run = self._run
        # A client builds the same frozen tensors as the server, unless those come from a file.
        frozen = "" if run.experiment.files.init else run.checkpoint.frozen.sha256
        site_names = run.data.site_names
        names = shorten_names(site_names, 64) or ["virtual client"] * len(self._samples)
        clients = [
            ConnectedClient(lease=str(shard), name=sanitize(name, 64), frozen=frozen)
            for shard, name in enumerate(names)
        ]
        with nullcontext() if 0 < len(site_names) <= MAX_ANNOUNCED_SITES else run.events.muted():
            for shard, client in enumerate(clients):
                run.client_manager.join(client, VirtualClient(self, client, shard))
        for shard, client in enumerate(clients):
            if shard not in failed:
                run.client_manager.loaded(client)
                continue
            if not site_names:
                client.name = f"virtual client {shard}"
            run.client_manager.leave(
                client, describe_preflight_failure(str(failed[shard])), "refused"
            )
            # A real server would never learn its size.
            if run.experiment.data.dataset == PRIVATE or run.data.simulates_sites(run.experiment):
                self._samples[shard] = 0
        run.sample_counts.covered -= len(failed)
        run.client_manager.start_now()

    def enqueue(self, pending: _PendingRequest) -> None:
        """Queue a request to a virtual client, to be batched with those to other clients.

        The batches are formed once the server has sent all of the requests.
        """
        if not self._ungrouped:
            asyncio.get_running_loop().call_soon(self._group_requests)
        self._ungrouped.append(pending)

    async def feed_pool(self) -> None:
        """Run queued batches of client requests on the workers, one at a time, until cancelled."""
        while True:
            await self._run_group(await self._groups.get())

    def _group_requests(self) -> None:
        alike = defaultdict[tuple[str, GlobalModel | None], dict[int, _PendingRequest]](dict)
        for pending in self._ungrouped:
            alike[pending.request.exchange, pending.request.model][pending.virtual.shard] = pending
        self._ungrouped = []

        workers = self._pool.size
        for (exchange, _), by_shard in alike.items():
            costs = {shard: self._samples[shard] + OVERHEAD_SAMPLES for shard in by_shard}
            request = next(iter(by_shard.values())).request
            accumulator = self._run.client_manager.sum_accumulator(exchange)
            if len(by_shard) <= workers or not isinstance(accumulator, ADDED_ON_WORKERS):
                accumulator = None
            stacks = [[shard] for shard in by_shard]
            if isinstance(request.work, TrainRequest | EvaluateRequest):
                stacks = self._engine.stacks(costs)
            stack_costs = {
                n: sum(costs[shard] for shard in stack) for n, stack in enumerate(stacks)
            }
            if accumulator or isinstance(request.work, EvaluateRequest):
                groups = assign_to_workers(stack_costs, workers)
            else:  # Uploads that the server must see come back by stack, so few are in memory.
                groups = [[number] for number in stack_costs]
            for group in groups:
                # The longest group of a round goes first. Were it last, other workers would idle.
                priority = request.round, -sum(stack_costs[n] for n in group), group[0]
                requests = [
                    _PendingRequest(by_shard[shard].virtual, by_shard[shard].request, number)
                    for number in group
                    for shard in stacks[number]
                ]
                self._groups.put_nowait(_QueuedGroup(priority, requests, accumulator))

    async def _run_group(self, group: _QueuedGroup) -> None:
        accumulator = group.accumulator
        remaining = group.requests
        while remaining:
            result = await self._run_on_pool(remaining, accumulator)
            if result.batching_error and not self._has_shown_batching_error:
                self._has_shown_batching_error = True
                text = (
                    f"Warning: training a stack of clients raised {result.batching_error}. The "
                    "clients of such a stack train one after another, which is slower."
                )
                self._run.events.emit("warning", text, about="engine")
            done = list(zip(remaining, result.outputs, strict=False))
            remaining = remaining[len(done) :]
            for pending, output in done:
                await self._store_output(pending, output)
            if accumulator and result.partial_sum:
                await self._run.client_manager.compute(
                    partial(accumulator.total.add, result.partial_sum)
                )
            del result  # Free the partial sum before the round goes on.
            for pending, output in done:
                await self._reply(pending, output, is_summed=bool(accumulator))

    async def _run_on_pool(
        self, requests: Sequence[_PendingRequest], accumulator: UploadAccumulator | None
    ) -> GroupOutput:
        clients: list[ClientInput] = []
        state_bytes = 0
        for virtual, request, stack in requests:
            if state_bytes >= MAX_STATE_BYTES and stack != clients[-1].stack:
                break
            shard = virtual.shard
            state: bytes | None = b""
            if request.last_counted:
                state = await asyncio.to_thread(self._state_store(shard).load, request)
            if clients and request == clients[-1].request:
                request = clients[-1].request  # The same object is pickled only once.
            rows = self._partition.rows(shard)
            clients.append(ClientInput(shard, rows, request, state, virtual.masker, stack))
            state_bytes += len(state or b"")

        first = requests[0]
        sum_settings = None
        if isinstance(accumulator, UpdateAccumulator):
            sum_settings = SumSettings(self._run.context.components.aggregator, accumulator.bounds)
        item = ClientGroup(
            setup=self._setup,
            clients=clients,
            model=first.request.model,
            frozen_sha256=first.virtual.client.frozen if first.request.model else "",
            scratch=self.scratch,
            sum_settings=sum_settings,
            vector_length=accumulator.length if isinstance(accumulator, VectorSum) else 0,
            are_sites=self._run.data.simulates_sites(self._run.experiment),
            is_batched=self._engine.name == "batched",
        )
        if not (result := await self._pool.run(item)):
            checkpoint = self._run.checkpoint
            frozen = checkpoint.frozen.select(checkpoint.state.weights)
            result = await self._pool.run(replace(item, frozen=frozen))
        assert result
        return result

    async def _store_output(self, pending: _PendingRequest, output: ClientOutput) -> None:
        """Save a virtual client's state and report its errors, before its reply is delivered."""
        run = self._run
        virtual, request, _ = pending
        shard = virtual.shard
        answer = output.answer
        virtual.masker = output.masker
        if isinstance(request.work, TrainRequest):
            run.client_errors.record(shard, answer.cause, answer.traceback)
        if answer.cause and not self._has_shown_error:
            self._has_shown_error = True
            text = f"{virtual.client} raised {answer.cause}."
            run.events.emit("raised", text, shard=shard, traceback=answer.traceback)
        if answer.comparison and answer.comparison is not answer.reply.result:  # Some is withheld.
            table = comparison.as_csv([comparison.row_of(virtual.client.name, answer.comparison)])
            with run.folder.writing(CLIENTS_FOLDER):
                self._state_store(shard).save_file(comparison.FILE, table)
        if answer.state:
            with run.folder.writing(CLIENTS_FOLDER):
                await asyncio.to_thread(self._state_store(shard).save, request, answer.state)

    async def _reply(self, pending: _PendingRequest, output: ClientOutput, is_summed: bool) -> None:
        client_manager = self._run.client_manager
        virtual = pending.virtual
        reply = output.answer.reply
        client_manager.bytes_down += self._request_size(pending.request)
        client_manager.bytes_up += wire.network_size(reply)
        virtual.upload_wanted = asyncio.get_running_loop().create_future()
        client_manager.offer(virtual.client, reply, on_queued=lambda: None)
        if not await virtual.upload_wanted:
            # A simulation has no deadline, and the worker has made the same objections.
            assert not (is_summed and reply.size) or output.refusal, "it is in the sum"
            return
        client_manager.bytes_up += reply.size
        if is_summed or not reply.size:
            client_manager.deliver_verdict(virtual.client, reply, output.refusal)
        else:
            client_manager.deliver(virtual.client, reply, lambda: output.answer.upload)

    def _request_size(self, request: Request) -> int:
        """Return how many bytes a request to a simulated client would take on a real network.

        The requests of one round are usually all equal.
        """
        if request != self._sized_request[0]:
            self._sized_request = request, wire.network_size(request)
        return self._sized_request[1]

    def _state_store(self, shard: int) -> StateStore:
        """Return a virtual client's state files, from which `fedloom run` can also resume."""
        root = self._run.folder.path / CLIENTS_FOLDER
        return StateStore(root, self._run.checkpoint.run, shard, key=shard)
