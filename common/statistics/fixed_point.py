"""Encode floating-point numbers as integers, for exact sums and for secure aggregation.

A number is written as three digits in base 2^44, from 2^-44 upwards. Each digit is an int64, so
the digits of 100,000 sites add up without a carry. That covers magnitudes up to 3e26, with an
absolute error of 3e-14 at each site.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

BASE = 2.0**44
UNITS = (BASE, 1.0, 1 / BASE)
DIGITS = len(UNITS)  # The number of integers for each number.
LARGEST = BASE**2


def encode(*arrays: ArrayLike) -> Tensor:
    """Flatten and join arrays of numbers, and return them as an int64 vector in fixed point.

    NaN becomes `LARGEST`, and larger magnitudes are clipped to it.
    """
    rest = np.concatenate([np.asarray(array, np.float64).ravel() for array in arrays])
    rest = np.nan_to_num(rest, nan=LARGEST).clip(-LARGEST, LARGEST)
    digits = np.empty((DIGITS, len(rest)), np.int64)
    for place, unit in enumerate(UNITS):
        digit = np.rint(rest / unit)
        digits[place] = digit
        rest -= digit * unit
    return torch.from_numpy(digits.ravel())


def decode(total: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the numbers in a vector from `encode`, or in a sum of such vectors."""
    high, middle, low = total.reshape(DIGITS, -1)
    return high * BASE + middle + low / BASE


def decode_with_nan(total: NDArray[np.int64]) -> NDArray[np.float64]:
    """Decode a sum of fixed-point vectors, with NaN wherever any of the vectors had a NaN."""
    numbers = decode(total)
    return np.where(numbers < LARGEST / 2, numbers, np.nan)
