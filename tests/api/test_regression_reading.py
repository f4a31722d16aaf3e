"""What a regression tells its reader, and how it treats sites, levels and times that differ."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from test_regression import coefficients, cohort, command, fit, glm, messages

from fedloom.common.errors import InputError
from fedloom.lab.inference.load import load
from fedloom.lab.reports.runs import read_run
from fedloom.server.evaluation.result_tables import result_tables
from fedloom.server.storage.checkpoint import load_checkpoint
from support.tables import rows_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def tables(result):
    return result_tables(load_checkpoint(result.folder).notes)


def test_the_table_names_the_outcome_the_references_and_readable_units(tmp_path):
    frame = cohort()
    frame["state"] = np.where(frame.ill, "sepsis", "well")
    result = fit(tmp_path, frame, "state")
    table = tables(result)["coefficients"]
    assert table.legend[:3] == [
        "The odds ratios are for state=well against sepsis.",
        "95% CI is the 95% confidence interval of the odds ratio.",
        "Reference levels: ward=east.",
    ]
    ratios = {row[0]: float(row[3]) for row in table.rows[1:]}
    estimates = coefficients(result).estimate
    expected = np.exp([estimates.dose * 1e-5, estimates.income * 1e4, estimates.age])
    shown = [ratios[name] for name in ("dose, per 0.00001", "income, per 10,000", "age")]
    np.testing.assert_allclose(shown, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "outcome", "sentence"),
    [
        (
            {},
            "state=no CAD against has CAD",
            "The positive class is state=no CAD. To make it the other class, start a new run with "
            '--positive "has CAD".',
        ),
        (
            {"positive": "has CAD"},
            "state=has CAD against other values",
            "The positive class is state=has CAD, also shown as yes.",
        ),
    ],
    ids=["by default", "chosen"],
)
def test_the_positive_class_is_named_before_the_coefficients(tmp_path, settings, outcome, sentence):
    frame = cohort()
    frame["state"] = np.where(frame.ill, "has CAD", "no CAD")
    result = fit(tmp_path, frame, "state", ["age"], **settings)
    assert read_run(result.folder).describe_positive() == sentence
    log = (result.folder / "events.jsonl").read_text()
    assert log.index("The positive class") < log.index(f"The odds ratios are for {outcome}.")
    assert f"among rows without {outcome.partition(' against')[0]}" in log


def test_classes_that_would_swap_the_names_of_the_outcomes_are_refused(tmp_path):
    frame = cohort()
    frame["state"] = np.where(frame.ill, "CAD", "no CAD")
    with pytest.raises(InputError, match="Name the negative one first"):
        fit(tmp_path, frame, "state", ["age"], positive="CAD", classes="cad,no CAD")


def test_a_model_with_site_effects_says_whose_baseline_it_has(tmp_path):
    folder = fit(tmp_path, cohort(), "ill", ["age"], site_effect=True).folder
    saved = load(folder)
    assert str(saved).startswith("the model of iteration ")
    assert "average baseline" in saved.baseline_notes()[0]
    site = tmp_path / "site"
    site.mkdir()
    for name in "model.safetensors", "schema.toml", "coefficients.csv":
        (site / name).write_bytes((folder / name).read_bytes())
    assert f"of the site that saved {site}" in load(site).baseline_notes()[0]
    (site / "coefficients.csv").write_text("term\nintercept\nage\n")
    assert not load(site).baseline_notes()


def test_predict_warns_of_one_rows_unknown_category_and_other_units(tmp_path, capsys):
    frame = cohort()
    folder = fit(tmp_path, frame, "ill", ["age", "ward"]).folder
    new = tmp_path / "new.csv"
    new.write_text(f"age,ward\n{frame.age.mean():.0f},east\n")
    command("predict", str(folder), str(new))
    assert "Warning" not in capsys.readouterr().err
    new.write_text("age,ward\n23000,attic\n")
    command("predict", str(folder), str(new))
    said = capsys.readouterr().err
    assert "(attic). It is treated as east; the known values are east, " in said
    assert "age is far outside its usual range in 1 row (23000)" in said


def test_each_site_is_scored_with_its_own_intercept(tmp_path):
    frame = cohort()
    noise = np.random.RandomState(0).normal(size=len(frame))
    frame["y"] = frame.age + frame.site.map({"a": 0, "b": 50, "c": -80}) + noise
    result = fit(tmp_path, frame, "y", ["age"], site_effect=True, compare_alone=True)
    assert float(rows_of(result.folder / "metrics.csv")[-1]["holdout_rmse"]) < 1.3
    assert (pd.read_csv(result.folder / "sites.csv").filter(regex="^mae") < 1.6).all(axis=None)


@pytest.mark.parametrize("site", ["a", "c"], ids=["the reference", "another"])
def test_a_site_without_events_is_named_and_the_other_terms_keep_their_errors(tmp_path, site):
    frame = cohort()
    frame.loc[frame.site == site, "ill"] = 0
    result = fit(tmp_path, frame, "ill", ["age"], site_effect=True)
    assert f"no interval, because of site={site}." in messages(result)
    expected = glm("ill ~ site + age", frame[frame.site != site], sm.families.Binomial())
    table = coefficients(result)
    assert table.estimate.age == pytest.approx(expected.params.age, rel=1e-6)
    assert table.std_error.age == pytest.approx(expected.bse.age, rel=1e-5)
    assert np.isnan(table.std_error["site=c"])
    assert np.isnan(table.std_error.intercept) == (site == "a")


def test_a_level_without_rows_predicts_as_the_reference_with_a_warning(tmp_path, capsys):
    frame = cohort()
    frame["seen"] = [f"2024-{index % 11 + 1:02}-{index % 28 + 1:02}" for index in frame.index]
    result = fit(tmp_path, frame, "cost", ["age", "seen"])
    assert "No row has seen (month)=12" in messages(result)
    # Both days are Mondays.
    (tmp_path / "new.csv").write_text("age,seen\n60,2024-01-01\n60,2024-12-02\n60,2024-04-01\n")
    command("predict", result.folder, tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    january, december, april = pd.read_csv(tmp_path / "out.csv").prediction
    assert december == january != april
    assert "seen (month) is one of 1, 12 in 2 rows" in capsys.readouterr().err.replace(" and", ",")


@pytest.mark.parametrize(("rows", "missing"), [(7, None), (3, None), (7, "days=-99")])
def test_negative_times_are_warned_of_and_counted_from_five_rows(tmp_path, rows, missing):
    frame = cohort()
    frame["days"] = np.where(frame.index < rows, -99, frame.index + 100)
    settings = {"missing": missing} if missing else {}
    result = fit(tmp_path, frame, "ill", ["age", "days"], time="days", **settings)
    counted = " ".join(tables(result)["survival"].warnings)
    assert ("days is negative in 7 rows" in counted) == (rows == 7 and not missing) == bool(counted)
    events = (result.folder / "events.jsonl").read_text()
    assert ("at a, days is negative" in events) == (not missing)
    assert f"on {len(frame) - (rows if missing else 0)} rows" in messages(result)


def test_baseline_says_why_trees_need_none():
    with pytest.raises(InputError, match="cannot fit trees"):
        command("baseline", "--dataset", "sites", "--target", "ill", "--model", "trees")
