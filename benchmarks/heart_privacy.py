"""What record dp costs four hospitals, at each epsilon.

    python benchmarks/heart_privacy.py FOLDER

The data, the seeds and the held-out rows are those of heart.py. Under dp a site tells no scores, so
here the held-out rows are the server's test set. The schema is that of the run without dp.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fedloom
from fedloom.common.data.holdout import split_by_position
from heart import COLUMNS, HOLDOUT, SEEDS

EPSILONS = 8, 3, 1


def trial(source, scratch, seed):
    """Accuracy and AUC without dp, and then at each epsilon."""

    def save(name, rows):
        np.savetxt(scratch / name, rows, "%g", ",", header=COLUMNS, comments="")

    def scores(out, **privacy):
        data = {
            "dataset": scratch / "sites",
            "test_data": scratch / "test.csv",
            "target": "disease",
        }
        rest = {"fraction": 1, "seed": seed, "workers": 1, "verbose": False, "report": False}
        last = fedloom.simulate(**data, **rest, **privacy, out=scratch / out).history[-1]
        return last["test_accuracy"], last["test_auc"]

    (scratch / "sites").mkdir()
    test = []
    for file in sorted(source.glob("processed.*.data")):
        rows = np.genfromtxt(file, delimiter=",")
        rows[:, -1] = rows[:, -1] > 0
        trained, held = split_by_position(np.arange(len(rows)), HOLDOUT, seed)
        save(f"sites/{file.stem}.csv", rows[trained])
        test.append(rows[held])
    save("test.csv", np.concatenate(test))
    record = {"dp": "record", "schema": scratch / "plain/schema.toml"}
    return [
        scores("plain", solver="sgd"),
        *(scores(f"{e}", **record, dp_epsilon=e) for e in EPSILONS),
    ]


if __name__ == "__main__":
    found = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            found.append(trial(Path(sys.argv[1]), Path(scratch), seed))
    names = "no dp", *(f"epsilon {epsilon}" for epsilon in EPSILONS)
    for name, mean, spread in zip(names, np.mean(found, 0), np.std(found, 0, ddof=1), strict=True):
        accuracy, auc = (f"{m:.3f} ± {s:.3f}" for m, s in zip(mean, spread, strict=True))
        print(f"{name}: accuracy {accuracy}, AUC {auc}")
