"""A column's count, sum and sum of squares as whole numbers, which add up exactly in any order and
under masks. Each sum is fixed point, cut into parts that are small enough never to overflow."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

BITS, PARTS = 40, 10  # 400 bits hold the squares of ten million numbers up to 1e30
ONE = 1 << 160
SIZE = 1 + 2 * PARTS  # of one column's


class Moments(NamedTuple):
    rows: int = 0
    mean: float = 0.0
    variance: float = 0.0


def as_sums(moments: Moments) -> list[int]:
    rows, mean = moments.rows, Fraction(moments.mean)
    sums = rows * mean, rows * (Fraction(moments.variance) + mean**2)
    return [rows, *(part for value in sums for part in _parts(round(value * ONE)))]


def from_sums(values: Sequence[int]) -> Moments:
    if (rows := values[0]) <= 0:
        return Moments()
    mean, square = (
        Fraction(sum(part << BITS * n for n, part in enumerate(values[start:][:PARTS])), ONE * rows)
        for start in (1, 1 + PARTS)
    )
    return Moments(rows, float(mean), float(max(square - mean**2, Fraction(0))))


def scaling(moments: Moments) -> dict[str, float]:
    """The mean and the scale, to six digits of the latter, which people can still read."""
    scale = math.sqrt(moments.variance)
    if scale <= max(1e-12 * abs(moments.mean), 1e-20):  # All values are the same.
        scale = max(abs(moments.mean), 1)
    digits = 5 - math.floor(math.log10(scale))
    return {"mean": round(moments.mean, digits) + 0.0, "scale": float(round(scale, digits))}


def _parts(number: int) -> list[int]:
    """The lowest first. The last has the sign."""
    low = [(number >> BITS * n) % (1 << BITS) for n in range(PARTS - 1)]
    return [*low, number >> BITS * (PARTS - 1)]
