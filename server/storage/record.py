"""The run as it stands, kept in step with its folder. The checkpoint is the truth."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...common.settings import Output
from ..coordination.driver import Driver
from .checkpoint import Checkpoint
from .event_log import EventLog
from .journal import Journal
from .results import Results
from .run_folder import RunFolder
from .tensorboard import TensorBoard

WATCH_SECONDS = 1
LAST_TRY_SECONDS = 2  # for each locked file, once training is over


class Record:
    def __init__(
        self,
        folder: RunFolder,
        checkpoint: Checkpoint,
        output: Output,
        driver: Driver,
        to_store: Callable[[Checkpoint], Checkpoint],
    ) -> None:
        """`to_store` turns a checkpoint into the one that goes to the disk."""
        self.folder, self.checkpoint, self.output = folder, checkpoint, output
        self._driver, self._to_store = driver, to_store
        self.journal = Journal(checkpoint.notes, lambda: self._save(self.checkpoint))
        self._results = Results(folder, checkpoint, output.keep_every)
        self._board = TensorBoard(folder.path / "tensorboard") if output.tensorboard else None
        self._lagging: list[str] = []
        self.log = EventLog(folder)
        driver.events.listeners.append(self.log.record)

    def close(self) -> None:
        self.log.close()
        if self._board:
            self._board.close()

    async def store(self, checkpoint: Checkpoint) -> None:
        """Make this the run's checkpoint, and then bring the results up to date."""
        await self._save(checkpoint)
        lagging = await self._driver.compute(partial(self._results.publish, self.checkpoint))
        for name in set(lagging) - set(self._lagging):
            text = f"Cannot write {name}; is it open in another program? It will catch up."
            self._driver.events.say("warning", text, about="results", files=[name])
        self._lagging = lagging
        if self._board:
            await self._driver.compute(partial(self._board.catch_up, checkpoint.metrics))

    async def catch_up(self) -> None:
        """A last try at the results that lag behind."""
        if lagging := await self._driver.compute(partial(self._results.catch_up, LAST_TRY_SECONDS)):
            text = f"Still cannot write {', '.join(lagging)}. Run the same command to catch up."
            self._driver.events.say("warning", text, about="results", files=lagging)

    async def watch(self) -> None:
        """Raises FedloomError when the folder is deleted, even if no round is under way."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await asyncio.to_thread(self.folder.check)

    async def _save(self, checkpoint: Checkpoint) -> None:
        checkpoint = self._to_store(replace(checkpoint, notes=self.journal.notes))
        await self._driver.compute(partial(self.folder.save, checkpoint))
        self.checkpoint = checkpoint
