"""Tests of how sites agree on a schema, and of how the schema turns rows into features."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.tables.feature_encoding import (
    distribution_warnings,
    encode_columns,
    expand_features,
)
from fedloom.common.tables.reading import read_table
from fedloom.common.tables.schema import Schema
from fedloom.common.tables.schema_agreement import schema_from_summaries
from fedloom.common.tables.site_summary import (
    INTEGERS_PER_COLUMN,
    Moments,
    decode_moments,
    encode_moments,
)
from fedloom.common.tables.source import LabeledTable, TableSource
from fedloom.common.tasks.table_metrics import TableMetrics
from support.tables import patients, save

SCHEMA = """
[target]
name = "y"
kind = "category"
categories = [0, 1.0]

[[columns]]
name = "Age"
kind = "number"
mean = 50
scale = 10

[[columns]]
name = "ward"
kind = "category"
categories = ["North", 2]
"""


@pytest.fixture
def agreed(tmp_path):
    def agreed(*sites, **settings):
        experiment = Experiment.from_values({"target": "ill", "holdout": 0} | settings)
        paths = [save(tmp_path / f"{n}.csv", site) for n, site in enumerate(sites)]
        files = [LabeledTable.read(path, experiment.table) for path in paths]
        agreed.summaries = [(f"site {n}", f.summarize(experiment)) for n, f in enumerate(files)]
        schema, agreed.warnings = schema_from_summaries(agreed.summaries, experiment)
        return schema

    return agreed


def field(schema, name):
    return next(each for each in schema.columns if each.name == name)


@given(st.lists(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=5), min_size=1, max_size=4))
def test_sums_of_any_size_add_up_to_the_pooled_moments(sites):
    sums = [encode_moments(Moments(len(site), np.mean(site), np.var(site))) for site in sites]
    total, whole = torch.tensor(sums).sum(0).tolist(), np.concatenate(sites)
    found, size = decode_moments(total), np.abs(whole).max() + 1e-9
    assert found.rows == len(whole) and found.mean == pytest.approx(whole.mean(), abs=1e-12 * size)
    assert math.sqrt(found.variance) == pytest.approx(whole.std(), abs=1e-7 * size)


def test_the_scales_are_those_of_all_rows_that_are_not_held_out(agreed, tmp_path):
    sites = patients(40, 0), patients(60, 1)
    experiment = Experiment.from_values({"target": "ill", "holdout": 0.25, "solver": "sgd"})
    files = [LabeledTable.read(save(tmp_path / "site.csv", s), experiment.table) for s in sites]
    trained = [file.training_rows(experiment) for file in files]
    kept = [np.array(site["age"])[rows] for site, rows in zip(sites, trained, strict=True)]
    schema, ages = agreed(*sites, holdout=0.25, solver="sgd"), np.concatenate(kept)
    age = field(schema, "age")
    assert (age.mean, age.scale) == pytest.approx((ages.mean(), ages.std()), abs=1e-4)
    held = np.delete(np.arange(40), trained[0])
    for values in sites[0].values():  # Copies of held-out rows are held out too.
        values += [values[row] for row in held] * 5
    assert len(held) > 4
    assert (
        agreed(*sites, holdout=0.25, solver="sgd")
        == schema
        == agreed(*sites[::-1], holdout=0.25, solver="sgd")
    )
    assert Schema.parse(schema.toml) == schema


def test_a_site_reveals_nothing_that_is_based_on_fewer_than_five_rows(agreed):
    few = {"ca": [7, 8, 9, 9] + [""] * 16, "job": ["Astronaut"] * 4 + ["Clerk"] * 5 + [""] * 11}
    many = {"ca": [0, 2] * 10, "job": ["Cook"] * 20}
    schema = agreed(patients(20, 0) | few, patients(20, 1) | many, categorical="job")
    assert (field(schema, "ca").mean, field(schema, "ca").scale) == (1, 1)
    assert field(schema, "job").categories == ("Clerk", "Cook")
    summary = agreed.summaries[0][1]
    assert "Astronaut" not in repr(summary) and "Clerk" in repr(summary)
    assert summary.sums(["ca"]) == [0] * INTEGERS_PER_COLUMN + [1]


def test_identifiers_and_free_text_are_left_out_by_name_and_prices_are_not(agreed):
    rng = np.random.RandomState(0)
    others = {
        "Patient ID": [3] * 50,
        "PassengerId": rng.permutation(5000)[:50],
        "row": rng.permutation(50) + 700,
        "phone": 5_550_000_000 + rng.permutation(10**6)[:50],
        "note": [f"seen on day {n}" for n in range(50)],
        "price": 100_000 + rng.permutation(800_000)[:50],
        "income": np.sort(20_000 + rng.permutation(80_000)[:50]),
        "Last name": ["Smith", "Jones"] * 25,
        "seen": ["01.02.2024", "03.02.2024"] * 25,
        "body mass index": rng.randint(18, 40, 50),
    }
    schema = agreed(patients(50, 0) | others)
    assert dict(schema.left_out).keys() == others.keys() - {
        "price",
        "income",
        "body mass index",
        "seen",
    }
    assert [each.part for each in schema.columns if each.date] == ["month", "weekday"]
    assert "seen on" not in repr(agreed.summaries[0][1])
    forced = agreed(patients(50, 0) | others, categorical="patient id", ignore="Price")
    assert field(forced, "Patient ID").categories == ("3",) and "price" in dict(forced.left_out)


@pytest.mark.parametrize(
    ("values", "settings", "classes"),
    [
        (["none", "Mild", "mild "] * 10, {}, ("Mild", "none")),
        ([10, "2.0", 2] * 10, {}, ("2", "10")),
        ([0.5, 1, 2] * 10, {}, ()),
        ([*range(30)], {}, ()),
        ([*range(12)] * 5, {}, ()),
        ([*range(12)] * 5, {"categorical": "ill"}, tuple(map(str, range(12)))),
        (["a"] * 29 + ["b"], {"classes": "b,a"}, ("b", "a")),
    ],
)
def test_the_target_decides_between_classes_and_a_number(agreed, values, settings, classes):
    assert agreed(patients(len(values), 0) | {"ill": values}, **settings).classes == classes


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"age": [40] * 29 + ["<18"]}, {}, r"1.csv, row 31, column age: '<18' is no number"),
        ({"cost": [f"${n}" for n in range(30)]}, {}, r"row 2, column cost: '\$0' is no number"),
        ({"smokes": [0, 1] * 15}, {}, "smokes has numbers at site 1 and words at site 0"),
        ({}, {"ignore": "wieght"}, "no site has that column. Did you mean weight"),
        ({}, {"target": "il"}, "has no column il. Did you mean ill"),
        ({}, {"ignore": "ill"}, "cannot also be ignored"),
        ({}, {"ignore": "age,weight,smokes,cost"}, "No column is left"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(agreed, change, settings, message):
    with pytest.raises(InputError, match=message):
        agreed(patients(30, 0), patients(30, 1) | change, **settings)


def test_too_many_classes_are_refused(agreed):
    with pytest.raises(InputError, match="over 200 different values"):
        agreed(patients(300, 0) | {"ill": [f"c{n}" for n in range(300)]})


def test_an_outline_that_would_not_fit_in_a_message_is_refused(agreed):
    long_words = [f"{'w' * 190}{n}" for n in range(200)] * 5
    columns = {f"c{n}": long_words for n in range(25)}
    with pytest.raises(InputError, match="has too many categories"):
        agreed(patients(1000, 0) | columns)


def test_a_missing_column_and_other_spellings_are_warned_of(agreed):
    other = patients(30, 1) | {"smokes": ["y", "n"] * 15}
    del other["weight"]
    schema = agreed(patients(30, 0), patients(30, 2), other)
    assert schema.left_out == (("weight", "not at every site"),)
    assert "smokes has some values at site 2, and other" in agreed.warnings[0]
    assert "no such column at site 2. If it has another name" in agreed.warnings[1]
    agreed(patients(30, 0), patients(30, 2), other, categorical="smokes")
    assert "n, y at site 2" in agreed.warnings[0]


def test_a_site_that_codes_its_classes_otherwise_is_warned_of(agreed):
    agreed(*(patients(30, n) | {"ill": [n // 2, n // 2 + 1] * 15} for n in range(3)))
    assert [warning[:23] for warning in agreed.warnings] == ["ill has 1, 2 at site 2,"]


def test_a_code_for_a_missing_value_is_noticed():
    ages = np.r_[np.random.RandomState(0).normal(55, 8, 50), -999]
    values = np.stack([(ages - 50) / 10, np.zeros(51)], 1).astype(np.float32)
    assert distribution_warnings(values, Schema.parse(SCHEMA), np.arange(51))[0].startswith(
        "Age has -999, far outside its other values."
    )


RNG = np.random.RandomState(0)


@pytest.mark.parametrize(
    ("others", "value", "rows", "is_code"),
    [
        (RNG.normal(240, 50, 150), 0, 49, True),
        (RNG.normal(240, 50, 150), -1, 5, True),
        (RNG.normal(50, 10, 150), 99, 10, True),
        (RNG.normal(240, 50, 150), 20, 49, False),
        (RNG.normal(1900, 300, 30), 0, 500, False),
        (RNG.lognormal(7, 1, 150), 0, 49, False),
        (RNG.poisson(3, 150) + 1, 0, 49, False),
        (np.ones(150), 0, 49, False),
        (np.linspace(96, 180, 150), 0, 1, True),
        (np.linspace(30, 110, 150), 0, 1, False),
        (np.linspace(20, 60, 150), 99, 1, False),
    ],
    ids=[
        "zero",
        "-1",
        "99",
        "no code",
        "mostly 0",
        "amount",
        "count",
        "flag",
        "one 0",
        "near 0",
        "near 99",
    ],
)
def test_rows_with_a_code_far_from_a_measurement_are_noticed(others, value, rows, is_code):
    numbers = np.r_[others, [value] * rows]
    column = {
        "name": "Resting BP",
        "kind": "number",
        "mean": numbers.mean(),
        "scale": numbers.std(),
    }
    schema = Schema(target=Schema.parse(SCHEMA).target, columns=[column])
    values = ((numbers - numbers.mean()) / numbers.std()).astype(np.float32)[:, None]
    warnings = distribution_warnings(values, schema, np.arange(len(numbers)))
    expected = [f'"Resting BP={value}".'] if is_code else []
    assert [warning.partition("--missing ")[2] for warning in warnings] == expected


def test_numbers_are_standardised_categories_one_hot_and_missing_cells_flagged(tmp_path):
    schema, rows = (
        Schema.parse(SCHEMA),
        {"WARD": ["north", "2.0", "?", "x"], "age": [60, "", 45, 50]},
    )
    values = encode_columns(read_table(save(tmp_path / "new.csv", rows)), schema)
    assert expand_features(values, schema).tolist() == [
        [1, 0, 1, 0, 0],
        [0, 1, 0, 1, 0],
        [-0.5, 0, 0, 0, 1],
        [0, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize(("factor", "warnings"), [(1, 0), (12, 1), (0.1, 1), (0, 1)])
def test_a_column_in_other_units_is_noticed(factor, warnings):
    ages = factor * np.random.RandomState(0).normal(55, 8, 50)
    values = np.stack([(ages - 50) / 10, np.zeros(50)], 1).astype(np.float32)
    assert len(distribution_warnings(values, Schema.parse(SCHEMA), np.arange(50))) == warnings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("scale = 10", "scale = 0", "columns no. 1 scale"),
        ("scale = 10", "", "Age is a number: give just mean and scale"),
        ('"ward"', '"age"', "names a column twice"),
        ("[0, 1.0]", "[1, 1.0]", "has a category twice"),
        ("[0, 1.0]", "[0]", "two classes"),
    ],
)
def test_a_faulty_schema_is_refused(old, new, message):
    with pytest.raises(InputError, match=message):
        Schema.parse(SCHEMA.replace(old, new))


@pytest.mark.parametrize("is_number", [False, True])
def test_tallies_give_the_scores_of_the_pooled_rows_though_each_site_has_one_class(is_number):
    rng, text = np.random.RandomState(0), SCHEMA
    if is_number:
        text = text.replace('"category"\ncategories = [0, 1.0]', '"number"\nmean = 9\nscale = 100')
    schema, true = Schema.parse(text), np.repeat(np.float32([0, 1]), [300, 100])
    given = (true + rng.randn(400) - 0.5).astype(np.float32)
    source = TableSource(schema, np.stack([given, np.zeros_like(given)], 1), true)

    def model(x):
        return x[:, :1] if is_number else torch.stack([0 * x[:, 0], x[:, 0]], 1)

    def tally(shard):
        [((inputs, targets), _)] = shard.batches(400, "cpu")
        return scores.tally(model(inputs), targets)

    scores, experiment = TableMetrics(schema), Experiment.from_values({})
    shards = [source.shard(rows, experiment) for rows in np.split(np.arange(400), [300])]
    found = scores.pooled(np.sum([tally(s) for s in shards], 0))
    if is_number:
        rmse = 100 * metrics.root_mean_squared_error(true, given)
        assert found == pytest.approx({"rmse": rmse, "r2": metrics.r2_score(true, given)}, 1e-5)
    else:
        assert found["auc"] == pytest.approx(metrics.roc_auc_score(true, given), abs=0.003)
        balanced = metrics.balanced_accuracy_score(true, given > 0)
        assert found["balanced_accuracy"] == pytest.approx(balanced)
    assert tally(shards[0].subset(np.arange(4))) == []
