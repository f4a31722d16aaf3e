"""Checking and adding the updates of several clients at once, on the device that trained them.

This is a faster way to get the same totals that `ExactMean` and `add_to_drift` compute from one
update at a time. The updates are the rows of a matrix. Their values are scaled and rounded to
integers, and added in float64, which is exact below 2^53.

The matrix is read from memory once, in blocks that stay in the processor's cache. Each update's
norm is needed anyway to measure how far the clients' models drift apart, so it also serves to check
the update's size. If any update may be too large or is not finite, nothing is added, and the
server's own code checks the updates one by one.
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
        # The weighted sum, and the plain one for the drift. A stack is added into the second
        # pair, which takes the place of the first only if the stack passes the check.
        self._sums = self._offset.new_zeros(2, len(start))
        self._next_sums = torch.empty_like(self._sums)
        self._samples: list[int] = []
        self._squared_norms: list[float] = []
        # No value of an update is larger than its norm, give or take 1 for the rounding.
        headroom = min(bounds.change, bounds.weight - magnitude(start))
        self._max_norm = min(headroom * SCALE, math.sqrt(EXACT_BELOW)) - 1

    def add(self, parameters: Tensor, samples: Sequence[int]) -> bool:
        """Add several clients' updates, weighted by `samples`, to the sum, and return True.

        Each row of the matrix holds one client's trained parameters. Nothing is added, and the
        result is False, if an update might exceed the server's limits on its size, or is too large
        for float64 to sum without rounding. The caller must then check and add the updates one by
        one.
        """
        clients, size = parameters.shape
        width = min((CPU_BLOCK if parameters.is_cpu else GPU_BLOCK) // clients, size)
        weights = self._offset.new_tensor(samples)[:, None]
        ones = self._offset.new_ones(clients)
        squares = self._offset.new_zeros(clients)
        scaled, rounded = self._offset.new_empty(2, clients, width)
        columns = parameters, self._offset, *self._sums, *self._next_sums
        blocks = zip(*(torch.split(tensor, width, -1) for tensor in columns), strict=True)
        for new, offset, total, drift, next_total, next_drift in blocks:
            if new.shape != scaled.shape:
                scaled, rounded = self._offset.new_empty(2, *new.shape)
            torch.add(offset, scaled.copy_(new), alpha=SCALE, out=scaled)  # (new - old) * SCALE
            torch.addmv(drift, torch.round(scaled, out=rounded).T, ones, out=next_drift)
            squares += rounded.mul_(rounded).sum(1)
            torch.addmv(total, scaled.mul_(weights).round_().T, ones, out=next_total)

        squared_norms = squares.tolist()  # Only this waits for the device.
        is_exact = (sum(self._samples) + sum(samples)) ** 2 < EXACT_BELOW
        if not (is_exact and all(math.sqrt(each) < self._max_norm for each in squared_norms)):
            return False
        self._sums, self._next_sums = self._next_sums, self._sums
        self._samples += samples
        self._squared_norms += squared_norms
        return True

    def move_into(self, total: PartialSum) -> None:
        """Add the client updates that were summed on the training device to a total on the CPU."""
        vector, drift = self._sums
        bound = math.fsum(map(math.sqrt, self._squared_norms))
        drift = drift.int() if bound <= 2**30 else drift.long()  # int32 halves what is sent.
        part = PartialSum({VECTOR: vector.long().cpu(), "drift": drift.cpu()})
        part.weight = sum(self._samples)
        part.add_scalar("drift squares", sum(map(int, self._squared_norms)))
        part.add_scalar("drift bound", bound)
        part.add_scalar("drift updates", len(self._samples))
        if not total.weight:  # Adding to its zeros would be one more pass.
            total.totals.clear()
        total.add(part)
