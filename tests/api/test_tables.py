"""Tests of simulated runs on tables."""

import runpy

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedloom
from fedloom.common.tables.schema import Schema
from fedloom.common.tasks.table_metrics import POOLED_METRICS
from support import ROOT, hashes
from support.own import bits, net
from support.tables import clinics, patients, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore:nobody scores")


@pytest.fixture
def sites(tmp_path):
    return clinics(tmp_path / "clinics")


@pytest.mark.parametrize("target", ["ill", "cost"])
def test_the_mean_over_tiny_holdouts_never_passes_for_a_pooled_score(tmp_path, target):
    tiny, mixed = clinics(tmp_path / "tiny", (15, 15, 15)), clinics(tmp_path / "mixed", (400, 15))
    settings = {"target": target, "holdout": 0.1}
    with pytest.warns(UserWarning, match="scores of 3 of 3 sites are withheld") as said:
        result = simulate(tiny, tmp_path / "a", report=True, **settings)
    assert not any("mean over the others" in str(each.message) for each in said)
    assert "holdout_loss" not in result.history[-1]
    assert "are withheld" in (result.folder / "report.html").read_text()
    assert not {f"holdout_{name}" for name in POOLED_METRICS} & result.history[-1].keys()
    with pytest.warns(UserWarning, match="scores of 1 of 2 sites are withheld"):
        last = simulate(mixed, tmp_path / "b", **settings).history[-1]
    assert len({f"holdout_{name}" for name in POOLED_METRICS} & last.keys()) == (
        5 if target == "ill" else 2
    )


def test_each_site_may_save_in_its_own_way_or_all_in_one_file(sites, tmp_path):
    a, b, c = patients(90, 0), patients(60, 1), patients(50, 2)
    ways = tmp_path / "ways"
    german = {
        n.upper(): [str(v).replace(".", ",").lower() or "n/a" for v in a[n]] for n in sorted(a)
    }
    file = save(ways / "a.csv", german, delimiter=";")
    file.write_text(f"Patients\n\n{file.read_text()}\n;;;;\n", encoding="utf-8-sig")
    save(ways / "b.tsv", b | {"age": [float(age) for age in b["age"]]}, delimiter="\t")
    typed = c | {"weight": [weight or None for weight in c["weight"]]}
    pyarrow.parquet.write_table(pyarrow.table(typed), ways / "c.parquet")
    joined = {name: a[name] + b[name] + c[name] for name in a}
    one = save(tmp_path / "one.csv", joined | {"clinic": [*"a" * 90, *"b" * 60, *"c" * 50]})

    clean = simulate(sites, tmp_path / "clean")
    assert [row["participants"] for row in clean.history] == [0, 3, 3]
    assert bits(simulate(ways, tmp_path / "other")) == bits(clean)
    assert bits(simulate(one, tmp_path / "one", site_column="Clinic")) == bits(clean)


def test_a_classifier_is_about_as_good_as_one_on_the_pooled_rows(sites, tmp_path):
    def arrays(*tables):
        rows = [row for t in tables for row in zip(t["age"], t["smokes"], t["ill"], strict=True)]
        return [(age, smokes == "Yes") for age, smokes, _ in rows], [row[2] for row in rows]

    test = patients(2000, 9)
    pooled = make_pipeline(StandardScaler(), LogisticRegression())
    pooled.fit(*arrays(patients(90, 0), patients(60, 1), patients(50, 2)))
    result = simulate(sites, tmp_path / "run", rounds=20, test_data=save(tmp_path / "t.csv", test))
    last = result.history[-1]
    assert last["test_accuracy"] == pytest.approx(pooled.score(*arrays(test)), abs=0.03)
    assert last["test_auc"] > 0.9 and "holdout_auc" not in last


@pytest.mark.parametrize("model", ["linear", "mlp"])
def test_a_regression_is_scored_in_its_own_units(sites, tmp_path, model):
    result = simulate(sites, tmp_path / "run", target="cost", model=model, rounds=20, eval_every=20)
    last = result.history[-1]  # The noise has a deviation of 3,000.
    assert 1500 < last["holdout_mae"] < last["holdout_rmse"] < 5000 and last["holdout_r2"] > 0.9
    assert "holdout_accuracy" not in last


