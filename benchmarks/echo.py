"""A real server in a process of its own, and clients that send its model straight back."""

import asyncio
import multiprocessing
import os
import random
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import grpc

from fedloom.client.transport.channel import CLIENT_OPTIONS
from fedloom.common import wire
from fedloom.common.host import keep_freed_memory
from fedloom.proto import federation_pb2 as pb
from fedloom.proto.federation_pb2_grpc import FederationStub

# Without this, channels to one address would share one connection.
OWN_CONNECTION = [*CLIENT_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]


def _server(parameters, clients, rounds, folder, pipe):
    import numpy as np
    import torch

    from fedloom.common.data.shard import Batch, Shard
    from fedloom.common.settings import (
        AccessSettings,
        Experiment,
        ListenSettings,
        MachineSettings,
        OutputSettings,
        ServerLimits,
    )
    from fedloom.common.tasks.data import ServerData
    from fedloom.common.tasks.registry import create_task
    from fedloom.common.tasks.user_code import UserCode
    from fedloom.server.setup import open_run
    from fedloom.server.transport.listener import serve

    keep_freed_memory()

    row = Batch((torch.zeros(1, parameters // 1000), torch.zeros(1, 1000)), 1)
    test = Shard(np.arange(1), lambda *_: iter([row]))
    code = UserCode(lambda: torch.nn.Linear(parameters // 1000, 1000), torch.nn.functional.mse_loss)
    settings = {"dataset": "private", "clients": clients, "fraction": 1, "rounds": rounds}
    task = create_task(Experiment.from_values(settings | {"holdout": 0}), code)
    data = ServerData(test, {"all": [10] * clients}, "hash")
    limits = ServerLimits(wait_for_all=clients > 4)
    with open_run(
        task, data, limits, MachineSettings(device="cpu"), OutputSettings(out=folder)
    ) as run:
        asyncio.run(
            serve(
                run,
                ListenSettings(port=0),
                AccessSettings(),
                lambda d: pipe.send(str(d.local.address)),
                1,
            )
        )


async def visit(address, tensors, churn, on_round):
    """One connection. True once the run is finished; with chance `churn` it dies in a round."""
    async with grpc.aio.insecure_channel(address, OWN_CONNECTION) as channel:
        call = FederationStub(channel).Join()

        async def send(**message):
            await call.write(pb.ClientMessage(**message))

        await send(hello=pb.Hello(protocol_version=wire.PROTOCOL_VERSION, lease=os.urandom(32)))
        while (kind := (message := await call.read()).WhichOneof("kind")) != "finished":
            if kind == "welcome":
                await send(ready=pb.Ready(samples=10, partition_hash="hash", tensors=tensors))
            elif kind == "request":
                request, chunks = message.request, []
                on_round(request.train.round)
            elif kind == "chunk":
                chunks.append(message.chunk)
                if len(chunks) * wire.CHUNK_BYTES >= request.size:
                    train = pb.TrainResponse(samples=10)
                    await send(
                        reply=pb.Reply(exchange=request.exchange, size=request.size, train=train)
                    )
            elif kind == "proceed":
                dies_at = random.randrange(len(chunks)) if random.random() < churn else None
                for chunk in chunks[:dies_at]:
                    await send(chunk=chunk)
                if dies_at is not None:
                    return False
    return True


@contextmanager
def server(parameters, clients, rounds):
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = context.Pipe()
        arguments = parameters, clients, rounds, folder, theirs
        process = context.Process(target=_server, args=arguments, daemon=True)
        process.start()
        tensors = {"weight": f"float32 [1000, {parameters // 1000}]", "bias": "float32 [1000]"}
        yield SimpleNamespace(address=ours.recv(), pid=process.pid, tensors=tensors)
        process.join()


def take_part(server, clients, on_round, churn=0.0):
    async def client():
        while not await visit(server.address, server.tensors, churn, on_round):
            pass

    async def everyone():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(everyone())
