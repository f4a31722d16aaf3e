"""Helpers that make small synthetic tables of patients, and simulate runs on them."""

import csv

import numpy as np

import fedloom
from fedloom.common.settings import Experiment
from fedloom.common.tables.sites import partition_table
from fedloom.common.tasks.table import TableTask

QUIET = {"report": False, "verbose": False, "device": "cpu"}
EXACT_ONLY = {"family", "ridge", "site_effect", "leave_site_out", "time"}


def patients(rows, seed):
    """Return a table as a dict of columns. Illness depends on age and smoking, and cost on age."""
    rng = np.random.RandomState(seed)
    age, smokes = rng.randint(20, 80, rows), rng.rand(rows) < 0.4
    ill = (age - 50) / 6 + 2 * smokes + rng.logistic(size=rows) > 0.8
    return {
        "age": age.tolist(),
        "weight": [round(w, 1) if w > 62 else "" for w in rng.normal(75, 10, rows)],
        "smokes": np.where(smokes, "Yes", "No").tolist(),
        "cost": (300_000 + 1000 * age + rng.normal(0, 3000, rows)).round(2).tolist(),
        "ill": np.where(ill, "Ill", "Well").tolist(),
    }


def save(path, columns, **dialect):
    """Write a dict of columns as a CSV file, and return its path."""
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def clinics(folder, sizes=(90, 60, 50)):
    """Write one table of patients for each size, as a.csv, b.csv and so on in `folder`."""
    for seed, (name, size) in enumerate(zip("abcd", sizes, strict=False)):
        save(folder / f"{name}.csv", patients(size, seed))
    return folder


def read_sites(parent, *sites, **settings):
    """Save each table as a site in a new folder, and encode them all as a simulation does."""
    folder = parent / str(len([*parent.iterdir()]))
    for number, site in enumerate(sites):
        save(folder / f"{number}.csv", site)
    values = {"dataset": str(folder), "target": "ill", "holdout": 0.2} | settings
    return partition_table(Experiment.from_values(TableTask.complete_settings(values)))


def simulate(dataset, out, **more):
    """Simulate two quiet rounds of SGD that predict `ill`, unless `more` says otherwise."""
    is_exact = more.get("model") == "trees" or more.keys() & EXACT_ONLY
    settings = (
        QUIET | {"target": "ill", "rounds": 2, "solver": "exact" if is_exact else "sgd"} | more
    )
    return fedloom.simulate(dataset=dataset, out=out, **settings)


def rows_of(path):
    """Read a CSV file as a list of dicts."""
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))
