"""Exact regression against statsmodels and scikit-learn on the pooled rows."""

import tomllib

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fedloom
from fedloom.common.data.holdout import split_holdout
from fedloom.common.settings import Experiment
from fedloom.common.statistics.likelihood import Likelihood
from fedloom.common.tables.sites import partition_table
from fedloom.common.tasks.table import TableTask
from fedloom.server.storage.checkpoint import load_checkpoint
from support.commands import command
from support.tables import QUIET, rows_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HEART_COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


def cohort(sizes=(120, 90, 110), seed=0):
    """Return patients at sites a, b and so on, with columns on very different scales."""
    rng = np.random.RandomState(seed)
    rows = sum(sizes)
    frame = pd.DataFrame(
        {
            "site": np.repeat(list("abcdef"[: len(sizes)]), sizes),
            "age": rng.normal(60, 10, rows).round(1),
            "income": rng.lognormal(11, 0.5, rows).round(2),
            "dose": (rng.rand(rows) * 1e-4).round(9),
            "ward": rng.choice(["north", "east", "west"], rows),
        }
    )
    risk = (frame.age - 60) / 12 + 8000 * frame.dose + (frame.ward == "west") - 0.8
    risk += 0.7 * (frame.site == "b")
    return frame.assign(
        ill=(risk + rng.logistic(size=rows) > 0).astype(int),
        cost=(5e6 + 3e4 * risk + rng.normal(0, 2e4, rows)).round(2),
        visits=rng.poisson(np.exp(risk / 2)),
        stage=np.array(["i", "ii", "iii"])[np.digitize(risk + rng.logistic(size=rows), [-1, 1])],
    )


def fit(folder, frame, target, inputs=("age", "income", "dose", "ward"), **settings):
    """Save one table for each site, and simulate a run on them."""
    (folder / "sites").mkdir(parents=True)
    for name, site in frame.groupby("site"):
        site[[*inputs, target]].to_csv(folder / "sites" / f"{name}.csv", index=False)
    return fedloom.simulate(
        dataset=folder / "sites", target=target, out=folder / "run", **QUIET | settings
    )


def coefficients(result):
    return pd.read_csv(result.folder / "coefficients.csv", index_col="term")


def predict(result):
    """Return the run's predictions for site a."""
    folder = result.folder.parent
    command("predict", result.folder, folder / "sites/a.csv", "--out", folder / "predicted.csv")
    return pd.read_csv(folder / "predicted.csv")


def messages(result):
    return " ".join(load_checkpoint(result.folder).notes["fit"]["messages"])


def renamed(values):
    """Give statsmodels' terms our names: C(cp)[T.4] becomes cp=4."""
    names = values.index.str.replace(r"^(?:C\()?(\w+)\)?\[T\.(.*)\]$", r"\1=\2", regex=True)
    return values.set_axis(names.str.replace("Intercept", "intercept").str.replace("_", " "))


def assert_same(table, expected, rtol=1e-7):
    assert set(table.index) == set(renamed(expected.params).index)
    low, high = expected.conf_int().T.values
    columns = {"estimate": expected.params, "std_error": expected.bse}
    columns |= {"low": low, "high": high, "p_value": expected.pvalues}
    for name, values in columns.items():
        values = renamed(pd.Series(values, expected.params.index))
        tolerance = rtol if name in ("estimate", "std_error") else 100 * rtol
        np.testing.assert_allclose(table[name][values.index], values, rtol=tolerance, err_msg=name)


def glm(formula, frame, family, **options):
    return smf.glm(formula, frame, family=family).fit(method="newton", tol=1e-12, **options)


@pytest.fixture
def requests(monkeypatch):
    """Record the part and the order of each likelihood that a site computes."""
    asked = set()
    compute = Likelihood.compute_rows

    def record(self, rows):
        asked.add((self.part, self.order))
        return compute(self, rows)

    monkeypatch.setattr(Likelihood, "compute_rows", record)
    return asked


TERMS = "age + income + dose + ward"


def test_logistic_regression_is_the_default_and_uses_all_rows_whatever_rounds_says(
    tmp_path, requests
):
    frame = cohort()
    result = fit(tmp_path, frame, "ill", rounds=1)
    expected = glm(f"ill ~ {TERMS}", frame, sm.families.Binomial())
    table = coefficients(result)
    assert_same(table, expected)
    assert table.ratio["age"] == pytest.approx(np.exp(expected.params["age"]))
    assert tomllib.loads((result.folder / "config.toml").read_text())["solver"] == "exact"
    # The difference between two Hessians would be that of the few rows in the holdout.
    assert requests == {("all", 2), ("seen", 1)}

    probabilities = predict(result)["probability_1"]
    np.testing.assert_allclose(probabilities, expected.predict(frame[:120]), atol=1e-5)


