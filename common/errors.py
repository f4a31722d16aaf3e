"""Errors whose message is meant for the user, and the exit status that each stands for."""

from .text import printable


class FedloomError(Exception):
    """Something failed for a reason that the message gives in one line."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())  # It may quote a file's name, or a key in one.


class InputError(FedloomError):
    """A setting or an input file is wrong."""

    exit_status = 2


class Refused(Exception):
    """One client's reply cannot be used. The message names the cause, and none of its values."""

    def __init__(self, cause: str, fault: str = "invalid") -> None:
        """`fault` is the kind of cause, for programs: invalid, exploded, raised or late."""
        super().__init__(cause)
        self.fault = fault


class BudgetSpent(Exception):
    """A client has given all that its own terms allow. The message says how much."""


class Abandoned(BaseException):
    """Raised inside work that nobody waits for any more. No `except Exception` stops it."""
