"""Harrell's concordance index: how often, of two patients, the higher risk has the earlier event.

A pair is *comparable* if one patient has an event while the other is still at risk. Pairs are
formed only within a site, as in the stratified model, so their counts add up over the sites.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def count_pairs(risks: NDArray[Any], outcomes: NDArray[Any]) -> tuple[float, float]:
    """Return the number of concordant pairs, in which a tie counts half, and of comparable ones.

    `outcomes` has each row's time, and then 1 for an event. A patient who is censored at the time
    of another's event has outlived that one.
    """
    is_event = outcomes[:, 1] == 1
    order = 2 * np.unique(outcomes[:, 0], return_inverse=True)[1] + ~is_event
    risk_ranks = np.unique(risks, return_inverse=True)[1]
    size = len(risks)
    concordant = comparable = 0.0
    # Two different values of `order` agree down to some bit, which only the later one has set. So
    # each pair is counted at exactly one bit, and the whole takes n log^2 n steps.
    for bit in range(int(order.max(initial=0)).bit_length()):
        block_starts = (order >> (bit + 1)) * size
        is_later = (order >> bit) & 1 == 1
        later = np.sort((block_starts + risk_ranks)[is_later])
        starts, ranks = block_starts[is_event & ~is_later], risk_ranks[is_event & ~is_later]
        first, lower, not_higher, end = (
            np.searchsorted(later, starts + offset).sum() for offset in (0, ranks, ranks + 1, size)
        )
        concordant += (lower + not_higher) / 2 - first
        comparable += end - first
    return float(concordant), float(comparable)
