"""What the server measures of a round's updates as they pass: their loss, and their drift."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from ...common.tasks.figures import MOST_FIGURES, is_name
from ...common.updates.checks import BLOCK, SCALE
from ..state import Row
from .aggregator import Aggregator, Plan, Update


class Measured(Aggregator):
    """Another aggregator, with figures about the updates that it is given."""

    def __init__(self, kind: Callable[[Plan], Aggregator], plan: Plan) -> None:
        super().__init__(plan)
        self._inner, self._drift = kind(plan), Drift(plan.layout.parameter_count)
        self._told: list[tuple[str, int, float]] = []  # a figure's name, its weight and its value
        self._samples = 0

    def add(self, update: Update) -> None:
        self._drift.add(update.delta[: self.plan.layout.parameter_count])
        told = {n: v for n, v in update.figures.items() if is_name(n) and abs(v) < 1e100}
        told = dict(sorted(told.items())[:MOST_FIGURES])
        told |= {} if update.loss is None else {"loss": update.loss}
        self._told += [(name, update.samples, value) for name, value in told.items()]
        self._samples += update.samples
        self._inner.add(update)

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
        # Whole numbers, which float64 adds exactly, and so in any order.
        self._total = torch.zeros(size, dtype=torch.float64)
        self._squares: list[float] = []
        self._models = 0

    def add(self, delta: Tensor) -> None:
        for total, part in zip(_blocks(self._total), _blocks(delta), strict=True):
            rounded = (part * SCALE).round_()
            total.add_(rounded)
            self._squares.append(rounded.dot(rounded).item())
        self._models += 1

    def merge(self, other: Self) -> None:
        self._total.add_(other._total)
        self._squares += other._squares
        self._models += other._models

    def value(self) -> float:
        total = math.fsum(part.dot(part).item() for part in _blocks(self._total))
        spread, pairs = self._models * math.fsum(self._squares) - total, math.comb(self._models, 2)
        return math.sqrt(max(spread, 0) / pairs) / SCALE if pairs else 0.0


def _blocks(vector: Tensor) -> Sequence[Tensor]:
    return torch.split(vector, BLOCK)
