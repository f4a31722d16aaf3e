"""Differential privacy: what is really added, clipped, spent and shown."""

import json
import math
import re
import statistics

import pytest
import torch
from scipy import stats
from torch import nn

from fedloom.client.privacy.ledger import Ledger
from fedloom.common.combination_checks import check_settings
from fedloom.common.errors import ClientBudgetExhausted, FedloomError, InputError
from fedloom.common.privacy.accountant import Accountant
from fedloom.common.privacy.mechanisms import CentralDP
from fedloom.common.settings import PrivacyTerms
from fedloom.common.updates.weights import weights_of
from fedloom.server.monitoring import status
from fedloom.server.monitoring.dashboard.state import page_state
from fedloom.server.monitoring.dashboard.timeline import Timeline
from fedloom.server.monitoring.status import view_of
from fedloom.server.storage.checkpoint import load_checkpoint
from support import free_port, hashes, metrics
from support.federation import REGRESSION, WIDE, Federation, Table, federate, flat, until
from support.tasks import ModelTask

CENTRAL = {"dp": "central", "dp_noise_multiplier": 2.0, "dp_clip": 0.5}
LOCAL = CENTRAL | {"dp": "local"}
ALMOST_NO_NOISE = {"dp_noise_multiplier": 1e-6, "dp_clip": 0.01}
ACCOUNTANT = Accountant(delta=1e-5)
START = flat(weights_of(REGRESSION.initial_model(42)))


def gaussian_delta(mu, epsilon):
    """Balle and Wang's theorem 8, for a sensitivity of mu deviations."""
    below = stats.norm.cdf
    return below(mu / 2 - epsilon / mu) - math.exp(epsilon) * below(-mu / 2 - epsilon / mu)


def is_normal(values, deviation):
    return stats.kstest(values.numpy(), stats.norm(0, deviation).cdf).pvalue > 1e-7


@pytest.mark.parametrize(
    "rate, noise, rounds, epsilon", [(0.1, 1, 50, 5.148), (1, 5, 20, 3.849), (0.1, 1, 0, 0)]
)
def test_epsilon_is_the_published_accountants(rate, noise, rounds, epsilon):
    spent = ACCOUNTANT.epsilon(CentralDP.releases({rate: rounds} if rounds else {}, noise))
    assert spent == pytest.approx(epsilon, abs=1e-3)


def test_hardly_any_noise_gets_a_huge_epsilon_and_no_huge_computation():
    assert 1e5 < ACCOUNTANT.epsilon(CentralDP.releases({0.5: 20}, 0.005)) < 5e5


def test_noise_can_be_calibrated_for_a_billion_rounds():
    def plan(noise):
        return CentralDP.releases({0.5: 10**9}, noise)

    assert 0.99 < ACCOUNTANT.epsilon(plan(ACCOUNTANT.calibrate(plan, 1))) <= 1


@pytest.mark.parametrize("dp, sensitivity", [("central", 1), ("local", 2)])
async def test_noise_is_calibrated_to_the_planned_rounds(tmp_path, dp, sensitivity):
    rows = (await federate(tmp_path, dp=dp, dp_epsilon=10, rounds=4)).metrics
    assert rows[0]["epsilon"] == 0 and 9.98 < rows[4]["epsilon"] <= 10
    for row in rows[1:]:
        mu = sensitivity * math.sqrt(row["round"]) / row["noise_multiplier"]
        assert gaussian_delta(mu, row["epsilon"]) == pytest.approx(1e-5, rel=1e-3)


async def test_a_changing_fraction_is_planned_for(tmp_path):
    settings = {"dp": "central", "dp_epsilon": 3, "fraction": 0.2, "fraction_after": "2:0.9,7:0.1"}
    checkpoint = await federate(tmp_path, rounds=3, **settings)
    assert checkpoint.notes["releases"] == {"0.2": 2, "0.9": 1}
    assert 2.99 < checkpoint.metrics[3]["epsilon"] <= 3


async def test_central_noise_has_the_stated_size_and_is_new_in_each_run(tmp_path):
    noises = []
    for name in "ab":
        checkpoint = await federate(tmp_path / name, task=WIDE, fraction=0.5, **CENTRAL)
        noises.append(checkpoint.state.weights["idle"])
        assert is_normal(noises[-1], 2 * 0.5 / (0.5 * 3))
    assert abs(torch.corrcoef(torch.stack(noises))[0, 1]) < 0.04


