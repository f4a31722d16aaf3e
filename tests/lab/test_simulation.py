"""`simulate` and `baseline`, on a process pool and on Ray."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from fedloom.common import seeds
from fedloom.server.storage.checkpoint import load_checkpoint
from support import EXAMPLES, free_port, hashes, metrics, wait_until
from support.plain import SmoothMlp, digits, first_model
from support.processes import is_running
from support.tables import clinics

EVERYTHING = (
    "--dataset digits --clients 5 --rounds 4 --strategy scaffold --partition sorted "
    "--noniid-ratio 0.6 --slices-per-client 3 --fraction 0.6 --fraction-after 2:1 "
    "--client-dropout 0.3 --model lenet --activation gelu --norm-layer batch "
    "--recalibration-samples 50 --augment --no-normalize --no-shuffle --grad-clip 1 "
    "--weight-decay 0.01 --lr-decay 0.5 --lr-decay-every 2 --eval-every 3"
)


def results(folder):
    return [row | {"seconds": None} for row in metrics(folder)]


def test_simulate_gives_runs_bits_and_figures_with_every_option_on(fedloom, tmp_path):
    fedloom.start(f"run {EVERYTHING} --out run").wait()
    fedloom.start(f"simulate {EVERYTHING} --workers 3 --out fork").wait()
    fedloom.start(
        "simulate --config run/config.toml --workers 1 --start-method spawn --out spawn"
    ).wait()
    rows = results(tmp_path / "run")
    assert rows == results(tmp_path / "fork") == results(tmp_path / "spawn")
    assert [(row["lr"], row["fraction"]) for row in rows[2:4]] == [
        ("0.01", "0.6"),
        ("0.005", "1.0"),
    ]
    assert [int(row["participants"]) + int(row["dropped"]) for row in rows] == [0, 3, 3, 5, 5]
    assert any(row["dropped"] != "0" for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["simulate --workers 2", "run"])
def test_spawned_processes_leave_no_warning_behind(command, tmp_path):
    settings = "--dataset digits --clients 2 --rounds 1 --start-method spawn"
    # The pipe stays open until Python's resource tracker, which would warn, has ended too.
    argv = [sys.executable, "-m", "fedloom", *f"{command} {settings}".split()]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Finished" in done.stdout
    assert "leaked" not in done.stderr


def test_a_killed_worker_and_ctrl_c_change_no_bit(fedloom, tmp_path):
    command = "simulate --dataset digits --strategy fedadam --workers 2 --rounds"
    process = fedloom.start(command, 100_000, "--out", "run")
    process.expect("Round 2/")
    psutil.Process(process.pid).children()[0].kill()
    reached = len(metrics(tmp_path / "run"))
    process.expect(f"Round {reached + 2}/")
    children = [child.pid for child in psutil.Process(process.pid).children()]
    os.killpg(process.pid, signal.SIGINT)
    process.wait(130, timeout=5)
    wait_until(lambda: not any(map(is_running, children)), timeout=5)

    rounds = max(load_checkpoint(tmp_path / "run").state.round, reached) + 3
    for out in "run", "calm":
        fedloom.start(command, rounds, "--out", out).wait()
    assert hashes(tmp_path / "run") == hashes(tmp_path / "calm")


@pytest.mark.slow
def test_ten_thousand_clients_of_mnist(fedloom, tmp_path, real_data):
    settings = "--clients 10000 --clients-per-round 100 --min-samples 6 --rounds 2 --eval-every 2"
    fedloom.start(f"simulate --dataset mnist {settings} --out run --data-dir", real_data).wait()
    assert [row["samples"] for row in metrics(tmp_path / "run")] == ["0", "600", "600"]


def test_the_baseline_is_unbroken_sgd_over_as_many_samples_as_the_federation(
    fedloom, tmp_path, machine
):
    # A smooth model: at a kink of ReLU or pooling, the processor's rounding picks the gradient.
    settings = "--dataset digits --model mlp --activation gelu --local-epochs 2 --fraction 0.4"
    settings += " --batch-size 64"
    fedloom.start(f"simulate {settings} --rounds 3 --out federated").wait()
    for rounds in 1, 3:  # It resumes with its momentum.
        fedloom.start(f"baseline {settings} --rounds {rounds} --out baseline").wait()
    samples = [int(row["samples"]) for row in metrics(tmp_path / "federated")]
    assert samples == [int(row["samples"]) for row in metrics(tmp_path / "baseline")]

    model, (inputs, labels) = first_model(SmoothMlp), digits("train", machine)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    epochs = np.concatenate([seeds.generator(42, "epoch", n).permutation(1437) for n in range(4)])
    for stretch in torch.tensor(epochs[: 2 * sum(samples)]).split([2 * n for n in samples[1:]]):
        for batch in stretch.tensor_split(-(-len(stretch) // 64)):  # No tiny batch at the end.
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
            optimizer.step()
    trained = safetensors.torch.load_file(tmp_path / "baseline/model.safetensors")
    torch.testing.assert_close(trained, dict(model.state_dict()), atol=1e-5, rtol=0)


def test_no_cluster_at_the_ray_address_is_one_line(fedloom):
    [line] = fedloom.start(f"simulate --ray-address 127.0.0.1:{free_port()}").wait(1).splitlines()
    assert "No Ray cluster answers" in line


@pytest.fixture
def short_folder():
    """pytest's own paths are too long for a Unix socket."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield folder


