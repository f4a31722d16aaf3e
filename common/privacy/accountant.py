"""The privacy accountant, which computes epsilon from the noisy results that a run has revealed.

A *release* is any noisy value that is computed from the protected data and then shown to somebody:
a global model under central DP, an upload under local DP, or a training step under record DP. The
server's budget and each client's ledger both use this module. It is built on Google's dp-accounting
library, and every epsilon that it returns is an upper bound.
"""

import importlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from ..errors import InputError
from ..leave_reasons import LeaveReason
from ..settings import NOISE_RANGE, TrainingSettings

# The tight (PLD) accountant works on a grid that grows with epsilon. A larger epsilon guarantees
# nothing in practice, so the faster and looser bounds are good enough for it.
MAX_TIGHT_EPSILON = 50
# The tight accountant's rounding adds up over the releases. With more than this it gains nothing,
# and takes minutes.
MAX_TIGHT_RELEASES = 1_000_000
# Integer Renyi orders have a closed form, whose computation cannot fail.
RENYI_ORDERS = (*range(2, 64), 128, 256, 1024)


class NoisySums(NamedTuple):
    """A series of sums that were revealed with Gaussian noise, from which epsilon is computed.

    Each record or client is included in a sum independently, with the probability `sampling_rate`.
    Its value is clipped first.

    By default, epsilon covers adding or removing one record or client. With `is_replaced`, it
    covers replacing one by another, which can move a sum by twice the clipping norm.
    """

    sampling_rate: float
    noise_multiplier: float
    repeats: int
    is_replaced: bool = False


@dataclass(frozen=True)
class NoisyUploads:
    """All the updates that one client has uploaded with Gaussian noise, under local DP."""

    cost: float  # The sum of `upload_cost` over the uploads.

    def as_sums(self) -> tuple[NoisySums, ...]:
        """Convert a client's noisy uploads to one `NoisySums` that spends the same privacy budget.

        The accountant can then combine the uploads with other noisy results, such as DP-SGD steps.
        The uploads' cost already covers any change to the client's data, including replacing a
        record.
        """
        return (NoisySums(1, self.cost**-0.5, 1),) if self.cost else ()


Releases = tuple[NoisySums, ...] | NoisyUploads


class DPSGDSteps(NamedTuple):
    """The sampling rate and the number of DP-SGD steps in one round at one site."""

    sampling_rate: float  # The probability that a record is in a step's batch.
    num_steps: int

    @classmethod
    def for_round(cls, num_records: int, settings: TrainingSettings) -> Self:
        """Return the sampling rate and the number of DP-SGD steps in one round at a site.

        Both follow from the training settings and the site's number of records.
        """
        steps_per_epoch = math.ceil(num_records / settings.batch_size)
        sampling_rate = min(settings.batch_size / num_records, 1)
        return cls(sampling_rate, settings.steps_in_round(steps_per_epoch))


@dataclass(frozen=True)
class Accountant:
    """Computes the epsilon of (epsilon, delta)-differential privacy, and the noise to reach one."""

    delta: float

    def epsilon(self, releases: Releases) -> float:
        """Return the total epsilon that revealing these noisy results has spent."""
        if isinstance(releases, NoisyUploads):
            return _gaussian_epsilon(releases.cost, self.delta)
        return _sampled_epsilon(releases, self.delta)

    def calibrate(self, plan: Callable[[float], Releases], target_epsilon: float) -> float:
        """Return the smallest noise multiplier, to within 0.1%, that stays within an epsilon.

        Args:
            plan: Returns all the releases that would be made with a given noise multiplier.
            target_epsilon: The epsilon that those releases must not exceed.
        """
        low, high = NOISE_RANGE
        if self.epsilon(plan(high)) > target_epsilon:
            raise InputError(
                f"No noise up to {high:g} keeps epsilon within {target_epsilon:g}. Raise it."
            )
        while high > 1.001 * low:
            middle = math.sqrt(low * high)
            if self.epsilon(plan(middle)) > target_epsilon:
                low = middle
            else:
                high = middle
        return high


