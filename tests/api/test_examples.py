"""The examples learn, and those that come from a plain script add five lines to it at most.

Such an example keeps the plain script's training in a comment, between "# Without fedloom:" and
"# With fedloom:". `plain` puts that in place of the paragraph that follows, and drops the import.
"""

import difflib
import re
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits

from support import EXAMPLES, free_port, hashes, metrics

BOTH_WAYS = re.compile(r"# Without fedloom:\n((?:#     .*\n)+)# With fedloom:\n((?:.+\n)+)")
FROM_PLAIN = {  # what each prints, and the range of a model that has learnt
    "vae": ("Variance explained", 0.35, 1),  # The mean image explains 0.
    "gan": ("Distance", 0, 2.2),  # Untrained, it is 3.3.
    "segmentation": ("Dice", 0.8, 1),  # Marking every pixel gives less than 0.3.
    "lstm_text": ("Accuracy", 0.9, 1),  # A guess gives 0.5.
    "lightning_module": ("Accuracy", 0.85, 1),
}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """On a busy machine, PyTorch's threads spend their time waiting for each other."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def source(name):
    return (EXAMPLES / f"{name}.py").read_text(encoding="utf-8")


def plain(name):
    text = BOTH_WAYS.sub(lambda found: re.sub(r"(?m)^#     ", "", found[1]), source(name))
    return text.replace("\nimport fedloom\n", "")


def figure(name, output):
    return float(re.search(rf"^{name}: (-?[\d.]+)", output, re.M)[1])


def run(fedloom, name, *arguments):
    return fedloom.execute(sys.executable, EXAMPLES / f"{name}.py", *arguments)


@pytest.mark.parametrize("name", FROM_PLAIN)
def test_federating_a_plain_script_adds_five_lines_at_most(name):
    before, after = plain(name), BOTH_WAYS.sub(r"\2", source(name))
    assert not re.search(r"import fedloom|fedloom\.|\blocal\b", before)
    changes = difflib.ndiff(before.splitlines(), after.splitlines())
    assert 2 <= sum(line.startswith("+") for line in changes) <= 5  # Blank lines count too.


@pytest.mark.slow
@pytest.mark.parametrize("federated", [False, True], ids=["plain", "federated"])
@pytest.mark.parametrize("name", FROM_PLAIN)
def test_a_script_learns_with_and_without_fedloom(fedloom, tmp_path, name, federated):
    if name == "lightning_module":
        pytest.importorskip("lightning")
    (tmp_path / "script.py").write_text(source(name) if federated else plain(name), "utf-8")
    output = fedloom.execute(sys.executable, "script.py").wait()
    printed, low, high = FROM_PLAIN[name]
    assert low < figure(printed, output) <= high
    assert output.count("Run folder") == federated
    assert "Warning" not in output and "GPU available" not in output
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["runs"] * federated


@pytest.mark.slow
def test_a_schedule_goes_on_from_round_to_round(fedloom):
    output = run(fedloom, "scheduler").wait()
    assert figure("Learning rate", output) == pytest.approx(0.02 * 0.9**10, abs=1e-6)
    assert figure("Accuracy", output) > 0.85


@pytest.mark.slow
def test_a_flower_client_gives_the_same_bits_simulated_and_over_grpc(fedloom, tmp_path):
    simulated = run(fedloom, "flower_client").wait()
    assert figure("Accuracy", simulated) > 0.9
    port, roles = free_port(), ("serve", "south", "north", "east")
    for process in [run(fedloom, "flower_client", role, port) for role in roles]:
        assert figure("Accuracy", process.wait()) == figure("Accuracy", simulated)
    first, second = map(hashes, (tmp_path / "runs").iterdir())
    assert first == second and len(set(first)) == 11


@pytest.mark.slow
def test_on_round_logs_every_round_to_tensorboard_and_stops_the_run(fedloom, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run(fedloom, "logging_rounds").wait()
    [table] = tmp_path.glob("runs/*/metrics.csv")
    rows, logged = metrics(table.parent), reader.EventAccumulator(str(tmp_path / "runs/logged"))
    logged.Reload()
    accuracies = [float(row["test_accuracy"]) for row in rows]
    assert max(accuracies[:-1]) < 0.9 <= accuracies[-1] and len(rows) < 100
    assert [e.value for e in logged.Scalars("test_accuracy")] == pytest.approx(accuracies, abs=1e-4)
    assert [e.step for e in logged.Scalars("train_loss")] == list(range(1, len(rows)))


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "rows"), [("", 1797), ("--dataset rows.csv", 600)])
def test_the_task_reads_the_path_it_is_given_or_else_digits(fedloom, tmp_path, flags, rows):
    table = np.column_stack(load_digits(return_X_y=True))
    np.savetxt(tmp_path / "rows.csv", table[:600], delimiter=",", fmt="%d")
    command = "simulate --clients 3 --fraction 1 --batch-size 8 --rounds 10 --workers 1 --out run"
    fedloom.start(f"{command} {flags} --task", EXAMPLES / "task.py").wait()
    last = metrics(tmp_path / "run")[-1]
    assert int(last["samples"]) == round(0.8 * rows)
    assert float(last["test_accuracy"]) > 0.85 and float(last["train_confidence"]) > 0.3
