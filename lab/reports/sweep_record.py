"""The file sweep.json, which lists the runs to show in the report of a sweep of experiments.

With it, `fedloom report` leaves out the runs that only tried hyperparameters, and has the user's
labels and target accuracy.
"""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ...common.errors import InputError
from ...server.monitoring.view import TunedSetting

SWEEP_FILE = "sweep.json"


class SweepEntry(BaseModel, frozen=True):
    """One run that is shown in the results of a sweep, which is a series of experiments."""

    folder: str  # Its name within the sweep's folder.
    label: str = ""
    tuned: tuple[TunedSetting, ...] = ()


class SweepRecord(BaseModel):
    """The content of sweep.json: the runs to show in a sweep's results, and a target accuracy.

    The report says how many rounds each run needed to reach that accuracy.
    """

    runs: Sequence[SweepEntry] = ()
    report_target: float | None = None

    @property
    def is_needed(self) -> bool:
        """Return whether sweep.json must be written, since a report would differ without it."""
        return bool(self.report_target) or any(run.label or run.tuned for run in self.runs)

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        """Read a folder's sweep.json. The result is empty if there is no such file."""
        path = folder / SWEEP_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.is_file() else cls()
        except (OSError, ValidationError) as error:
            raise InputError(f"{path} is damaged. Run the sweep again, which writes it.") from error
