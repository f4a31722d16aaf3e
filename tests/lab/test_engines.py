"""The two engines of a simulation: they agree, their bits repeat, and the choice is by rule."""

import random
import tomllib

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedloom
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.updates.checks import UpdateBounds
from fedloom.common.updates.layout import UpdateLayout
from fedloom.lab.reports.runs import read_run
from fedloom.lab.simulation import client_rounds, engines
from fedloom.lab.simulation.stacked_sum import StackedSum
from fedloom.server.aggregation.aggregator import DecodedUpdate, RoundInfo
from fedloom.server.aggregation.mean import ExactMean
from fedloom.server.aggregation.update_metrics import MetricsRecordingAggregator
from fedloom.server.storage.checkpoint import load_checkpoint
from support import events, hashes, metrics
from support.tables import clinics

# The shards have from about 40 to 400 images, so their last batches and their steps differ.
DIGITS = {"dataset": "digits", "model": "linear", "clients": 8, "fraction": 1, "batch_size": 32}
QUIET = {"rounds": 2, "workers": 1, "verbose": False}
CENTRAL = {"dp": "central", "dp_noise_multiplier": 0.1, "dp_seeded": True}
slow = pytest.mark.slow


def figures(folder):
    return [row | {"seconds": None} for row in metrics(folder)]


def assert_engines_agree(folder, *code, **settings):
    models = []
    for engine in "sequential", "batched":
        fedloom.simulate(*code, **QUIET | settings, engine=engine, out=folder / engine)
        models.append(safetensors.torch.load_file(folder / engine / "model.safetensors"))
    assert not [e for e in events(folder / "batched", "warning") if e["about"] == "engine"]
    first, *_, last = hashes(folder / "batched")
    assert last not in (first, hashes(folder / "sequential")[-1])
    torch.testing.assert_close(*models, atol=2e-6, rtol=1e-5)
    ours, theirs = (metrics(folder / engine)[-1] for engine in ("batched", "sequential"))
    for name in ours.keys() - {"seconds", "model_sha256", "partition_hash"}:
        assert float(ours[name] or 0) == pytest.approx(float(theirs[name] or 0), rel=1e-4), name


@pytest.mark.parametrize(
    "settings",
    [
        {"holdout": 0.2, "local_epochs": 2},
        {"strategy": "fedprox", "mu": 1, "grad_clip": 0.5, "weight_decay": 0.1, "momentum": 0},
        {"strategy": "scaffold", "fraction": 0.7, "rounds": 3},
        {"strategy": "fedadam", "even_batches": True, "adjust_logits": True},
        {"augment": True, "local_steps": 3},
        pytest.param({"strategy": "fednova", "shuffle": False, "local_steps": 3}, marks=slow),
        pytest.param({"model": "mlp", "activation": "gelu", "lr_decay": 0.5}, marks=slow),
        pytest.param({"strategy": "feddyn", "compress": "topk", "topk_ratio": 1}, marks=slow),
        pytest.param(CENTRAL, marks=slow),
        pytest.param(CENTRAL | {"dp": "local"}, marks=slow),
        pytest.param(CENTRAL | {"dp_clip_quantile": 0.5, "dp_clip": 0.01}, marks=slow),
        pytest.param({"secure_aggregation": True}, marks=slow),
        pytest.param({"aggregator": "median", "attack": "label-flip", "attackers": 2}, marks=slow),
    ],
    ids=lambda settings: " ".join(settings),
)
def test_the_batched_engine_agrees_with_the_sequential_one(tmp_path, settings):
    assert_engines_agree(tmp_path, **DIGITS | settings)


@slow
def test_the_engines_agree_on_a_table(tmp_path):
    clinics(tmp_path / "sites")
    assert_engines_agree(tmp_path, dataset=tmp_path / "sites", target="ill", solver="sgd")


def points(size, seed):
    inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > 0).long())


class Noisy(TensorDataset):
    def __getitem__(self, row):
        inputs, label = super().__getitem__(row)
        return inputs + 0.1 * (torch.randn(6) + random.random()), label


class WithDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.unused = nn.Conv1d(1, 4, 3), nn.Linear(1, 1)
        self.drop, self.head = nn.Dropout1d(0.25), nn.Linear(16, 2)

    def forward(self, x):
        hidden = self.drop(self.conv(x[:, None]).tanh()).flatten(1)
        return self.head(nn.functional.dropout(hidden, 0.5, self.training))


