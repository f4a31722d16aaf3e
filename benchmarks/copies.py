"""Peak memory of the server and of a client, in copies of a 100 MB model.

    python benchmarks/copies.py

`fedloom server` and four `fedloom client`s train for three rounds. From each process's peak
resident size, as the kernel has it, goes that of the same run with a tiny model.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TRIALS, CLIENTS, MEGABYTES = 3, 4, 100
TASK = """
import torch

def model():
    layers = [torch.nn.Linear({width}, {width}, bias=False) for _ in range(4)]
    return torch.nn.Sequential(*layers)

def data(path):
    rows = torch.randn(16, {width}, generator=torch.Generator().manual_seed(len(str(path))))
    return torch.utils.data.TensorDataset(rows, rows)

def training_step(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
"""


def peaks(width):
    """Of the server and of its largest client, in MB."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.py").write_text(TASK.format(width=width))

        def start(words):
            command = [sys.executable, "-u", "-m", "fedloom", *words.split(), "--task", "task.py"]
            command += ["--state-dir", "state", "--cache-dir", "cache", "--device", "cpu"]
            return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)

        server = start(
            f"server --clients {CLIENTS} --fraction 1 --rounds 3 --batch-size 8 --test-data task.py"
            " --port 0 --dashboard-port 0 --wait-for-all --no-report --linger 0"
        )
        address = next(
            m[1] for line in server.stdout if (m := re.search(r"client (\S+:\d+)", line))
        )
        for site in range(CLIENTS):
            Path(folder, "x" * (site + 1)).touch()
        clients = [
            start(f"client {address} --local-data {'x' * (site + 1)}") for site in range(CLIENTS)
        ]
        ends = [os.wait4(process.pid, 0) for process in (server, *clients)]
    if any(status for _, status, _ in ends):
        sys.exit("A process has failed.")
    sizes = [usage.ru_maxrss * 1024 / 1e6 for *_, usage in ends]
    return sizes[0], max(sizes[1:])


if __name__ == "__main__":
    width = round((MEGABYTES * 1e6 / 4 / 4) ** 0.5)
    bases, trials = peaks(10), [peaks(width) for _ in range(TRIALS)]
    for who, base, sizes in zip(
        ("Server", "Client"), bases, zip(*trials, strict=True), strict=True
    ):
        low, middle, high = ((f(sizes) - base) / MEGABYTES for f in (min, statistics.median, max))
        print(f"{who}: {base:.0f} MB, and {middle:.1f} copies ({low:.1f} to {high:.1f})")
