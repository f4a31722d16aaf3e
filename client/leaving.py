"""Choosing the reason that a client gives the server when an error makes it leave.

Under differential privacy (DP), a reason must not depend on the site's records. Every error that
might depend on them then gives the one reason WITHHELD, so that the server cannot tell such errors
apart, not even by a missing message. It still sees that the site has left, and when.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..common.errors import ClientBudgetExhausted, FedloomError
from ..common.leave_reasons import LeaveReason

# An error may state one of these only if it follows from settings, paths or installed packages.
# A missing column is not among them, since the records can decide which row is taken as the header.
INDEPENDENT_OF_RECORDS = (
    LeaveReason.OTHER_RUN,
    LeaveReason.UNMET_TERMS,
    LeaveReason.WRONG_FILES,
    LeaveReason.MISSING_FILE,
    LeaveReason.MISSING_PACKAGE,
)


def reason_for(error: BaseException, *, has_dp: bool) -> LeaveReason:
    """Return what to tell the server about the error with which this client leaves."""
    if isinstance(error, ClientBudgetExhausted):
        return LeaveReason.BUDGET_SPENT
    stated = error.leave_reason if isinstance(error, FedloomError) else LeaveReason.OTHER
    if has_dp:
        # The error's causes are ignored: a single record can name a file or need a decoder.
        return stated if stated in INDEPENDENT_OF_RECORDS else LeaveReason.WITHHELD
    return _reason_from_causes(error) or stated


def _reason_from_causes(error: BaseException | None) -> LeaveReason | None:
    """Return the reason that the type of an exception, or of one that led to it, shows."""
    while error:
        if isinstance(error, ImportError):
            return LeaveReason.MISSING_PACKAGE
        if isinstance(error, FileNotFoundError):
            return LeaveReason.MISSING_FILE
        if _is_out_of_memory(error):
            return LeaveReason.OUT_OF_MEMORY
        error = error.__context__
    return None


def _is_out_of_memory(error: BaseException) -> bool:
    # PyTorch raises a RuntimeError: "CUDA out of memory", or on a CPU "can't allocate memory".
    phrases = "out of memory", "can't allocate memory", "not enough memory"
    is_from_torch = isinstance(error, RuntimeError) and any(each in str(error) for each in phrases)
    return is_from_torch or isinstance(error, MemoryError)


@contextmanager
def default_leave_reason(reason: LeaveReason) -> Iterator[None]:
    """Give `reason` to a FedloomError inside the block, unless it states a reason of its own."""
    try:
        yield
    except FedloomError as error:
        if error.leave_reason is LeaveReason.OTHER:
            error.leave_reason = reason
        raise
