"""A client that raises, a worker that is killed, and a user who has had enough."""

import os
import signal
import socket
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom as api
from fedloom.common.errors import FedloomError
from fedloom.lab.simulation.process_pool import ProcessPool
from support import events, hashes, metrics

NET = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        if self.training and {}:
            raise RuntimeError("patient 17 \\x1b[2J")
        return super().forward(x.flatten(1))

def build():
    return Net(64, 10)
"""
FLAGS = "--dataset digits --model net.py:build --clients 3 --fraction 1 --rounds 2 --batch-size 999"


def test_one_clients_exception_costs_its_update_under_run_and_simulate_alike(fedloom, tmp_path):
    (tmp_path / "net.py").write_text(NET.format("len(x) == 537"))
    real, virtual = (fedloom.start(f"{c} {FLAGS} --out {c}") for c in ("run", "simulate"))
    real.wait()
    assert virtual.wait(traceback=True).count('net.py", line 7, in forward') == 1
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulate")
    assert [row["dropped"] for row in metrics(tmp_path / "simulate")] == ["0", "1", "1"]
    assert {event["fault"] for event in events(tmp_path / "simulate", "refusal")} == {"raised"}


@pytest.mark.parametrize("privacy", ["", "--dp central --dp-noise-multiplier 1"])
def test_when_no_client_can_train_the_users_traceback_is_shown(fedloom, tmp_path, privacy):
    (tmp_path / "net.py").write_text(NET.format("True"))
    started = {c: fedloom.start(f"{c} {FLAGS} {privacy} --out {c}") for c in ("run", "simulate")}
    for out, process in started.items():
        output = process.wait(1, traceback=True)
        assert 'net.py", line 7, in forward' in output and "\x1b" not in output
        assert "training raised RuntimeError: patient 17" in output.splitlines()[-1]
        assert len(metrics(tmp_path / out)) == 1


def test_in_python_the_traceback_goes_with_the_error(tmp_path):
    data = TensorDataset(torch.randn(40, 4), torch.arange(40) % 2)

    def loss(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets) + 1 / (not outputs.requires_grad)

    with pytest.raises(FedloomError, match="raised ZeroDivisionError") as error:
        api.simulate(nn.Linear(4, 2), data, data, loss=loss, clients=2, workers=1, out=tmp_path)
    assert "1 / (not outputs.requires_grad)" in error.value.__notes__[0]


@dataclass
class DiesWhileAnswering:
    """A job whose first few workers send half an answer."""

    marks: Path
    deaths: int

    @property
    def setup(self):
        return self

    def load_data(self):
        return None

    def __call__(self, material):
        def half(stream, content):
            os.write(stream.fileno(), content[:100])
            os.kill(os.getpid(), signal.SIGKILL)

        if (number := len(list(self.marks.iterdir()))) < self.deaths:
            (self.marks / str(number)).touch()
            socket.SocketIO.write = half
        return bytes(1000)


@pytest.mark.skipif(sys.platform == "win32", reason="it writes to a socket by its number")
async def test_a_worker_that_is_killed_while_it_answers_is_replaced(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    pool = ProcessPool(1, "spawn")
    try:
        assert await pool.run(DiesWhileAnswering(tmp_path, 1)) == bytes(1000)
    finally:
        pool.close()
    assert len(list(tmp_path.iterdir())) == 1


ENDLESS = """
import signal, time, torch, fedloom

class Slow(torch.nn.Linear):
    def forward(self, x):
        if self.training:
            print("batch", flush=True)
            time.sleep(0.1)
        return super().forward(x)

signal.signal(signal.SIGINT, signal.default_int_handler)
data = torch.utils.data.TensorDataset(torch.randn(20, 4), torch.arange(20) % 2)
try:
    fedloom.simulate(Slow(4, 2), data, data, clients=2, batch_size=1, local_epochs=1000, {})
except KeyboardInterrupt:
    print("returned", flush=True)
    time.sleep(1)
"""


@pytest.mark.parametrize(
    "settings",
    ["workers=1", "centralised=True", pytest.param("workers=2", marks=pytest.mark.slow)],
)
def test_ctrl_c_in_python_ends_a_round_that_would_take_minutes(fedloom, tmp_path, settings):
    (tmp_path / "user.py").write_text(ENDLESS.format(settings))
    process = fedloom.execute(sys.executable, "user.py")
    process.expect("batch")
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(timeout=60).splitlines()[-1] == "returned"