def with_replacement(releases: Iterable[NoisySums]) -> tuple[NoisySums, ...]:
    """Mark noisy sums so that their epsilon covers replacing one record by another.

    Epsilon bounds how much a change to the data can affect a result. By default, that change is
    adding or removing one record. The marked sums are returned as copies.
    """
    return tuple(sums._replace(is_replaced=True) for sums in releases)


def upload_cost(noise_multiplier: float) -> float:
    """Return (sensitivity / standard deviation)^2 for one upload under local DP.

    The costs of Gaussian releases simply add up. Other data can turn an update that is clipped to
    the norm S into its opposite, so the sensitivity is 2S and not S.
    """
    return (2 / noise_multiplier) ** 2


def import_dp_library(name: str = "dp_accounting") -> Any:
    """Import a module of the optional `dp` extra, or raise an error that says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            "Differential privacy needs its extra: pip install '.[dp]'.",
            leave_reason=LeaveReason.MISSING_PACKAGE,
        ) from error


def _gaussian_epsilon(cost: float, delta: float) -> float:
    """Return the exact epsilon of composed Gaussian mechanisms (Balle and Wang, 2018).

    Their cost is the sum of (sensitivity / standard deviation)^2 over the mechanisms.

    The textbook formula, with sqrt(2 ln(1.25 / delta)), holds only for an epsilon below 1.
    """
    import numpy as np  # The checks of the settings import this module, and must start quickly.

    if not cost:
        return 0.0
    with np.errstate(divide="ignore"):  # The library's search may take the logarithm of 0.
        return float(import_dp_library().get_epsilon_gaussian(cost**-0.5, delta))


@lru_cache(maxsize=1 << 14)  # Sites of the same size repeat a computation that can take seconds.
def _sampled_epsilon(releases: tuple[NoisySums, ...], delta: float) -> float:
    """Return an upper bound on epsilon for noisy sums over random samples.

    It is the smallest of three bounds: one that ignores the sampling, one from Renyi DP, and one
    from the privacy loss distribution.
    """
    sensitivities = [2 if sums.is_replaced else 1 for sums in releases]
    cost = sum(
        sensitivity**2 * sums.repeats / sums.noise_multiplier**2
        for sensitivity, sums in zip(sensitivities, releases, strict=True)
    )
    bound = _gaussian_epsilon(cost, delta)
    if all(sums.sampling_rate == 1 for sums in releases):
        return bound

    # The library's Renyi bound holds only for adding or removing. For replacing, it still gives
    # the size of epsilon roughly, which is all that the PLD's grid needs.
    estimate = min(bound, _renyi_epsilon(releases, delta))
    if not any(sums.is_replaced for sums in releases):
        bound = estimate
    num_releases = sum(sums.repeats for sums in releases)
    if not 0 < estimate < MAX_TIGHT_EPSILON or num_releases > MAX_TIGHT_RELEASES:
        return bound
    return min(bound, _tight_epsilon(releases, delta, grid_step=2e-4 * estimate))


def _renyi_epsilon(releases: tuple[NoisySums, ...], delta: float) -> float:
    """Return the Renyi DP bound on epsilon, for adding or removing one record or client."""
    dp = import_dp_library()
    accountant = dp.rdp.RdpAccountant(list(RENYI_ORDERS))
    for sums in releases:
        gaussian = dp.GaussianDpEvent(sums.noise_multiplier)
        accountant.compose(dp.PoissonSampledDpEvent(sums.sampling_rate, gaussian), sums.repeats)
    return float(accountant.get_epsilon(delta))


def _tight_epsilon(releases: tuple[NoisySums, ...], delta: float, grid_step: float) -> float:
    """Return an upper bound on epsilon, by composing privacy loss distributions (PLD)."""
    dp = import_dp_library()
    distributions = dp.pld.privacy_loss_distribution
    relations = dp.NeighboringRelation
    total = distributions.identity(grid_step)
    for sums in releases:
        relation = relations.REPLACE_ONE if sums.is_replaced else relations.ADD_OR_REMOVE_ONE
        single = distributions.from_gaussian_mechanism(
            standard_deviation=sums.noise_multiplier,
            sampling_prob=sums.sampling_rate,
            value_discretization_interval=grid_step,
            neighboring_relation=relation,
        )
        total = total.compose(single.self_compose(sums.repeats))
    return float(total.get_epsilon_for_delta(delta))
