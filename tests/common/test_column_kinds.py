"""Tests that a column is judged by its values at all sites, and not by its name or one site."""

import datetime

import numpy as np
import pandas as pd
import pytest

from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.tables.feature_encoding import read_column
from fedloom.common.tables.reading import read_table
from fedloom.common.tables.schema import Schema
from fedloom.common.tables.source import LabeledTable
from support.tables import patients, read_sites, save

RNG = np.random.default_rng(0)


@pytest.fixture
def read(tmp_path):
    """Return a function that adds each given column, named `name`, to a site's patients."""

    def read(name, *columns, **settings):
        sites = [patients(len(cells), seed) | {name: cells} for seed, cells in enumerate(columns)]
        table = read_sites(tmp_path, *sites, **settings)
        schema = table.source.schema
        read.warnings = " ".join(table.warnings)
        read.schema, read.values = schema, table.source.values
        read.inputs = {each.name: each for each in schema.columns}
        return read.inputs.get(name)

    return read


def draw(values, size=200):
    return list(np.random.default_rng(size).choice(values, size))


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("drug_name", ["first", "second", "placebo"], "category"),
        ("CityName", [f"town{n}" for n in range(15)], "category"),
        ("admission_type_id", range(1, 15), "category"),
        ("WardID", [1, 2, 3], "category"),
        ("has_phone", ["yes", "no"], "category"),
        ("has_patient_id", ["Y", "N"], "category"),
        ("phone", ["mobile", "landline"], "category"),
        ("notes", ["urgent", "routine"], "category"),
        ("years_at_address", range(30), "number"),
        ("num_comments", range(30), "number"),
        ("index", [0.5, 0.7, 1.3], "number"),
        ("diagnosis", [428, 414.1, 786, "V45", "E880"], "category"),
        ("limit", ["<5", ">=5"], "category"),
        ("mother_name", ["Ada", "Eve"], None),
        ("visitor name", ["Ada Lovelace", "Alan Turing"], None),
        ("home phone", [5551234, 5554321], None),
        ("work_email", ["a@example.org", "b@example.org"], None),
        ("case_id", ["C-1001", "C-1002"], None),
        ("store_id", range(30), None),
    ],
)
def test_values_decide_what_a_suggestive_name_leaves_open(read, name, values, kind):
    column = read(name, draw(values), draw(values, 300))
    assert (column and column.kind) == kind


@pytest.mark.parametrize("name", ["", "Unnamed: 0", "X"])
def test_row_numbers_are_left_out_after_a_shuffle_and_a_split(tmp_path, name):
    numbers = RNG.permutation(900)
    sites = [{name: numbers[n::3]} | patients(300, n) for n in range(3)]
    sites.append({name: [5, 900, 77, 12, 401, 650, 333, 20]} | patients(8, 3))
    schema = read_sites(tmp_path, *sites).source.schema
    assert [each.name for each in schema.columns] == ["age", "cost", "smokes", "weight"]


def test_a_small_site_does_not_decide_a_column(read):
    codes = [f"D{n}" for n in range(40)]
    assert len(read("code", codes * 12, codes * 11, codes).categories) == 40
    assert read("pulse", draw(range(60, 90)), list(RNG.permutation(25) + 60)).kind == "number"
    assert read("ward_id", draw([1, 2, 3]), draw([1, 2, 3], 300), [2] * 30).kind == "category"


def test_tickets_of_which_some_have_letters_are_left_out(read):
    tickets = [f"QX {n}" if n % 4 == 0 else n for n in RNG.choice(400_000, 200, replace=False)]
    assert not read("ticket", tickets, [3001, 2890, 17, 45110, 920, 8, 113, 5])
    assert dict(read.schema.left_out)["ticket"] == "too many different values"


@pytest.mark.parametrize("word", ["<5", "≤ 5", "<LOD", "negative"])
def test_a_measurement_that_is_mostly_below_its_limit_is_not_taken_for_categories(read, word):
    cells = [word] * 150 + draw(range(5, 40), 50)
    with pytest.raises(InputError, match=f"row 2, column marker: '{word}' is no number"):
        read("marker", cells, cells)


def test_codes_that_are_the_same_number_stay_apart_if_one_site_has_both(read):
    codes = ["0071", "071", "310.1", "310.10"]
    column = read("code", codes * 20, codes * 10, categorical="code")
    assert column.categories == tuple(codes) and "0071 and 071" in read.warnings
    assert read.values[:4, read.schema.columns.index(column)].tolist() == [0, 1, 2, 3]

    assert read("code", ["071", "5.0"] * 20, [71, 5] * 20, categorical="code").categories == (
        "5",
        "71",
    )
    assert "071 and 71, which count as one category" in read.warnings
    read("code", ["1.00", "5.0"] * 20, [1, 5] * 20, categorical="code")
    assert "code" not in read.warnings


@pytest.mark.parametrize("settings", [{}, {"categorical": "town"}])
def test_the_rarest_categories_beyond_the_limit_are_pooled(read, settings):
    cells = [f"t{n}" for n in range(260) for _ in range(6 if n < 60 else 9)]
    column = read("town", cells, cells, holdout=0, **settings)
    assert set(column.categories) == {f"t{n}" for n in range(60, 260)}
    assert "200 most frequent" in dict(read.schema.pooled)["town"]


