"""Metrics that the server computes from a round's updates: the training loss and client drift."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...common.federation import PartialSum
from ...common.job import Row
from ...common.tasks.metrics import MAX_METRICS, is_metric_name
from ...common.updates.checks import SCALE
from ...common.updates.layout import FlatUpdate, blocks
from .aggregator import Aggregator, DecodedUpdate, RoundInfo

# An update of up to this many values is expanded to float64 once, and not once for each sum.
SMALL_MODEL = 1 << 21


class MetricsRecordingAggregator(Aggregator):
    """An aggregator wrapper that also averages training metrics and measures client drift.

    Client drift is how far apart the clients' models are after local training.
    """

    def __init__(self, build: Callable[[RoundInfo], Aggregator], plan: RoundInfo) -> None:
        super().__init__(plan)
        self.inner = build(plan)
        self.total = self.inner.total
        self.is_additive = self.inner.is_additive

    def add(self, update: DecodedUpdate) -> None:
        layout = self.plan.layout
        if layout.size <= SMALL_MODEL:
            update = replace(update, values=update.delta)
        add_to_drift(self.total, update.values, layout.parameter_count)
        self.add_metrics(update.samples, update.loss, update.metrics)
        self.inner.add(update)

    def add_metrics(self, samples: int, loss: float | None, metrics: Mapping[str, float]) -> None:
        """Add one client's loss and other training metrics to their weighted means."""
        valid = sorted(
            (name, value)
            for name, value in metrics.items()
            if is_metric_name(name) and abs(value) < 1e100
        )
        reported = dict(valid[:MAX_METRICS])
        if loss is not None:
            reported["loss"] = loss
        for name, value in reported.items():
            self.total.add_scalar(f"sum of {name}", samples * value)
            self.total.add_scalar(f"samples with {name}", samples)
        self.total.add_scalar("samples", samples)

    def result(self) -> Tensor:
        return self.inner.result()

    def metrics(self) -> Row:
        scalars = self.total.scalars
        row = {"client_drift": client_drift(self.total), "samples": int(scalars.get("samples", 0))}
        names = [key.removeprefix("sum of ") for key in scalars if key.startswith("sum of ")]
        for name in sorted(names)[: MAX_METRICS + 1]:
            samples = int(scalars[f"samples with {name}"])
            row[f"train_{name}"] = float(scalars[f"sum of {name}"]) / samples
        return row | self.inner.metrics()


def add_to_drift(total: PartialSum, delta: FlatUpdate, size: int) -> None:
    """Add an update's first `size` values to the running sums that measure client drift."""
    if "drift" not in total.totals:  # int32 takes half the memory, for as long as it is enough.
        total.totals["drift"] = torch.zeros(size, dtype=torch.int32)
    bound_before = float(total.scalars.get("drift bound", 0))
    largest_norm = 0.0
    for block in blocks(0, size):
        rounded = (delta[block] * SCALE).round_()
        squared_norm = rounded.dot(rounded).item()
        largest_norm = max(largest_norm, math.sqrt(squared_norm))
        if bound_before + largest_norm > 2**30:
            total.totals["drift"] = total.totals["drift"].long()
        vector = total.totals["drift"]
        vector[block].add_(rounded.to(vector.dtype))
        total.add_scalar("drift squares", squared_norm)
    total.add_scalar("drift bound", largest_norm)  # No value in the vector is larger than this.
    total.add_scalar("drift updates", 1)


def client_drift(total: PartialSum) -> float:
    """Return the root-mean-square L2 distance between the K client models of a round.

    It needs only sums over the updates d_i, since

        sum_{i<j} |d_i - d_j|^2 = K sum_i |d_i|^2 - |sum_i d_i|^2
    """
    updates = int(total.scalars.get("drift updates", 0))
    if updates < 2:
        return 0.0
    vector = total.totals["drift"]
    parts = (vector[block].double() for block in blocks(0, len(vector)))
    squared_sum = math.fsum(part.dot(part).item() for part in parts)
    spread = updates * float(total.scalars["drift squares"]) - squared_sum
    return math.sqrt(max(spread, 0) / math.comb(updates, 2)) / SCALE