def test_holdout_scores_come_from_a_fit_without_the_holdout(tmp_path):
    frame = cohort()
    result = fit(tmp_path, frame, "ill")
    values = TableTask.complete_settings({"dataset": str(tmp_path / "sites"), "target": "ill"})
    experiment = Experiment.from_values(values)
    seen, held = split_holdout(partition_table(experiment).source, frame.index.values, experiment)
    chance = smf.logit(f"ill ~ {TERMS}", frame.loc[seen]).fit(disp=0).predict(frame.loc[held])
    loss = -np.log(np.where(frame.ill[held], chance, 1 - chance)).mean()
    assert result.history[-1]["holdout_loss"] == pytest.approx(loss, rel=1e-4)


def test_linear_regression_with_missing_values_and_a_duplicate_column(tmp_path):
    frame = cohort()
    frame["months"] = 12 * frame.age
    frame.loc[::7, ["income", "dose"]] = np.nan
    frame.loc[::11, "ward"] = None
    result = fit(tmp_path, frame, "cost", ["age", "months", "income", "dose", "ward"])
    filled = frame.fillna(frame.mean(numeric_only=True)).fillna({"ward": "east"})
    filled["dose_missing"] = 1.0 * frame.dose.isna()
    filled["ward_missing"] = 1.0 * frame.ward.isna()
    filled["income"] = frame.income.fillna(frame.income.mean())
    table = coefficients(result)
    said = messages(result)
    assert "Dropped the term months, which duplicates age." in said
    assert "Dropped the term income missing, which duplicates dose missing." in said
    expected = smf.ols(f"cost ~ {TERMS} + dose_missing + ward_missing", filled).fit(method="qr")
    assert_same(table, expected, rtol=1e-5)
    assert table.ratio.isna().all()


def test_poisson_regression_predicts_counts_also_from_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = cohort()
    result = fit(tmp_path, frame, "visits", family="poisson")
    expected = glm(f"visits ~ {TERMS}", frame, sm.families.Poisson())
    assert_same(coefficients(result), expected)
    site = frame[:120]
    predicted = predict(result)
    np.testing.assert_allclose(predicted["prediction"], expected.predict(site), rtol=1e-4)
    command("export", result.folder, "--format", "onnx", "--out", tmp_path / "model.onnx")
    inputs = {name: site[name].to_numpy() for name in ("age", "income", "dose", "ward")}
    [counts] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(counts, expected.predict(site), rtol=1e-4)


def test_multinomial_regression(tmp_path):
    frame = cohort()
    table = coefficients(fit(tmp_path, frame, "stage", ["age", "ward"]))
    codes = frame.assign(stage=frame.stage.str.len())
    expected = smf.mnlogit("stage ~ age + ward", codes).fit(disp=0, tol=1e-12)
    for index, stage in enumerate(["ii", "iii"]):
        for column, values in ("estimate", expected.params), ("std_error", expected.bse):
            values = renamed(values[index])
            np.testing.assert_allclose(table[column][f"{stage}: " + values.index], values, 1e-7)


def test_site_effect_adds_an_intercept_for_each_site(tmp_path):
    frame = cohort()
    table = coefficients(fit(tmp_path, frame, "ill", site_effect=True))
    assert_same(table, glm(f"ill ~ site + {TERMS}", frame, sm.families.Binomial()))


def test_categories_too_rare_to_name_do_not_join_the_reference(tmp_path):
    frame = cohort()
    frame.loc[::16, "ward"] = [f"rare{index % 9}" for index in range(20)]
    result = fit(tmp_path, frame, "cost", ["age", "ward"], categorical="ward")
    pooled = frame.assign(ward=frame.ward.str.replace(r"rare\d", "zz", regex=True))
    expected = smf.ols("cost ~ age + ward", pooled).fit()
    assert_same(coefficients(result).rename({"ward=(other)": "ward=zz"}), expected)
    predicted = predict(result)
    np.testing.assert_allclose(predicted["prediction"], expected.predict(pooled[:120]), rtol=1e-7)


@pytest.mark.parametrize("as_one_file", [False, True])
def test_grouped_rows_get_cluster_robust_errors(tmp_path, as_one_file):
    frame = cohort()
    frame["patient"] = frame.site + (frame.index // 4).astype(str)
    settings = {"group": "patient", "holdout": 0, "validation": 0}
    if as_one_file:
        frame[["patient", "age", "ill"]].to_csv(tmp_path / "all.csv", index=False)
        settings |= {"dataset": tmp_path / "all.csv", "clients": 3, "out": tmp_path / "run"}
        result = fedloom.simulate(target="ill", **QUIET, **settings)
    else:
        result = fit(tmp_path, frame, "ill", ["patient", "age"], **settings)
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(frame.patient)[0]}}
    assert_same(coefficients(result), glm("ill ~ age", frame, sm.families.Binomial(), **clusters))
    assert f"cluster-robust, over {frame.patient.nunique()} groups" in messages(result)


