"""Five real clients, one of them ten times slower: waiting for all, against buffered rounds.

    python examples/slow_client.py [SEED ...]

This file is also the clients' task. A pause after each batch stands for a slow device, so that five
clients need no five cores. Each learns MNIST from an IID shard, until the test accuracy is 95%.
"""

import csv
import os
import subprocess
import sys
import time
from pathlib import Path

from torch.nn import functional

PORT = "50071"
SERVER = "--dataset mnist --model mlp --clients 5 --fraction 1 --partition iid --batch-size 128"
SERVER += f" --lr 0.02 --target-accuracy 0.95 --rounds 100 --wait-for-all --port {PORT}"


def training_step(model, batch):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return functional.cross_entropy(model(batch[0]), batch[1])


def seconds_to_finish(out, *flags):
    def start(*words, pause=0.0):
        command = [sys.executable, "-m", "fedloom", *words, "--task", __file__]
        environment = os.environ | {"PAUSE": str(pause)}
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)

    server = start("server", *SERVER.split(), "--no-dashboard", "--out", out, *flags)
    clients = [start("client", f"127.0.0.1:{PORT}", pause=p) for p in (*[0.02] * 4, 0.28)]
    failed = server.wait()
    for client in clients:
        client.kill()
        client.wait()
    if failed:
        sys.exit(failed)
    with Path(out, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))[1:]
    return sum(float(row["seconds"]) for row in rows), len(rows), rows[-1]["test_accuracy"]


if __name__ == "__main__":
    for seed in sys.argv[1:] or ["42", "1", "2"]:
        for name, flags in ("waiting", []), ("buffered", ["--buffer", "3"]):
            out = f"runs/slow-client/{name}-{seed}"
            seconds, rounds, accuracy = seconds_to_finish(out, "--seed", seed, *flags)
            print(f"seed {seed}, {name}: {float(accuracy):.1%} in {rounds} rounds, {seconds:.1f} s")
