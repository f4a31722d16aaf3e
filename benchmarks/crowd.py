"""A round of 100 simulated clients on a table, among 1,000 and among 100,000 of ten rows each.

    python benchmarks/crowd.py

Trials take turns. Each is timed with no scoring, and with the default holdouts and validation sets,
which 1,000 clients score in each round.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import numpy as np

TRIALS, SIZES = 3, (1000, 100_000)
KINDS = {"No holdout": "--holdout 0 --validation 0 --rounds 21", "Holdouts scored": "--rounds 6"}


def write(path, rows):
    rng = np.random.RandomState(0)
    inputs = rng.randn(rows, 8)
    table = np.column_stack([inputs, inputs.sum(1) + rng.randn(rows) > 0])
    np.savetxt(path, table, "%.3g", ",", header="a,b,c,d,e,f,g,h,y", comments="")


def seconds(table, clients, flags):
    """Of each round but the first, from its start to the next one's, so with its checkpoint."""
    with tempfile.TemporaryDirectory() as out:
        flags += f" --target y --clients {clients} --clients-per-round 100 --partition iid"
        command = ["-m", "fedloom", "simulate", "--workers", "2", "--no-report", *flags.split()]
        subprocess.run(
            [sys.executable, *command, "--dataset", table, "--out", out],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        events = map(json.loads, Path(out, "events.jsonl").read_text().splitlines())
        ends = [
            datetime.fromisoformat(e["time"]).timestamp() for e in events if e["event"] == "round"
        ]
    return np.diff(ends)[1:].tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            write(Path(folder, f"{size}.csv"), 10 * size)
        for kind, flags in KINDS.items():
            times = {size: [] for size in SIZES}
            for size in SIZES * TRIALS:
                times[size] += seconds(Path(folder, f"{size}.csv"), size, flags)
            few, many = (statistics.median(times[size]) for size in SIZES)
            print(f"{kind}: {few:.3f} s among 1,000, {many:.3f} s among 100,000: {many / few:.2f}x")