def test_one_file_is_split_as_the_partition_says_and_rows_without_a_target_stay_out(tmp_path):
    table = patients(210, 0)
    table["ill"][:10] = ["?"] * 10
    file = save(tmp_path / "all.csv", table)
    simulate(file, tmp_path / "run", clients=4, partition="iid")
    counts = np.loadtxt(tmp_path / "run/partition.csv", delimiter=",", skiprows=1)[:, 1:]
    assert counts.sum(1).tolist() == [50] * 4 and counts[:, 0].sum() == table["ill"].count("Ill")


def test_a_runs_schema_and_config_repeat_it_and_changed_data_does_not_resume(sites, tmp_path):
    simulate(sites, tmp_path / "whole", rounds=3, strategy="scaffold")
    given = {"schema": tmp_path / "whole/schema.toml", "target": None, "strategy": "scaffold"}
    for rounds in 1, 3:
        simulate(sites, tmp_path / "parts", rounds=rounds, **given)
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")
    save(sites / "c.csv", patients(50, 7))
    with pytest.raises(fedloom.InputError, match="trained on other data"):
        simulate(sites, tmp_path / "parts", rounds=4, **given)


def test_under_dp_the_schema_is_the_test_files(sites, tmp_path):
    test = patients(100, 9)
    noise = {"dp": "local", "dp_noise_multiplier": 0.1}
    simulate(sites, tmp_path / "run", test_data=save(tmp_path / "t.csv", test), **noise)
    age = Schema.read(tmp_path / "run/schema.toml").columns[0]
    assert age.mean == pytest.approx(np.mean(test["age"]))


def test_a_total_under_any_label_is_refused_and_a_target_in_other_units_is_noticed(sites, tmp_path):
    table = patients(50, 2)
    total = {
        "age": 50,
        "weight": 75,
        "smokes": "Gesamt Nord",
        "cost": sum(table["cost"]),
        "ill": "Ill",
    }
    save(sites / "c.csv", {name: [*values, total[name]] for name, values in table.items()})
    with pytest.raises(fedloom.InputError, match="row 52, column cost: this is the sum"):
        simulate(sites, tmp_path / "total", target="cost")
    save(sites / "c.csv", table | {"cost": [cost / 1000 for cost in table["cost"]]})
    with pytest.warns(UserWarning, match="at c, cost is about"):
        simulate(sites, tmp_path / "units", target="cost")


def test_a_class_outside_the_schema_is_an_error_until_it_is_named(sites, tmp_path):
    table = patients(50, 2)
    table["ill"][7] = "Dead"
    save(sites / "c.csv", table)
    with pytest.raises(fedloom.InputError, match=r"c.csv, row 9, column ill: 'Dead' is none of"):
        simulate(sites, tmp_path / "run")
    assert simulate(sites, tmp_path / "run", classes="well,ill,dead").model[0].out_features == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": None}, "name the column to predict with --target"),
        ({"dp": "local", "dp_epsilon": 3}, "Give --schema"),
        ({"model": "lenet"}, "a table takes linear, mlp or trees"),
        ({"model": net}, "takes only on_round, strategy and optimizer"),
        ({"augment": True}, "augment is for"),
        ({"clients": 5}, "has 3 sites"),
        ({"alpha": 0.1}, "has its sites already"),
        ({"site_column": "smokes"}, "has a file for each site"),
        ({"init": "model.safetensors"}, "fit only their own schema"),
        ({"compare_alone": True, "holdout": 0}, "holdout is 0"),
    ],
)
def test_what_does_not_go_with_a_table_is_refused(sites, tmp_path, settings, message):
    with pytest.raises(fedloom.InputError, match=message):
        simulate(sites, tmp_path / "run", **settings)


@pytest.mark.slow
def test_the_four_hospitals_reach_the_accuracy_of_pooled_rows(real_data, tmp_path):
    study = runpy.run_path(str(ROOT / "benchmarks/heart.py"))
    accuracy, auc, pooled = np.mean(study["trials"](real_data / "heart", tmp_path), 0)[:3]
    assert accuracy >= 0.785 and auc >= 0.85 and accuracy >= pooled - 0.02
