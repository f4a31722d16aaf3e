"""1,000 MNIST clients of 60 images, 100 a round, beside plain PyTorch loops, all on one core.

    python benchmarks/small_clients.py --data-dir path/to/mnist

The contenders take turns. Scoring the clients' holdouts is timed in runs of its own, beside scoring
the same images as one set.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from fedloom.common.data.holdout import split_rows
from fedloom.common.host import keep_freed_memory
from fedloom.common.settings import Experiment, MachineSettings
from fedloom.common.settings.config import flag
from fedloom.common.tasks.data import LoadOptions
from fedloom.common.tasks.registry import create_task

OURS = Path(__file__).resolve().with_name("contenders") / "ours.py"
CPU = torch.device("cpu")
SETTINGS = {"dataset": "mnist", "clients": 1000, "clients_per_round": 100, "batch_size": 10}
SETTINGS |= {"partition": "iid", "device": "cpu"}
TINY = {"dataset": "digits", "clients": 40, "clients_per_round": 32}
TIMED_ROUNDS = 6
LR, MOMENTUM = 0.01, 0.9


def sequential_round(model, inputs, labels):
    """FedAvg as a paper's code has it. The first two dimensions are the client and the sample."""
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    mean = {name: torch.zeros_like(tensor) for name, tensor in start.items()}
    for x, y in zip(inputs, labels, strict=True):
        model.load_state_dict(start)
        optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
        for rows in torch.randperm(len(y)).split(SETTINGS["batch_size"]):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        for name, tensor in model.state_dict().items():
            mean[name].add_(tensor, alpha=1 / len(inputs))
    model.load_state_dict(mean)


def batched_round(model, inputs, labels):
    """The same, with all clients as one model under vmap."""

    def loss(weights, x, y):
        return cross_entropy(torch.func.functional_call(model, weights, x), y)

    weights = {n: t.expand(len(inputs), *t.shape).clone() for n, t in model.state_dict().items()}
    momenta = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    for rows in torch.randperm(labels.shape[1]).split(SETTINGS["batch_size"]):
        gradients = torch.vmap(torch.func.grad(loss))(weights, inputs[:, rows], labels[:, rows])
        for name, gradient in gradients.items():
            weights[name].sub_(momenta[name].mul_(MOMENTUM).add_(gradient), alpha=LR)
    model.load_state_dict({name: tensor.mean(0) for name, tensor in weights.items()})


def median_seconds(work):
    """Of a few calls, after one that warms up."""
    marks = []
    for _ in range(1 + TIMED_ROUNDS):
        work()
        marks.append(time.perf_counter())
    return statistics.median(np.diff(marks))


def time_plain(settings, times):
    """Time the two loops, and the scoring of all holdouts as one set."""
    experiment = Experiment.from_values(settings | {"holdout": 0.2})
    task = create_task(experiment)
    data = task.load_server_data(LoadOptions(MachineSettings.from_values(settings)))
    model = task.initial_model(42)
    shards = [data.partition.rows(shard) for shard in range(settings["clients"])]
    size = min(map(len, shards))
    rows = np.concatenate([shard[:size] for shard in shards])
    [everything] = data.train.shard(rows, experiment).batches(len(rows), CPU)
    inputs, labels = (tensor.unflatten(0, (-1, size)) for tensor in everything.content)

    def play(loop):
        cohort = torch.randperm(len(inputs))[: settings["clients_per_round"]]
        loop(model, inputs[cohort], labels[cohort])

    times["sequential loop"].append(median_seconds(lambda: play(sequential_round)))
    times["batched loop"].append(median_seconds(lambda: play(batched_round)))
    held_out = np.concatenate([split_rows(data.train, shard, experiment)[2] for shard in shards])
    one_set = data.train.shard(held_out, experiment)
    times["one set"].append(median_seconds(lambda: task.score(model, one_set, CPU)))


def simulate(settings, column):
    """Return the mean of a column of ours.py's log, without the first round and the last."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "rounds")
        about = {"trains": True, "log": str(log), "launched": time.time()}
        flags = [str(word) for name, value in settings.items() for word in (flag(name), value)]
        subprocess.run(
            [sys.executable, OURS, "simulate", "--workers", "1", "--no-report", *flags],
            cwd=folder,
            env=os.environ | {"BENCH": json.dumps(about)},
            stdout=subprocess.DEVNULL,
            check=True,
        )
        rows = list(map(json.loads, log.read_text().splitlines()))
    return statistics.fmean(row[column] for row in rows[1:-1])


def report(model, times, title, base, names):
    print(f"\n{model}, {title}. Milliseconds: median (least to most).\n")
    print(f"| | Time | Ratio to {base} |\n| --- | --- | --- |")
    for name in base, *names:
        low, middle, high = (1000 * f(times[name]) for f in (min, statistics.median, max))
        ratio = statistics.median(times[name]) / statistics.median(times[base])
        print(f"| {name} | {middle:.0f} ({low:.0f} to {high:.0f}) | {ratio:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=lambda text: Path(text).resolve())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="*", default=["linear", "mlp"])
    parser.add_argument("--tiny", action="store_true", help="On digits, only to see that it works.")
    options, _ = parser.parse_known_args()  # `make bench` also passes compare.py's arguments.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    keep_freed_memory()  # As fedloom does in its own processes.
    for model in options.models:
        settings = SETTINGS | {"model": model} | (TINY if options.tiny else {})
        settings |= {"data_dir": options.data_dir} if options.data_dir else {}
        # A checkpoint is written every few rounds, so quick rounds need a longer run for a mean.
        rounds = 3 if options.tiny else 30 if model == "linear" else 2 + TIMED_ROUNDS
        times = defaultdict(list)
        for _ in range(options.repeats):
            time_plain(settings, times)
            unscored = settings | {"rounds": rounds, "eval_every": rounds}
            times["fedloom"].append(simulate(unscored, "seconds"))
            scored = settings | {"rounds": min(rounds, 6), "holdout": 0.2}
            times["fedloom's clients"].append(simulate(scored, "scoring"))
        report(model, times, "a round", "sequential loop", ["batched loop", "fedloom"])
        report(model, times, "scoring", "one set", ["fedloom's clients"])


if __name__ == "__main__":
    main()
