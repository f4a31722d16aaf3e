"""The default optimizer, against torch.optim.SGD."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from fedloom.common.settings import TrainingSettings
from fedloom.common.tasks.optimizers import SGD


class Awkward(nn.Module):
    """One layer gets its first gradient late, and one may get sparse ones."""

    def __init__(self, sparse):
        super().__init__()
        self.words, self.late = nn.Embedding(5, 3, sparse=sparse), nn.Linear(3, 3)

    def forward(self, step):
        x = self.words(torch.tensor([step, 4]))
        return (self.late(x) if step % 2 else x).square().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("momentum", "decay", "sparse"), [(0, 0, False), (0.9, 0.1, False), (0.9, 0, True)]
)
def test_it_takes_pytorchs_steps(dtype, momentum, decay, sparse):
    theirs = copy.deepcopy(ours := Awkward(sparse).to(dtype))
    settings = TrainingSettings(lr=0.1, momentum=momentum, weight_decay=decay)
    for model, optimizer in (
        (ours, SGD(list(ours.parameters()), settings)),
        (theirs, torch.optim.SGD(theirs.parameters(), 0.1, momentum, weight_decay=decay)),
    ):
        for step in range(4):
            optimizer.zero_grad()
            model(step).backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_training_does_not_import_the_compiler(tmp_path):
    script = (
        "import sys, fedloom; fedloom.simulate(dataset='digits', rounds=1, workers=1, grad_clip=1);"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