@pytest.mark.slow
def test_ray_gives_the_same_bits_though_a_worker_node_is_lost(
    short_folder, lan, fedloom, tmp_path, monkeypatch
):
    # A Ray node asks cloud metadata addresses when it starts, so it gets a network with no way out.
    ray = Path(sys.executable).with_name("ray")
    if not ray.exists():
        pytest.skip("the ray extra is not installed")
    lan.add("head", "10.77.0.1"), lan.add("node", "10.77.0.2")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", os.urandom(16).hex())
    # Or Ray notes this cluster in /tmp/ray, and the user's next ray.init() waits for it.
    monkeypatch.setenv("RAY_TMPDIR", short_folder)
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}
    # Ray is slow to give up on a silent node, unless told otherwise.
    environment |= {
        "RAY_health_check_period_ms": "1000",
        "RAY_health_check_initial_delay_ms": "1000",
    }

    def start(host, number, role):
        options = f"--node-ip-address 10.77.0.{number} --num-cpus 1 --object-store-memory 100000000"
        command = f"start --block {role} {options}".split()
        node = fedloom.execute(*lan.on(host), ray, *command, env=environment)
        node.expect("Ray runtime started")
        return node

    start("head", 1, "--head --port 6379 --include-dashboard false --disable-usage-stats")
    node = start("node", 2, "--address 10.77.0.1:6379")
    command = "simulate --dataset digits --strategy scaffold --rounds 40 --out"
    process = lan.start("head", f"{command} ray --ray-address 10.77.0.1:6379")
    process.expect("Round 3/")
    members = psutil.Process(node.pid).children(recursive=True)
    assert any("libtorch" in area.path for member in members for area in member.memory_maps())
    for member in psutil.Process(node.pid), *members:
        member.kill()
    assert "Finished" not in process.output
    process.wait()
    fedloom.start(f"{command} local").wait()
    assert hashes(tmp_path / "ray") == hashes(tmp_path / "local")

    clinics(tmp_path / "clinics")
    shutil.copy(EXAMPLES / "task.py", tmp_path)
    for n, own in enumerate(
        ["--task task.py", "--dataset clinics --target ill --solver sgd --compare-alone"]
    ):
        given = f"simulate {own} --rounds 1 --out"
        lan.start("head", f"{given} ray-{n} --ray-address 10.77.0.1:6379").wait()
        fedloom.start(f"{given} local-{n}").wait()
        assert hashes(tmp_path / f"ray-{n}") == hashes(tmp_path / f"local-{n}")

    lan.add("laptop", "10.77.0.3")
    lan.start("laptop", f"{command} client --rounds 2 --ray-address ray://10.77.0.1").wait()
    assert hashes(tmp_path / "client") == hashes(tmp_path / "local")[:3]
