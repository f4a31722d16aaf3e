"""Test that a run folder opens without the user's code, which only building the Task needs."""

import pytest
import torch
from safetensors.torch import load_file

from fedloom.common.errors import InputError
from fedloom.common.settings import MachineSettings
from fedloom.lab.inference.load import find_runs, load
from support import commands

TASK = """
import torch
def model():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
def data(path):
    return torch.utils.data.TensorDataset(torch.randn(80, 3), torch.arange(80) % 2)
"""


def simulate(folder, *flags):
    (folder / "task.py").write_text(TASK)
    command = [
        "simulate",
        "--clients",
        "2",
        "--fraction",
        "1",
        "--rounds",
        "1",
        "--workers",
        "1",
        "--no-report",
    ]
    files = ["--task", str(folder / "task.py"), "--out", str(folder / "runs/one")]
    commands.command(*command, *files, *flags)
    return folder / "runs/one"


def test_only_building_the_task_needs_the_users_file(tmp_path):
    run = simulate(tmp_path)
    moved = (tmp_path / "task.py").rename(tmp_path / "moved.py")
    assert find_runs([run, run.parent]) == [run]
    saved = load(run.parent).select()
    assert (saved.folder, saved.round, saved.schema, saved.tuning) == (run, 1, None, None)
    assert saved.experiment.data.clients == 2
    with pytest.raises(InputError, match=r"task\.py"):
        saved.build(MachineSettings())

    _, model = load(run, {"task": moved}).build(MachineSettings())
    assert not model.training
    expected = load_file(run / "model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_a_run_with_personal_layers_loads_and_its_model_needs_a_client(tmp_path):
    saved = load(simulate(tmp_path, "--personal", "1.*"))
    with pytest.raises(InputError, match="as in --client 0"):
        saved.select()
    first, second = (saved.select(client=client).weights for client in (0, 1))
    assert torch.equal(first["0.weight"], second["0.weight"])
    assert not torch.equal(first["1.weight"], second["1.weight"])
