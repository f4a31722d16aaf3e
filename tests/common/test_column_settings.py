"""Tests of --positive, --missing, --numeric and --not-missing, against files edited by hand."""

from functools import partial

import numpy as np
import pytest

from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.tables.schema import Schema
from support.tables import patients, read_sites


@pytest.fixture
def read(tmp_path):
    return partial(read_sites, tmp_path)


def assert_same_rows(found, expected):
    for name in "values", "targets", "record_keys":
        np.testing.assert_array_equal(getattr(found.source, name), getattr(expected.source, name))


RAW = {
    "ill": [0, 1, "2.0", 0, 9, 0] * 10,
    "chol": [200, 0, "0.0", 180, "not done", 250] * 10,
    "fee": ["$5", "$1,200.50", "<3", "-$4", "12 %", "≥ 7"] * 10,
    "smokes": ["Yes", "No", "Unknown"] * 20,
}
EDITED = {
    "ill": ["no", "yes", "yes", "no", "", "no"] * 10,
    "chol": [200, "", "", 180, "", 250] * 10,
    "fee": [5, 1200.5, 3, -4, 12, 7] * 10,
    "smokes": ["Yes", "No", ""] * 20,
}
SETTINGS = {"positive": "1,2", "missing": "chol=0,Not done,smokes=unknown,ill=9", "numeric": "Fee"}


def test_the_settings_give_the_rows_of_edited_files_and_the_schema_stores_them(read, tmp_path):
    raw = [patients(60, seed) | RAW for seed in range(2)]
    found = read(*raw, **SETTINGS)
    assert_same_rows(found, read(*(site | EDITED for site in raw)))
    schema = found.source.schema
    assert (schema.classes, schema.target.positive) == (("no", "yes"), ("1", "2"))
    assert Schema.parse(schema.toml) == schema

    (tmp_path / "schema.toml").write_text(schema.toml)
    assert_same_rows(read(*raw, schema=tmp_path / "schema.toml"), found)
    for name, value in ("positive", "1"), ("missing", "chol=1"), ("numeric", "smokes"):
        with pytest.raises(InputError, match=f"{name} is .* says otherwise"):
            read(*raw, schema=tmp_path / "schema.toml", **{name: value})


@pytest.mark.parametrize("given", ["a=0,-9,b=x", ["a=0", "a=-9", "b=x"], {"a": [0, -9], "b": "x"}])
def test_missing_takes_a_text_a_list_or_a_dict(given):
    assert Experiment.from_values({"missing": given}).table.missing == "a=0,a=-9,b=x"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"positive": "Il"}, "positive is Il, and the values of ill .* are: Ill, Well"),
        ({"positive": "Ill,Well"}, "but not all"),
        ({"missing": "wieght=0"}, "Did you mean weight"),
        ({"numeric": "smokes"}, "row 2, column smokes: '(Yes|No)' is no number"),
    ],
)
def test_a_setting_that_does_not_fit_the_tables_is_refused(read, settings, message):
    with pytest.raises(InputError, match=message):
        read(patients(60, 0), patients(60, 1), **settings)


def test_a_positive_value_that_no_site_has_is_warned_of(read):
    [warning] = read(patients(60, 0), patients(60, 1), positive="Ill,Il").warnings
    assert "positive names Il, which no site has" in warning


def test_a_count_is_predicted_as_a_number_once_the_refusal_s_advice_is_taken(read):
    site = patients(60, 0) | {"ill": [0, 1, 2] * 19 + [0, 1, 7]}
    with pytest.raises(InputError, match=r"predict a number.* --numeric ill"):
        read(site, site)
    assert read(site, site, numeric="ill").source.schema.target.kind == "number"


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"classes": "NA,EU,AS"}, [30, 10, 20]),
        ({"not_missing": "na"}, [20, 10, 30]),
        ({"positive": "NA"}, [30, 30]),
        ({"missing": "ill=NA"}, [20, 10]),
    ],
)
def test_a_class_may_be_named_like_a_missing_value(read, settings, counts):
    site = patients(70, 0) | {"ill": ["NA"] * 30 + ["EU"] * 10 + ["AS"] * 20 + [""] * 10}
    source = read(site, holdout=0.05, **settings).source
    assert source.class_counts(np.arange(len(source))) == counts


def test_a_stored_run_goes_on_without_the_rows_of_a_class_named_na(read, tmp_path):
    site = patients(60, 0) | {"ill": ["NA", "EU", "AS"] * 20}
    (tmp_path / "schema.toml").write_text(read(site, classes="NA,EU,AS").source.schema.toml)
    assert len(read(site, schema=tmp_path / "schema.toml").source) == 60
    assert len(read(site, schema=tmp_path / "schema.toml", defaults_version=1).source) == 40
