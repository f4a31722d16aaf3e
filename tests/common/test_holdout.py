"""A record's side follows from its own content or group, for every kind of data."""

import random
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from torch.utils.data import Dataset

import fedloom
from fedloom.common.data.holdout import describe_split, draws, split_holdout
from fedloom.common.data.user_data import UserDataSource
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.tables.sites import partition_table
from fedloom.common.tables.source import LabeledTable
from fedloom.common.tasks.data import LoadOptions
from fedloom.common.tasks.registry import create_task
from support import own, tables
from support.pretrained import pictures
from support.tables import patients, save

QUARTER = Experiment.from_values({"holdout": 0.25})
RECORD = {"dp": "record", "dp_noise_multiplier": 1, "holdout": 0.25}


def held_out(path, columns, name="cost", dialect=None, **settings):
    """Save a table, and return the values that its held-out rows have in one column."""
    experiment = Experiment.from_values({"target": "ill", "holdout": 0.25} | settings)
    table = LabeledTable.read(save(path, columns, **dialect or {}), experiment.table)
    return np.delete(columns[name], table.training_rows(experiment)).tolist()


def select(columns, rows):
    return {name: [values[row] for row in rows] for name, values in columns.items()}


def visits(people=40, each=5):
    person = np.repeat(np.arange(people), each)
    return patients(len(person), 0) | {"patient_id": (person + 100).tolist()}


def test_draws_are_uniform_even_for_consecutive_keys_and_differ_by_seed():
    keys = np.arange(10_000, dtype=np.uint64)
    assert stats.kstest(draws(keys, 1), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(draws(keys, 1), draws(keys, 2))[0, 1]) < 0.04


def test_a_row_keeps_its_side_whatever_else_the_file_holds(tmp_path):
    path, table = tmp_path / "site.csv", patients(400, 0)
    held = set(held_out(path, table))
    assert 75 < len(held) < 125  # 100, within three standard deviations

    rows = np.random.RandomState(0).permutation(400)[:300]
    changed = dict(reversed(select(table, rows).items()))
    changed["smokes"] = [f" {word.upper()}" for word in changed["smokes"]]
    changed["age"] = [f"{age},0" for age in changed["age"]]
    changed["ill"] = changed["ill"][::-1]
    changed |= {"line": range(300), "exported": rows % 7, "empty": [""] * 300}
    found = held_out(path, changed, dialect={"delimiter": ";"}, ignore="exported")
    assert set(found) == held & set(changed["cost"])
    assert set(held_out(path, table, seed=1)) != held


def test_the_split_is_the_same_before_and_after_the_schema(tmp_path):
    path = tables.clinics(tmp_path / "sites", sizes=[90])
    experiment = Experiment.from_values({"target": "ill", "dataset": str(path), "clients": 1})
    after, _ = split_holdout(partition_table(experiment).source, np.arange(90), experiment)
    before = LabeledTable.read(path / "a.csv", experiment.table).training_rows(experiment)
    assert after.tolist() == before.tolist() and len(after) < 90


def test_copies_of_a_row_or_a_text_stay_together(tmp_path):
    table = select(patients(60, 0), [*range(60)] * 3)
    table["note"] = [f"It costs {cost}." for cost in table["cost"]]
    for settings in {}, {"text": "note"}:
        held = held_out(tmp_path / "site.csv", table, **settings)
        assert len(held) == 3 * len(set(held)) > 0


@pytest.mark.parametrize("settings", [{}, {"group": "Patient_ID"}, {"ignore": "patient_id"}])
def test_a_patients_rows_stay_together_here_and_at_another_site(tmp_path, settings):
    held = held_out(tmp_path / "a.csv", visits(), "patient_id", **settings)
    assert len(held) == 5 * len(set(held)) > 0
    assert set(held_out(tmp_path / "b.csv", visits(each=2), "patient_id", **settings)) == set(held)


def test_group_none_lets_each_row_stand_alone(tmp_path):
    held = held_out(tmp_path / "a.csv", visits(), "patient_id", group="none")
    assert len(held) < 2 * len(set(held))


def test_a_group_column_is_announced_and_is_no_input(tmp_path):
    def partitioned(**settings):
        table = visits() | {"family": [n // 10 for n in range(200)]}
        path = save(tmp_path / "site.csv", table)
        values = {"target": "ill", "dataset": str(path), "clients": 2} | settings
        return partition_table(Experiment.from_values(values))

    assert any("40 groups by patient_id" in line for line in partitioned().notes)
    named = partitioned(group="family")
    assert any("20 groups by family" in line for line in named.notes)
    assert {"family", "patient_id"}.isdisjoint(each.name for each in named.source.schema.columns)
    with pytest.raises(InputError, match="no column famly"):
        partitioned(group="famly")


def test_an_image_keeps_its_side_when_others_are_removed(tmp_path, machine):
    task = create_task(Experiment.from_values({"classes": "red,green,blue", "holdout": 0.25}))

    def sides(folder):
        source = task.read(folder, LoadOptions(machine))
        parts = split_holdout(source, np.arange(len(source)), task.experiment)
        return [{image.tobytes() for image in source.images.pixels[rows]} for rows in parts]

    trained, held = sides(pictures(tmp_path / "all"))
    shutil.rmtree(tmp_path / "all/green")
    fewer_trained, fewer_held = sides(tmp_path / "all")
    assert fewer_trained < trained and set() < fewer_held < held


class Augmented(Dataset):
    def __init__(self, rows, noise):
        self.rows, self.noise = rows, noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return own.X[self.rows[index]] + self.noise(), own.Y[self.rows[index]]


def test_an_item_keeps_its_side_under_random_augmentation():
    def held(rows):
        data = Augmented(rows, lambda: torch.rand(6) + np.random.rand() + random.random())
        _, positions = split_holdout(UserDataSource(data, "data"), np.arange(len(rows)), QUARTER)
        return set(rows[positions].tolist())

    assert held(np.arange(119, 19, -1)) == held(np.arange(120)) - set(range(20)) != set()


def test_items_that_cannot_be_read_twice_are_split_by_position_except_under_record_dp():
    source = UserDataSource(Augmented(range(120), np.random.default_rng().random), "data")
    assert len(split_holdout(source, np.arange(120), QUARTER)[1]) == 30
    assert "chosen by position" in describe_split(source, QUARTER)[0]
    with pytest.raises(InputError, match="follows from each item's content"):
        split_holdout(source, np.arange(120), Experiment.from_values(RECORD))


def test_a_site_whose_records_are_all_held_out_trains_on_them_instead(tmp_path):
    assert held_out(tmp_path / "site.csv", patients(3, 0), holdout=0.9999) == []


def test_a_new_run_cannot_split_by_position_under_record_dp(tmp_path):
    with pytest.raises(fedloom.InputError, match="chooses its holdout by position"):
        own.simulate(**RECORD, defaults_version=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
