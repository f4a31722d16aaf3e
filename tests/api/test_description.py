"""`describe` gives the figures of pandas, and none from which a small count follows."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import fedloom
from fedloom.common.errors import BadReplyError
from fedloom.common.privacy.cell_suppression import is_small, withheld_cells, withheld_levels
from fedloom.common.settings import Experiment
from fedloom.common.statistics.description import PooledSummaries
from fedloom.common.statistics.survival import EventCounts
from fedloom.server.storage.checkpoint import load_checkpoint
from support import events
from support.survival import save_sites
from support.tables import QUIET, patients

HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def describe(folder, **settings):
    """Return description.csv, indexed by column, level and site."""
    settings = QUIET | {"target": "ill", "describe": True, "holdout": 0.2} | settings
    fedloom.simulate(dataset=folder / "sites", out=folder / "run", **settings)
    table = pd.read_csv(folder / "run/description.csv", dtype={"level": str})
    assert list(table) == ["column", "level", "site", "count", "missing", "mean", "sd"]
    return table.fillna({"level": ""}).set_index(["column", "level", "site"]).sort_index()


def warnings_of(folder):
    return [e["message"] for e in events(folder / "run", "warning") if e["about"] == "description"]


def assert_agrees(table, groups):
    """Check each figure that is shown against its group's rows, and that no count is small."""
    for (column, level, group), row in table.iterrows():
        cells = groups[group][column]
        if level:
            expected = {"count": (cells.astype(str).str.removesuffix(".0") == level).sum()}
        else:
            expected = {"count": cells.count(), "missing": cells.isna().sum()}
        for name, count in expected.items():
            assert pd.isna(row[name]) or (row[name] == count and not 0 < count < 5)
        if not pd.isna(row["mean"]):
            scale = pd.concat(groups.values())[column].std()
            tolerance = scale * (1e-6 if row["count"] >= 0 else 5 / cells.count())
            assert [row["mean"], row["sd"]] == pytest.approx(
                [cells.mean(), cells.std()], abs=tolerance
            )


def test_no_withheld_small_count_follows_from_the_totals():
    rng = np.random.RandomState(0)
    checked = 0
    for _ in range(40):
        shape = rng.randint(2, 5, 2)
        counts = rng.choice([0, 1, 3, 4, 6, 20, 50], shape).astype(float)
        counts[:, 0] += 5 * (counts.sum(1) < 5)  # A site has five rows.
        totals = counts.sum(0)
        withheld = withheld_cells(np.where(is_small(counts), 1, counts.clip(max=5)), totals)
        assert withheld[is_small(counts)].all()
        by_group = np.kron(np.eye(shape[0]), np.ones(shape[1]))
        by_level = np.kron(np.ones(shape[0]), np.eye(shape[1]))[~withheld_levels(totals)]
        known = np.vstack([by_group, by_level, np.eye(counts.size)[~withheld.ravel()]])
        for cell in np.eye(counts.size)[is_small(counts).ravel()]:
            ends = [linprog(s * cell, A_eq=known, b_eq=known @ counts.ravel()).fun for s in (1, -1)]
            assert -ends[1] - ends[0] >= 1
            checked += 1
    assert checked > 100


def test_a_table_without_small_counts_loses_nothing():
    counts = np.array([[5.0, 0, 9], [7, 30, 0]])
    assert not withheld_cells(counts, counts.sum(0)).any()


