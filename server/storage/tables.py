"""The run's CSV files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...common.files import replace
from ...common.spreadsheets import csv_bytes, csv_lines
from ..state import Row

COLUMNS = (
    *("round", "test_accuracy", "test_loss", "train_loss", "participants", "dropped", "samples"),
    *("seconds", "bytes_up", "bytes_down", "model_sha256", "lr", "local_epochs", "fraction"),
    *("alpha", "seed", "partition_hash"),
)


class MetricsTable:
    """metrics.csv. New rows are appended, unless they bring a new column or it has been edited."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = dict.fromkeys(COLUMNS)
        self._written, self._last = 0, Row()
        self._stamp: tuple[int, int] | None = None  # of the file as it was left

    def write(self, rows: Sequence[Row]) -> None:
        """Only the last row that was written may have changed since. Raises OSError."""
        new, width = rows[max(self._written - 1, 0) :], len(self._columns)
        self._columns |= dict.fromkeys(name for row in new for name in row)
        stamp, self._stamp = self._stamp, None  # If this fails, the next call starts afresh.
        untouched = stamp and self._path.exists() and stamp == self._look()
        if untouched and width == len(self._columns) and new[0] is self._last:
            self._append(csv_lines(self._cells(new[1:])))
        else:
            replace(self._path, csv_bytes(list(self._columns), self._cells(rows)), patience=0)
        self._written, self._last, self._stamp = len(rows), rows[-1], self._look()

    def _append(self, lines: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                file.truncate(size)  # Half a row would read as wrong figures.
                raise

    def _cells(self, rows: Sequence[Row]) -> list[list[object]]:
        return [[row.get(name) for name in self._columns] for row in rows]

    def _look(self) -> tuple[int, int]:
        found = self._path.stat()
        return found.st_size, found.st_mtime_ns


def partition_csv(counts: Mapping[str, Sequence[int]]) -> bytes:
    rows = ([shard, *row] for shard, row in enumerate(zip(*counts.values(), strict=True)))
    return csv_bytes(["shard", *counts], rows)
