"""A round's time and the bytes that it writes, after 10 rounds of history and after 10,000.

    python benchmarks/history.py [ROUNDS]

One client trains a model of 50 weights, so that it is the bookkeeping that is measured. Both runs
are trained to their length first. They are then extended in turns, under the same conditions.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import fedloom

TRIALS, TIMED = 5, 30
DATA = torch.utils.data.TensorDataset(torch.randn(40, 4), torch.arange(40) % 10)


def extend(folder, rounds):
    """The clock and the bytes written, each time that the server scores a model."""
    marks = []

    def probe(outputs, targets):
        marks.append((time.perf_counter(), psutil.Process().io_counters().write_chars))
        return 0.0

    settings = {"clients": 1, "workers": 1, "verbose": False, "report": False, "out": folder}
    fedloom.simulate(
        lambda: torch.nn.Linear(4, 10),
        DATA,
        DATA,
        metrics={"probe": probe},
        rounds=rounds,
        **settings,
    )
    return marks


def main():
    long = int(sys.argv[1]) if sys.argv[1:] else 10_000
    times, written = {10: [], long: []}, {}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        extend(Path(folder, "long"), long)
        for trial in range(TRIALS):
            extend(short := Path(folder, f"short-{trial}"), 10)
            runs = (10, short, 10), (long, Path(folder, "long"), long + trial * TIMED)
            for history, path, done in runs:
                first, *_, last = extend(path, done + TIMED)
                times[history].append(1000 * (last[0] - first[0]) / (TIMED - 1))
                written[history] = (last[1] - first[1]) / (TIMED - 1) / 1000
    for history, trials in times.items():
        spread = f"{min(trials):.1f} to {max(trials):.1f}"
        cost = f"{statistics.median(trials):.1f} ms ({spread}), {written[history]:.1f} kB"
        print(f"After {history:,} rounds: {cost}.")
    print(f"Ratio: {statistics.median(times[long]) / statistics.median(times[10]):.2f}")


if __name__ == "__main__":
    main()
