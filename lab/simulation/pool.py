"""What a pool of workers does, and the simplest one. `workers.py` chooses among them."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Protocol, TypeVar

from ...common.errors import Abandoned
from .jobs import Job, Material

TRIES = 4  # for a job whose worker dies
PATIENCE = 2  # seconds to wait for a batch to end, when a thread is told to stop

T = TypeVar("T")


class Pool(Protocol):
    size: int  # jobs that run at once

    async def run(self, job: Job[T]) -> T: ...

    def close(self) -> None:
        """End the jobs that are under way, without waiting for them."""


class ThreadPool:
    """One worker inside this process: it starts at once, and a debugger can follow it."""

    size = 1

    def __init__(self, material: Material) -> None:
        self._executor, self._closed = ThreadPoolExecutor(1), threading.Event()
        self._material = replace(material, on_step=self._go_on)

    async def run(self, job: Job[T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(job, self._material))

    def close(self) -> None:
        self._closed.set()
        wait([self._executor.submit(int)], PATIENCE)
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _go_on(self, done: float) -> None:
        if self._closed.is_set():
            raise Abandoned
