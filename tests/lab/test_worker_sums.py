"""Partial sums on the workers: what travels, and that no bit and no verdict changes."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.common.settings import Experiment, OutputSettings, UpdateLimits
from fedloom.common.tasks.data import LoadOptions
from fedloom.common.tasks.registry import create_task
from fedloom.common.updates import zero_copy
from fedloom.common.updates.zero_copy import SafetensorsView
from fedloom.lab.simulation import client_rounds, virtual_clients
from fedloom.lab.simulation.timing import assign_to_workers
from fedloom.lab.simulation.virtual_clients import simulate, simulation_limits
from fedloom.lab.simulation.work_items import WorkerSetup
from fedloom.server.coordination.client_manager import ClientManager
from fedloom.server.setup import open_run
from support import events, metrics


class Inline:
    def __init__(self, size):
        self.size, self.jobs, self.results = size, [], []

    async def run(self, job):
        self.jobs.append(job)
        self.results.append(job(job.setup.load_data()))
        return self.results[-1]


async def simulated(out, machine, workers, **settings):
    experiment = Experiment.from_values(
        {"dataset": "digits", "fraction": 1, "rounds": 2} | settings
    )
    task, pool = create_task(experiment), Inline(workers)
    data = task.load_server_data(LoadOptions(machine))
    with open_run(
        task, data, simulation_limits(UpdateLimits()), machine, OutputSettings(out=out)
    ) as run:
        await simulate(run, pool, WorkerSetup.of(experiment, machine))
    return pool, [row | {"seconds": None} for row in metrics(out)]


async def test_a_worker_gets_the_model_once_a_round_and_sends_no_update(tmp_path, machine):
    pool, rows = await simulated(tmp_path, machine, 3)
    assert len(pool.jobs) == 2 * 3 and rows[-1]["participants"] == "10"
    assert all(result.partial_sum for result in pool.results)
    assert not any(output.answer.upload for result in pool.results for output in result.outputs)
    samples = [sum(len(turn.rows) for turn in job.clients) for job in pool.jobs]
    assert max(samples) < 1.15 * min(samples)


CENTRAL = {"dp": "central", "dp_noise_multiplier": 1, "dp_seeded": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "all-cnn", "holdout": 0.2},
        {"strategy": "scaffold", "compress": "topk"},
        {"strategy": "fednova", "personal": "fc2"},
        CENTRAL,
    ],
    ids=["buffers", "state", "derived extras", "central dp"],
)
async def test_partial_sums_change_no_bit_and_no_figure(tmp_path, machine, monkeypatch, settings):
    summed, rows = await simulated(tmp_path / "summed", machine, 2, **settings)
    monkeypatch.setattr(ClientManager, "sum_accumulator", lambda *_: None)
    single, same = await simulated(tmp_path / "single", machine, 2, **settings)
    assert rows == same and len(summed.jobs) < len(single.jobs)


@pytest.mark.parametrize(
    "settings", [{"aggregator": "median"}, CENTRAL | {"dp_clip_quantile": 0.5}], ids=str
)
async def test_updates_that_are_needed_singly_come_so_longest_first(tmp_path, machine, settings):
    pool, _ = await simulated(tmp_path, machine, 1, rounds=1, **settings)
    sizes = [[len(turn.rows) for turn in job.clients] for job in pool.jobs]
    assert len(sizes) == 10 and sizes == sorted(sizes, reverse=True)
    assert not any(result.partial_sum for result in pool.results)


async def test_a_simulation_encodes_no_tensor(tmp_path, machine, monkeypatch):
    monkeypatch.delattr(SafetensorsView, "__getitem__")
    monkeypatch.delattr(zero_copy, "views_of")
    pool, rows = await simulated(tmp_path, machine, 2, holdout=0.2, compare_alone=True, rounds=1)
    assert rows[-1]["participants"] == "10" and int(rows[-1]["bytes_up"]) > 0
    assert all(isinstance(t, torch.Tensor) for job in pool.jobs for t in job.model.tensors.values())


async def test_a_job_carries_a_bounded_share_of_the_clients_state(tmp_path, machine, monkeypatch):
    _, rows = await simulated(tmp_path / "all", machine, 1, strategy="scaffold")
    for module in client_rounds, virtual_clients:
        monkeypatch.setattr(module, "MAX_STATE_BYTES", 1)
    pool, same = await simulated(tmp_path / "few", machine, 1, strategy="scaffold")
    assert rows == same and {len(result.outputs) for result in pool.results} == {1}
    assert {len(job.clients) for job in pool.jobs[10:]} == {1}


def test_a_refused_update_is_in_no_partial_sum(tmp_path):
    def fit(model, data, local):
        if local.client == 3:
            raise ZeroDivisionError
        model.weight.data.fill_([1, torch.nan, 1e9, 0, 4][local.client])

    sites = [TensorDataset(torch.full((size, 1), float(size))) for size in (1, 3, 4, 5, 2)]
    settings = {"rounds": 1, "fraction": 1, "holdout": 0, "workers": 1, "out": tmp_path}
    result = fedloom.simulate(nn.Linear(1, 1, bias=False), sites, fit=fit, **settings)
    assert result.model.weight.item() == pytest.approx((1 * 1 + 2 * 4) / 3)
    faults = {event["shard"]: event["fault"] for event in events(tmp_path, "refusal")}
    assert faults == {1: "exploded", 2: "oversized", 3: "raised"}


def test_the_deal_finds_an_even_split_that_longest_first_misses():
    assert sorted(map(sorted, assign_to_workers(dict(enumerate([7, 6, 5, 4, 4])), 2))) == [
        [0, 1],
        [2, 3, 4],
    ]


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=40), st.integers(1, 6))
def test_each_turn_is_dealt_once_and_no_hand_leads_by_more_than_a_turn(costs, workers):
    hands = assign_to_workers(dict(enumerate(costs)), workers)
    assert sorted(itertools.chain(*hands)) == list(range(len(costs)))
    totals = [sum(costs[shard] for shard in hand) for hand in hands]
    assert len(hands) == min(workers, len(costs)) and totals == sorted(totals, reverse=True)
    assert totals[0] - totals[-1] <= max(costs)
