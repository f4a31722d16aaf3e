"""What the server measures of a round's updates as they pass: their loss, and their drift."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from ...common.tasks.figures import MOST_FIGURES, is_name
from ...common.updates.checks import SCALE
from ...common.updates.layout import Flat, blocks
from ..state import Row
from .aggregator import Aggregator, Plan, Update

SMALL = 1 << 21  # values


class Measured(Aggregator):
    """Another aggregator, with figures about the updates that it is given."""

    def __init__(self, kind: Callable[[Plan], Aggregator], plan: Plan) -> None:
        super().__init__(plan)
        self._inner, self._drift = kind(plan), Drift(plan.layout.parameter_count)
        self._told: list[tuple[str, int, float]] = []  # a figure's name, its weight and its value
        self._samples = 0

    def add(self, update: Update) -> None:
        if self.plan.layout.size <= SMALL:  # Both sums read them, so work them out only once.
            update = replace(update, values=update.delta)
        self._drift.add(update.values)
        told = {n: v for n, v in update.figures.items() if is_name(n) and abs(v) < 1e100}
        told = dict(sorted(told.items())[:MOST_FIGURES])
        told |= {} if update.loss is None else {"loss": update.loss}
        self._told += [(name, update.samples, value) for name, value in told.items()]
        self._samples += update.samples
        self._inner.add(update)

    @property
    def merges(self) -> bool:
        return self._inner.merges

    def merge(self, other: Self) -> None:
        self._inner.merge(other._inner)
        self._drift.merge(other._drift)
        self._told += other._told
        self._samples += other._samples

    def result(self) -> Tensor:
        return self._inner.result()

    def figures(self) -> Row:
        row = {"client_drift": self._drift.value(), "samples": self._samples}
        for name in sorted({name for name, _, _ in self._told})[: MOST_FIGURES + 1]:
            pairs = [(n, value) for each, n, value in self._told if each == name]
            row[f"train_{name}"] = math.fsum(n * v for n, v in pairs) / sum(n for n, _ in pairs)
        return row | self._inner.figures()


class Drift:
    """The root-mean-square L2 distance between the round's K client models, without keeping them.

    sum_{i<j} |d_i - d_j|^2 = K sum_i |d_i|^2 - |sum_i d_i|^2
    """

    def __init__(self, size: int) -> None:
        # Whole numbers, which add exactly, and so in any order.
        self._blocks = list(blocks(0, size))
        whole = torch.zeros(size, dtype=torch.int32)  # In one piece, it is given back when freed.
        self._totals = [whole[block] for block in self._blocks]
        self._reach = [0.0] * len(self._blocks)  # no total in that block is larger
        self._squares: list[float] = []
        self._models = 0

    def add(self, delta: Flat) -> None:
        for index, block in enumerate(self._blocks):
            rounded = (delta[block] * SCALE).round_()
            self._squares.append(rounded.dot(rounded).item())
            self._add_to(index, rounded, math.sqrt(self._squares[-1]))
        self._models += 1

    def merge(self, other: Self) -> None:
        for index, total in enumerate(other._totals):
            self._add_to(index, total, other._reach[index])
        self._squares += other._squares
        self._models += other._models

    def value(self) -> float:
        total = math.fsum(part.dot(part).item() for part in map(Tensor.double, self._totals))
        spread, pairs = self._models * math.fsum(self._squares) - total, math.comb(self._models, 2)
        return math.sqrt(max(spread, 0) / pairs) / SCALE if pairs else 0.0

    def _add_to(self, index: int, part: Tensor, reach: float) -> None:
        """A block takes half the memory for as long as 32 bits are sure to hold it."""
        self._reach[index] += reach
        if self._reach[index] > 2**30:
            self._totals[index] = self._totals[index].double()
        self._totals[index].add_(part.to(self._totals[index].dtype))
