"""The base of the aggregators that need a round's updates all at once."""

import hashlib
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..state import Row
from .aggregator import Aggregator, Plan, Update
from .mean import ExactMean

COLUMNS = 1 << 14  # of all the updates, that are worked on at a time
FAR = 3  # An update that lies this many times as far from the others as is usual is marked.


class Held(Aggregator):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._by_content: list[tuple[bytes, int, Update]] = []

    def add(self, update: Update) -> None:
        delta = update.delta.float()
        digest = hashlib.sha256(delta.numpy().data).digest()
        self._by_content.append((digest, update.shard, replace(update, values=delta)))

    @cached_property
    def updates(self) -> list[Update]:
        """In an order that owes nothing to who arrived first, or who joined first."""
        return [update for *_, update in sorted(self._by_content, key=lambda each: each[:2])]

    @cached_property
    def rows(self) -> Tensor:
        """Each update's change to the parameters."""
        return torch.stack([u.delta[: self.plan.layout.parameter_count] for u in self.updates])

    @cached_property
    def squares(self) -> Tensor:
        return squared_distances(self.rows)

    def figures(self) -> Row:
        """How far each update lay from the others, where the usual one has 1."""
        if (n := len(self.updates)) < 3:
            return {}
        own = self.squares.sort().values[:, n // 2].sqrt()  # the median, without itself
        relative = (own / own.median().clamp(min=1e-30)).clamp(max=1e9).tolist()
        pairs = zip(self.updates, relative, strict=True)
        return {"facts": {"distances": sorted([u.shard, round(far, 3)] for u, far in pairs)}}


class Watched(Held):
    """The exact mean in a study of an attack, whose report shows the distances too."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._mean = ExactMean(plan)

    def add(self, update: Update) -> None:
        super().add(update)
        self._mean.add(update)

    def result(self) -> Tensor:
        return self._mean.result()


def squared_distances(rows: Tensor) -> Tensor:
    """|a - b|^2 = a.a + b.b - 2 a.b, for each pair of rows."""
    products = torch.zeros(len(rows), len(rows), dtype=torch.float64)
    for block in map(Tensor.double, torch.split(rows, COLUMNS, 1)):
        products.addmm_(block, block.T)
    own = products.diagonal()
    return (own[:, None] + own - 2 * products).clamp_(min=0)
