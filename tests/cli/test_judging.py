"""A table model's scores, threshold, calibration and importance, against scikit-learn."""

import json

import numpy as np
import pytest
import safetensors
import torch
from sklearn import metrics as sk

from fedloom.common.client_data import ClientData
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.statistics import fixed_point
from fedloom.common.statistics.diagnostics import BINS, Diagnostics
from fedloom.common.statistics.model_scores import LoadedModel
from fedloom.common.tables.schema import Schema
from fedloom.common.tables.source import TableSource
from fedloom.common.tasks.table_metrics import TableMetrics
from fedloom.lab.inference.load import load
from support import free_port, metrics, wait_until
from support.commands import printed
from support.tables import rows_of, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore")

SCHEMA = Schema(
    target={"name": "fraud", "kind": "category", "categories": ["0", "1"]},
    columns=[{"name": name, "kind": "number", "mean": 0, "scale": 1} for name in "xyz"],
)
SGD = {"target": "fraud", "batch_size": 256, "lr": 0.5, "rounds": 3}


def payments(rows, seed):
    """Return a table in which x matters much, y a little and z not at all, with 2% of frauds."""
    rng = np.random.default_rng(seed)
    x, y, z = rng.normal(size=(3, rows)).round(3)
    fraud = rng.random(rows) < 1 / (1 + np.exp(4.8 - 1.3 * x - 0.6 * y))
    return {"x": x, "y": y, "z": z, "fraud": fraud.astype(int)}


def banks(folder, rows=3000):
    for seed, name in enumerate("abc"):
        save(folder / "banks" / f"{name}.csv", payments(rows, seed))
    return folder / "banks"


def run(capsys, *arguments):
    """Run a command in this process, and return its output."""
    return printed(capsys, *arguments).out


def predictions(capsys, folder, table, *more):
    """Return the predicted labels and the probabilities of fraud."""
    answers = json.loads(run(capsys, "predict", folder, table, "--json", *more))
    labels = [int(answer["prediction"]) for answer in answers]
    return np.array(labels), np.array([answer["probabilities"]["1"] for answer in answers])


