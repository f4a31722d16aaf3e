"""Widening a float32 to the number that a CSV file would hold for it: 0.1, not 0.100000001."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

POWERS = np.array([float(10**power) for power in range(23)])  # All are exact as float64.
STRETCH = 1 << 15  # values at a time, so that the work stays in the processor's cache


def widen(singles: NDArray[np.float32]) -> NDArray[np.float64]:
    """The shortest decimal that rounds to each value. It is far quicker than printing."""
    with np.errstate(all="ignore"):
        parts = [_widen(singles[at : at + STRETCH]) for at in range(0, len(singles), STRETCH)]
    return np.concatenate(parts)


def _widen(singles: NDArray[np.float32]) -> NDArray[np.float64]:
    wide = singles.astype(np.float64)
    size = np.abs(wide)
    usual = (size >= 1e-4) & (size < 1e6)
    places = 5 - np.floor(np.log10(np.where(usual, size, 1))).astype(np.intp)
    left = np.flatnonzero(usual)
    # Rounding to six digits also finds any shorter decimal, and nine always suffice.
    for more in range(4):
        scale = POWERS.take(places.take(left) + more)
        rounded = np.rint(wide.take(left) * scale) / scale
        fits = rounded.astype(np.float32) == singles.take(left)
        wide[left[fits]] = rounded[fits]
        left = left[~fits]
    if (rest := ~usual & (size > 0)).any():
        wide[rest] = pa.array(singles[rest]).cast(pa.string()).cast(pa.float64()).to_numpy()
    return wide
