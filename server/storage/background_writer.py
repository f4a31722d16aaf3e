"""Writing a simulation's checkpoints while later rounds train.

A crash may lose the last rounds, so this is only for a run that would repeat them exactly.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

MIN_INTERVAL = 0.4  # Seconds from the start of one write to the start of the next.
MAX_LAG = 1.0  # Training waits if a round that ended this many seconds ago is not yet stored.


class BackgroundWriter:
    """Calls a function that stores the latest checkpoint, one call at a time.

    Rounds that end during a write, or soon after one, are stored together by the next.
    """

    def __init__(self, write_latest: Callable[[], Awaitable[None]]) -> None:
        self._write_latest = write_latest
        self._task: asyncio.Task[None] | None = None
        self._unstored: list[float] = []  # When each round ended that is not yet on disk.
        self._next_write = 0.0  # On the monotonic clock.
        self._is_awaited = asyncio.Event()

    @property
    def is_behind(self) -> bool:
        """Return whether a round has ended that is not yet on disk."""
        return bool(self._unstored)

    async def request_write(self) -> None:
        """Note that a round has ended, and wait only if the disk has fallen too far behind.

        Raises the error of an earlier write, if that has failed.
        """
        if self._task and self._task.done():
            await self.finish()
        self._unstored.append(time.monotonic())
        self._task = self._task or asyncio.create_task(self._write_all())
        if self._unstored[-1] - self._unstored[0] > MAX_LAG:
            await self.finish()

    async def finish(self) -> None:
        """Wait until every round that has ended is on disk, or raise the error of its write."""
        if task := self._task:
            self._task = None
            self._is_awaited.set()
            await task
            self._is_awaited.clear()

    async def _write_all(self) -> None:
        while self._unstored:
            if (pause := self._next_write - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_awaited.wait(), pause)
            self._next_write = time.monotonic() + MIN_INTERVAL
            covered = len(self._unstored)
            await self._write_latest()
            del self._unstored[:covered]
