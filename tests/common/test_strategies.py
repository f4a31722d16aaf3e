"""Each strategy against its formula, worked by hand."""

import asyncio

import pytest
import torch
from torch import nn

from fedloom.common.settings import StrategySettings, TrainingSettings
from fedloom.common.strategies import build_strategy
from fedloom.common.strategies.fedavg import Average, LocalRound
from support import EXAMPLES, free_port, hashes, metrics, wait_until
from support.federation import Federation, until
from support.points import two_points
from support.tasks import ModelTask

STRATEGIES = "fedavg", "fedprox", "fedavgm", "fedadam", "fedyogi", "fednova", "scaffold"
STRATEGIES += "feddyn", "moon"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        # The first client goes 0 -> 2, the second 0 -> -1 -> -1.5, and they weigh 1/3 and 2/3.
        ({"strategy": "fedavg"}, 2 / 3 - 1),
        # The second's second gradient is 1 + mu (-1 - 0) = 0.5, which takes it to -1.25.
        ({"strategy": "fedprox", "mu": 0.5}, 2 / 3 - 2.5 / 3),
        # Per step they moved 2 and -0.75, and the mean number of steps is 5/3.
        ({"strategy": "fednova"}, 5 / 3 * (2 / 3 - 0.5)),
        # After round 1, w = -1/3, c_1 = -4, c_2 = 1.5 and c = -1/3. The corrections 11/3 and -11/6
        # move the targets to 1/3 and -1/6, so the clients reach 0 and -5/24.
        ({"strategy": "scaffold", "rounds": 2}, 2 / 3 * -5 / 24),
        # Round 1 is FedProx's: deltas of 2 and -1.25, whose mean of -1/6 is added twice. With
        # h = 2 the first then steps by -0.5 (-13/3 + 1) = 5/3. With h = -1.25 the second steps by
        # -25/48, and then by -25/192. Their mean is 35/288, and the sum of all means -13/288.
        ({"strategy": "feddyn", "mu": 0.5, "rounds": 2}, -1 / 3 + 35 / 288 - 13 / 288),
        # Gradients of -4, 2 and 1.5 are clipped to 1 in size: the clients reach 0.5 and -1.
        ({"grad_clip": 1}, 0.5 / 3 - 2 / 3),
        # The second's second gradient is 1 + 0.2 * -1, which takes it to -1.4.
        ({"weight_decay": 0.2}, 2 / 3 - 2.8 / 3),
        # From -1/3 with lr 0.25, they reach 3/4 and -2 + (5/3) 0.75^2 = -17/16.
        ({"lr_decay": 0.5, "lr_decay_every": 1, "rounds": 2}, 1 / 4 - 17 / 24),
    ],
)
async def test_a_federation_of_two_points(tmp_path, settings, expected):
    async with two_points(tmp_path, **settings) as federation:
        await federation.clients(2)
        checkpoint = await federation.finish()
    assert checkpoint.state.weights["w"].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fedavgm", [2 * 3, 2 * (1.5 + 1)]),
        # m = 1.5, then 1.25. v = 0.75 * 1 + 0.25 * 9 = 3, then 0.75 * 3 + 0.25 * 1 = 2.5.
        ("fedadam", [2 * 1.5 / (3**0.5 + 1), 2 * 1.25 / (2.5**0.5 + 1)]),
        # v = 1 + 0.25 * 9 = 3.25, then 3.25 - 0.25 * 1 = 3.
        ("fedyogi", [2 * 1.5 / (3.25**0.5 + 1), 2 * 1.25 / (3**0.5 + 1)]),
    ],
)
def test_server_optimisers_on_deltas_of_three_and_one(name, expected):
    settings = {"server_lr": 2, "server_momentum": 0.5, "server_beta2": 0.75, "server_tau": 1}
    strategy, state, steps = build_strategy(StrategySettings(strategy=name, **settings)), {}, []
    for delta in 3.0, 1.0:
        step, state = strategy.step(state, Average(torch.tensor([delta]), {}, 1))
        steps.append(step.item())
    assert steps == pytest.approx(expected)


def test_momentum_lengthens_the_effective_steps():
    local = LocalRound(torch.zeros(1), {}, {}, TrainingSettings(momentum=0.5), steps=3)
    assert local.effective_steps == pytest.approx(1 + 1.5 + 1.75)


