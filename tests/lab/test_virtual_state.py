"""A virtual client's state is its own, and outlives the command."""

import pytest

from support import events, hashes

SMALL = "--dataset digits --model mlp --batch-size 8"
COUNTING = """
import torch

class Net(torch.nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x.flatten(1)) * min(self.steps / 50, 1)

def build():
    return Net(64, 10)
"""
TEACHER = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.student = torch.nn.Linear(64, 10)
        self.teacher = torch.nn.Linear(64, 10).requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.1)
        return self.student(x.flatten(1)) + self.teacher(x.flatten(1))

def build():
    return Net()
"""


@pytest.mark.parametrize("method", ["--strategy scaffold", "--compress topk"])
def test_a_resume_among_a_hundred_clients_gives_the_bits_of_an_unbroken_run(
    fedloom, tmp_path, method
):
    command = f"simulate {SMALL} --clients 100 --fraction 0.1 --partition iid {method} --rounds"
    whole = fedloom.start(command, 12, "--workers", 1, "--out", "whole")
    for rounds in 6, 12:
        fedloom.start(command, rounds, "--out", "parts").wait()
    whole.wait()
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")
    assert not events(tmp_path / "parts", "lost_state")
    kept = [len(list(folder.iterdir())) for folder in tmp_path.glob("parts/clients/*")]
    assert max(kept) == 2 and len(kept) > 50


def test_run_and_simulate_resume_each_other_with_a_models_attributes(fedloom, tmp_path):
    (tmp_path / "net.py").write_text(COUNTING)
    flags = "--dataset digits --model net.py:build --clients 3 --strategy scaffold --rounds"
    whole = fedloom.start(f"run {flags} 6 --out whole")
    for rounds, command in (2, "simulate --workers 1"), (4, "run"), (6, "simulate --workers 2"):
        fedloom.start(f"{command} {flags} {rounds} --out parts").wait()
    whole.wait()
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")


def test_a_frozen_tensor_that_training_writes_to_reaches_no_other_client(fedloom, tmp_path):
    (tmp_path / "net.py").write_text(TEACHER)
    command = "simulate --dataset digits --model net.py:build --clients 4 --fraction 1 --rounds 2"
    for process in [fedloom.start(f"{command} --workers {n} --out {n}") for n in (1, 3)]:
        assert "refused" not in process.wait()
    assert hashes(tmp_path / "1") == hashes(tmp_path / "3")


def test_state_that_is_gone_is_reported(fedloom, tmp_path):
    command = f"simulate {SMALL} --clients 2 --compress topk --out run --rounds"
    fedloom.start(command, 1).wait()
    next(tmp_path.glob("run/clients/*-1/*")).write_bytes(b"damaged")
    assert "lacks the state that its shard had" in fedloom.start(command, 3).wait()
    assert [(e["round"], e["shard"]) for e in events(tmp_path / "run", "lost_state")] == [(2, 1)]
