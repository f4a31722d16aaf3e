"""fedloom's exceptions. Their messages are written for the user."""

from .leave_reasons import LeaveReason
from .text import replace_controls

BAD_ROW = "row"  # The `fault` of a refusal that one row of data has caused.


class FedloomError(Exception):
    """Base class of the errors that fedloom raises when a run cannot start or continue.

    The message is one line that is written for the user. A command prints it without a traceback.
    If your own training code caused the failure, its traceback is attached as a note.
    """

    exit_status = 1

    def __init__(self, *args: object, leave_reason: LeaveReason = LeaveReason.OTHER) -> None:
        super().__init__(*args)
        # If the error makes a client leave a run, this is all that the server is told of it.
        self.leave_reason = leave_reason

    def __str__(self) -> str:
        return replace_controls(super().__str__())  # It may quote a file's name, or a key in one.


class InputError(FedloomError):
    """Error for a wrong setting, argument or input file. The message says what to change."""

    exit_status = 2


class BadReplyError(Exception):
    """An error for a client's reply that cannot be used. It names the cause, and quotes no data."""

    def __init__(self, cause: str, fault: str = "invalid") -> None:
        """Create the error for a client's reply that the server refuses.

        `fault` is invalid, exploded, oversized, raised or late.
        """
        super().__init__(cause)
        self.fault = fault


class PreflightError(InputError):
    """A client's data or code has failed the check that runs before the first round.

    The message may quote the client's data, and so is never sent to the server.
    """

    @property
    def is_caused_by_row(self) -> bool:
        """Whether a single row of the data has made the check fail."""
        return self.leave_reason in (LeaveReason.BAD_ROW, LeaveReason.NAN_IN_DATA)


class MissingClientsError(FedloomError):
    """The server has given up waiting for clients that the run needs."""


class NotAMemberError(InputError):
    """The run has finished, and this client did not take part in it with its present data."""


class NeverCountedError(FedloomError):
    """The run has finished, and the server refused every update from this client."""


class ClientBudgetExhausted(Exception):
    """A client has used up its own privacy budget. The message says how much it has spent."""


class WorkCancelled(BaseException):
    """Raised to stop work that was cancelled. `except Exception` does not catch it."""
