"""The round itself: what it names, what it seeds, and what it will not store."""

import json
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import fedloom
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.updates.weights import checksum, decode
from fedloom.server.storage.checkpoint import load_checkpoint
from support import ROOT, events, hashes
from support.federation import Federation, federate, until

CORE = (
    *(
        "server/jobs/round.py",
        "server/jobs/training.py",
        "server/run.py",
        "server/aggregation/mean.py",
    ),
    *("common/strategies/fedavg.py", "client/trainer.py"),
)


@pytest.mark.parametrize("path", CORE)
def test_the_core_names_no_mode(path):
    modes = r"\bdp\b|privacy|private|noise|mask|secure|compress|topk|scaffold|nova|centralised"
    assert not re.findall(modes, (ROOT / path).read_text().lower())


class Jittery(fedloom.FedAvg):
    def correction(self, local):
        return fedloom.Correction(torch.randn_like(local.start) / 100 + local.received["jitter"])

    def broadcast(self, state):
        return {"jitter": torch.randn(1) / 100}

    def step(self, state, average):
        scale = 1 + (np.random.rand() + random.random()) / 100
        return scale * average.delta + torch.randn_like(average.delta) / 1000, state


class AlwaysDrops(nn.Dropout):
    def forward(self, x):
        return nn.functional.dropout(x, self.p, training=True)


def test_every_draw_follows_from_the_seed_across_a_resume(tmp_path):
    def model():
        layers = nn.Linear(64, 16), AlwaysDrops(0.3), nn.BatchNorm1d(16), nn.Linear(16, 10)
        return nn.Sequential(nn.Flatten(), *layers)

    def run(out, rounds):
        for reseed in torch.manual_seed, np.random.seed, random.seed:
            reseed(rounds + len(out))
        history = fedloom.simulate(model, out=tmp_path / out, rounds=rounds, **settings).history
        return [{n: row[n] for n in row if n not in ("seconds", "bytes_down")} for row in history]

    settings = {"dataset": "digits", "clients": 3, "holdout": 0.2, "recalibration_samples": 50}
    settings |= {"strategy": Jittery(), "workers": 1, "device": "cpu", "report": False}
    run("in parts", 1)
    assert run("in parts", 3) == run("whole", 3)


@dataclass(frozen=True)
class Breaking(fedloom.FedAvg):
    value: float = 0

    def step(self, state, average):
        return average.delta + (self.value if average.round == 3 else 0), state


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e39])  # The last is finite as yet.
async def test_a_step_that_breaks_the_model_stops_the_run_on_the_last_good_one(tmp_path, value):
    with pytest.raises(FedloomError, match=r"Round 3 made the global model's weight infinite"):
        await federate(tmp_path, rounds=3, custom=Breaking(value=value))
    model = decode((tmp_path / "model.safetensors").read_bytes())
    assert load_checkpoint(tmp_path).state.round == 2 and checksum(model) == hashes(tmp_path)[2]
    assert (await federate(tmp_path, rounds=3, custom=Breaking())).state.round == 3


async def test_central_dp_refuses_a_strategy_that_keeps_state_on_clients(tmp_path):
    class Remembering(fedloom.FedAvg):
        def finish(self, local, delta):
            return {}, {"last": delta}

    with pytest.raises(InputError, match=r"Remembering overrides finish.*who took part"):
        await federate(tmp_path, custom=Remembering(), dp="central", dp_noise_multiplier=1)


async def test_events_carry_what_their_texts_say_as_fields(tmp_path):
    async with Federation(tmp_path, min_clients=3) as federation:
        federation.deaths = {1: "train"}
        await federation.clients(3)
        await until(lambda: federation.texts("retry") and federation.texts("waiting"))
        federation.client()
        row = (await federation.finish()).metrics[1]
    for line in map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines()):
        assert line.keys() > {"time", "event", "message"}, line
    [retry], [finish] = events(tmp_path, "retry"), events(tmp_path, "finish")
    assert (retry["round"], retry["answered"], retry["missing"]) == (1, 2, {"1": "left"})
    assert events(tmp_path, "round")[1]["shards"] == [0, 1, 2]
    assert (finish["round"], finish["test_loss"]) == (1, row["test_loss"])
