"""Temporary: the old names for the members of `RunFolder`."""

from typing import Any

from .checkpoint import Checkpoint
from .result_files import TensorBoardWriter
from .run_folder import RunFolder


class Record:
    def __init__(
        self,
        folder: RunFolder,
        checkpoint: Any = None,
        output: Any = None,
        driver: Any = None,
        to_store: Any = None,
    ) -> None:
        if driver:
            folder.output, folder._before_save = output, to_store
            folder._events, folder._worker = driver.events, driver._worker
            driver.events.listeners.append(folder.event_log.append)
            if output.tensorboard:
                folder._tensorboard = TensorBoardWriter(folder.path / "tensorboard")
        self.folder, self.output, self.journal = folder, folder.output, folder.journal
        self.log, self.store = folder.event_log, folder.commit
        self.catch_up, self.watch = folder.flush, folder.watch

    @property
    def checkpoint(self) -> Checkpoint:
        return self.folder.checkpoint

    @checkpoint.setter
    def checkpoint(self, checkpoint: Checkpoint) -> None:
        self.folder.checkpoint = checkpoint

    def close(self) -> None:
        pass
