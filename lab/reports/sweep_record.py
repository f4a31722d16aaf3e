"""sweep.json: what a sweep's report needs to know, and the runs' own folders do not show.

With it, `fedloom report` leaves out the trials of tuning, and has the user's labels and target.
"""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ...common.errors import InputError
from ...server.monitoring.view import TunedSetting

SWEEP_FILE = "sweep.json"


class SweepEntry(BaseModel, frozen=True):
    """One run that counts in a sweep's table."""

    folder: str  # Its name within the sweep's folder.
    label: str = ""
    tuned: tuple[TunedSetting, ...] = ()


class SweepRecord(BaseModel):
    """The runs that count in a sweep's table, and the accuracy to count their rounds to."""

    runs: Sequence[SweepEntry] = ()
    report_target: float | None = None

    @property
    def is_needed(self) -> bool:
        """Return whether a report would differ without this record."""
        return bool(self.report_target) or any(run.label or run.tuned for run in self.runs)

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        """Read the record in a folder. It is empty if the folder has none."""
        path = folder / SWEEP_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.is_file() else cls()
        except (OSError, ValidationError) as error:
            raise InputError(f"{path} is damaged. Run the sweep again, which writes it.") from error
