"""Record dp in a whole run: the server's account, and what it combines with."""

import asyncio
import json
import math
import re

import pytest
import torch
from opacus.accountants import PRVAccountant

from fedloom.client.privacy.ledger import Ledger
from fedloom.common.settings import Experiment, PrivacyTerms
from support import own, tables
from support.federation import Federation, federate, flat, kind_of, until

RECORD = {"dp": "record", "batch_size": 10, "momentum": 0}
SIZES = 20, 30, 50


def independent(records, turns, multiplier):
    """The least that the true epsilon can be, by Opacus's own accountant."""
    accountant = PRVAccountant()
    accountant.history = [(multiplier, 10 / records, turns * math.ceil(records / 10))]
    return accountant.get_epsilon(1e-5, eps_error=0.005) - 0.01


def trainings(*federations):
    sent = (each for federation in federations for each in federation.sent)
    return [(s, ask.work, reply.result) for s, ask, reply, _ in sent if kind_of(reply) == "train"]


async def test_each_site_gets_the_noise_for_its_size_and_weighs_by_it(tmp_path):
    async with Federation(tmp_path / "run", rounds=3, dp_epsilon=2, **RECORD) as federation:
        await federation.clients(3)
        checkpoint = await federation.finish()
    for shard, request, response in trainings(federation):
        assert 1.97 < independent(SIZES[shard], 3, request.noise_multiplier) <= 2
        assert response.samples == SIZES[shard]
        assert response.loss is None and not response.metrics
    spent = [row["epsilon"] for row in checkpoint.metrics]
    assert spent[0] == 0 and spent == sorted(spent) and 1.99 < spent[-1] <= 2
    assert checkpoint.metrics[-1]["samples"] == 100 and "train_loss" not in checkpoint.metrics[-1]

    async with Federation(tmp_path / "run", rounds=9, dp_epsilon=2, **RECORD) as federation:
        assert (await federation.finish()).state.round == 3
    assert "past 2" in federation.texts("budget")[0]


@pytest.mark.parametrize("dataset", ["digits", "private"])
async def test_epsilon_covers_retries_and_a_crash_of_the_server(tmp_path, dataset):
    settings = RECORD | {"rounds": 3, "dp_noise_multiplier": 2, "min_clients": 3}
    settings |= {"dataset": dataset}
    ledgers = {s: Ledger(PrivacyTerms(dp_ledger=tmp_path / f"{s}.json")) for s in range(3)}
    async with Federation(tmp_path / "run", **settings) as first:
        first.ledgers, first.deaths = ledgers, {2: "train"}
        await first.clients(3)
        await until(lambda: len(first.sent) == 2)
        first.deaths = {2: "train"}
        await until(lambda: len(first.run.client_manager.coordinator.clients) == 2)
        await first.clients(1)
        await until(lambda: len(first.sent) == 4)  # Round 1 has been tried twice, in vain.
    async with Federation(tmp_path / "run", **settings) as second:
        second.ledgers = ledgers
        for _ in range(3):
            second.client()
        checkpoint = await second.finish()

    turns = sum(shard == 0 for shard, _, _ in trainings(first, second))
    assert turns == 5
    least = independent(20, turns, 2)  # The smallest site spends most.
    assert least <= checkpoint.metrics[-1]["epsilon"] <= least + 0.03
    assert least <= json.loads((tmp_path / "0.json").read_text())["record_epsilon"] <= least + 0.03
    lines = dict(checkpoint.notes["statement"])["Epsilon and delta"]
    assert len(lines) == 4 and "50 records, charged for 5 rounds at a noise multiplier" in lines[3]
    assert re.search(r"adding or removing one record, and at most [\d.]+ for replacing", lines[3])


async def test_a_site_past_its_budget_leaves_before_it_trains(tmp_path):
    settings = RECORD | {"rounds": 4, "dp_noise_multiplier": 2}
    async with Federation(tmp_path / "run", **settings) as federation:
        budget = independent(20, 2, 2) + 0.1
        federation.ledgers[0] = Ledger(
            PrivacyTerms(dp_budget=budget, dp_ledger=tmp_path / "ledger")
        )
        first, *_ = await federation.clients(3)
        await federation.finish()
        await asyncio.wait_for(first, 10)
    assert [request.round for shard, request, _ in trainings(federation) if shard == 0] == [1, 2]


async def test_masks_change_no_bit_and_only_seeded_runs_repeat(tmp_path):
    async def weights(name, **more):
        settings = RECORD | {"dp_noise_multiplier": 1, "rounds": 2} | more
        return flat((await federate(tmp_path / name, **settings)).state.weights)

    seeded = await weights("a", dp_seeded=True)
    assert torch.equal(seeded, await weights("b", dp_seeded=True, secure_aggregation=True))
    assert not torch.equal(await weights("c"), await weights("d"))


@pytest.mark.parametrize(
    "more",
    [
        {"compress": "topk", "topk_ratio": 0.5},
        {"compress": "int8", "strategy": "fedadam", "server_lr": 0.1},
        {"strategy": "moon", "aggregator": "median"},
        {"strategy": "ditto"},
        {"personal": "2", "optimizer": "adam", "lr": 0.03},
        {"strategy": "fedprox", "training_step": own.step},
    ],
)
def test_it_learns_beside_other_features(tmp_path, more):
    settings = {"dp": "record", "dp_noise_multiplier": 0.3, "dp_seeded": True, "lr": 0.2}
    result = own.simulate(**settings | more, rounds=4, out=tmp_path / "run")
    model, last = result.model_of(0) if "personal" in more else result.model, result.history[-1]
    assert own.step(model, (own.X, own.Y)) < 0.8 * math.log(3)
    assert last["epsilon"] > 0 and not any(name.startswith(("train_", "holdout_")) for name in last)


@pytest.mark.slow
def test_a_table_learns_and_its_report_has_the_statement(tmp_path):
    public = tables.save(tmp_path / "public.csv", tables.patients(200, 9))
    settings = {"dp": "record", "dp_epsilon": 8, "dp_seeded": True, "fraction": 1, "rounds": 5}
    result = tables.simulate(
        tables.clinics(tmp_path / "sites"),
        tmp_path / "run",
        test_data=public,
        report=True,
        **settings,
    )
    assert result.history[-1]["test_auc"] > 0.85
    page = (tmp_path / "run/report.html").read_text()
    for words in (
        "is seeded",
        "a (shard 0), with 90 records",
        "number of records is taken as public",
    ):
        assert words in page


async def test_the_statement_warns_of_figures_that_promise_nothing(tmp_path):
    checkpoint = await federate(tmp_path / "run", dp_noise_multiplier=0.05, dp_delta=0.02, **RECORD)
    _, epsilon, delta = dict(checkpoint.notes["statement"])["What is protected"]
    assert "too large to promise anything" in epsilon and "one of 50 records" in delta


def test_built_in_and_own_models_get_the_same_larger_steps_by_default():
    def steps(**given):
        training = Experiment.from_values({"dp": "record"} | given).training
        return training.batch_size, training.lr, training.momentum

    assert steps() == steps(model="own") == steps(model="net.py:build") == (256, 2, 0)
    assert steps(task="task.py") == steps(model="torchvision/alexnet") == (256, 2, 0)
    assert steps(lr=0.01) == steps(dp="local") == (64, 0.01, 0.9)
    assert steps(model="own", defaults_version=1) == (64, 0.01, 0.9)
    assert steps(target="ill", solver="sgd") == (16, 0.05, 0.9)