async def test_a_round_with_nobody_in_it_gets_noise_and_counts(tmp_path):
    async with Federation(tmp_path, task=WIDE, fraction=1e-9, **CENTRAL) as federation:
        await federation.clients(3)
        checkpoint = await federation.finish()
    assert not federation.sent and checkpoint.notes["releases"] == {"1e-09": 1}
    assert is_normal(checkpoint.state.weights["idle"], 2 * 0.5 / 3e-9)


async def test_each_client_is_sampled_on_its_own(tmp_path):
    settings = CENTRAL | {"dp_noise_multiplier": 1e-3, "dp_clip": 1e-3, "dp_seeded": True}
    async with Federation(tmp_path, (9,) * 6, fraction=0.5, rounds=60, **settings) as federation:
        await federation.clients(6)
        await federation.finish()
    rounds = [request.round for _, request, *_ in federation.sent]
    sizes = [rounds.count(number) for number in range(1, 61)]
    assert statistics.mean(sizes) == pytest.approx(3, abs=0.5)
    assert statistics.variance(sizes) == pytest.approx(1.5, abs=0.8)


@pytest.mark.parametrize("change, counted", [(500.0, 0.01), (0.002, 0.004), (math.nan, 0)])
async def test_the_server_clips_and_divides_by_all_without_a_retry(tmp_path, change, counted):
    settings = CENTRAL | ALMOST_NO_NOISE | {"min_clients": 1, "join_timeout": 0.1}
    async with Federation(tmp_path, **settings) as federation, federation.scripted() as client:
        weights = await client.request()
        await client.upload({name: t + change for name, t in weights.items()}, samples=1)
        moved = flat((await federation.finish()).state.weights) - START
    assert moved.norm() * 3 == pytest.approx(counted, abs=1e-6)


@pytest.mark.parametrize("dp", ["central", "local"])
async def test_one_clients_data_moves_the_sum_by_no_more_than_the_bound(tmp_path, dp):
    async def total(name, table):
        federation = Federation(tmp_path / name, **ALMOST_NO_NOISE, dp=dp)
        federation.shards[0] = table
        async with federation:
            await federation.clients(3)
            return 3 * (flat((await federation.finish()).state.weights) - START)

    def table(size, target):
        return Table(torch.ones(size, 3), torch.full((size, 1), target))

    nothing = await total("nothing", table(5, math.nan))
    up, down = await total("up", table(40, 1e3)), await total("down", table(3, -1e2))
    assert (up - nothing).norm() == pytest.approx(0.01, abs=2e-6)
    assert (down - nothing).norm() == pytest.approx(0.01, abs=2e-6)
    assert (up - down).norm() == pytest.approx(0.02, abs=4e-6)


async def test_added_rounds_find_the_budget_spent(tmp_path):
    settings = {"dp": "central", "dp_epsilon": 4}
    first = await federate(tmp_path, rounds=2, **settings)
    async with Federation(tmp_path, rounds=9, **settings) as federation:
        second = await federation.finish()
    assert second.metrics == first.metrics and second.settings["rounds"] == 2
    assert "at the privacy budget" in federation.texts("finish")[0]


async def test_added_rounds_at_a_fixed_noise_add_to_epsilon(tmp_path):
    await federate(tmp_path, rounds=2, **CENTRAL)
    rows = (await federate(tmp_path, rounds=4, **CENTRAL)).metrics
    assert gaussian_delta(math.sqrt(4) / 2, rows[4]["epsilon"]) == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize("dp", ["central", "local"])
async def test_a_round_lost_in_a_crash_stays_spent(tmp_path, dp):
    settings = {"dp": dp, "dp_epsilon": 4, "rounds": 3, "eval_every": 3}
    async with Federation(tmp_path, **settings) as federation:
        save = federation.run.folder.save

        def crash_at_the_end_of_round_2(checkpoint):
            if checkpoint.state.round == 2:
                raise FedloomError("crash")
            save(checkpoint)

        federation.run.folder.save = crash_at_the_end_of_round_2
        await federation.clients(3)
        with pytest.raises(FedloomError):
            await federation.finish()
    checkpoint = await federate(tmp_path, join_timeout=0.1, wait_for_all=True, **settings)
    last = checkpoint.metrics[-1]
    assert last["round"] == 2 and 3.99 < last["epsilon"] <= 4 and "test_loss" in last


@pytest.mark.parametrize("dp", ["central", "local", "record"])
async def test_the_stored_checkpoint_has_the_spending_of_every_round(tmp_path, dp):
    await federate(tmp_path, rounds=3, **CENTRAL | {"dp": dp})
    assert set(load_checkpoint(tmp_path).notes["releases"].values()) == {3}


