"""Four hospitals' records of heart disease: together, pooled in one place, and each alone.

    python benchmarks/heart.py FOLDER

FOLDER has the four processed.*.data files of the UCI Machine Learning Repository's "Heart Disease"
(Janosi, Steinbrunn, Pfisterer and Detrano; CC BY 4.0). A third of each site is held out.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedloom
from fedloom.common.settings import Experiment
from fedloom.common.tables.source import LabeledTable

COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,disease"
SEEDS, HOLDOUT = range(1, 6), 1 / 3


def trials(source, scratch):
    """For each seed: accuracy and AUC together, the same pooled, and the accuracy alone."""
    (folder := scratch / "clinics").mkdir()
    sites, found = [], []
    for file in sorted(source.glob("processed.*.data")):
        sites.append(rows := np.genfromtxt(file, delimiter=","))
        rows[:, -1] = rows[:, -1] > 0
        np.savetxt(folder / f"{file.stem}.csv", rows, "%g", ",", header=COLUMNS, comments="")
    for seed in SEEDS:
        result = fedloom.simulate(
            dataset=str(folder),
            target="disease",
            holdout=HOLDOUT,
            compare_alone=True,
            seed=seed,
            out=scratch / f"{seed}",
            verbose=False,
            report=False,
        )
        experiment = Experiment.from_values({"target": "disease", "holdout": HOLDOUT, "seed": seed})
        parts = []
        for rows, path in zip(sites, sorted(folder.glob("*.csv")), strict=True):
            trained = LabeledTable.read(path, experiment.table).training_rows(experiment)
            parts.append((rows[trained], np.delete(rows, trained, axis=0)))
        train, test = (np.concatenate(part) for part in zip(*parts, strict=True))
        steps = SimpleImputer(add_indicator=True), StandardScaler(), LogisticRegression()
        pooled, x, y = (
            make_pipeline(*steps).fit(train[:, :-1], train[:, -1]),
            test[:, :-1],
            test[:, -1],
        )
        alone = sum(row["accuracy_alone"] * row["holdout_samples"] for row in result.sites) / len(y)
        together = (result.history[-1][f"holdout_{name}"] for name in ("accuracy", "auc"))
        found.append(
            (*together, pooled.score(x, y), roc_auc_score(y, pooled.decision_function(x)), alone)
        )
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = trials(Path(sys.argv[1]), Path(scratch))
    names = "accuracy together", "AUC together", "accuracy pooled", "AUC pooled", "accuracy alone"
    for name, values in zip(names, np.transpose(found), strict=True):
        print(f"{name}: {values.mean():.3f} ± {values.std(ddof=1):.3f}")
