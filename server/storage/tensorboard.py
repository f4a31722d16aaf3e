"""The metrics once more, for TensorBoard."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import InputError
from ..state import Row


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise InputError(
                "tensorboard needs its extra: pip install '.[tensorboard]'."
            ) from error
        # It is all written afresh from the checkpoint, so a crash leaves no round out or doubled.
        shutil.rmtree(folder, ignore_errors=True)
        self._writer, self._written = SummaryWriter(str(folder)), 0

    def catch_up(self, rows: Sequence[Row]) -> None:
        for row in rows[self._written :]:
            for name, value in row.items():
                if isinstance(value, int | float) and name not in ("round", "seed"):
                    self._writer.add_scalar(name, value, row["round"])
        self._written = len(rows)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
