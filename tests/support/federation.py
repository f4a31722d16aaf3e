"""A server and clients on one event loop, over real gRPC, for tasks other than the built-in."""

import asyncio
import contextlib
import dataclasses
import os
import time

import grpc
import numpy as np
import torch
from torch import nn

from fedloom.client.handler import RequestHandler
from fedloom.client.privacy.secure_aggregation import SecureAggregationClient
from fedloom.client.runner import ClientOptions, ClientRunner
from fedloom.client.setup import build_request_handler, trainer_class
from fedloom.client.state import StateDir
from fedloom.client.transport.join import join
from fedloom.common import wire
from fedloom.common.data.shard import Batch, Shard
from fedloom.common.errors import WorkCancelled
from fedloom.common.settings import (
    AccessSettings,
    ClientFiles,
    ConnectionSettings,
    Experiment,
    ListenSettings,
    MachineSettings,
    OutputSettings,
    PrivacyTerms,
    ServerAddressSettings,
    ServerLimits,
)
from fedloom.common.strategies import build_strategy
from fedloom.common.tasks.data import ClientData, ServerData
from fedloom.common.updates.weights import decode, encode
from fedloom.proto import federation_pb2 as pb
from fedloom.proto.federation_pb2_grpc import FederationStub
from fedloom.server.setup import open_run
from fedloom.server.transport.listener import serve

from .tasks import ModelTask

CPU = torch.device("cpu")


class Table(Shard):
    """A shard of plain tensors."""

    def __init__(self, inputs, targets, before_batch=lambda: None):
        super().__init__(np.arange(len(targets)), self._fetch_rows)
        self.inputs, self.targets, self.before_batch = inputs, targets, before_batch

    def _fetch_rows(self, order, size, device, rng):
        for rows in torch.from_numpy(order).split(size):
            self.before_batch()
            yield Batch((self.inputs[rows], self.targets[rows]), len(rows))


def line(samples, seed):
    """y = 2a - 3b + 0.5c + 1, with inputs centred differently for each seed."""
    inputs = torch.randn(samples, 3, generator=torch.Generator().manual_seed(seed)) + seed % 3 / 3
    return Table(inputs, inputs @ torch.tensor([[2.0], [-3.0], [0.5]]) + 1)


REGRESSION = ModelTask(lambda: nn.Linear(3, 1), nn.functional.mse_loss)


def _wide():
    model = nn.Linear(3, 1)
    model.idle = nn.Parameter(torch.zeros(40_000))  # Nothing but noise ever moves these.
    return model


WIDE = ModelTask(_wide, nn.functional.mse_loss)


def kind_of(message):
    """The name of a request's or a reply's content in the protocol, such as "train"."""
    return wire.to_proto(message).WhichOneof("work" if hasattr(message, "work") else "result")


def flat(weights):
    return torch.cat([weights[name].double().view(-1) for name in sorted(weights)])


async def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.01)
    return result