def test_sites_are_not_told_to_respell_a_category_that_is_only_rare_at_some(read):
    counts = (2, 12), (12, 2), (12, 2)
    read("district", *(["Centre"] * 60 + ["Mill"] * a + ["Quarry"] * b for a, b in counts))
    assert "alike" not in read.warnings


@pytest.mark.parametrize("classes", [["NA", "EU", "AS"], ["-", "+", "++"]])
def test_a_missing_value_that_looks_like_the_classes_is_refused(read, classes):
    with pytest.raises(InputError, match=f"{classes[0]} in ill may be a class or a missing value"):
        read("ill", classes * 30)


def test_a_column_that_gives_the_target_away_is_named(tmp_path):
    sites = [patients(200, seed) for seed in range(2)]
    for site in sites:
        is_ill = np.array(site["ill"]) == "Ill"
        site["dose"] = np.where(is_ill, 50, 0) + RNG.uniform(0, 40, 200)
        site["ward"] = np.where(is_ill, "B", RNG.choice(["A", "C"], 200))
        site["died"] = np.where(is_ill, "2024-03-15", "")
        site["strong"] = 2 * is_ill + RNG.normal(size=200)  # Its AUC is 0.92.
        site["euros"] = 0.9 * np.array(site["cost"])
        order = np.argsort(is_ill)  # A file that is sorted by the target must not mislead.
        site.update({name: [cells[row] for row in order] for name, cells in site.items()})
    for target, expected in ("ill", ["died", "dose", "ward"]), ("cost", ["euros"]):
        warnings = read_sites(tmp_path, *sites, target=target).warnings
        assert [line.split()[1] for line in warnings if "almost perfectly" in line] == expected


MOMENTS = [datetime.datetime(2019, 1, 1) + datetime.timedelta(hours=389 * n) for n in range(120)]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%Y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "%B %d, %Y, %H:%M",
    ],
)
def test_a_date_gives_the_year_month_weekday_and_hour_that_pandas_gives(read, tmp_path, form):
    cells = [moment.strftime(form) for moment in MOMENTS]
    read("seen", [*cells, "", "never"], list(map(str, MOMENTS)), missing="seen=never")
    assert Schema.parse(read.schema.toml) == read.schema
    dates = pd.DatetimeIndex(MOMENTS)
    expected = {"year": dates.year, "month": dates.month, "weekday": dates.weekday + 1}
    # The first three dates do not show whether the day or the month comes first.
    for count in 3, 120:
        table = read_table(save(tmp_path / "new.csv", {"seen": cells[:count], "x": [1] * count}))
        for part, numbers in (expected | {"hour": dates.hour}).items():
            found = read_column(table, read.inputs[f"seen ({part})"]).numbers
            assert found.tolist() == numbers.tolist()[:count]


def test_the_way_of_writing_dates_moves_no_row_to_the_holdout(tmp_path):
    forms = "%Y-%m-%d", "%m/%d/%Y", "%d %b %Y"
    sites = [patients(120, 0) | {"seen": [each.strftime(f) for each in MOMENTS]} for f in forms]
    keys = read_sites(tmp_path, *sites).source.record_keys.reshape(3, 120)
    assert (keys == keys[0]).all() and len(set(keys[0])) == 120


def test_dates_that_cannot_be_read_are_not_guessed(read, tmp_path):
    unclear = ["01/02/2023", "03/04/2024"] * 20
    read("seen", unclear, unclear)
    assert [name for name in read.inputs if "seen" in name] == ["seen (year)"]
    assert "gives no month or weekday" in read.warnings
    for odd in "31/02/2024", "1/2/24", "unknown", 20240315:
        read("seen", [*unclear, odd], unclear)
        assert "cannot be read" in dict(read.schema.left_out)["seen"]

    read("seen", ["2024-03-15", "2023-01-01"] * 20)
    for cell, problem in ("01/02/2024", "may have the day or the month"), ("soon", "is no date"):
        table = read_table(save(tmp_path / "new.csv", {"seen": ["2024-03-15", cell], "x": [1, 2]}))
        with pytest.raises(InputError, match=f"row 3, column seen: '{cell}' {problem}"):
            read_column(table, read.inputs["seen (month)"])


def test_under_record_dp_no_row_decides_how_another_s_date_is_read(read, tmp_path):
    read("seen", ["13/02/2024", "01/02/2023"] * 20)
    experiment = Experiment.from_values({"target": "ill", "dp": "record"})

    def encode(*cells):
        path = save(tmp_path / "site.csv", patients(2, 0) | {"seen": cells})
        return LabeledTable.read(path, experiment.table).training_source(read.schema, experiment)

    month = read.schema.columns.index(read.inputs["seen (month)"])
    assert encode("01/02/2024", "25/03/2024").values[:, month].tolist() == [1, 2]
    with pytest.raises(InputError, match="row 2, column seen: only the other rows show"):
        encode("01/02/2024", "03/25/2024")
