"""Boosted trees in a simulation, against scikit-learn's on the pooled rows."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from fedloom.common.errors import InputError
from fedloom.common.fits import boosting
from fedloom.common.inference.predictions import InferenceRequest
from fedloom.common.settings import MachineSettings
from fedloom.common.updates.weights import weights_of
from fedloom.lab.inference.export import export
from fedloom.lab.inference.load import load
from support import hashes
from support.tables import clinics, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # The sites differ on purpose.

SHOPS = ["north", "south", "east", "west", "web"]
TARGETS = {"two": ["no", "yes"], "three": ["high", "low", "mid"], "amount": []}


def orders(target, rows=900):
    """Return a table with missing numbers and categories, whose target depends on products."""
    rng = np.random.RandomState(1)
    size, age, shop = rng.randint(8, size=rows), rng.randint(-5, 6, rows), rng.randint(5, size=rows)
    is_missing = rng.rand(rows) < 0.2
    signal = size * (shop % 2) / 2 - np.where(is_missing, -3, abs(age) / 2) + rng.normal(size=rows)
    targets = {
        "two": np.where(signal > 0, "yes", "no"),
        "three": np.array(["low", "mid", "high"])[np.digitize(signal, [-1, 1.5])],
        "amount": (1000 + 50 * signal).round(3),
    }
    columns = {"size": size, "age": np.where(is_missing, "", age), "shop": np.array(SHOPS)[shop]}
    matrix = np.column_stack([size, np.where(is_missing, np.nan, age), shop])
    return columns | {"y": targets[target]}, matrix


def grow(folder, columns, site_of, **more):
    for site in np.unique(site_of):
        own = {name: cells[site_of == site] for name, cells in columns.items()}
        save(folder / f"{site}.csv", own)
    settings = {"target": "y", "rounds": 6, "depth": 3, "validation": 0, "holdout": 0} | more
    return simulate(folder, folder.with_suffix(".run"), model="trees", **settings)


def predictions(result, file):
    """Return the class probabilities or the numbers that a run's stored model gives for a file."""
    task, model = load(result.folder).build(MachineSettings())
    outputs = task.predict(model, InferenceRequest(MachineSettings(), [str(file)])).outputs
    return outputs if task.classes else outputs[:, 0]


@pytest.mark.parametrize("target", TARGETS)
def test_unlike_sites_get_the_trees_of_scikit_learn_and_so_does_onnx(tmp_path, target):
    onnxruntime = pytest.importorskip("onnxruntime")
    columns, matrix = orders(target)
    result = grow(tmp_path / "sites", columns, np.digitize(columns["size"], [2, 5]))
    kind = HistGradientBoostingClassifier if TARGETS[target] else HistGradientBoostingRegressor
    pooled = kind(max_iter=6, max_depth=3, l2_regularization=1, categorical_features=[2])
    pooled.fit(matrix, columns["y"])
    expected = pooled.predict_proba(matrix) if TARGETS[target] else pooled.predict(matrix)
    found = predictions(result, save(tmp_path / "all.csv", columns))
    np.testing.assert_allclose(found, expected, rtol=1e-5)

    new = {"size": [-9, 3.4, np.nan, 1e30], "age": [np.nan, 0, 2.5, -4]}
    new["shop"] = ["WEB", "", "a new shop", "south"]
    export(load(result.folder), "onnx", tmp_path / "trees.onnx", MachineSettings())
    session = onnxruntime.InferenceSession(tmp_path / "trees.onnx")
    for table in new, {"size": matrix[:, 0], "age": matrix[:, 1], "shop": columns["shop"].tolist()}:
        outputs = session.run(None, {name: np.array(cells) for name, cells in table.items()})
        exported = np.column_stack(outputs[1:]) if TARGETS[target] else outputs[0]
        own = predictions(result, save(tmp_path / "new.csv", table))
        np.testing.assert_allclose(exported, own, rtol=1e-5)


def test_neither_the_sites_nor_the_size_of_a_query_changes_the_trees(tmp_path, monkeypatch):
    columns, _ = orders("three")
    file = save(tmp_path / "all.csv", columns)
    two = grow(tmp_path / "two", columns, np.arange(900) % 2, rounds=3)
    by_class = grow(tmp_path / "by-class", columns, columns["y"], rounds=3)
    assert hashes(two.folder) == hashes(by_class.folder)
    monkeypatch.setattr(boosting, "MAX_BINS_PER_QUERY", 60)  # Two histograms.
    small = grow(tmp_path / "small", columns, np.arange(900) % 2, rounds=3)
    assert np.array_equal(predictions(small, file), predictions(two, file))


@pytest.mark.slow
def test_an_extended_run_stops_with_the_trees_of_an_unbroken_one(tmp_path):
    sites = clinics(tmp_path / "clinics", (200, 150, 100))
    settings = {"model": "trees", "lr": 0.5, "patience": 3}
    whole = simulate(sites, tmp_path / "whole", rounds=50, **settings)
    losses = [row["validation_loss"] for row in whole.history[1:]]
    assert 4 < len(losses) == np.argmin(losses) + 1 + 3 < 50
    assert whole.history[-1]["holdout_auc"] > 0.85
    assert len(weights_of(whole.model)["tree_nodes.roots"]) == len(losses)

    for rounds in 2, 50, 60:
        extended = simulate(sites, tmp_path / "extended", rounds=rounds, **settings)
    assert hashes(extended.folder) == hashes(whole.folder)


@pytest.mark.slow
def test_each_site_is_compared_with_its_own_trees_and_with_those_of_the_others(tmp_path):
    # Site c has the opposite rule, so only its own trees can predict it.
    rng = np.random.RandomState(0)
    for name, rows in ("a", 500), ("b", 500), ("c", 300):
        x = rng.normal(size=rows).round(3)
        ill = np.where((x > 0) == (name != "c"), "yes", "no")
        save(tmp_path / f"sites/{name}.csv", {"x": x, "ill": ill})
    settings = {"model": "trees", "rounds": 8, "depth": 1, "lr": 0.5, "group": "none"}
    result = simulate(
        tmp_path / "sites", tmp_path / "run", compare_alone=True, leave_site_out=True, **settings
    )
    a, _, c = result.sites
    assert min(a["auc_together"], a["auc_unseen"], c["auc_alone"]) > 0.9
    assert max(c["auc_together"], c["auc_unseen"]) < 0.1


@pytest.mark.slow
def test_too_few_rows_for_a_split_give_the_mean_and_a_warning(tmp_path):
    columns = {"x": np.arange(30) % 7 / 2, "y": np.arange(30) * 1.5}
    result = grow(tmp_path / "sites", columns, np.arange(30) % 2, rounds=2, report=True)
    assert predictions(result, tmp_path / "sites/0.csv") == pytest.approx([21.75] * 15)
    page = (result.folder / "report.html").read_text(encoding="utf-8")
    assert "no column splits the 30 training rows" in page
    assert 'trees">2<td data-label="leaves">2' in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"solver": "sgd"}, "cannot be trained by SGD"),
        ({"validation": 0, "patience": 5}, "validation is 0"),
        ({"lr": 2}, "at most 1"),
        ({"dp": "local", "dp_epsilon": 5}, "--solver sgd"),
        ({"batch_size": 5}, "batch_size"),
        ({"ridge": 1}, "ridge"),
        ({"target": None}, "model trees is for a table"),
    ],
)
def test_what_trees_cannot_do_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(clinics(tmp_path / "clinics"), tmp_path / "run", model="trees", **settings)
