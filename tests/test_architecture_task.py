"""The task in docs/architecture.md takes one new file and one line, and then works everywhere."""

import csv
import json
import re

import numpy as np
import pytest

from support import ROOT, free_port

PAGE = ROOT / "docs/architecture.md"
ROWS = {"train": 300, "test": 60, "north": 90, "south": 120}


@pytest.fixture
def start(fedloom, tmp_path):
    """Return a function that starts a command of a copy of fedloom with the page's task added."""
    package, start = fedloom.copy_package()
    text = section()
    [(path, code)] = re.findall(r"```python\n# (\S+)\n(.*?)```", text, re.S)
    (package / path).write_text(code, "utf-8")
    [(entry, registry)] = re.findall(r'`("[\w.]+")` to `TASKS` in\s+`(\S+)`', text)
    before = (package / registry).read_text("utf-8")
    images = '    "images.ImageTask",\n'
    (package / registry).write_text(before.replace(images, f"    {entry},\n{images}"), "utf-8")

    # Three classes whose centers are far apart, so that a correct model makes no mistakes.
    rng = np.random.default_rng(0)
    for name, rows in ROWS.items():
        labels = np.arange(rows) % 3
        inputs = 4 * np.eye(3, 5)[labels] + rng.normal(scale=0.3, size=(rows, 5))
        np.savez(tmp_path / f"{name}.npz", x=inputs, y=labels)
    return start


def section():
    return PAGE.read_text("utf-8").partition("### A task\n")[2].partition("\n##")[0]


def last_row(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return list(csv.DictReader(file))[-1]


def test_a_new_task_is_simulated_scored_and_used_and_real_clients_give_the_same_bits(
    start, tmp_path
):
    simulate, evaluate, predict = re.findall(r"^fedloom (.*)", section(), re.M)
    flags = "--clients 2 --fraction 1 --rounds 3 --batch-size 8"
    start(f"{simulate} {flags}").wait()
    simulated = last_row(tmp_path / "runs/arrays")
    assert float(simulated["test_accuracy"]) == 1

    start(f"{simulate.replace('simulate', 'run')}-real {flags}").wait()
    assert last_row(tmp_path / "runs/arrays-real")["model_sha256"] == simulated["model_sha256"]

    (tmp_path / "train.npz").unlink()  # A saved model needs only its folder.
    scores = json.loads(start(f"{evaluate} --json").wait())
    assert (scores["samples"], scores["accuracy"]) == (ROWS["test"], 1)
    predictions = json.loads(start(f"{predict} --json").wait())
    assert [each["prediction"] for each in predictions] == ["0", "1", "2"] * 20


def test_a_new_task_trains_on_private_data_over_grpc(start, tmp_path):
    port = free_port()
    flags = f"--clients 2 --fraction 1 --rounds 3 --batch-size 8 --port {port} --out run"
    server = start(f"server --test-data test.npz {flags}")
    clients = [
        start(f"client 127.0.0.1:{port} --local-data {site}.npz") for site in ("north", "south")
    ]
    for process in server, *clients:
        process.wait()
    row = last_row(tmp_path / "run")
    assert int(row["samples"]) == ROWS["north"] + ROWS["south"]
    assert float(row["test_accuracy"]) == 1