async def test_a_retry_under_local_dp_is_paid_for(tmp_path):
    async with Federation(tmp_path, min_clients=3, **LOCAL) as federation:
        federation.deaths[2] = "train"
        await federation.clients(3)
        await until(lambda: federation.texts("retry"))
        federation.client()
        row = (await federation.finish()).metrics[1]
    assert gaussian_delta(2 * math.sqrt(2) / 2, row["epsilon"]) == pytest.approx(1e-5, rel=1e-3)


async def test_central_dp_shows_and_stores_nothing_of_the_clients(tmp_path):
    async with Federation(tmp_path, (21, 37, 53), rounds=2, **CENTRAL) as federation:
        run, timeline = federation.run, Timeline([])
        run.events.listeners.append(timeline.on_event)
        federation.deaths[1] = "train"
        await until(lambda: run.checkpoint.metrics)
        await federation.clients(2)
        await until(lambda: federation.texts("waiting"))
        snapshot = status.snapshot(run)
        await federation.clients(1)
        await federation.finish()
        page = page_state(view_of(run), timeline)
    assert not snapshot.clients and snapshot.waiting_for == "clients to connect"
    assert not (page["clients"] or page["classes"] or page["totals"] or page["seconds_left"])
    assert not (page["timeline"]["rows"] or page["absent"] or page["shard_sizes"])
    assert page["points"][-1]["epsilon"] == page["epsilon"] > 0

    hidden = "train_loss participants dropped samples seconds bytes_up bytes_down client_drift"
    assert not any(row.get(name) for row in metrics(tmp_path) for name in hidden.split())
    assert not (tmp_path / "partition.csv").exists()
    stored = load_checkpoint(tmp_path)
    assert not (stored.counts or stored.leases or stored.state.counted)
    assert not any(name in row for row in stored.metrics for name in hidden.split())
    for line in (tmp_path / "events.jsonl").read_text().splitlines():
        assert json.loads(line)["time"] is None
        assert not re.search(r"shard|pid|\d clients|of 3|left|train loss", line)
    assert not any("of 3 connected" in line for line in federation.said)


async def test_a_local_update_is_noised_before_it_leaves_and_nothing_goes_with_it(tmp_path):
    # The noise, of deviation 1, is far beyond this max_weight.
    async with Federation(tmp_path, task=WIDE, rounds=3, max_weight=0.1, **LOCAL) as federation:
        await federation.clients(3)
        rows = (await federation.finish()).metrics
    assert rows[3]["participants"] == 3 and not federation.texts("refusal")
    assert not {"train_loss", "samples"} & rows[3].keys()
    for _, _, reply, payload in federation.sent[:3]:
        assert is_normal(payload["idle"], 2 * 0.5)
        assert reply.result.samples == 1 and reply.result.loss is None


async def test_an_update_beyond_the_configured_noise_is_still_refused(tmp_path):
    settings = LOCAL | {"max_weight": 5, "min_clients": 1, "join_timeout": 0.1}
    async with Federation(tmp_path, **settings) as federation, federation.scripted() as client:
        await client.upload({n: t + 15 for n, t in (await client.request()).items()}, samples=1)
        assert "changed by more than 14" in (await client.next("cancel")).reason


async def test_no_server_lowers_a_clients_floor_or_seeds_its_noise(tmp_path):
    noises = []
    for name in "ab":
        async with Federation(tmp_path / name, task=WIDE, dp_seeded=True, **LOCAL) as federation:
            federation.ledgers[0] = Ledger(PrivacyTerms(dp_floor=6, dp_ledger=tmp_path / "ledger"))
            await federation.clients(3)
            await federation.finish()
        noises.append({shard: sent["idle"] for shard, *_, sent in federation.sent})
        assert is_normal(noises[-1][0], 6 * 0.5) and is_normal(noises[-1][1], 2 * 0.5)
    assert torch.equal(noises[0][1], noises[1][1]) and not torch.equal(noises[0][0], noises[1][0])
    record = json.loads((tmp_path / "ledger").read_text())
    assert record["uploads"] == 2
    assert gaussian_delta(2 * math.sqrt(2) / 6, record["epsilon"]) == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize(
    "content",
    ["", "{}", "[1]", '{"format": 1, "uploads": 1, "cost": -1}', '{"format": 2}', "[" * 9999],
    ids=len,
)
def test_a_damaged_ledger_is_never_read_as_zero(tmp_path, content):
    (path := tmp_path / "ledger").write_text(content)
    with pytest.raises(InputError, match="damaged"):
        Ledger(PrivacyTerms(dp_budget=5, dp_ledger=path)).spend_upload(10)
    assert path.read_text() == content