def sklearn_scores(actual, labels, probabilities):
    return {
        "accuracy": sk.accuracy_score(actual, labels),
        "balanced_accuracy": sk.balanced_accuracy_score(actual, labels),
        "auc": sk.roc_auc_score(actual, probabilities),
        "average_precision": sk.average_precision_score(actual, probabilities),
        "sensitivity": sk.recall_score(actual, labels),
        "specificity": sk.recall_score(actual, labels, pos_label=0),
    }


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Return a run's folder, its test table, and that table's labels."""
    folder = tmp_path_factory.mktemp("fraud")
    test = payments(4000, 9)
    table = save(folder / "test.csv", test)
    simulate(banks(folder), folder / "run", test_data=table, **SGD)
    return folder / "run", table, test["fraud"]


@pytest.mark.parametrize("decimals", [1, 6])  # Few decimals give many ties.
def test_a_sites_metrics_are_scikit_learns_and_the_pooled_ones_are_close(decimals):
    table = payments(9000, 0)
    log_odds, actual = (1.3 * table["x"] - 4.8).round(decimals), table["fraud"]
    outputs, targets = torch.tensor(np.c_[0 * log_odds, log_odds]), torch.tensor(actual)
    probabilities = 1 / (1 + np.exp(-log_odds))
    expected = sklearn_scores(actual, probabilities > 0.03, probabilities)
    del expected["accuracy"]
    pooling = TableMetrics(SCHEMA, threshold=0.03)
    own = {name: metric(outputs, targets) for name, metric in pooling.metrics.items()}
    assert own == pytest.approx(expected, abs=1e-12)
    tallies = map(pooling.tally, outputs.split(3000), targets.split(3000))
    assert pooling.pooled(np.sum([*tallies], 0).tolist()) == pytest.approx(expected, abs=0.01)
    assert set(TableMetrics(SCHEMA, has_first_defaults=True).metrics) == {
        "balanced_accuracy",
        "auc",
    }


def test_the_threshold_has_the_best_balanced_accuracy_and_a_common_class_gets_none():
    table = payments(20_000, 1)
    log_odds, actual = table["x"] + 1, table["fraud"]  # Its probabilities are far too high.
    outputs = torch.tensor(np.c_[0 * log_odds, log_odds])
    pooling = TableMetrics(SCHEMA)

    def threshold_for(outputs, labels):
        tally = np.array(pooling.tally(outputs, torch.tensor(labels)))
        return pooling.choose_threshold(tally, len(labels), pooling.mean_probability(tally))

    threshold = threshold_for(outputs, actual)
    false_alarms, hits, _ = sk.roc_curve(actual, log_odds)
    reached = sk.balanced_accuracy_score(actual, 1 / (1 + np.exp(-log_odds)) > threshold)
    assert reached == pytest.approx(0.5 + max(hits - false_alarms) / 2, abs=0.01)
    assert threshold_for(-outputs, 1 - actual) == pytest.approx(1 - threshold)
    assert threshold_for(outputs, (table["y"] > 1).astype(int)) is None


def test_the_run_predict_and_evaluate_all_use_the_stored_threshold(trained, capsys):
    folder, table, actual = trained
    last = metrics(folder)[-1]
    labels, probabilities = predictions(capsys, folder, table)
    assert labels.tolist() == (probabilities > float(last["threshold"])).tolist()
    expected = sklearn_scores(actual, labels, probabilities)
    assert expected["sensitivity"] > 0.5 and expected["specificity"] > 0.5
    assert float(last["validation_sensitivity"]) > 0.5
    evaluated = json.loads(run(capsys, "evaluate", folder, "--json"))
    assert evaluated["threshold"] == float(last["threshold"])
    for name, value in expected.items():
        assert evaluated[name] == float(last[f"test_{name}"]) == pytest.approx(value, abs=1e-5)

    labels, _ = predictions(capsys, folder, table, "--threshold", 0.2)
    assert labels.tolist() == (probabilities > 0.2).tolist()
    for threshold in 0, 1, "nan", 20:
        with pytest.raises(InputError, match="between 0 and 1"):
            run(capsys, "predict", folder, table, "--threshold", threshold)


def test_the_intervals_of_evaluate_are_about_as_wide_as_the_bootstraps(trained, capsys):
    folder, table, actual = trained
    labels, probabilities = predictions(capsys, folder, table)
    evaluated = json.loads(run(capsys, "evaluate", folder, "--json"))
    draws = np.random.default_rng(0).integers(len(actual), size=(60, len(actual)))
    resampled = [sklearn_scores(actual[d], labels[d], probabilities[d]) for d in draws]
    for name in resampled[0]:
        low, high = evaluated["intervals"][name]
        bootstrap_width = 2 * 1.96 * np.std([scores[name] for scores in resampled])
        assert low < evaluated[name] < high and 0.6 < (high - low) / bootstrap_width < 1.8


def test_both_exports_hold_the_threshold(trained, capsys, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder, table, _ = trained
    for kind in "onnx", "safetensors":
        run(capsys, "export", folder, "--format", kind, "--out", tmp_path / f"model.{kind}")
    for file in tmp_path / "model.safetensors", folder / "model.safetensors":
        with safetensors.safe_open(file, "pt") as model:
            assert model.metadata() == {"threshold": metrics(folder)[-1]["threshold"]}
    cells = {name: payments(4000, 9)[name] for name in "xyz"}
    [answers] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction"], cells)
    assert answers.astype(int).tolist() == predictions(capsys, folder, table)[0].tolist()


def test_calibration_and_importance_are_those_of_the_test_rows(trained, capsys):
    folder, table, actual = trained
    _, probabilities = predictions(capsys, folder, table)
    points = rows_of(folder / "calibration.csv")
    ends = np.cumsum([int(point["rows"]) for point in points])
    assert ends[-1] == len(actual) and len(points) >= 8
    for point, rows in zip(points, np.split(probabilities.argsort(), ends), strict=False):
        assert float(point["predicted"]) == pytest.approx(probabilities[rows].mean(), abs=1e-6)
        assert float(point["observed"]) == pytest.approx(actual[rows].mean())

    importance = {r["column"]: float(r["importance"]) for r in rows_of(folder / "importance.csv")}
    test = payments(4000, 9)
    stacked = {name: np.tile(values, 5) for name, values in test.items()}
    stacked["x"] = np.random.default_rng(0).permutation(stacked["x"])
    _, shuffled = predictions(capsys, folder, save(table.with_name("shuffled.csv"), stacked))
    rise = sk.log_loss(stacked["fraud"], shuffled) - sk.log_loss(actual, probabilities)
    assert list(importance) == ["x", "y", "z"] and abs(importance["z"]) < 0.002
    assert importance["x"] == pytest.approx(rise, rel=0.3)


@pytest.mark.parametrize(("rows", "frauds"), [(4, 0), (5, 0), (23, 4), (23, 5), (200, 50)])
def test_no_sum_of_the_diagnostics_covers_fewer_than_five_rows(rows, frauds):
    values = np.random.default_rng(0).normal(0, 3, (rows, 3)).astype(np.float32)
    source = TableSource(SCHEMA, values, (np.arange(rows) < frauds).astype(np.float32))
    shard = source.shard(np.arange(rows), Experiment())
    model = LoadedModel(torch.nn.Linear(6, 2), torch.device("cpu"), None)
    site = ClientData(0, shard, holdout=shard, is_site=True)
    sent = fixed_point.decode(Diagnostics("holdout", 3, 0).compute_for_model(site, model).numpy())
    sizes = sent[:BINS]
    assert sizes.sum() == (0 if rows < 5 or frauds == 4 else rows)
    assert (sizes[sizes > 0] >= 5).all() and sent.any() == (rows >= 5)


def test_the_threshold_does_not_depend_on_the_test_labels_and_dp_has_none(trained, tmp_path):
    folder, table, actual = trained
    shuffled = save(tmp_path / "test.csv", payments(4000, 9) | {"fraud": np.roll(actual, 1)})
    simulate(table.parent / "banks", tmp_path / "run", test_data=shuffled, **SGD)
    for choice in "best", "last":
        first, second = (load(each).select(choice) for each in (folder, tmp_path / "run"))
        assert (first.round, first.threshold) == (second.round, second.threshold)

    private = {"dp": "local", "dp_noise_multiplier": 0.1, "rounds": 1, "test_data": table}
    simulate(table.parent / "banks", tmp_path / "dp", **SGD | private)
    assert not load(tmp_path / "dp").threshold and not (tmp_path / "dp/importance.csv").exists()


def test_a_run_with_the_first_releases_defaults_keeps_its_columns_and_files(trained, tmp_path):
    settings = SGD | {"rounds": 1, "defaults_version": 1}
    result = simulate(trained[1].parent / "banks", tmp_path / "run", **settings)
    new = ("validation", "threshold", "precision", "sensitivity", "specificity")
    assert "holdout_auc" in result.history[-1]
    assert not [column for column in result.history[-1] if any(word in column for word in new)]
    assert not (result.folder / "importance.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", [{"solver": "exact"}, {"model": "trees"}, {"model": "mlp"}])
def test_every_model_flags_frauds_and_reports_its_diagnostics(tmp_path, method):
    settings = {"target": "fraud", "rounds": 10 if "trees" in method.values() else 2} | method
    result = simulate(banks(tmp_path), tmp_path / "run", report=True, **settings)
    last = result.history[-1]
    assert last["holdout_sensitivity"] > 0.5 and last["holdout_specificity"] > 0.5
    assert rows_of(result.folder / "importance.csv")[0]["column"] == "x"
    page = (result.folder / "report.html").read_text(encoding="utf-8")
    assert (
        "Calibration on the sites&#39; holdouts" in page and f"above {last['threshold']:g}" in page
    )
    assert "to check how well they agree" in page


@pytest.mark.slow
def test_masked_real_sites_get_the_simulations_results_through_a_kill(fedloom, tmp_path):
    settings = SGD | {"secure_aggregation": True, "metric": "average_precision"}
    expected = simulate(banks(tmp_path), tmp_path / "simulated", **settings).history[-1]
    port = free_port()
    serve = (
        f"server --port {port} --clients 3 --target fraud --batch-size 256 --lr 0.5 --rounds 3 "
        "--secure-aggregation --metric average_precision --out served --linger 0 --no-report"
    )
    server = fedloom.start(f"{serve} --round-pause 600")
    clients = [
        fedloom.start(f"client 127.0.0.1:{port} --local-data banks/{name}.csv --out kept-{name}")
        for name in "abc"
    ]
    wait_until(lambda: len(metrics(tmp_path / "served")) == 2)
    server.kill()
    for process in fedloom.start(serve), *clients:
        process.wait()

    last = metrics(tmp_path / "served")[-1]
    chosen = [name for name in expected if name.startswith(("validation_", "threshold"))]
    assert {"validation_average_precision", "threshold"} <= set(chosen)
    assert {name: float(last[name]) for name in chosen} == {name: expected[name] for name in chosen}
    for name in "calibration.csv", "importance.csv":
        assert rows_of(tmp_path / "served" / name) == rows_of(tmp_path / "simulated" / name)
    assert load(tmp_path / "kept-a").select().threshold == expected["threshold"]
