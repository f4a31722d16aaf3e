"""With a rare class, no site's small count can be worked out, and no score hides what it covers."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as sk

from fedloom.client.privacy.small_scores import shareable_scores
from fedloom.common.errors import BadReplyError
from fedloom.common.messages import EvaluateResponse
from fedloom.common.settings import Experiment
from fedloom.common.statistics.diagnostics import Diagnostics
from fedloom.common.statistics.model_scores import HoldoutTally
from fedloom.common.tables.schema import Schema
from fedloom.common.tasks.table_metrics import TableMetrics
from fedloom.lab.inference.load import load
from fedloom.lab.reports.client_plots import plot_site_comparison
from fedloom.lab.reports.runs import read_run
from fedloom.server.evaluation.site_verdict import describe_verdict, table_lines
from support.commands import printed
from support.tables import rows_of, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore")


def site(rows, events, seed):
    """Return a table whose first `events` rows are ill, and have a higher x."""
    ill = (np.arange(rows) < events).astype(int)
    return {"x": (np.random.default_rng(seed).normal(size=rows) + ill).round(4), "ill": ill}


def sites(folder, *sizes):
    for seed, (rows, events) in enumerate(sizes):
        save(folder / "sites" / f"{'abc'[seed]}.csv", site(rows, events, seed))
    return folder / "sites"


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    data = sites(folder, (400, 30), (200, 6), (60, 4))
    return simulate(data, folder / "run", solver="exact", holdout=0.5, compare_alone=True)


def test_a_masked_fit_has_no_class_counts_by_site_and_scores_all_holdouts(masked):
    counts = rows_of(masked.folder / "partition.csv")
    assert [(row["0"], row["1"]) for row in counts] == [("", "")] * 3
    assert "auc_together" in masked.sites[0] and "sensitivity_together" not in masked.sites[0]
    last = masked.history[-1]
    assert "sites_scored" not in last and "holdout_auc_std" not in last

    # Each site's own file has what it withholds, and that gives the counts of the pooled score.
    own = [rows_of(path)[0] for path in sorted(masked.folder.glob("clients/**/sites.csv"))]
    points = rows_of(masked.folder / "calibration.csv")
    rows = sum(int(point["rows"]) for point in points)
    events = sum(int(point["rows"]) * float(point["observed"]) for point in points)
    assert len(own) == 3 and rows == sum(int(row["holdout_samples"]) for row in own)
    right = sum(int(row["holdout_samples"]) * float(row["accuracy_together"]) for row in own)
    found = last["holdout_sensitivity"] * events + last["holdout_specificity"] * (rows - events)
    assert found == pytest.approx(right)
    assert own[2]["auc_together"] and own[2]["better"] == ""


def test_a_site_without_a_verdict_is_not_compared_by_accuracy(masked):
    assert describe_verdict(masked.sites[2:]).endswith(
        "a class in the holdout has fewer than 5 rows."
    )
    assert "%" not in "".join(table_lines(masked.sites[2:]))
    assert (
        plot_site_comparison(replace(read_run(masked.folder), comparison_rows=masked.sites[2:]))
        is None
    )


def test_counts_by_class_leave_a_site_only_under_masks():
    target = {"name": "ill", "kind": "category", "categories": ["0", "1"]}
    schema = Schema(target=target, columns=[{"name": "x", "kind": "number", "mean": 0, "scale": 1}])
    own = EvaluateResponse(50, {"auc": 0.7, "loss": 0.5}, tally=[30, 20])
    assert shareable_scores(own, TableMetrics(schema)) == own
    sent = shareable_scores(own, TableMetrics(schema), is_masked=True)
    assert sent == EvaluateResponse(50, {"loss": 0.5}, withheld=["auc"])
    two_sites = Experiment.from_values({"target": "ill", "clients": 2, "holdout": 0.2})
    for statistic in HoldoutTally(4), Diagnostics("holdout", 1, 0, is_hidden=True):
        with pytest.raises(BadReplyError, match="only under masks"):
            statistic.check(two_sites)


@pytest.fixture(scope="module")
def unmasked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unmasked")
    data = sites(folder, (300, 24), (500, 4))
    return simulate(data, folder / "run", holdout=0.5, validation=0, lr=0.5, rounds=3)


def test_the_score_of_one_site_says_so_and_is_not_for_the_others(unmasked):
    last = unmasked.history[-1]
    assert (last["sites_in_auc"], last["sites_scored"]) == (1, 2) and "holdout_auc_std" not in last
    view = read_run(unmasked.folder)
    assert f"AUC {last['holdout_auc']:.3f} (over 1 of 2 sites)" in view.describe_result()
    told = view.describe_result(for_sites=True)
    assert "holdout accuracy" in told and "AUC" not in told and "of 2 sites" not in told
    assert not view.diagnostics.calibration and view.diagnostics.importance


def test_one_answer_for_all_rows_names_the_threshold(unmasked, tmp_path, capsys):
    table = save(tmp_path / "new.csv", {"x": np.linspace(-1, 0, 40), "ill": [1] * 5 + [0] * 35})
    for arguments in (
        ("predict", unmasked.folder, table, "--json"),
        ("evaluate", unmasked.folder, "--test-data", table),
    ):
        said = " ".join(printed(capsys, *arguments).err.split())
        assert "all 40 predictions are 0" in said and "--threshold" in said
        assert "predictions are" not in printed(capsys, *arguments, "--threshold", 0.9).err


def test_evaluate_groups_by_an_identifier_that_repeats(unmasked, tmp_path, capsys):
    people = site(200, 60, 7)
    visits = {name: np.repeat(values, 10) for name, values in people.items()}
    ids = {"patient_id": np.repeat([f"P{n:04}" for n in range(200)], 10)}

    def evaluate(columns, *more):
        table = save(tmp_path / "test.csv", columns)
        return printed(capsys, "evaluate", unmasked.folder, "--test-data", table, *more).out

    grouped, plain = (json.loads(evaluate(c, "--json")) for c in (visits | ids, visits))
    assert grouped["auc"] == pytest.approx(sk.roc_auc_score(people["ill"], people["x"]))
    assert (grouped["group"], grouped["groups"]) == ("patient_id", 200) and "group" not in plain
    assert np.ptp(grouped["intervals"]["auc"]) > 2 * np.ptp(plain["intervals"]["auc"])
    assert "count 200 groups by patient_id" in evaluate(visits | ids)
    assert "count the 2,000 rows as independent" in evaluate(visits)


def test_a_sites_folder_knows_the_group_column_that_the_run_has_named(tmp_path):
    save(tmp_path / "sites/a.csv", site(200, 80, 0) | {"ward": np.arange(200) % 20})
    run = simulate(tmp_path / "sites", tmp_path / "run", group="ward").folder
    (tmp_path / "kept").mkdir()
    for name in "schema.toml", "model.safetensors":
        shutil.copy(run / name, tmp_path / "kept")
    assert load(tmp_path / "kept").select().experiment.table.group_column == "ward"


def test_trees_that_stop_on_few_events_say_so(tmp_path):
    data = sites(tmp_path, (300, 9), (300, 9))
    simulate(data, tmp_path / "run", model="trees", rounds=40, patience=1)
    said = (tmp_path / "run/events.jsonl").read_text()
    assert re.search(r"only about [12] of the \d+ validation rows are of the class 1", said)
