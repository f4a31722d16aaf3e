"""A small classification, for the tests of users' own code."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom

X = torch.randn(120, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
DATA = TensorDataset(X, Y)
QUIET = {"workers": 1, "report": False, "verbose": False, "device": "cpu"}


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def sites(x=X, y=Y):
    return [TensorDataset(a, b) for a, b in zip(x.split(40), y.split(40), strict=True)]


def simulate(model=net, train=None, test=DATA, **more):
    settings = QUIET | {"rounds": 2, "fraction": 1, "batch_size": 16} | more
    return fedloom.simulate(model, sites() if train is None else train, test, **settings)


def bits(result):
    return result.history[-1]["model_sha256"]


def step(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])