class Federation:
    def __init__(self, out, sizes=(20, 30, 50), task=REGRESSION, custom=None, **settings):
        self.values = {"clients": len(sizes), "fraction": 1, "rounds": 1, "port": 0} | settings
        self.experiment = Experiment.from_values(self.values)
        self.out, self.task = out, task
        self.state_dir = out.with_name(f"{out.name}-clients")  # the disk that all clients share
        self.strategy = custom or build_strategy(self.experiment.strategy)
        self.shards = [line(size, seed) for seed, size in enumerate(sizes)]
        self.test = line(50, 99)
        self.events, self.said, self._tasks = [], [], []
        self.by_shard = {}  # the clients' tasks
        self.ledgers = {}  # by shard
        self.deaths = {}  # by shard, the kind of request at which its client dies
        self.sent = []  # each (shard, request, reply, upload) that a client has answered with

    async def __aenter__(self):
        counts = {"all": list(map(len, self.shards))}
        data = ServerData(self.test, counts, self.values.get("partition_hash", "hash"))
        if self.values.get("dataset") == "private":
            counts = {"all": [0] * len(self.shards)}
            data = dataclasses.replace(data, clients_report_counts=True, counts=counts)
        task = self.task.with_experiment(self.experiment)
        output = OutputSettings.from_values(self.values | {"out": self.out})
        limits = ServerLimits.from_values(self.values)
        machine = MachineSettings(device="cpu", cache_dir=os.environ["FEDLOOM_CACHE_DIR"])
        self._stack = contextlib.ExitStack()
        opening = open_run(task, data, limits, machine, output, self.strategy)
        self.run, self.close = self._stack.enter_context(opening), self._stack.close
        self.run.events.listeners.append(self.events.append)
        opened = asyncio.get_running_loop().create_future()
        settings = ListenSettings.from_values(self.values), AccessSettings.from_values(self.values)
        self.server = self._spawn(serve(self.run, *settings, opened.set_result))
        await asyncio.wait([opened, self.server], return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            with self._stack:
                await self.server
        self.invite = opened.result().local
        return self

    async def __aexit__(self, *error):
        for task in reversed(self._tasks):
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.close()

    def _spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def load(self, welcome, *_):
        experiment = welcome.experiment
        task = self.task.with_experiment(experiment)
        trainer = trainer_class(task, experiment)(task, experiment, self.strategy, CPU)
        shard, federation = welcome.shard, self

        class Watched(RequestHandler):
            def answer(self, request, *rest):
                if federation.deaths.get(shard) == kind_of(request):
                    del federation.deaths[shard]
                    task = federation.by_shard[shard]
                    task.get_loop().call_soon_threadsafe(task.cancel)
                    raise WorkCancelled
                answer = super().answer(request, *rest)
                federation.sent.append((shard, request, answer.reply, answer.upload))
                return answer

        data = ClientData(shard, self.shards[shard], partition_hash="hash")
        return Watched(
            **vars(
                build_request_handler(
                    trainer, data, SecureAggregationClient(), self.ledgers.get(shard)
                )
            )
        )

    def client(self, invite=None, **settings):
        disk = settings.get("state_dir", self.state_dir)
        machine = MachineSettings(device="cpu", cache_dir=disk.with_name(f"{disk.name}-cache"))
        worker = ClientRunner(
            machine,
            self.load,
            StateDir(disk, ClientFiles()),
            self.said.append,
            options=ClientOptions(terms=PrivacyTerms.from_values(settings)),
        )
        target = ServerAddressSettings(invite=invite or self.invite.to_text())
        task = self._spawn(
            join(
                target,
                AccessSettings.from_values(settings),
                ConnectionSettings.from_values(settings),
                worker,
            )
        )
        task.add_done_callback(lambda _: worker.close())
        return task

    async def clients(self, number, **settings):
        """Start clients one by one, so that their shards are known."""
        tasks, leases = [], self.run.client_manager.coordinator.leases.held
        for _ in range(number):
            before = set(leases)
            tasks.append(self.client(**settings))
            await until(lambda before=before: leases.keys() - before)
            self.by_shard[leases[min(leases.keys() - before)]] = tasks[-1]
        return tasks

    async def finish(self):
        await asyncio.wait_for(self.server, 300)
        return self.run.checkpoint

    def texts(self, kind):
        return [event.text for event in self.events if event.kind == kind]

    def ready(self, samples):
        tensors = self.run.context.components.layout.signature(self.run.checkpoint.state.weights)
        return pb.Ready(samples=samples, partition_hash="hash", tensors=tensors)

    @contextlib.asynccontextmanager
    async def scripted(self, ready=True, **hello):
        """A client that says exactly what the test tells it to."""
        async with grpc.aio.insecure_channel(str(self.invite.address)) as channel:
            script = Script(FederationStub(channel).Join())
            hello = {
                "protocol_version": wire.PROTOCOL_VERSION,
                "lease": os.urandom(32),
                "name": "odd",
            } | hello
            await script.send(hello=pb.Hello(**hello))
            if ready:
                script.shard = (await script.next("welcome")).shard
                script.samples = len(self.shards[script.shard])
                await script.send(ready=self.ready(script.samples))
            yield script


class Script:
    def __init__(self, call):
        self.call = call

    async def send(self, **message):
        await self.call.write(pb.ClientMessage(**message))

    async def next(self, kind):
        while True:
            message = await asyncio.wait_for(self.call.read(), 60)
            assert message is not grpc.aio.EOF, f"the stream ended before a {kind}"
            if message.WhichOneof("kind") == kind:
                return getattr(message, kind)

    async def request(self):
        self.asked = await self.next("request")
        payload = b""
        while len(payload) < self.asked.size:
            payload += (await self.next("chunk")).data
        return {name: tensor.clone() for name, tensor in decode(payload).items()}

    async def offer(self, size, **changes):
        train = pb.TrainResponse(**{"samples": self.samples, "loss": 1} | changes)
        await self.send(reply=pb.Reply(exchange=self.asked.exchange, size=size, train=train))

    async def upload(self, payload, size=None, **changes):
        payload = payload if isinstance(payload, bytes) else encode(payload)
        await self.offer(size or len(payload), **changes)
        await self.next("proceed")
        for chunk in wire.chunks(payload, dict):
            await self.send(**chunk)


async def federate(out, **settings):
    """Run a federation to its end, and return its last checkpoint."""
    async with Federation(out, **settings) as federation:
        await federation.clients(len(federation.shards))
        return await federation.finish()
