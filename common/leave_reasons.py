"""The fixed list of reasons that a client can give the server for leaving a run.

Only the reason's number is sent, so no file name, column name or value leaves the site with it.
`client/leaving.py` chooses the reason.
"""

from enum import StrEnum, auto


class LeaveReason(StrEnum):
    """Why a client has left. Each has a value of the same name in `Leave` of federation.proto."""

    OTHER = auto()
    WITHHELD = auto()
    STOPPED = auto()
    OTHER_RUN = auto()
    UNMET_TERMS = auto()
    BUDGET_SPENT = auto()
    WRONG_FILES = auto()
    MISSING_FILE = auto()
    MISSING_PACKAGE = auto()
    MISSING_COLUMN = auto()
    UNUSABLE_DATA = auto()
    TOO_FEW_ROWS = auto()
    OTHER_CLASSES = auto()
    DATA_CHANGED = auto()
    CODE_CHANGED = auto()
    CODE_FAILED = auto()
    OUT_OF_MEMORY = auto()
    PREFLIGHT = auto()
    BAD_ROW = auto()
    NAN_IN_DATA = auto()

    @property
    def text(self) -> str:
        """The words that follow "north left: " in a message."""
        return _TEXTS[self]


PREFLIGHT_FAILED = "it has failed its preflight check"
_TEXTS = {
    LeaveReason.OTHER: "it had an error, which its own terminal shows",
    LeaveReason.WITHHELD: "it had an error, which under DP only its own terminal shows",
    LeaveReason.STOPPED: "its user stopped it",
    LeaveReason.OTHER_RUN: "it belongs to an earlier run, and was started without --stay",
    LeaveReason.UNMET_TERMS: "the run does not meet its privacy requirements",
    LeaveReason.BUDGET_SPENT: "its privacy budget does not cover another round",
    LeaveReason.WRONG_FILES: "it was not started with the kind of data or code that the run needs",
    LeaveReason.MISSING_FILE: "a file that it needs does not exist",
    LeaveReason.MISSING_PACKAGE: "a Python package that it needs is not installed",
    LeaveReason.MISSING_COLUMN: "its table lacks a column that the run needs",
    LeaveReason.UNUSABLE_DATA: "its data cannot be read, or does not fit the run",
    LeaveReason.TOO_FEW_ROWS: "it has fewer than five rows to train on",
    LeaveReason.OTHER_CLASSES: "it numbers its classes differently from the server",
    LeaveReason.DATA_CHANGED: "its data has changed since it took part",
    LeaveReason.CODE_CHANGED: "its code has changed since it took part",
    LeaveReason.CODE_FAILED: "its own code raised an exception",
    LeaveReason.OUT_OF_MEMORY: "it ran out of memory",
    LeaveReason.PREFLIGHT: f"{PREFLIGHT_FAILED}: its model or its code does not work on its data",
    LeaveReason.BAD_ROW: f"{PREFLIGHT_FAILED}: a label or an input does not fit the model",
    LeaveReason.NAN_IN_DATA: f"{PREFLIGHT_FAILED}: its data has a NaN or an infinity",
}