def test_a_given_ridge_is_that_of_scikit_learn_on_standardized_columns(tmp_path):
    frame = cohort()
    table = coefficients(fit(tmp_path, frame, "ill", ["age", "dose"], ridge=20))
    inputs = frame[["age", "dose"]]
    scales = inputs.std(ddof=0)
    model = LogisticRegression(C=1 / 20, tol=1e-10).fit(inputs / scales, frame.ill)
    np.testing.assert_allclose(table.estimate[["age", "dose"]], model.coef_[0] / scales, 1e-4)
    assert table.p_value.isna().all()


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(120, 90, 110), (200, 12)], ids=["hessians", "gradients"])
@pytest.mark.parametrize("how", ["completely", "in one ward"])
def test_separable_classes_get_a_ridge_and_no_p_values(tmp_path, sizes, how):
    frame = cohort(sizes)
    if how == "completely":
        frame["ill"] = (frame.age > 60).astype(int)
    else:
        frame.loc[frame.ward == "west", "ill"] = 1
    result = fit(tmp_path, frame, "ill", categorical="ward")
    table = coefficients(result)
    untested = table[["std_error", "low", "high", "p_value"]].isna()
    if how == "completely":
        assert "separable by age" in messages(result)
        assert "validation rows" in messages(result)
        assert untested.all(axis=None)
    else:
        assert "no interval, because of ward=west." in messages(result)
        assert untested.loc["ward=west"].all()
    assert abs(table.estimate["ward=west"]) < 15


@pytest.mark.slow
def test_too_few_rows_get_a_ridge_and_send_no_hessian(tmp_path, requests):
    frame = cohort((70, 70, 70))
    noise = np.random.RandomState(1).normal(size=(210, 80)).round(3)
    frame = frame.join(pd.DataFrame(noise).add_prefix("x"))
    result = fit(tmp_path, frame, "ill", ["age", *frame.columns[-80:]])
    assert "too few rows for the parameters" in messages(result)
    assert coefficients(result).p_value.isna().all()
    assert {order for _, order in requests} == {1}


@pytest.mark.parametrize(("sizes", "is_masked"), [((200, 15), False), ((100, 100, 12), True)])
def test_a_small_site_sends_a_hessian_only_under_masks(tmp_path, requests, sizes, is_masked):
    frame = cohort(sizes)
    frame["months"] = 12 * frame.age
    frame["total"] = frame.income + 1000 * frame.age
    inputs = ["age", "months", "income", "dose", "ward", "total"]
    result = fit(tmp_path, frame, "ill", inputs, categorical="ward")
    assert "term total, which duplicates age, income" in messages(result).replace(" and", ",")
    table = coefficients(result)
    expected = renamed(glm(f"ill ~ {TERMS}", frame, sm.families.Binomial()).params)
    np.testing.assert_allclose(table.estimate[expected.index], expected, rtol=1e-6)
    assert (("all", 2) in requests) == is_masked
    assert table.std_error.notna().all() == is_masked


def test_no_two_sums_of_a_site_differ_by_fewer_than_five_rows(tmp_path, monkeypatch):
    sizes = {}
    compute = Likelihood.compute_rows

    def record(self, rows):
        sizes.setdefault(rows.shard, {0}).add(len(rows))
        return compute(self, rows)

    monkeypatch.setattr(Likelihood, "compute_rows", record)
    frame = cohort((150, 30, 12))
    frame["ill"] = (frame.age > 60).astype(int)  # Choosing a ridge asks for every part.
    fit(tmp_path, frame, "ill", ["age"])
    assert len(sizes[0]) == 5
    assert sizes[2] == {0, 12}
    for counts in sizes.values():
        assert np.diff(sorted(counts)).min() >= 5


