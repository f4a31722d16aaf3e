"""Finds the sites at which a column differs sharply from the other sites.

The usual causes are other units, another coding, or a number that stands for a missing value. Only
the figures that the description shows are compared, so a warning reveals nothing further.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..tables.schema import ColumnSchema
from ..text import describe_moments
from .summary import CELLS, MOMENTS, Summary

MAX_MEAN_DIFFERENCE = 2  # In standard deviations.
MAX_SD_RATIO = 10
MAX_SHARE_DIFFERENCE = 0.5
MAX_SITES_PER_CHECK = 3

Values = NDArray[np.float64]
# Takes the figures and the sizes of some sites. Returns each one's difference from the others,
# which is sharp above 1, and a function that describes the difference of a site, by its index.
Check = Callable[[Values, Values], tuple[Values, Callable[[int], str]]]


def unusual_sites(
    column: ColumnSchema, by_site: Summary, sizes: Values
) -> Iterator[tuple[int, str]]:
    """Yield each site at which a column differs sharply from the others, and how it differs.

    Each result is the site's index and the end of a sentence for a warning. `by_site` has the
    column's summary statistics as they are shown, and `sizes` has each site's number of rows.
    """
    shares = by_site[:, CELLS] / sizes[:, None]
    found: dict[int, str] = {}
    if column.kind == "number":
        counts = np.where(np.isnan(by_site[:, 0]), sizes, by_site[:, 0])
        found |= _worst_first(_compare_moments, by_site[:, MOMENTS], counts)
    phrases = dict(enumerate(f"is {name}" for name in column.categories))
    if column.kind == "category":
        phrases[len(phrases)] = "is none of the schema's categories"
    phrases[-1] = "is missing"
    for cell, phrase in phrases.items():
        for site, text in _worst_first(_compare_shares, shares[:, [cell]], sizes).items():
            found.setdefault(site, f"{phrase} {text}")
    yield from sorted(found.items())


def _worst_first(check: Check, figures: Values, sizes: Values) -> dict[int, str]:
    """Yield the sites that a check finds unusual, starting with the most unusual one.

    The check is repeated without that site, since it can make the others look unusual too.
    """
    sites = np.flatnonzero(~np.isnan(figures).any(axis=1))
    found = {}
    for _ in range(min(len(sites) // 2, MAX_SITES_PER_CHECK)):
        differences, describe = check(figures[sites], sizes[sites])
        # Two sites differ from each other alike, so the smaller one is named.
        worst = int(np.lexsort([-sizes[sites], differences.round(6)])[-1])
        if differences[worst] <= 1:
            break
        found[int(sites[worst])] = describe(worst)
        sites = np.delete(sites, worst)
    return found


def _mean_of_others(values: Values, sizes: Values) -> Values:
    """Return for each site the mean of the other sites' values, weighted by their sizes."""
    others: Values = (values @ sizes - values * sizes) / (sizes.sum() - sizes)
    return others


def _compare_shares(figures: Values, sizes: Values) -> tuple[Values, Callable[[int], str]]:
    share = figures[:, 0]
    others = _mean_of_others(share, sizes)

    def describe(site: int) -> str:
        return f"in {share[site]:.0%} of the rows, and in {abs(others[site]):.0%} elsewhere."

    return abs(share - others) / MAX_SHARE_DIFFERENCE, describe


def _compare_moments(figures: Values, sizes: Values) -> tuple[Values, Callable[[int], str]]:
    mean, sd = figures.T
    other_mean = _mean_of_others(mean, sizes)
    center = np.median(mean)  # Squares of deviations from it lose no digits.
    other_squares = _mean_of_others(sd**2 + (mean - center) ** 2, sizes)
    other_sd = np.sqrt(np.maximum(other_squares - (other_mean - center) ** 2, 0))
    tiny = 1e-6 * max(sd.max(), np.ptp(mean)) or 1.0
    spread = np.sqrt((sd**2 + other_sd**2) / 2) + tiny
    differences = abs(mean - other_mean) / spread / MAX_MEAN_DIFFERENCE
    is_yes_or_no = _may_be_yes_or_no(mean, sd)
    if not is_yes_or_no:  # A rare condition may well be absent from a site.
        ratio = (np.maximum(sd, other_sd) + tiny) / (np.minimum(sd, other_sd) + tiny)
        # The ratio may be unbounded, and must not outrank a difference of the means.
        differences = np.maximum(differences, 2 * ratio / (ratio + MAX_SD_RATIO))

    def describe(site: int) -> str:
        here = describe_moments(mean[site], sd[site])
        elsewhere = describe_moments(other_mean[site], other_sd[site])
        text = f"is {here}, and {elsewhere} elsewhere."
        if is_yes_or_no:
            return text
        if sd[site] == 0:
            return f"{text} If {mean[site]:g} stands for a missing value, name it in --missing."
        return f"{text} Check its units, and any number that stands for a missing value."

    return differences, describe


def _may_be_yes_or_no(means: Values, sds: Values) -> bool:
    return bool(means.min() >= 0 and means.max() <= 1 and sds.max() < 0.6)
