"""A client's copy of the model: its frozen parameters, and what lies outside its state_dict."""

import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn

from fedloom.client.model import LocalModel
from fedloom.client.model_attributes import ModelAttributes
from support.federation import CPU


class Warmup:
    def __init__(self):
        self.steps = 0


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.lock = nn.LSTM(2, 2), threading.Lock()
        self.warmup, self.seen, self.last = Warmup(), [], None
        self.same_warmup = self.warmup
        self.torch_rng = torch.Generator().manual_seed(1)
        self.numpy_rng = np.random.default_rng(1)
        self.register_buffer("total", torch.zeros(()), persistent=False)

    def forward(self):
        self.warmup.steps += 1
        self.seen.append(len(self.seen))
        self.last = np.arange(self.same_warmup.steps)
        self.total += 2
        self.added = getattr(self, "added", 0) + 3
        draws = torch.rand((), generator=self.torch_rng).item(), self.numpy_rng.random()
        return self.last.tolist(), list(self.seen), self.total.item(), self.added, draws


def test_attributes_follow_their_client_and_reach_no_other():
    alone, shared, restarted = Forgetful(), Forgetful(), Forgetful()
    expected = [alone() for _ in range(3)]
    attributes, after_restart = ModelAttributes(shared, CPU), ModelAttributes(restarted, CPU)
    assert (shared(), shared()) == tuple(expected[:2])
    changes = attributes.changes()

    attributes.restore(b"")
    assert shared() == expected[0]
    attributes.restore(changes), after_restart.restore(changes)
    assert shared() == restarted() == expected[2]
    assert "total" not in shared.state_dict()


def test_training_an_ordinary_model_leaves_nothing_to_keep():
    model = nn.ModuleList([nn.LSTM(2, 2), nn.BatchNorm1d(2), nn.MultiheadAttention(2, 1)])
    attributes, optimizer = ModelAttributes(model, CPU), torch.optim.SGD(model.parameters(), lr=1)
    x = model[1](model[0](torch.randn(3, 2))[0])
    model[2](x, x, x)[0].sum().backward()
    optimizer.step(), model.eval()
    assert attributes.changes() == b""


def test_a_stored_state_cannot_name_code():
    with pytest.raises(pickle.UnpicklingError, match=r"names builtins\.print"):
        ModelAttributes(nn.Linear(1, 1), CPU).restore(pickle.dumps(print))


@pytest.mark.parametrize("write", [lambda p: p[3, 5].add_(1), lambda p: p.data.mul_(0.99)])
def test_a_write_to_a_frozen_parameter_is_noticed(write):
    module = nn.Sequential(nn.Linear(30, 30).requires_grad_(False), nn.Linear(30, 1))
    model = LocalModel(module, CPU)
    first = model.frozen
    model.load_tensors(model.weights())
    assert model.frozen is first
    write(module[0].weight)
    assert model.frozen.sha256 != first.sha256
