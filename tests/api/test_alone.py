"""Each site's own model, beside the one that they have trained together."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats

import fedloom
from fedloom.client.train_alone import compare_scores
from fedloom.common import comparison
from fedloom.common.data.shard import Shard
from fedloom.common.intervals import jackknife_scores, metric_interval
from support import events, own
from support.tables import clinics, patients, rows_of, save, simulate


def fit(model, data, local):
    optimizer = torch.optim.SGD(model.parameters(), local.settings.lr)
    local.store["turns"] = local.store.get("turns", 0) + 1
    for _ in range(local.store["turns"]):
        optimizer.zero_grad()
        own.step(model, data[:]).backward()
        optimizer.step()


@pytest.mark.parametrize("code", [{}, {"fit": fit, "training_step": own.step}])
def test_alone_is_a_federation_of_one_from_the_same_start(tmp_path, code):
    safetensors.torch.save_file(own.net().state_dict(), init := tmp_path / "init.safetensors")
    settings = {"rounds": 3, "lr": 0.1, "lr_decay": 0.5, "lr_decay_every": 2, "init": init} | code
    sites = own.sites()
    result = own.simulate(train=sites, compare_alone=True, out=tmp_path / "all", **settings)
    for place, (site, row) in enumerate(zip(sites, result.sites, strict=True)):
        single = own.simulate(train=[site], test=None, out=tmp_path / f"{place}", **settings)
        assert row["loss_alone"] == pytest.approx(single.history[-1]["holdout_loss"], abs=1e-5)
    together = np.average(
        [row["loss_together"] for row in result.sites],
        weights=[row["holdout_samples"] for row in result.sites],
    )
    assert together == pytest.approx(result.history[-1]["holdout_loss"])


def test_a_site_whose_labels_are_reversed_is_told_and_an_extended_run_compares_again(tmp_path):
    sites, table = clinics(tmp_path / "clinics", (300, 300)), patients(150, 5)
    save(
        sites / "=odd.csv",
        table | {"ill": ["Ill" if x == "Well" else "Well" for x in table["ill"]]},
    )
    out = tmp_path / "run"
    first = simulate(sites, out, compare_alone=True, rounds=5)
    odd = rows_of(out / "sites.csv")[0]
    assert list(odd)[:5] == [
        *("site", "samples", "holdout_samples", "accuracy_together", "accuracy_alone")
    ]
    held = int(odd["holdout_samples"])
    assert (odd["site"], int(odd["samples"]) + held) == ("'=odd", 150) and 15 < held < 45
    assert (odd["better"], odd["beyond_chance"]) == ("alone", "yes")
    assert re.search(
        r"clearly worse (than training alone )?at =odd", events(out, "comparison")[0]["message"]
    )

    assert simulate(sites, out, compare_alone=True, rounds=5).sites == first.sites
    assert len(events(out, "comparing")) == 1
    assert simulate(sites, out, compare_alone=True, rounds=6).sites != first.sites
    assert rows_of(out / "sites.csv")[0] != odd


def test_images_are_compared_too_and_the_run_keeps_its_bits(tmp_path):
    settings = own.QUIET | {"dataset": "digits", "clients": 3, "rounds": 2, "strategy": "scaffold"}
    result = fedloom.simulate(**settings, compare_alone=True, out=tmp_path / "with")
    plain = fedloom.simulate(**settings, holdout=0.2, out=tmp_path / "without")
    assert own.bits(result) == own.bits(plain)
    right = sum(row["accuracy_together"] * row["holdout_samples"] for row in result.sites)
    held = sum(row["holdout_samples"] for row in result.sites)
    assert right / held == pytest.approx(plain.history[-1]["holdout_accuracy"])


@pytest.mark.filterwarnings("ignore:nobody scores")
@pytest.mark.parametrize(
    "privacy", [{"secure_aggregation": True}, {"dp": "central", "dp_noise_multiplier": 0.1}]
)
def test_under_dp_or_masks_only_a_site_has_its_row(tmp_path, privacy):
    sites, test, out = clinics(tmp_path / "clinics"), tmp_path / "test.csv", tmp_path / "run"
    result = simulate(
        sites, out, compare_alone=True, test_data=save(test, patients(50, 9)), **privacy
    )
    assert not result.sites and not (out / "sites.csv").exists()
    assert not any(b"_together" in file.read_bytes() for file in out.iterdir() if file.is_file())
    assert sorted(rows_of(file)[0]["site"] for file in out.glob("clients/*/sites.csv")) == [*"abc"]


def test_the_jackknife_leaves_out_a_groups_rows_together():
    holdout = Shard(np.arange(6))
    holdout.groups = np.array([0, 1, 1, 2, 0, 1])
    scores = jackknife_scores(lambda part: {"sum": part.rows.sum()}, holdout)
    assert scores == {"sum": [15, 15 - (0 + 4), 15 - (1 + 2 + 5), 15 - 3]}


@pytest.mark.parametrize(
    ("metric", "right", "rows"), [("specificity", 1, 7), ("sensitivity", 19, 21)]
)
def test_a_share_of_one_class_has_wilsons_interval_unless_rows_are_grouped(metric, right, rows):
    values = [right / rows, *np.linspace(0, 1, 10)]
    found = metric_interval(metric, values, 28, [7, 21])
    expected = stats.binomtest(right, rows).proportion_ci(0.95, "wilson")
    assert (found.low, found.high) == pytest.approx(expected)
    grouped = metric_interval(metric, values, 14, [7, 21])
    assert grouped.low < found.low and grouped.high > found.high


def test_the_intervals_are_wilsons_and_students():
    errors = np.random.RandomState(0).rand(10) + 1
    mae = [errors.mean(), *(np.delete(errors, n).mean() for n in range(10))]
    scores = {"accuracy": [0.8] * 11, "mae": mae, "auc": [0.9, *[np.nan] * 10]}
    row = comparison.row_of("a", compare_scores(scores, scores, 160, 40))

    def interval(name):
        return row[f"{name}_alone_low"], row[f"{name}_alone_high"]

    assert interval("accuracy") == pytest.approx(
        stats.binomtest(32, 40).proportion_ci(0.95, "wilson")
    )
    assert interval("mae") == pytest.approx(
        stats.t.interval(0.95, 9, errors.mean(), stats.sem(errors))
    )
    assert interval("auc") == (0, 1) and comparison.verdict(row) == "no difference"
    assert comparison.format_score(row, "accuracy", "together") == "80.0% (65.2% to 89.5%)"
    assert np.round(interval("accuracy"), 2).tolist() == [0.65, 0.9]
