"""Checking and adding the updates of several clients at once, on the device that trained them.

The totals are those that `ExactMean` and `add_to_drift` get from the same updates one by one. The
values are rounded to integers in float64, where sums are exact below 2^53. They are read from
memory once, in blocks that stay in the processor's cache, and the norms that the drift needs also
serve as the check. A stack with an unusual update is left to the server's own checks.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...common.federation import PartialSum
from ...common.updates.checks import SCALE, VECTOR, UpdateBounds, magnitude

EXACT_BELOW = 2**53
CPU_BLOCK = 3 << 14  # Two blocks of this many float64 values fit in a core's own cache.
GPU_BLOCK = 1 << 24


class StackedSum:
    """The sum of updates that arrive as matrices, with one client's parameters in each row.

    Args:
        start: The global parameters as a float32 vector, on the training device.
        bounds: The limits that an update has to keep.
    """

    def __init__(self, start: Tensor, bounds: UpdateBounds) -> None:
        self._offset = start.double().mul_(-SCALE)
        self._total = PartialSum()
        # No value of an update is larger than its norm, give or take 1 for the rounding.
        headroom = min(bounds.change, bounds.weight - magnitude(start))
        self._max_norm = min(headroom * SCALE, math.sqrt(EXACT_BELOW)) - 1

    def add(self, parameters: Tensor, samples: Sequence[int]) -> bool:
        """Add a stack's updates, weighted by `samples`, and return True.

        Adds nothing and returns False if an update might break a limit, or is too large to be
        added exactly here.
        """
        clients, size = parameters.shape
        width = min((CPU_BLOCK if parameters.is_cpu else GPU_BLOCK) // clients, size)
        weights = self._offset.new_tensor(samples)[:, None]
        vector, drift = self._offset.new_empty(2, size)
        squares = self._offset.new_zeros(clients)
        scaled, rounded = self._offset.new_empty(2, clients, width)
        blocks = (torch.split(t, width, -1) for t in (parameters, self._offset, vector, drift))
        for new, offset, vector_part, drift_part in zip(*blocks, strict=True):
            if len(offset) < width:
                scaled, rounded = self._offset.new_empty(2, *new.shape)
            torch.add(offset, scaled.copy_(new), alpha=SCALE, out=scaled)  # (new - old) * SCALE
            torch.sum(torch.round(scaled, out=rounded), 0, out=drift_part)
            squares += rounded.mul_(rounded).sum(1)
            torch.sum(scaled.mul_(weights).round_(), 0, out=vector_part)

        squared_norms = squares.tolist()  # Only this waits for the device.
        norms = list(map(math.sqrt, squared_norms))
        is_exact = (max(norms) + 1) * sum(samples) < EXACT_BELOW
        if not (is_exact and all(norm < self._max_norm for norm in norms)):
            return False
        part = PartialSum({VECTOR: vector.long(), "drift": drift.long()}, weight=sum(samples))
        part.add_scalar("drift squares", sum(map(int, squared_norms)))
        part.add_scalar("drift bound", math.fsum(norms))
        part.add_scalar("drift updates", clients)
        self._total.add(part)
        return True

    def move_into(self, total: PartialSum) -> None:
        """Add the sum of all stacks to a total on the CPU."""
        totals = self._total.totals
        if totals and self._total.scalars["drift bound"] <= 2**30:
            totals["drift"] = totals["drift"].int()  # This halves what has to be sent.
        self._total.totals = {name: tensor.cpu() for name, tensor in totals.items()}
        total.add(self._total)