def test_an_upload_past_the_budget_is_not_made_or_recorded(tmp_path):
    with pytest.raises(ClientBudgetExhausted):
        Ledger(PrivacyTerms(dp_budget=1, dp_ledger=tmp_path / "ledger")).spend_upload(1)
    assert not (tmp_path / "ledger").exists()


def test_a_ledger_of_format_1_keeps_its_spending_and_is_written_as_format_2(tmp_path):
    (path := tmp_path / "ledger").write_text('{"format": 1, "uploads": 2, "cost": 0.5}')
    Ledger(PrivacyTerms(dp_ledger=path)).spend_upload(4)
    stored = json.loads(path.read_text())
    assert (stored["format"], stored["uploads"], stored["cost"]) == (2, 3, 0.5 + (2 / 4) ** 2)


def test_a_clients_budget_outlives_it_and_it_joins_no_run_without_local_dp(fedloom, tmp_path):
    port = free_port()
    server = f"server --dataset digits --model mlp --clients 1 --port {port} --rounds 5"
    client = f"client 127.0.0.1:{port} --dp-budget 3 --dp-ledger ledger.json"
    plain = fedloom.start(server)
    assert "only under local differential privacy" in fedloom.start(client).wait(2)
    plain.kill()

    # Two uploads cost epsilon 2.75, and three cost 3.44.
    fedloom.start(f"{server} --dp local --dp-noise-multiplier 4.2 --out noisy")
    for _ in range(2):
        assert "past dp_budget 3" in fedloom.start(client).wait()
        assert json.loads((tmp_path / "ledger.json").read_text())["uploads"] == 2
        assert len(metrics(tmp_path / "noisy")) == 3


@pytest.mark.parametrize("dp", ["central", "local"])
def test_seeded_noise_repeats_across_commands_and_a_resume_and_says_so(fedloom, tmp_path, dp):
    flags = f"--dataset digits --model mlp --clients 4 --dp {dp} --dp-noise-multiplier 0.01"
    flags += " --dp-seeded --compress int8"
    whole = fedloom.start(f"run {flags} --rounds 3 --out run")
    fedloom.start(f"simulate {flags} --rounds 1 --out simulated").wait()
    fedloom.start(f"simulate {flags} --rounds 3 --out simulated --report").wait()
    assert whole.wait().count("guarantees nothing") == 2
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulated")
    assert (tmp_path / "simulated/epsilon.png").exists()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.out(self.second(self.first(x)))


@pytest.mark.parametrize("settings", [CENTRAL, LOCAL, {"compress": "topk"}])
async def test_tied_weights_stay_tied(tmp_path, settings):
    task = ModelTask(Tied, nn.functional.mse_loss)
    weights = (await federate(tmp_path, task=task, rounds=2, **settings)).state.weights
    assert torch.equal(weights["first.weight"], weights["second.weight"])


async def test_a_model_with_buffers_is_refused(tmp_path):
    task = ModelTask(
        lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), nn.functional.mse_loss
    )
    with pytest.raises(InputError, match=r"buffer 0\.running_mean"):
        await federate(tmp_path, task=task, **CENTRAL)


@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"dp": "central"}, "either dp_epsilon or"),
        (CENTRAL | {"dp_epsilon": 1}, "either dp_epsilon or"),
        ({"dp_epsilon": 1}, "no effect with dp none. Use central or local"),
        ({"topk_ratio": 0.1}, "Use topk"),
        (CENTRAL | {"secure_aggregation": True}, "clip each update"),
        (CENTRAL | {"compress": "topk"}, "who took part"),
        (LOCAL | {"strategy": "scaffold"}, "uploads more"),
        (LOCAL | {"model": "resnet18"}, "BatchNorm"),
        (LOCAL | {"holdout": 0.1}, "in the clear"),
        (LOCAL | {"centralised": True}, "no uploads"),
        ({"secure_aggregation": True, "holdout": 0.1}, "in the clear"),
        ({"secure_aggregation": True, "compress": "fp16"}, "random"),
        ({"secure_aggregation": True, "min_clients": 2}, "3 or more"),
        ({"secure_aggregation": True, "clients": 2}, "3 or more"),
        ({"secure_aggregation": True, "clients": 1000}, "samples 500"),
        ({"compress": "int8", "strategy": "fednova"}, "extras"),
    ],
)
def test_unsound_combinations_are_refused_with_the_reason(settings, reason):
    with pytest.raises(InputError, match=reason):
        check_settings(settings)
