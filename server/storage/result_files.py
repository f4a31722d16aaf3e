"""Writers for the files in a run folder that people use: the metrics, the partition and the model.

`RunFolder` decides when each file is written. Every writer here raises OSError if it cannot write.
"""

import time
from collections.abc import Mapping, Sequence

from ...common.errors import InputError
from ...common.job import Row
from ...common.output_folder import OutputFolder
from ...common.privacy.small_counts import WITHHELD_CLASS
from ...common.safe_csv import csv_bytes, csv_lines
from ...common.threshold import as_metadata
from ...common.updates.weights import Weights
from ...common.updates.zero_copy import SafetensorsView

# The first columns of metrics.csv. Any others follow in the order in which they first appear.
COLUMNS = (
    *("round", "test_accuracy", "test_loss", "train_loss", "participants", "dropped", "samples"),
    *("seconds", "bytes_up", "bytes_down", "model_sha256", "lr", "local_epochs", "fraction"),
    *("alpha", "seed", "partition_hash"),
)
LARGE_FROZEN_BYTES = 16 << 20
MAX_WRITING_SHARE = 0.05  # of the run's time, for a model with a large frozen base


def write_model(
    folder: OutputFolder, name: str, weights: Weights, threshold: float | None = None
) -> None:
    """Save weights as a safetensors file, so that a reader or a crash never meets a mixed model.

    The file is always replaced and never changed in place. A reader that has the old file open, or
    mapped into memory, therefore keeps the old model.
    """
    with folder.open(name, timeout=0) as file:
        file.writelines(SafetensorsView(weights, metadata=as_metadata(threshold)).pieces)


class LatestModelWriter:
    """Writes model.safetensors, and limits how often if the model is mostly a large frozen base.

    Each write costs the whole base, which can take longer than a round that trains only a head.
    Such a model is written again only after a pause that is proportional to the last write's time.
    """

    def __init__(self, folder: OutputFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._due_at = 0.0  # on the monotonic clock

    @property
    def is_due(self) -> bool:
        """Return whether enough time has passed since model.safetensors was last written."""
        return time.monotonic() >= self._due_at

    def write(
        self, weights: Weights, frozen_names: frozenset[str], threshold: float | None = None
    ) -> None:
        """Replace model.safetensors with these weights, however recently it was written."""
        started = time.monotonic()
        write_model(self._folder, self._name, weights, threshold)
        frozen_bytes = sum(weights[name].nbytes for name in frozen_names)
        total_bytes = sum(tensor.nbytes for tensor in weights.values())
        if frozen_bytes >= max(LARGE_FROZEN_BYTES, total_bytes / 2):
            self._due_at = started + (time.monotonic() - started) / MAX_WRITING_SHARE


class MetricsCsvWriter:
    """Keeps metrics.csv up to date, by appending new rows where it can.

    The file is written again in full if a row brings a new column, if the last row has changed, or
    if another program has edited the file.
    """

    def __init__(self, folder: OutputFolder, name: str) -> None:
        self._folder = folder
        self._name = name
        self._path = folder.path / name
        self._columns = dict.fromkeys(COLUMNS)  # an ordered set
        self._rows_written = 0
        self._last_row = Row()
        self._file_stamp: tuple[int, int] | None = None  # as the last write left the file

    def write(self, rows: Sequence[Row]) -> None:
        """Update metrics.csv so that it holds `rows`.

        Since the previous call, the caller may have added rows and changed the row that was last.
        A change to any earlier row is not noticed.
        """
        tail = rows[max(self._rows_written - 1, 0) :]  # the last row written, and the new ones
        old_width = len(self._columns)
        self._columns |= dict.fromkeys(name for row in tail for name in row)
        is_unedited = self._path.exists() and self._file_stamp == self._stamp()
        self._file_stamp = None  # If this write fails, the next one writes the whole file.
        if is_unedited and old_width == len(self._columns) and tail[0] is self._last_row:
            self._append(csv_lines(self._cells(tail[1:])))
        else:
            content = csv_bytes(list(self._columns), self._cells(rows))
            self._folder.write(self._name, content, timeout=0)
        self._rows_written = len(rows)
        self._last_row = rows[-1]
        self._file_stamp = self._stamp()

    def _append(self, lines: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            old_size = file.tell()
            try:
                while lines:
                    lines = lines[file.write(lines) :]
            except OSError:
                file.truncate(old_size)  # Half a row would read as wrong numbers.
                raise

    def _cells(self, rows: Sequence[Row]) -> list[list[object]]:
        return [[row.get(name) for name in self._columns] for row in rows]

    def _stamp(self) -> tuple[int, int]:
        """Return the file's size and modification time, which change when it is edited."""
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


class TensorBoardWriter:
    """Logs the numeric metrics of each round to a folder for TensorBoard."""

    def __init__(self, folder: OutputFolder, name: str) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise InputError(
                "tensorboard needs its extra: pip install '.[tensorboard]'."
            ) from error
        # All rounds are logged again from the checkpoint, so a crash leaves none out or doubled.
        self._writer = SummaryWriter(str(folder.empty_subfolder(name)))
        self._rows_written = 0

    def write(self, rows: Sequence[Row]) -> None:
        """Log to TensorBoard the metrics of the rounds that have not been logged yet."""
        for row in rows[self._rows_written :]:
            for name, value in row.items():
                if isinstance(value, int | float) and name not in ("round", "seed"):
                    self._writer.add_scalar(name, value, row["round"])
        self._rows_written = len(rows)
        self._writer.flush()

    def close(self) -> None:
        """Flush and close TensorBoard's event file."""
        self._writer.close()


def writers_csv(writers: Sequence[str]) -> bytes:
    """Return the content of writers.csv, which names the source of each shard's data.

    It is for data that is split by its real origin, such as the writer of each handwritten digit.
    """
    return csv_bytes(["shard", "writer"], map(list, enumerate(writers)))


def partition_csv(counts: Mapping[str, Sequence[int]]) -> bytes:
    """Return the content of partition.csv, which has each shard's number of samples by class.

    The cells of the classes are empty for a site that withholds these numbers.
    """
    rows: list[list[int | None]] = []
    for shard, numbers in enumerate(zip(*counts.values(), strict=True)):
        cells: dict[str, int | None] = dict(zip(counts, numbers, strict=True))
        if withheld := cells.get(WITHHELD_CLASS):
            cells = dict.fromkeys(counts) | {WITHHELD_CLASS: withheld}
        rows.append([shard, *cells.values()])
    return csv_bytes(["shard", *counts], rows)