SITES = [points(size, size) for size in (7, 30, 13, 22)]
OWN = {"fraction": 1, "batch_size": 8, "lr": 0.1, "holdout": 0}


def test_each_client_draws_its_own_dropout_masks_and_augmentation(tmp_path):
    sites = [DataLoader(Noisy(*site.tensors), 8, shuffle=True) for site in SITES]
    assert_engines_agree(tmp_path, WithDropout, sites, points(9, 0), **OWN, weight_decay=0.1)


def test_a_loss_that_is_no_mean_sees_no_padding(tmp_path):
    def root_sum_of_squares(outputs, labels):
        return (outputs[:, 0] - labels).norm()

    code = lambda: nn.Linear(6, 1), SITES, points(9, 0)
    assert_engines_agree(tmp_path, *code, **OWN, loss=root_sum_of_squares)


class Centers(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counts(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (Centers(6, 2), {}, "its samples interact"),
        (Branches(6, 2), {}, "torch.vmap raised RuntimeError"),
        (Counts(6, 2), {}, "attribute calls"),
        (nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)), {}, "buffer 0.running_mean"),
        (nn.Linear(6, 2), {"optimizer": "adam"}, "only the default optimizer"),
        (nn.Linear(6, 2), {"buffer": 4}, "one client at a time"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_batched_is_refused_or_trains_sequentially(
    tmp_path, monkeypatch, model, settings, reason
):
    settings = OWN | QUIET | settings | {"rounds": 1, "out": tmp_path}
    with pytest.raises(InputError, match=f"{reason}.*Use --engine sequential"):
        fedloom.simulate(model, SITES, points(9, 0), **settings, engine="batched")
    monkeypatch.setattr(engines, "MIN_COHORT", 1)
    fedloom.simulate(model, SITES, points(9, 0), **settings)
    [event] = events(tmp_path, "engine")
    assert event["message"].startswith("Engine: sequential") and reason in event["message"]


@pytest.mark.parametrize(
    ("settings", "engine"),
    [
        ({"clients_per_round": 32}, "batched"),
        ({"clients_per_round": 31}, "sequential"),
        ({"defaults_version": 1}, "sequential"),
        pytest.param({"model": "lenet"}, "sequential", marks=slow),
        pytest.param({"model": "mlp", "batch_size": 64}, "sequential", marks=slow),
    ],
    ids=str,
)
def test_auto_batches_large_cohorts_of_small_models(tmp_path, settings, engine):
    fedloom.simulate(**DIGITS | QUIET | {"clients": 40, "rounds": 1} | settings, out=tmp_path)
    assert load_checkpoint(tmp_path).notes["engine"] == engine
    assert read_run(tmp_path).is_batched == (engine == "batched")
    assert "engine" not in tomllib.loads((tmp_path / "config.toml").read_text())


@pytest.mark.parametrize(("first", "other"), [("batched", "sequential"), ("sequential", "batched")])
def test_a_run_keeps_its_engine(tmp_path, monkeypatch, first, other):
    monkeypatch.setattr(engines, "MIN_COHORT", 1 if other == "batched" else 1000)
    settings = DIGITS | QUIET | {"batch_size": 100}
    fedloom.simulate(**settings, engine=first, out=tmp_path / "unbroken")
    fedloom.simulate(**settings | {"rounds": 1}, engine=first, out=tmp_path / "resumed")
    with pytest.raises(InputError, match=f"was trained with the {first} engine"):
        fedloom.simulate(**settings, engine=other, out=tmp_path / "resumed")
    fedloom.simulate(**settings, out=tmp_path / "resumed")
    assert hashes(tmp_path / "resumed") == hashes(tmp_path / "unbroken")
    assert tomllib.loads((tmp_path / "resumed/config.toml").read_text())["engine"] == first


def test_one_clients_error_costs_only_its_own_update_in_a_stack(tmp_path):
    class FailsForOne(fedloom.FedAvg):
        def correction(self, local):
            if local.client == 1:
                raise ZeroDivisionError
            return fedloom.Correction(local.start * (torch.nan if local.client == 2 else 0))

    settings = OWN | QUIET | {"engine": "batched", "strategy": FailsForOne(), "out": tmp_path}
    with pytest.warns(UserWarning):
        result = fedloom.simulate(nn.Linear(6, 2), SITES, points(9, 0), **settings)
    assert result.history[-1]["samples"] == 7 + 22
    faults = {event["shard"]: event["fault"] for event in events(tmp_path, "refusal")}
    assert faults == {1: "raised", 2: "exploded"}
    [warning] = [event for event in events(tmp_path, "warning") if event["about"] == "engine"]
    assert "ZeroDivisionError" in warning["message"]


@pytest.mark.parametrize(
    "settings",
    [{"holdout": 0.2}, pytest.param({"model": "small-cnn", "strategy": "scaffold"}, marks=slow)],
    ids=str,
)
def test_a_cohort_gets_the_bits_and_figures_of_single_clients(tmp_path, monkeypatch, settings):
    fedloom.simulate(**DIGITS | QUIET | settings, out=tmp_path / "cohort")
    monkeypatch.setattr(client_rounds, "stack_size", lambda trainer: 0)
    monkeypatch.setattr(client_rounds, "scores_by_cross_entropy", lambda trainer: False)
    monkeypatch.setattr("fedloom.client.model.LocalModel.still_holds", lambda *_: False)
    fedloom.simulate(**DIGITS | QUIET | settings, out=tmp_path / "single")
    assert figures(tmp_path / "cohort") == figures(tmp_path / "single")


@given(st.integers(0, 99), st.integers(1, 9), st.sampled_from([1, 7, 20_000]), st.floats(0, 0.02))
def test_a_stack_adds_up_to_the_servers_own_sums(seed, clients, size, scale):
    generator = torch.Generator().manual_seed(seed)
    start = torch.randn(size, generator=generator) * 0.01
    trained = start + scale * torch.randn(clients, size, generator=generator)
    samples = torch.randint(1, 5000, (clients,), generator=generator).tolist()
    plan = RoundInfo(Experiment(), UpdateLayout.of(nn.Linear(size, 1, bias=False)), 1)
    single, stacked = (MetricsRecordingAggregator(ExactMean, plan) for _ in range(2))
    for row, count in zip(trained, samples, strict=True):
        single.add(DecodedUpdate(0, count, None, row.double() - start.double()))
    total = StackedSum(start, UpdateBounds(1e4, 1e4))
    assert total.add(trained, samples)
    total.move_into(stacked.total)
    assert torch.equal(stacked.result(), single.result())
    assert stacked.metrics()["client_drift"] == single.metrics()["client_drift"]


@pytest.mark.parametrize(
    ("value", "bounds"),
    [(torch.nan, (9, 9)), (torch.inf, (9, 9)), (1.5, (1.4, 9)), (1.5, (9, 0.4)), (8, (1e4, 1e4))],
)
def test_a_stack_with_an_unusual_update_is_left_to_the_servers_checks(value, bounds):
    total = StackedSum(torch.ones(2), UpdateBounds(*bounds))
    assert not total.add(torch.tensor([[1, 1], [1, value]]), [1, 1])
    assert total.add(torch.tensor([[1, 1], [1, 1.25]]), [1, 1])


MANY = "--dataset digits --model linear --clients 140 --min-samples 4 --fraction 1 --holdout 0.2"


@slow
def test_batched_bits_repeat_on_other_workers_and_through_a_kill(fedloom, tmp_path):
    process = fedloom.start(f"simulate {MANY} --rounds 100000 --workers 2 --out killed")
    process.expect("Engine: batched")
    process.expect("Round 12/")
    process.kill()
    stored = load_checkpoint(tmp_path / "killed").state.round
    rounds = max(stored, 12) + 3
    resumed = fedloom.start(f"simulate {MANY} --rounds {rounds} --workers 3 --out killed").wait()
    assert f"Resuming after round {stored} " in resumed
    fedloom.start(f"simulate {MANY} --rounds {rounds} --workers 1 --out calm").wait()
    # A restarted server numbers its requests from 1 again, which shortens the messages.
    no_traffic = {"bytes_up": None, "bytes_down": None}
    killed, calm = ([r | no_traffic for r in figures(tmp_path / out)] for out in ("killed", "calm"))
    assert killed == calm
    best = [(tmp_path / out / "models/best.safetensors").read_bytes() for out in ("killed", "calm")]
    assert best[0] == best[1]

    refusal = fedloom.start(f"server {MANY} --rounds {rounds + 1} --port 0 --out killed").wait(2)
    assert "was simulated with the batched engine" in refusal