@pytest.mark.slow
def test_the_four_hospitals_are_described_as_pandas_does(real_data, tmp_path):
    files = sorted((real_data / "heart").glob("processed.*.data"))
    frames = [pd.read_csv(file, names=HEART.split(","), na_values="?") for file in files]
    rows = save_sites(tmp_path / "sites", [frame.to_dict("list") for frame in frames])
    table = describe(tmp_path, target="num", positive="1,2,3,4", categorical="cp,thal", ridge=1)
    rows["num"] = np.where(rows.num > 0, "yes", "no")
    assert_agrees(table, {"all": rows, **dict(list(rows.groupby("site")))})
    assert list(table.loc["chol", "", "c"]) == [123, 0, 0, 0]
    assert list(table.loc["trestbps", "", "all"])[:2] == [861, 59]
    assert table["count"].loc["cp", "4"].to_list() == [144, 496, 123, 98, 131]
    # Hungary lacks one blood pressure and Switzerland two, so the VA's 56 would give their sum.
    assert table.missing.loc["trestbps", ""].isna().to_list() == [False, False, True, True, True]
    assert pd.isna(table["mean"].loc["ca", "", "c"])  # Its five values are two 1s and three 2s.
    assert "At c, chol is always 0" in warnings_of(tmp_path)[0]
    assert len(warnings_of(tmp_path)) < 5

    stored = load_checkpoint(tmp_path / "run").notes["description"]["by_outcome"]
    by_outcome = pd.DataFrame(stored).set_index(["column", "level", "site"]).sort_index()
    assert_agrees(by_outcome, dict(list(rows.groupby("num"))))
    assert by_outcome["count"].loc["cp", "4"].to_list() == [104, 392]


@pytest.mark.parametrize("sizes", [[200], [200, 150], [200, 150, 100]], ids=len)
def test_a_rare_yes_is_not_given_away_by_a_mean(tmp_path, sizes):
    tables = [
        patients(size, seed) | {"rare": [1] * 30 + [0] * (size - 30)}
        for seed, size in enumerate(sizes)
    ]
    tables[0]["rare"] = [1] * 2 + [0] * 198
    tables[0]["age"][:3] = "", "", ""
    rows = save_sites(tmp_path / "sites", tables)
    table = describe(tmp_path, ridge=1)
    assert_agrees(table, {"all": rows, **dict(list(rows.groupby("site")))})
    means = table["mean"].loc["rare", ""]
    assert pd.isna(means["a"]) and means.isna().sum() >= 2
    assert pd.isna(means["all"]) == (len(sizes) < 3)  # Without masks, the total lacks that site.
    assert table["count"].loc["age", ""].isna().all()
    assert table["mean"].loc["age", "", "a"] == round(rows.age[rows.site == "a"].mean(), 1)
    assert table["count"].loc["cost", "", "all"] == sum(sizes)
    assert not warnings_of(tmp_path)


@pytest.mark.parametrize(
    ("column", "change", "warning"),
    [
        ("age", lambda years: 12 * years, "At a, age is about 5"),
        ("cost", lambda cost: 350_000, "At a, cost is always 350000"),
        ("weight", lambda weight: "", "At a, weight is missing in 100% of the rows"),
        ("smokes", lambda word: "Yes", "At a, smokes is No in 0% of the rows"),
    ],
)
def test_only_the_site_that_differs_is_named(tmp_path, column, change, warning):
    tables = [patients(size, seed) for seed, size in enumerate([300, 120, 100, 90])]
    tables[0][column] = list(map(change, tables[0][column]))
    save_sites(tmp_path / "sites", tables)
    describe(tmp_path, ridge=1)
    [text] = warnings_of(tmp_path)
    assert warning in text


def test_secure_aggregation_describes_no_single_site(tmp_path):
    rows = save_sites(tmp_path / "sites", [patients(100, seed) for seed in range(3)])
    table = describe(tmp_path, secure_aggregation=True, solver="sgd", rounds=1)
    assert set(table.index.get_level_values("site")) == {"all"}
    assert table["count"].notna().all()
    assert_agrees(table, {"all": rows})


def test_dp_is_refused(tmp_path):
    save_sites(tmp_path / "sites", [patients(50, seed) for seed in range(2)])
    with pytest.raises(fedloom.InputError, match=r"describe sends counts .* --solver sgd"):
        describe(tmp_path, dp="local", dp_epsilon=1, test_data=tmp_path / "sites/a.csv")


def test_a_site_sends_only_what_its_runs_settings_announce():
    def run(**settings):
        return Experiment.from_values({"target": "died", "time": "days", "clients": 3} | settings)

    PooledSummaries(1, is_hidden=True).check(run(describe=True))
    with pytest.raises(BadReplyError, match="without --describe"):
        PooledSummaries(1, is_hidden=True).check(run())
    for statistic in PooledSummaries(1, is_hidden=True), EventCounts(1, is_hidden=True):
        with pytest.raises(BadReplyError, match="only under masks"):
            statistic.check(run(describe=True, clients=2))