def test_a_small_site_refuses_a_server_that_asks_for_its_hessian(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.common.fits.regression_problem.hides_site_sums", lambda _: True)
    with pytest.raises(fedloom.FedloomError, match="too few rows to send these sums"):
        fit(tmp_path, cohort((200, 12)), "ill", categorical="ward")


def test_leave_site_out_and_compare_alone_share_sites_csv(tmp_path):
    frame = cohort()
    result = fit(tmp_path, frame, "ill", leave_site_out=True, compare_alone=True)
    rows = rows_of(result.folder / "sites.csv")
    assert [row["site"] for row in rows] == ["a", "b", "c"]
    for row in rows:
        own = frame.site == row["site"]
        chance = smf.logit(f"ill ~ {TERMS}", frame[~own]).fit(disp=0).predict(frame[own])
        assert float(row["auc_unseen"]) == pytest.approx(roc_auc_score(frame.ill[own], chance))
        assert float(row["loss_alone"]) != float(row["loss_together"])


def test_a_single_site_does_as_well_alone(tmp_path):
    result = fit(tmp_path, cohort((200,)), "cost", compare_alone=True)
    [row] = rows_of(result.folder / "sites.csv")
    assert float(row["mae_alone"]) == pytest.approx(float(row["mae_together"]), rel=1e-4)


@pytest.mark.parametrize(
    ("given", "solver"),
    [
        ({}, "exact"),
        ({"rounds": 3, "fraction": 1.0, "secure_aggregation": True}, "exact"),
        ({"model": "trees", "lr": 0.3}, "exact"),
        ({"model": "mlp"}, "sgd"),
        ({"dp": "record"}, "sgd"),
        ({"fraction": 0.5}, "sgd"),
        ({"optimizer": "sgd"}, "sgd"),
        ({"strategy": "fedavg"}, "sgd"),
        ({"lr": 0.05}, "sgd"),
        ({"compress": "int8"}, "sgd"),
        ({"defaults_version": 1}, "sgd"),
    ],
)
def test_the_settings_choose_the_solver(given, solver):
    experiment = Experiment.from_values({"target": "ill"} | given)
    assert experiment.fit.solver == solver
    assert Experiment.from_values(experiment.to_dict()) == experiment


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"solver": "exact", "dp": "record", "dp_epsilon": 3}, "--solver sgd"),
        ({"model": "trees", "dp": "local", "dp_epsilon": 3}, "--solver sgd"),
        ({"solver": "exact", "momentum": 0.5}, "momentum has no effect"),
        ({"ridge": 1, "fraction": 0.5}, "every site takes part"),
        ({"solver": "exact", "model": "mlp"}, "and not mlp"),
        ({"solver": "sgd", "leave_site_out": True}, "--solver exact"),
        ({"site_effect": True, "secure_aggregation": True}, "reveals each site's sums"),
        ({"leave_site_out": True, "secure_aggregation": True}, "reveals each site's sums"),
        ({"family": "binomial"}, "needs two classes"),
        ({"family": "poisson"}, "negative value"),
    ],
)
def test_what_an_exact_fit_cannot_do_is_refused(tmp_path, settings, words):
    frame = cohort()
    with pytest.raises(fedloom.InputError, match=words):
        fit(tmp_path, frame.assign(cost=frame.cost - 5e6), "cost", **settings)


@pytest.mark.parametrize(
    ("target", "settings", "family"),
    [
        ("num", {"positive": "1,2,3,4"}, sm.families.Binomial()),
        ("thalach", {}, None),
        ("num", {"family": "poisson"}, sm.families.Poisson()),
    ],
    ids=["logistic", "linear", "poisson"],
)
def test_the_four_hospitals_give_the_pooled_answer(tmp_path, real_data, target, settings, family):
    names = HEART_COLUMNS.split(",")
    files = sorted((real_data / "heart").glob("*.data"))
    frame = pd.concat(pd.read_csv(file, names=names, na_values="?") for file in files)
    frame = frame.dropna(subset=target).reset_index(drop=True)
    frame["chol"] = frame.chol.replace(0, np.nan)
    inputs = sorted({*names[:10]} - {target, "restecg"})
    result = fedloom.simulate(
        dataset=real_data / "heart",
        columns=HEART_COLUMNS,
        target=target,
        ignore=[name for name in names if name not in (*inputs, target)],
        categorical="cp",
        missing="chol=0",
        out=tmp_path,
        **QUIET | settings,
    )
    pooled = frame[inputs].fillna(frame.mean()).astype({"cp": int})
    flags = 1.0 * frame[inputs].isna().add_suffix("_missing")
    pooled = pooled.join(flags.loc[:, flags.any()].T.drop_duplicates().T)
    formula = "y ~ " + " + ".join("C(cp)" if name == "cp" else name for name in pooled)
    pooled["y"] = 1.0 * (frame[target] > 0) if "positive" in settings else frame[target]
    table = coefficients(result)
    if "positive" in settings:
        # A few rows with a rare pattern of missing values all have one outcome.
        separated = table.index[table.p_value.isna()]
        assert set(separated) <= {"exang missing", "oldpeak missing", "trestbps missing"}
        expected = smf.glm(formula, pooled, family=family).fit(tol=1e-13)
        for name, values in ("estimate", expected.params), ("std_error", expected.bse):
            values = renamed(values).drop(separated)
            np.testing.assert_allclose(table[name][values.index], values, rtol=1e-6)
        assert table.estimate[separated].abs().max() < 3
    else:
        assert_same(
            table, glm(formula, pooled, family) if family else smf.ols(formula, pooled).fit()
        )
    if target == "num":
        assert "thalach missing, which duplicates exang missing" in messages(result)
