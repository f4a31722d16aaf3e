"""Errors whose message is meant for the user, and the exit status that each stands for."""

from .text import replace_controls

BAD_ROW = "row"  # the fault of a refusal that one row of data has caused


class FedloomError(Exception):
    """Something failed for a reason that the message gives in one line."""

    exit_status = 1

    def __str__(self) -> str:
        return replace_controls(super().__str__())  # It may quote a file's name, or a key in one.


class InputError(FedloomError):
    """A setting or an input file is wrong."""

    exit_status = 2


class Refused(Exception):
    """One client's reply cannot be used. The message names the cause, and none of its values."""

    def __init__(self, cause: str, fault: str = "invalid") -> None:
        """`fault` is its kind, for programs: invalid, exploded, oversized, raised or late."""
        super().__init__(cause)
        self.fault = fault


class Unfit(InputError):
    """A site has failed its trial. The message may quote its data, and `cause` does not."""

    def __init__(self, message: str, cause: str = "", of_a_row: bool = False) -> None:
        super().__init__(message)
        self.cause, self.of_a_row = cause, of_a_row


class NeverCounted(FedloomError):
    """A run is finished, and each of this client's updates was refused."""


class BudgetSpent(Exception):
    """A client has given all that its own terms allow. The message says how much."""


class Abandoned(BaseException):
    """Raised inside work that nobody waits for any more. No `except Exception` stops it."""
