"""Tied, frozen and derived tensors are not sent twice."""

import pytest
import torch
from torch import nn

from fedloom.common.strategies.fednova import FedNova
from fedloom.common.updates.layout import UpdateLayout
from fedloom.common.updates.weights import checksum, decode
from fedloom.server.storage.checkpoint import load_checkpoint
from support import hashes
from support.federation import WIDE, Federation, federate, until
from support.tasks import ModelTask


def tied():
    model = nn.Sequential(nn.Linear(3, 99), nn.Linear(99, 99), nn.Linear(99, 99), nn.Linear(99, 1))
    model[2].weight = model[1].weight
    return model


def frozen():
    return nn.Sequential(nn.Linear(3, 20_000).requires_grad_(False), nn.Linear(20_000, 1))


FROZEN = {"task": ModelTask(frozen, nn.functional.mse_loss), "lr": 1e-5}


@pytest.mark.parametrize(
    "settings, down",
    [
        ({"task": ModelTask(tied, nn.functional.mse_loss)}, 0.55),
        ({"task": WIDE, "strategy": "fednova"}, 1),
    ],
    ids=["tied", "fednova"],
)
async def test_nothing_travels_twice_and_no_bit_changes(tmp_path, monkeypatch, settings, down):
    once = (await federate(tmp_path / "once", rounds=2, batch_size=7, **settings)).metrics[2]
    monkeypatch.setattr(UpdateLayout, "without_aliases", lambda layout, tensors: tensors)
    monkeypatch.delattr(FedNova, "derived_extras")
    twice = (await federate(tmp_path / "twice", rounds=2, batch_size=7, **settings)).metrics[2]
    assert hashes(tmp_path / "once") == hashes(tmp_path / "twice")
    assert once["bytes_up"] < 0.55 * twice["bytes_up"]
    assert once["bytes_down"] <= down * twice["bytes_down"]


async def test_frozen_tensors_go_only_to_a_client_that_lacks_them_and_only_once(tmp_path):
    def names(shard):
        return [set(request.model.tensors) for s, request, *_ in federation.sent if s == shard]

    async with Federation(tmp_path, (20, 30), rounds=2, **FROZEN) as federation:
        await federation.clients(1)
        await until(lambda: federation.run.client_manager.coordinator.ready)
        federation.task = ModelTask(lambda: (torch.rand(1), frozen())[1], nn.functional.mse_loss)
        await federation.clients(1)
        await federation.finish()
    moving = {"1.weight", "1.bias"}
    assert names(0) == [moving, moving]
    assert names(1) == [moving | {"0.weight", "0.bias"}, moving]


async def test_frozen_tensors_are_stored_once_and_stand_in_the_checksum_by_their_hash(tmp_path):
    await federate(tmp_path, **FROZEN)
    [blob] = tmp_path.glob("frozen-*")
    written = blob.stat().st_mtime_ns
    await federate(tmp_path, rounds=3, **FROZEN)
    assert blob.stat().st_mtime_ns == written
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 90_000 < blob.stat().st_size

    whole, base = decode((tmp_path / "model.safetensors").read_bytes()), decode(blob.read_bytes())
    moving = {name: tensor for name, tensor in whole.items() if name not in base}
    assert hashes(tmp_path)[-1] == checksum(moving, prefix=checksum(base))
    blob.unlink()  # The model's file is its spare.
    assert checksum(load_checkpoint(tmp_path).state.weights) == checksum(whole)