def test_scaffolds_variate_moves_by_the_share_that_took_part():
    extras = {"change": torch.tensor([8.0]), "lost": torch.zeros(1)}
    strategy = build_strategy(StrategySettings(strategy="scaffold"))
    _, state = strategy.step({"c": torch.ones(1)}, Average(torch.zeros(1), extras, share=0.25))
    assert state["c"].item() == 3


async def test_scaffold_reaches_the_true_optimum_though_a_client_is_replaced(tmp_path):
    """The optimum is 0. FedAvg settles at -0.5, and a variate left in c would bias it too."""
    async with two_points(tmp_path, strategy="scaffold", rounds=40) as federation:
        first, _ = await federation.clients(2)
        await until(lambda: federation.run.checkpoint.state.round >= 3)
        first.cancel()
        await until(lambda: federation.texts("leave"))
        await federation.clients(1, state_dir=tmp_path / "another disk")
        state = (await federation.finish()).state
    assert state.strategy["generation"].item() == len(federation.texts("lost_state")) == 1
    assert state.weights["w"].item() == pytest.approx(0, abs=1e-4)


async def test_feddyn_reaches_the_true_optimum_though_a_client_is_replaced(tmp_path):
    async with two_points(tmp_path, strategy="feddyn", mu=0.5, rounds=50) as federation:
        first, _ = await federation.clients(2)
        await until(lambda: federation.run.checkpoint.state.round >= 3)
        first.cancel()
        await until(lambda: federation.texts("leave"))
        await federation.clients(1, state_dir=tmp_path / "another disk")
        state = (await federation.finish()).state
    assert len(federation.texts("lost_state")) == 1
    assert state.weights["w"].item() == pytest.approx(0, abs=1e-4)


async def test_scaffold_reaches_the_true_optimum_though_private_data_joins_late(tmp_path):
    """The first client is still far from its own optimum then, so its variate is not zero."""
    settings = {"strategy": "scaffold", "rounds": 10**6, "min_clients": 1, "join_timeout": 0.1}
    settings["wait_for_all"] = False
    async with two_points(tmp_path, dataset="private", **settings) as federation:
        coordinator = federation.run.client_manager.coordinator

        def linger_in_round_2():
            if federation.sent:
                wait_until(lambda: len(coordinator.ready) == 2)

        federation.shards[0].before_batch = linger_in_round_2
        await federation.clients(1)
        await until(lambda: federation.run.checkpoint.state.round == 1)
        await federation.clients(1)
        await until(lambda: sum(shard for shard, *_ in federation.sent) > 40)
        state = federation.run.checkpoint.state
    assert state.weights["w"].item() == pytest.approx(0, abs=1e-4)
    assert "generation" not in state.strategy


async def test_buffers_do_not_go_through_a_server_optimiser(tmp_path):
    task = ModelTask(
        lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), nn.functional.mse_loss
    )
    results = []
    for name in "fedavg", "fedadam":
        async with Federation(tmp_path / name, task=task, strategy=name) as federation:
            await federation.clients(3)
            results.append((await federation.finish()).state.weights)
    assert torch.equal(results[0]["0.running_var"], results[1]["0.running_var"])
    assert not torch.equal(results[0]["0.weight"], results[1]["0.weight"])


@pytest.mark.parametrize("name", STRATEGIES)
async def test_each_resumes_exactly_when_its_server_restarts(tmp_path, name):
    settings = {
        "strategy": name,
        "rounds": 12,
        "fraction": 0.7,
        "batch_size": 8,
        "port": free_port(),
        "task": ModelTask(lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), nn.MSELoss()),
    }
    async with Federation(tmp_path / "whole", **settings) as whole:
        await whole.clients(3)
        await whole.finish()
    async with Federation(tmp_path / "parts", **settings) as first:
        await first.clients(3)
        await until(lambda: first.run.checkpoint.state.round >= 3)
        first.server.cancel()
        await asyncio.wait([first.server])
        first.close()
        async with Federation(tmp_path / "parts", **settings) as second:
            await second.finish()
    assert "Resuming" in second.texts("resume")[0]
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")


@pytest.mark.slow
def test_each_learns_at_its_defaults(fedloom, tmp_path):
    fedloom.start(
        "sweep --dataset digits --model small-cnn --batch-size 8 --rounds 20 --seed 42",
        EXAMPLES / "strategies.toml",
    ).wait()
    finals = [metrics(folder)[-1] for folder in tmp_path.glob("runs/strategies/digits*")]
    assert len({row["model_sha256"] for row in finals}) == len(STRATEGIES)
    assert all(float(row["test_accuracy"]) > 0.8 for row in finals)
