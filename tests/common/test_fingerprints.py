"""What a fingerprint of code or data notices, and what it lets pass."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedloom.common.data.user_data import UserDataSource
from fedloom.common.fingerprints.data import digest_of_records
from fedloom.common.fingerprints.parts import digests_by_key, first_change
from fedloom.common.fingerprints.python_objects import digest_of_object
from fedloom.common.fingerprints.source_files import file_parts
from support.own import X, Y

FILES = {
    "net.py": "import torch\nfrom parts_of_net.blocks import block\ndef build():\n    return 1\n",
    "parts_of_net/__init__.py": "",
    "parts_of_net/blocks.py": "def block():\n    from . import sizes\n",
    "parts_of_net/sizes.py": "WIDTH = 3\n",
    "unrelated.py": "x = 1\n",
}


@pytest.mark.parametrize(
    ("name", "text", "is_change"),
    [
        ("net.py", FILES["net.py"].replace("1", "2"), True),
        ("parts_of_net/sizes.py", "WIDTH = 4\n", True),
        ("parts_of_net/__init__.py", "import os\n", True),
        ("parts_of_net/sizes.py", '"""Sizes."""\r\n\r\nWIDTH = (3)  # wide\r\n', False),
        ("unrelated.py", "x = 2\n", False),
    ],
)
def test_an_edit_counts_if_it_changes_code_that_the_file_imports(tmp_path, name, text, is_change):
    (tmp_path / "parts_of_net").mkdir()
    for each, content in FILES.items():
        (tmp_path / each).write_text(content)
    before = digests_by_key(file_parts("model", str(tmp_path / "net.py"), "build"))
    assert len(before) == 4  # It follows neither torch nor the unrelated file.
    (tmp_path / name).write_bytes(text.encode())
    change = first_change(before, file_parts("model", str(tmp_path / "net.py"), "build"))
    assert (change and change.label) == (str(tmp_path / name) if is_change else None)


PROGRAM = """
import argparse, functools, torch
from torch import nn
SLOPE, CONFIG, args = 0.1, {"p": 0.5}, argparse.Namespace(scale=2, rounds=3)
rounds, calls, seen = 3, 0, []
def helper(x):
    return x * args.scale
class Net(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.steps, self.gain = 0, 1.5
        self.attention = nn.MultiheadAttention(4, heads)
        self.drop = nn.Dropout(CONFIG["p"])
    def forward(self, x):
        self.steps += 1
        return nn.functional.leaky_relu(helper(x), SLOPE)
@torch.no_grad()
def evaluate(model, local):
    global calls
    calls += 1
    seen.append(local.rounds)
    return {"score": 7}
model = Net(heads=2)
loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 9.0]))
optimizer = functools.partial(torch.optim.Adam, lr=0.01)
"""


def digests_of(program):
    names = {"__name__": "__main__"}
    exec(program, names)
    others = [names[name] for name in ("loss", "optimizer", "evaluate")]
    return digest_of_object(names["model"], is_model=True), digest_of_object(others)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("leaky_relu", "elu"),
        ("x * args", "x / args"),
        ("0.1,", "0.2,"),
        ("0.5", "0.4"),
        ("scale=2", "scale=3"),
        ("1.5", "1.6"),
        ("heads=2", "heads=4"),
        ("9.0", "8.0"),
        ("Adam", "AdamW"),
        ("lr=0.01", "lr=0.02"),
        ('"score": 7', '"score": 8'),
    ],
)
def test_a_programs_objects_change_with_whatever_they_use(old, new):
    assert digests_of(PROGRAM.replace(old, new)) != digests_of(PROGRAM)


def test_new_weights_more_rounds_and_what_a_run_changes_leave_the_objects_the_same():
    used = "model(torch.ones(1)); evaluate(model, args); import copy; copy.deepcopy(model)"
    longer = PROGRAM.replace("rounds=3", "rounds=9").replace("= 3, 0", "= 9, 0")
    assert digests_of(f"\n\n{longer}{used}") == digests_of(PROGRAM)


def test_a_librarys_loss_is_its_name_and_arguments():
    losses = nn.MSELoss(), nn.L1Loss(), nn.MSELoss(reduction="sum"), nn.functional.mse_loss, None
    assert len(set(map(digest_of_object, losses))) == len(losses)
    assert digest_of_object(sys.exit) == digest_of_object(sys.exit)


class Augmented(Dataset):
    def __init__(self, inputs, noise):
        self.inputs, self.noise = inputs, noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, row):
        return self.inputs[row] + self.noise(), Y[row]


def digest_of_data(data):
    return digest_of_records(UserDataSource(data, "data"))


def test_a_data_set_is_its_pairs_of_input_and_target_in_any_order():
    edited = X.clone()
    edited[77, 0] += 1
    same = digest_of_data(TensorDataset(X, Y))
    assert digest_of_data(TensorDataset(X.flip(0), Y.flip(0))) == same
    for inputs, targets in (edited, Y), (X, Y.flip(0)), (X[1:], Y[1:]):
        assert digest_of_data(TensorDataset(inputs, targets)) != same


@pytest.mark.parametrize("noise", [lambda: torch.rand(1), np.random.default_rng().random])
def test_random_augmentation_is_no_change(noise):
    assert digest_of_data(Augmented(X, noise)) == digest_of_data(Augmented(X, noise))
