"""Base classes for aggregators that need all of a round's updates at once, such as robust ones.

A robust aggregator withstands f hostile updates among n. It gives every update the same weight,
since a hostile client could claim any number of samples. Buffers take their median under every
rule, because distances are measured between parameters and would not reveal a bad buffer.

*Mixing* (Allouah et al., 2023, "Fixing by Mixing") first replaces each update by the mean of its
n - f nearest updates, itself included. Honest updates from different data then lie closer together,
which leaves an attacker less room to hide in.
"""

import hashlib
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...common import seeds
from ...common.device import seeded
from ...common.errors import InputError
from ...common.job import Row
from ...common.strategies.fedavg import ClientUpdate, FedAvg
from ...common.updates.checks import checked_vectors
from .aggregator import Aggregator, DecodedUpdate, RoundInfo
from .mean import ExactMean

BLOCK_COLUMNS = 1 << 14  # How many columns of the stacked updates are processed at a time.


class AllUpdatesAggregator(Aggregator):
    """An aggregator that keeps every update in memory until the round ends."""

    def __init__(self, plan: RoundInfo) -> None:
        super().__init__(plan)
        self._by_content: list[tuple[bytes, int, DecodedUpdate]] = []

    def add(self, update: DecodedUpdate) -> None:
        delta = update.delta.float()
        digest = hashlib.sha256(delta.numpy().data).digest()
        self._by_content.append((digest, update.shard, replace(update, values=delta)))

    @cached_property
    def updates(self) -> list[DecodedUpdate]:
        """The updates, sorted by their hashes so that the order of arrival has no effect."""
        return [update for *_, update in sorted(self._by_content, key=lambda item: item[:2])]

    @cached_property
    def rows(self) -> Tensor:
        """A matrix with one row for each update's change to the parameters."""
        size = self.plan.layout.parameter_count
        return torch.stack([update.delta[:size] for update in self.updates])

    @cached_property
    def squared_distances(self) -> Tensor:
        """The squared distance between each pair of updates."""
        return pairwise_squared_distances(self.rows)

    def metrics(self) -> Row:
        """Measure how unusual each client's update is, for the round's metrics.

        That is its median distance to the other updates, relative to that of a typical update.
        """
        if (n := len(self.updates)) < 3:
            return {}
        # Each sorted row begins with the update's distance to itself, which the median skips.
        medians = self.squared_distances.sort().values[:, n // 2].sqrt()
        relative = (medians / medians.median().clamp(min=1e-30)).clamp(max=1e9).tolist()
        distances = [
            [update.shard, round(distance, 3)]
            for update, distance in zip(self.updates, relative, strict=True)
        ]
        return {"event_fields": {"distances": sorted(distances)}}


class MeanWithDistances(AllUpdatesAggregator):
    """The weighted mean of client updates, which also reports how far each is from the others.

    It is used in experiments with malicious clients, to show whether their updates stand out.
    """

    def __init__(self, plan: RoundInfo) -> None:
        super().__init__(plan)
        self._mean = ExactMean(plan)

    def add(self, update: DecodedUpdate) -> None:
        super().add(update)
        self._mean.add(update)

    def result(self) -> Tensor:
        return self._mean.result()


class StrategyAggregator(MeanWithDistances):
    """An aggregator that combines the parameter updates with the strategy's `aggregate` method.

    Model buffers, and any extra vectors that the strategy has clients upload, are averaged.
    """

    def __init__(self, strategy: FedAvg, plan: RoundInfo) -> None:
        super().__init__(plan)
        self._strategy = strategy

    def result(self) -> Tensor:
        plan = self.plan
        size = plan.layout.parameter_count
        updates = [
            ClientUpdate(
                update.shard,
                update.samples,
                update.loss,
                update.delta[:size].clone(),  # A copy, which the strategy may change.
                plan.layout.extras(update.delta),
            )
            for update in sorted(self.updates, key=lambda update: update.shard)
        ]
        with seeded(seeds.derive(plan.experiment.schedule.seed, "aggregate", plan.round)):
            delta = self._strategy.aggregate(dict(plan.state), updates)
        if type(delta) is tuple and len(delta) == 2:
            state = checked_vectors(delta[1], "aggregate")
            delta = delta[0]
            plan.state.clear()
            plan.state.update(state)
        if not (isinstance(delta, Tensor) and delta.shape == (size,)):
            returned = f"an object of type {type(delta).__name__}"
            if isinstance(delta, Tensor):
                returned = f"a tensor of shape {list(delta.shape)}"
            raise InputError(
                f"The strategy's aggregate returns {returned}, and should return a vector of "
                f"{size:,} values, as each update's delta is."
            )
        result = super().result()
        result[:size] = delta.detach()
        return result


class RobustAggregator(AllUpdatesAggregator):
    """The base class of aggregators, such as Krum, that withstand some hostile updates."""

    def rule(self, rows: Tensor, f: int) -> Tensor:
        """Combine the updates, one in each row and up to `f` of them hostile, into one vector."""
        raise NotImplementedError

    def result(self) -> Tensor:
        settings = self.plan.experiment.aggregation
        rows = self.rows
        n = len(self.updates)
        f = settings.tolerate or max(n // 4, 1)
        if settings.mixing:
            nearest = self.squared_distances.argsort(stable=True)[:, : n - f]
            rows = torch.zeros(n, n).scatter_(1, nearest, 1 / (n - f)) @ rows
        buffers = torch.stack([update.delta[rows.shape[1] :] for update in self.updates])
        return torch.cat([self.rule(rows, f).double(), trimmed_mean(buffers, (n - 1) // 2)])


def pairwise_squared_distances(rows: Tensor) -> Tensor:
    """Return the squared distance between each pair of rows, as a.a + b.b - 2 a.b."""
    products = torch.zeros(len(rows), len(rows), dtype=torch.float64)
    for block in map(Tensor.double, torch.split(rows, BLOCK_COLUMNS, 1)):
        products.addmm_(block, block.T)
    squared_norms = products.diagonal()
    return (squared_norms[:, None] + squared_norms - 2 * products).clamp_(min=0)


def trimmed_mean(rows: Tensor, trim: int) -> Tensor:
    """Return the mean of each column without its `trim` highest and `trim` lowest values."""
    columns = (block.T.contiguous().numpy() for block in torch.split(rows, BLOCK_COLUMNS, 1))
    ranked = (torch.from_numpy(np.sort(block)) for block in columns)  # NumPy sorts faster.
    return torch.cat([block[:, trim : len(rows) - trim].double().mean(1) for block in ranked])
