"""Cox regression and the Kaplan-Meier curve agree with lifelines and statsmodels when pooled."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedloom
from fedloom.common.regression.cox import CoxFamily
from fedloom.common.survival.concordance import count_pairs
from fedloom.common.survival.kaplan_meier import choose_grid, cumulative_counts
from support.survival import BRCA_COLUMNS, brca_regions, cohort, save_sites
from support.tables import QUIET, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TERMS = ["age", "stage=II", "stage=III", "weight"]
patients = st.lists(
    st.tuples(st.integers(0, 12), st.integers(0, 1), st.integers(0, 4)), max_size=60
)


def fit(folder, **settings):
    settings = QUIET | {"target": "died", "time": "weeks", "holdout": 0} | settings
    return fedloom.simulate(dataset=folder / "sites", out=folder / "run", **settings)


def coefficients(folder):
    return pd.read_csv(folder / "run/coefficients.csv", index_col="term")


def pooled_fit(rows, columns, time):
    from statsmodels.duration.hazard_regression import PHReg

    model = PHReg(rows[time], rows[columns], rows.died, strata=rows.site, ties="efron")
    return model.fit(tol=1e-12)


def with_terms(rows):
    return pd.get_dummies(rows, columns=["stage"], prefix_sep="=", dtype=float)


def pairs_by_hand(rows):
    concordant = comparable = 0
    for time, event, risk in rows:
        for other_time, other_event, other_risk in rows:
            if event and (other_time > time or (other_time == time and not other_event)):
                comparable += 1
                concordant += (risk > other_risk) + (risk == other_risk) / 2
    return concordant, comparable


@given(patients)
def test_pairs_are_counted_as_by_hand(rows):
    table = np.array(rows, float).reshape(-1, 3)
    assert count_pairs(table[:, 2], table[:, :2]) == pairs_by_hand(rows)


@given(patients)
def test_no_interval_of_the_grid_has_a_small_count(rows):
    table = np.array(rows, float).reshape(-1, 3)
    times = np.arange(15.0)
    *grid, _ = choose_grid(cumulative_counts(table, times))
    interval = np.searchsorted(times[grid[1:]], table[:, 0])
    for number in range(len(grid) if grid[1:] else 0):
        events = table[interval == number, 1]
        assert len(events) >= 5
        assert {events.sum(), len(events) - events.sum()}.isdisjoint({1, 2, 3, 4})


def test_score_residuals_are_the_derivatives_by_each_rows_weight():
    rng = np.random.RandomState(0)
    terms, beta = rng.normal(size=(25, 2)), np.array([0.5, -1.0])
    times, events = rng.randint(1, 6, 25), rng.rand(25) < 0.7

    def gradient(weights):
        """Return the gradient of Efron's weighted likelihood, as R's coxph defines it."""
        risks, total = weights * np.exp(terms @ beta), np.zeros(2)
        for time in set(times[events]):
            tied = events & (times == time)
            total -= weights[tied] @ terms[tied]
            for k in range(tied.sum()):
                shares = risks * ((times >= time) - tied * k / tied.sum())
                total += weights[tied].mean() * shares @ terms / shares.sum()
        return total

    expected = [(gradient(1 + step) - gradient(1 - step)) / 2e-6 for step in 1e-6 * np.eye(25)]
    found = CoxFamily(None).row_gradients(terms, np.column_stack([times, events]), beta[None])
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.slow
def test_the_six_regions_give_the_pooled_cox_model_and_curve(real_data, tmp_path):
    from lifelines import CoxPHFitter, KaplanMeierFitter

    rows = brca_regions(real_data, tmp_path / "sites")
    result = fit(tmp_path, time="days", holdout=0.2)
    found = coefficients(tmp_path).loc[BRCA_COLUMNS]
    expected = pooled_fit(rows, BRCA_COLUMNS, "days")
    cox = CoxPHFitter().fit(rows, "days", "died", strata="site", fit_options={"precision": 1e-12})
    for estimates, errors in (expected.params, expected.bse), (cox.params_, cox.standard_errors_):
        np.testing.assert_allclose(found.estimate, estimates, rtol=1e-5)
        np.testing.assert_allclose(found.std_error, errors, rtol=1e-5)
    np.testing.assert_allclose(found.ratio, np.exp(expected.params), rtol=1e-5)
    np.testing.assert_allclose(found.p_value, expected.pvalues, rtol=1e-4)
    events = (tmp_path / "run/events.jsonl").read_text()
    assert f"within sites, is {cox.concordance_index_:.4f}." in events

    curve = pd.DataFrame(result.tables["survival.csv"])
    assert list(curve) == ["time", "at_risk", "events", "survival", "low", "high"]
    assert len(curve) >= 8
    assert (curve.time % 100 == 0).all()
    starts = [-np.inf, *curve.time[:-1]]
    assert list(curve.at_risk) == [(rows.days > start).sum() for start in starts]
    assert list(curve.events.cumsum()) == [rows.died[rows.days <= end].sum() for end in curve.time]
    exact = KaplanMeierFitter().fit(rows.days, rows.died, timeline=curve.time)
    np.testing.assert_allclose(curve.survival, exact.survival_function_.iloc[:, 0], atol=0.01)
    np.testing.assert_allclose(curve[["low", "high"]], exact.confidence_interval_, atol=0.015)


def test_ties_categories_and_missing_times_give_the_pooled_fit(tmp_path):
    tables = [
        cohort(rows, seed) | {"size": [seed] * rows} for seed, rows in enumerate([90, 70, 60])
    ]
    tables[0]["weeks"][:3] = "", "NA", ""
    rows = with_terms(save_sites(tmp_path / "sites", tables).dropna())
    fit(tmp_path, describe=True)
    found, expected = coefficients(tmp_path), pooled_fit(rows, TERMS, "weeks")
    assert list(found.index) == TERMS
    np.testing.assert_allclose(found.estimate, expected.params, rtol=1e-6)
    np.testing.assert_allclose(found.std_error, expected.bse, rtol=1e-6)
    assert "Dropped the term size" in (tmp_path / "run/events.jsonl").read_text()
    described = pd.read_csv(tmp_path / "run/description.csv").query("column == 'weeks'")
    assert described["mean"].iloc[0] == pytest.approx(rows.weeks.mean())


@pytest.mark.slow
def test_grouped_rows_get_the_robust_errors_of_lifelines(tmp_path):
    from lifelines import CoxPHFitter

    table = cohort(150, 0)
    table["weeks"] = list(table["weeks"] + np.arange(150) / 200)  # Its formula ignores ties.
    table["family"] = [f"F{number // 3}" for number in range(150)]
    rows = with_terms(save_sites(tmp_path / "sites", [table]))
    fit(tmp_path, group="family")
    rows = rows[[*TERMS, "weeks", "died", "family"]]
    options = {"precision": 1e-12}
    cox = CoxPHFitter().fit(rows, "weeks", "died", cluster_col="family", fit_options=options)
    np.testing.assert_allclose(coefficients(tmp_path).std_error, cox.standard_errors_, rtol=1e-5)


def test_without_masks_each_site_hides_its_own_patients(tmp_path):
    rows = save_sites(tmp_path / "sites", [cohort(300, 0), cohort(200, 1)])
    curve = pd.DataFrame(fit(tmp_path).tables["survival.csv"])
    assert len(curve) >= 4
    counts = rows.groupby([np.searchsorted(curve.time, rows.weeks), "site", "died"]).size()
    assert counts.min() >= 5


def test_without_masks_a_site_with_few_events_is_left_out_of_the_curve(tmp_path):
    few = cohort(60, 1) | {"died": [1] * 3 + [0] * 57}
    save_sites(tmp_path / "sites", [cohort(100, 0), few])
    assert fit(tmp_path).tables["survival.csv"][0]["at_risk"] == 100
    assert "leave out the sites" in (tmp_path / "run/events.jsonl").read_text()


def test_the_event_is_never_guessed_from_words(tmp_path):
    table = cohort(80, 0)
    rows = with_terms(pd.DataFrame(table).assign(site=0))
    table["died"] = ["deceased" if died else "living" for died in table["died"]]
    save(tmp_path / "sites/a.csv", table)
    with pytest.raises(fedloom.InputError, match=r"has deceased, living\. Name .* --positive"):
        fit(tmp_path)
    fit(tmp_path, positive="deceased")
    expected = pooled_fit(rows, TERMS, "weeks").params
    np.testing.assert_allclose(coefficients(tmp_path).estimate, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "week"}, "no column week. Did you mean weeks?"),
        ({"time": "stage"}, "is no number. A time is a duration"),
        ({"time": "died"}, "Both time and target name died"),
        ({"ignore": "weeks"}, "Both time and ignore"),
        ({"target": "weight"}, "weight must say whether the event happened"),
        ({"model": "trees"}, "time needs a Cox regression"),
        ({"solver": "sgd"}, "time needs a Cox regression"),
        ({"family": "poisson"}, "Leave out --family"),
        ({"site_effect": True}, "its own baseline hazard"),
        ({"dp": "local", "dp_epsilon": 1}, "--solver sgd"),
    ],
)
def test_settings_that_do_not_suit_a_survival_model_are_refused(tmp_path, settings, message):
    save_sites(tmp_path / "sites", [cohort(40, 0), cohort(40, 1)])
    with pytest.raises(fedloom.InputError, match=re.escape(message)):
        fit(tmp_path, **settings)
