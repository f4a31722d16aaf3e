"""The time and memory that a site takes to be ready with a table of 50 columns.

    python benchmarks/large_table.py

Ready means all of a client's work on its file: reading it, its outline and sums, and its features.
Beside it stand fedloom's reader alone, which gives numbers and words, and pyarrow's, on which that
is built. Each trial is a process of its own, and neither time nor memory includes the imports.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

TRIALS = 3


def write(path, rows):
    import pyarrow
    import pyarrow.csv

    rng = np.random.RandomState(0)
    columns = {f"x{n}": rng.normal(50, 10, rows).round(3) for n in range(40)}
    columns |= {f"n{n}": rng.randint(100, size=rows) for n in range(4)}
    columns |= {f"c{n}": rng.choice(["north", "south", "east", "west"], rows) for n in range(5)}
    columns = {n: pyarrow.array(v, mask=rng.rand(rows) < 0.02) for n, v in columns.items()}
    pyarrow.csv.write_csv(pyarrow.table(columns | {"y": rng.randint(2, size=rows)}), path)


def trial(path, work):
    import pyarrow.compute
    import pyarrow.csv

    from fedloom.client.schema_handler import build_schema_handler
    from fedloom.common.messages import Welcome
    from fedloom.common.settings import ClientFiles, Experiment, MachineSettings
    from fedloom.common.tables.reading import read_table
    from fedloom.common.tables.schema_agreement import schema_from_summaries
    from fedloom.common.tasks.data import ClientDataRequest, LoadOptions
    from fedloom.common.tasks.registry import rebuild_task
    from fedloom.common.tasks.spec import TaskSpec
    from fedloom.common.tasks.user_code import UserCode

    experiment, own = Experiment.from_values({"target": "y"}), ClientFiles(local_data=path)
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if work == "ready":
        schema = schema_from_summaries(
            [("", build_schema_handler(Welcome(), experiment, own).summary)], experiment
        )[0]
        task = rebuild_task(experiment, TaskSpec(schema=schema), UserCode())
        task.load_client_data(ClientDataRequest(0, own, LoadOptions(MachineSettings()), ""))
    elif work == "reader":
        table = read_table(path)
        for key in table.names:
            table.column(key)
    else:
        pyarrow.csv.read_csv(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return time.perf_counter() - began, peak / 1024  # Linux counts kilobytes.


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, spawn.Pool(1, maxtasksperchild=1) as pool:
        for rows in 100_000, 1_000_000:
            pool.apply(write, (path := Path(folder, "table.csv"), rows))
            for name in "pyarrow", "reader", "ready":
                found = [pool.apply(trial, (path, name)) for _ in range(TRIALS)]
                seconds, memory = map(statistics.median, zip(*found, strict=True))
                print(f"{rows:>9,} rows, {name}: {seconds:.2f} s, {memory:,.0f} MB")
