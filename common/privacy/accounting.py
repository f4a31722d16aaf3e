"""What noise buys: epsilon, by Google's dp-accounting. Every figure is an upper bound."""

import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from ..settings import NOISE_RANGE

# The tight accountant works on a grid that grows with epsilon. Beyond this nothing is guaranteed
# in practice, and the quick bounds will do.
TIGHT_BELOW = 50
# Its rounding adds up over the rounds. Beyond these it gains nothing, and takes minutes.
TIGHT_ROUNDS = 1_000_000


def library(name: str = "dp_accounting") -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError("Differential privacy needs its extra: pip install '.[dp]'.") from error


def local_cost(noise_multiplier: float) -> float:
    """(sensitivity / deviation)^2 of one upload. The costs of Gaussian releases simply add up.

    Other data can turn a clipped update into its opposite, so the sensitivity is 2S and not S.
    """
    return (2 / noise_multiplier) ** 2


def gaussian_epsilon(cost: float, delta: float) -> float:
    """Exact (Balle and Wang, 2018). The textbook's sqrt(2 ln(1.25/delta)) holds only below 1."""
    with np.errstate(divide="ignore"):  # Its search may take the logarithm of a delta of 0.
        return float(library().get_epsilon_gaussian(cost**-0.5, delta)) if cost else 0.0


def central_epsilon(rounds: Mapping[float, int], noise_multiplier: float, delta: float) -> float:
    """For adding or removing one client. `rounds` counts the rounds at each sampling rate."""
    return sampled_epsilon({(rate, noise_multiplier): n for rate, n in rounds.items()}, delta)


def sampled_epsilon(sums: Mapping[tuple[float, float], int], delta: float) -> float:
    """Of noised sums over Poisson samples, for adding or removing one member of the population.

    `sums` counts them by their sampling rate and noise multiplier.
    """
    dp = library()
    unsampled = gaussian_epsilon(sum(n / z**2 for (_, z), n in sums.items()), delta)
    if all(rate == 1 for rate, _ in sums):
        return unsampled
    event = dp.ComposedDpEvent(
        [
            dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(q, dp.GaussianDpEvent(z)), n)
            for (q, z), n in sums.items()
        ]
    )
    orders = [*range(2, 64), 128, 256, 1024]  # Whole ones have a closed form, which cannot fail.
    bound = min(unsampled, float(dp.rdp.RdpAccountant(orders).compose(event).get_epsilon(delta)))
    if not 0 < bound < TIGHT_BELOW or sum(sums.values()) > TIGHT_ROUNDS:
        return bound
    tight = dp.pld.PLDAccountant(value_discretization_interval=2e-4 * bound)
    return min(bound, float(tight.compose(event).get_epsilon(delta)))


def calibrate(epsilon_at: Callable[[float], float], target: float) -> float:
    """The least noise multiplier, to a thousandth of itself, that stays within `target`."""
    low, high = NOISE_RANGE
    if epsilon_at(high) > target:
        raise InputError(f"No noise up to {high:g} keeps epsilon within {target:g}. Raise it.")
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if epsilon_at(middle) > target else (low, middle)
    return high
