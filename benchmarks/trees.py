"""Boosted trees over four unlike sites, beside scikit-learn's on the pooled rows.

    python benchmarks/trees.py [FOLDER]

A generated table of 30,000 and of 300,000 rows shows how time and memory grow. With FOLDER, the
table is the UCI Machine Learning Repository's "Adult" (Becker and Kohavi; CC BY 4.0), in the files
adult.data and adult.test.

Each trial is a process of its own with one thread. Neither time nor memory includes the imports.
"""

import csv
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

TRIALS = 3
ADULT_COLUMNS = (
    "age,work_class,weight,education,education_years,marital_status,occupation,relationship,race,"
    "sex,capital_gain,capital_loss,hours,country,y"
)


def write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_adult(source, folder):
    """Write four sites: people under 28, graduates, and the other women and men."""

    def read(name):
        lines = (source / name).read_text().splitlines()
        return [line.rstrip(".").split(", ") for line in lines if line[:1].isdigit()]

    sites = {}
    for row in read("adult.data"):
        site = "young" if int(row[0]) < 28 else "graduates" if int(row[4]) >= 13 else row[9]
        sites.setdefault(site, []).append(row)
    for site, rows in sites.items():
        write(folder / f"sites/{site}.csv", ADULT_COLUMNS.split(","), rows)
    write(folder / "test.csv", ADULT_COLUMNS.split(","), read("adult.test"))


def write_generated(rows, folder):
    """Write four sites with ten numeric and four categorical columns, divided by the first."""
    rng = np.random.RandomState(0)
    x = rng.normal(size=(rows + 15_000, 10)).round(3)
    codes = rng.randint(12, size=(len(x), 4))
    logits = x[:, 0] + x[:, 1] * x[:, 2] + np.sin(3 * x[:, 3]) + (codes[:, 0] % 3 == 0) - 1
    y = logits + rng.logistic(size=len(x)) > 0
    table = np.column_stack([x.astype(str), np.char.add("k", codes.astype(str)), y.astype(str)])
    header = [*(f"x{n}" for n in range(10)), *(f"c{n}" for n in range(4)), "y"]
    site_of = np.digitize(x[:rows, 0], [-0.7, 0, 0.7])
    for site in range(4):
        write(folder / f"sites/{site}.csv", header, table[:rows][site_of == site].tolist())
    write(folder / "test.csv", header, table[rows:].tolist())


def ours(folder):
    """Simulate with the defaults, from reading the files to the columns' importance."""
    import pyarrow.csv  # noqa: F401
    import scipy.sparse  # noqa: F401

    from fedloom import simulate

    warnings.simplefilter("ignore")  # The sites differ on purpose.
    data = {"dataset": str(folder / "sites"), "test_data": folder / "test.csv", "target": "y"}
    out = tempfile.mkdtemp(dir=folder)

    def work():
        result = simulate("trees", **data, workers=1, out=out, report=False, verbose=False)
        return result.history[-1]["test_auc"], result.history[-1]["round"]

    return measure(work)


def pooled(folder):
    """Fit scikit-learn's model with its defaults. Reading the files is not measured."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    files = [*sorted(folder.glob("sites/*.csv")), folder / "test.csv"]
    tables = [np.loadtxt(file, str, delimiter=",", skiprows=1) for file in files]
    columns = np.concatenate(tables).T
    is_category = [not column[0][-1].isdigit() or column[0][0].isalpha() for column in columns]
    *inputs, y = (
        np.unique(column, return_inverse=True)[1] if category else column.astype(float)
        for column, category in zip(columns, is_category, strict=True)
    )
    x, split = np.column_stack(inputs), -len(tables[-1])

    def work():
        model = HistGradientBoostingClassifier(
            categorical_features=is_category[:-1], random_state=0
        )
        model.fit(x[:split], y[:split])
        return roc_auc_score(y[split:], model.decision_function(x[split:])), model.n_iter_

    return measure(work)


def measure(work):
    began, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    auc, trees = work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return auc, trees, time.process_time() - began, peak / 1024  # Linux counts kilobytes.


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    tables = {f"{rows:,} rows": (write_generated, rows) for rows in (30_000, 300_000)}
    if sys.argv[1:]:
        tables = {"Adult": (write_adult, Path(sys.argv[1]))}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, (writer, argument) in tables.items():
            with tempfile.TemporaryDirectory() as scratch:
                pool.apply(writer, (argument, Path(scratch)))
                for contender in pooled, ours:
                    found = [pool.apply(contender, (Path(scratch),)) for _ in range(TRIALS)]
                    auc, trees, seconds, memory = map(statistics.median, zip(*found, strict=True))
                    line = f"{name}, {contender.__name__}: AUC {auc:.4f}, {trees} trees, "
                    line += f"{seconds:.2f} s of processor time"
                    print(line + (f", {memory:,.0f} MB" if contender is ours else ""), flush=True)
