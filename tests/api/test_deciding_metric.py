"""One metric decides the best round, patience, a site's verdict and a sweep's winner."""

from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.client.train_alone import compare_scores
from fedloom.common.deciding_metric import DecidingMetric
from fedloom.common.messages import decode_settings, encode_settings
from fedloom.common.settings import Experiment
from fedloom.common.tables.schema import Schema
from fedloom.lab.inference.load import load
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.summary import summarize
from fedloom.server.evaluation.site_verdict import describe_verdict
from support import events, own
from support.tables import clinics, patients, save, simulate
from support.views import make_view, table_of

# The scores of rounds 0 to 5. Each metric has another best round.
SCORES = {
    "accuracy": [0.5, 0.9, 0.8, 0.8, 0.8, 0.8],
    "auc": [0.5, 0.6, 0.7, 0.8, 0.7, 0.7],
    "fid": [9, 8, 3, 4, 5, 6],
    "loss": [5, 4, 3, 2, 1, 2],
}


def scripted_run(out, scores=SCORES, **settings):
    """Simulate a run whose bias counts the rounds, and whose scores are looked up by it."""

    def fit(model, data, local):
        model.bias.data += 1

    def evaluate(model, data):
        return {name: values[round(model.bias.item())] for name, values in scores.items()}

    nn.init.zeros_((model := nn.Linear(1, 1)).bias)
    data = TensorDataset(torch.ones(8, 1), torch.ones(8, 1))
    code = {"fit": fit, "evaluate": evaluate}
    return own.simulate(model, [data, data], data, rounds=5, out=out, **code, **settings)


def best_bias(out):
    return safetensors.torch.load_file(out / "models/best.safetensors")["bias"].item()


@pytest.mark.parametrize(("metric", "best"), [(None, 1), ("auc", 3), ("fid:min", 2), ("loss", 4)])
def test_the_metric_picks_the_best_round_and_ends_the_run(tmp_path, metric, best):
    named = {"metric": metric} if metric else {}
    result = scripted_run(tmp_path, patience=1, **named)
    assert result.history[-1]["round"] == best + 1
    assert best_bias(tmp_path) == load(tmp_path).select(round="best").round == best
    name = (metric or "accuracy").partition(":")[0]
    first_score = events(tmp_path, "finish")[0]["message"].split(": ")[1].split(",")[0]
    assert name in first_score.lower()


@pytest.mark.filterwarnings("ignore")
def test_the_loss_and_not_the_accuracy_replaces_a_metric_that_never_has_a_value(tmp_path):
    scripted_run(tmp_path, SCORES | {"auc": [float("nan")] * 6}, metric="auc")
    assert best_bias(tmp_path) == 4
    assert any("the loss decides" in event["message"] for event in events(tmp_path, "warning"))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("f1:max", "does not compute. Choose from accuracy, auc, fid, loss"),
        ("fid", "Write fid:max if higher is better, or fid:min"),
        ("auc:min", "a higher auc is better"),
        ("a b", "should be a metric's name"),
    ],
)
def test_a_metric_that_cannot_decide_is_refused_before_round_1(tmp_path, metric, message):
    with pytest.raises(fedloom.InputError, match=message):
        scripted_run(tmp_path, metric=metric)
    assert scripted_run(tmp_path).history[-1]["round"] == 5  # The folder is still free.


def test_a_metric_that_the_task_lacks_is_refused_with_the_choices(tmp_path):
    sites = clinics(tmp_path / "clinics")
    with pytest.raises(fedloom.InputError, match=r"Choose from loss, mae, rmse, r2\."):
        simulate(sites, tmp_path / "run", target="cost", metric="auc")
    assert not (tmp_path / "run").exists()
    with pytest.raises(fedloom.InputError, match=r"Choose from accuracy, loss\."):
        own.simulate(metric="auc")
    with pytest.raises(fedloom.InputError, match=r"Choose from accuracy, loss\."):
        own.simulate(test=None, training_step=own.step, metric="auc")


