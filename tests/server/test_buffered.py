"""Buffered rounds over gRPC. The tests decide who is slow, and no clock does."""

import asyncio
import threading

import pytest
import torch
from torch import nn

from fedloom.server.coordination.schedule import TooFewUpdates
from fedloom.server.monitoring import status
from support import free_port, metrics
from support.federation import Federation, until
from support.points import two_points
from support.tasks import ModelTask


def turns(federation, *shards):
    """Each of these clients takes a batch only when it is let."""
    gates = {shard: threading.Semaphore(0) for shard in shards}
    for shard, gate in gates.items():
        federation.shards[shard].before_batch = lambda gate=gate: gate.acquire(timeout=20)
    return gates


def done(federation, number):
    return until(lambda: federation.run.checkpoint.state.round >= number)


async def test_a_stale_update_weighs_less_and_nobody_waits_for_it(tmp_path):
    async with two_points(tmp_path, buffer=1, rounds=3) as federation:
        gates = turns(federation, 0, 1)
        await federation.clients(2)
        gates[0].release(2)  # The first goes 0 -> 2 -> 3.
        await done(federation, 2)
        await until(lambda: "round 3, with 2" in status.snapshot(federation.run).waiting_for)
        assert federation.run.checkpoint.state.weights["w"] == 3
        gates[1].release(2)  # The second has gone 0 -> -1.5 meanwhile.
        checkpoint = await federation.finish()
        gates[0].release()
    assert checkpoint.state.weights["w"].item() == pytest.approx(3 - 1.5 / 3**0.5)
    assert [row["staleness"] for row in metrics(tmp_path)] == ["", "0.0", "0.0", "2.0"]


async def test_a_stale_variance_does_not_become_negative(tmp_path):
    """Both clients take it from 1 to nearly 0. Those two changes must not be added up."""
    task = ModelTask(
        lambda: nn.Sequential(nn.BatchNorm1d(3, momentum=1), nn.Linear(3, 1)), nn.MSELoss()
    )
    async with Federation(tmp_path, (20, 20), task, buffer=1, rounds=2) as federation:
        gates = turns(federation, 0, 1)
        for shard in federation.shards:
            shard.inputs /= 100
        await federation.clients(2)
        for shard in 0, 1:
            gates[shard].release()
            await done(federation, shard + 1)
        variance = (await federation.finish()).state.weights["0.running_var"]
        gates[0].release()
    assert variance.min() > 0 and variance.max() < 1e-3


async def test_it_goes_on_through_a_dead_client_and_a_restart(tmp_path):
    settings = {"buffer": 3, "rounds": 30, "lr": 0.1, "batch_size": 8, "port": free_port()}
    settings |= {"momentum": 0, "compress": "topk", "topk_ratio": 0.9, "join_timeout": 1}
    async with Federation(tmp_path / "run", **settings) as first:
        clients = await first.clients(3)
        await done(first, 3)
        clients[1].cancel()
        await until(lambda: first.run.checkpoint.metrics[-1]["participants"] == 2)
        first.server.cancel()
        await asyncio.wait([first.server])
        first.close()
        async with Federation(tmp_path / "run", **settings) as second:
            checkpoint = await second.finish()
    assert "Resuming" in second.texts("resume")[0] and not second.texts("lost_state")
    assert checkpoint.state.round == 30 and checkpoint.metrics[-1]["test_loss"] < 0.01


async def test_clients_that_always_fail_end_the_run_with_their_refusal(tmp_path):
    async with Federation(tmp_path, buffer=2) as federation:
        for shard in federation.shards[1:]:
            shard.targets *= torch.nan
        await federation.clients(3)
        with pytest.raises(TooFewUpdates, match=r"got 1 of the 2 .* not finite"):
            await federation.finish()
