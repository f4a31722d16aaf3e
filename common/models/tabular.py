"""The models for a table. Their inputs are the features of `tables/features.py`."""

from collections import OrderedDict
from itertools import accumulate

import torch
from torch import nn

from ..tables.schema import Schema

HIDDEN = 64


@torch.no_grad()
def table_model(name: str, schema: Schema) -> nn.Sequential:
    """linear or mlp. It gives a score for each class, or the standardised number."""
    outputs = len(schema.classes) or 1
    if name == "linear":
        layer = nn.Linear(schema.width, outputs)
        layer.weight.zero_()
        layer.bias.zero_()
        return nn.Sequential(OrderedDict(output=layer))
    hidden = nn.Linear(schema.width, HIDDEN)
    # A flag that is never raised in training keeps its first weights, which must then do nothing.
    hidden.weight[:, [end - 1 for end in accumulate(f.width for f in schema.columns)]] = 0
    return nn.Sequential(
        OrderedDict(hidden=hidden, relu=nn.ReLU(), output=nn.Linear(HIDDEN, outputs))
    )