@pytest.mark.parametrize(
    ("settings", "judged_by"),
    [
        ({}, "auc"),
        ({"target": "stage"}, "balanced_accuracy"),
        ({"target": "cost"}, "mae"),
        ({"target": "cost", "metric": "r2"}, "r2"),
        ({"defaults_version": 1}, "accuracy"),
    ],
)
def test_a_tables_verdict_goes_by_a_metric_that_suits_its_target(tmp_path, settings, judged_by):
    for seed, name in enumerate("ab"):
        table = patients(300, seed)
        stages = ["early" if age < 40 else "late" if age > 60 else "mid" for age in table["age"]]
        save(tmp_path / f"clinics/{name}.csv", table | {"stage": stages})
    result = simulate(tmp_path / "clinics", tmp_path / "run", compare_alone=True, **settings)
    assert {site["judged_by"] for site in result.sites} == {judged_by}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("metric", ["auc", "balanced_accuracy"])
def test_a_site_with_one_class_gets_no_verdict(tmp_path, metric):
    sites = clinics(tmp_path / "clinics", (300, 300))
    save(sites / "well.csv", patients(100, 5) | {"ill": ["Well"] * 100})
    result = simulate(sites, tmp_path / "run", compare_alone=True, metric=metric)
    assert [bool(site["better"]) for site in result.sites] == [True, True, False]
    assert "There is no verdict for well, as " in describe_verdict(result.sites)


def test_a_model_that_finds_no_ill_patient_loses_despite_its_accuracy():
    together = {"accuracy": [0.95] * 11, "auc": [0.8] * 11, "cost": [2.0] * 11}
    alone = {"accuracy": [0.98] * 11, "auc": [0.5] * 11, "cost": [3.0] * 11}
    for metric, gain in ("auc", 0.3), ("cost:min", 1), ("cost:max", -1):
        found = compare_scores(together, alone, 400, 100, DecidingMetric.parse(metric))
        assert found.gain.value == pytest.approx(gain)


def test_a_real_site_is_told_the_metric():
    sent = encode_settings(Experiment.from_values({"metric": "f1:max"}))
    assert decode_settings(sent).schedule.metric == "f1:max"


def table_view(accuracy, aucs, **settings):
    """Return a stored run on a table of two classes, with one round for each AUC."""
    schema = Schema(
        target={"name": "ill", "kind": "category", "categories": ["no", "yes"]},
        columns=[{"name": "age", "kind": "number", "mean": 0, "scale": 1}],
    )
    scores = {"test_accuracy": accuracy, "test_loss": 0.1}
    rows = [{"round": number, "test_auc": auc} | scores for number, auc in enumerate(aucs)]
    usual = {"dataset": "clinics", "target": "ill", "solver": "sgd", "rounds": len(aucs) - 1}
    return make_view(usual | settings, rows, schema=schema)


def test_a_sweep_of_tables_is_won_by_auc(tmp_path):
    runs = [table_view(0.98, [0.5, 0.7, 0.6], lr=1), table_view(0.9, [0.5, 0.9, 0.8], lr=2)]
    summary = summarize(runs)
    assert [row[:1] + row[3:6] for row in table_of(summary)] == [
        ["settings", "test AUC", "test accuracy (%)", "test loss"],
        ["lr 1", "0.600", "98.0", "0.100"],
        ["lr 2 (highest final mean)", "0.800", "90.0", "0.100"],
    ]
    assert '"lr 2" has the highest final AUC, 0.800.' in summary.conclusion[0]
    page = write_page(runs, summary, tmp_path).read_text(encoding="utf-8")
    assert page.index("AUC by round") < page.index("Accuracy by round")


def test_runs_that_are_judged_by_different_metrics_have_no_winner():
    summary = summarize([table_view(0.98, [0.5, 0.6]), table_view(0.9, [0.5, 0.8], metric="loss")])
    assert not any(row["winner"] for row in summary.rows)
    assert summary.conclusion == [
        "The runs cannot all be ranked: they are judged by different metrics."
    ]


def test_a_runs_report_names_its_metric_and_its_best_round():
    run = table_view(0.98, [0.5, 0.7, 0.9, 0.6])
    assert summarize([run]).notes == []
    for row, auc in zip(run.rows, [0.5, 0.8, 0.7, 0.7], strict=True):
        row |= {"validation_samples": 50, "validation_auc": auc}
    summary = summarize([replace(run)])
    assert summary.notes == [
        "Round 1 is the best, with validation AUC 0.800. It has test AUC 0.700."
    ]
    assert [row[3:5] for row in table_of(summary)] == [
        ["test AUC", "best-round AUC"],
        ["0.600", "0.700"],
    ]
