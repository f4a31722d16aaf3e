"""A federation of one weight, small enough to work by hand."""

import torch
from torch import nn

from .federation import Federation, Table
from .tasks import ModelTask


class Point(nn.Module):
    """One weight w, from 0. With the loss below, a shard with target t has the gradient w - t."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.w.expand(len(x))


POINT = ModelTask(Point, lambda outputs, targets: (outputs - targets).square().mean() / 2)


def two_points(out, **settings):
    """A shard of one sample at 4, which takes one step, and one of two at -2, which takes two."""
    federation = Federation(out, (1, 2), POINT, batch_size=1, lr=0.5, momentum=0, **settings)
    federation.shards = [
        Table(torch.zeros(n), torch.full((n,), t)) for n, t in ((1, 4.0), (2, -2.0))
    ]
    federation.test = Table(torch.zeros(1), torch.zeros(1))
    return federation
