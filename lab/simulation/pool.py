"""What a pool of workers does, and the simplest one. `workers.py` chooses among them."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from ...common.errors import Abandoned
from .jobs import Job, Material

TRIES = 4  # for a job whose worker dies
PATIENCE = 2  # seconds to wait for a batch to end, when a thread is told to stop
SUMS = (torch.int32, torch.int64, torch.float64)

T = TypeVar("T")


class Pool(Protocol):
    size: int  # jobs that run at once

    async def run(self, job: Job[T]) -> T: ...

    def close(self) -> None:
        """End the jobs that are under way, without waiting for them."""


class SumPickler(pickle.Pickler):
    """Sends a partial sum's tensors as arrays. PyTorch would send all the memory that each is a
    part of, and copy it on the way."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor and value.dtype in SUMS and value.is_cpu:
            return torch.from_numpy, (value.detach().numpy(),)
        return NotImplemented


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
