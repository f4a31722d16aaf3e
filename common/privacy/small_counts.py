"""The rule that no score, class count or sum that covers fewer than five rows leaves a site.

The server has the model, so a score on one row is an equation in that row's values, and a few
rounds give enough equations to solve. The rule holds for a *site*, whose data the server would not
have, and in the same way for a simulated one. It does not hold for the shards of a data set that
the server has partitioned itself.
"""

from collections.abc import Iterable, Sequence

from ..errors import PreflightError
from ..leave_reasons import LeaveReason
from ..text import pluralize

MIN_ROWS_TO_SHARE = 5
# In the counts by class, the samples of a site that withholds its class counts go under this name.
WITHHELD_CLASS = "(withheld)"


def has_small_count(counts: Iterable[float]) -> bool:
    """Return whether any of the counts is from one to four rows."""
    return any(0 < count < MIN_ROWS_TO_SHARE for count in counts)


def shareable_counts(counts: Sequence[int], counts_of_part: Sequence[int] = ()) -> list[int]:
    """Return a site's number of rows in each class, or [] if any class has one to four rows.

    Hiding only the small count would not protect it, because the server could subtract the other
    counts from the total. `counts_of_part` are the class counts of a subset of the rows, which the
    server could also work out. A count of one to four among them gives [] too.
    """
    return [] if has_small_count([*counts, *counts_of_part]) else list(counts)


def too_small_error(training_rows: int) -> PreflightError | None:
    """Return an error if a site has too few training rows to keep them private, or else None."""
    if training_rows >= MIN_ROWS_TO_SHARE:
        return None
    return PreflightError(
        f"it has {pluralize(training_rows, 'row')} to train on, and an update from fewer than "
        f"{MIN_ROWS_TO_SHARE} would give them away. Add rows, join its data with another site's, "
        "or lower --holdout.",
        leave_reason=LeaveReason.TOO_FEW_ROWS,
    )
