"""The interface of a worker pool, and a pool with one thread. `workers.py` chooses the pool."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from ...common.errors import WorkCancelled
from ...common.updates.weights import bytes_of
from .work_items import WorkerData, WorkItem

MAX_ATTEMPTS = 4  # How often a work item is run if its worker keeps dying.
STOP_SECONDS = 2  # How long to wait for the current batch when a thread is told to stop.

T = TypeVar("T")


class Pool(Protocol):
    """A set of workers that run the pieces of a simulation, such as some clients' training."""

    size: int  # The number of work items that run at once.

    async def run(self, item: WorkItem[T]) -> T:
        """Run a piece of simulation work on a free worker, and return its result."""

    def close(self) -> None:
        """Stop the simulation work that is running, without waiting for it to finish."""


class TensorPickler(pickle.Pickler):
    """A pickler that writes a tensor's values straight from its memory.

    PyTorch's own pickling would copy them, along with all the storage that the tensor is a view of.
    """

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided:
            values = pickle.PickleBuffer(bytes_of(value.detach().resolve_conj().contiguous()))
            return _rebuild_tensor, (values, value.dtype, tuple(value.shape))
        return NotImplemented


def _rebuild_tensor(values: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not values:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(values, dtype=dtype).view(shape)


class ThreadPool:
    """A pool with one worker thread in this process. It starts at once, and is easy to debug."""

    size = 1

    def __init__(self, worker_data: WorkerData) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._closed = threading.Event()
        self._material = replace(worker_data, on_step=self._raise_if_closed)

    async def run(self, item: WorkItem[T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(item, self._material))

    def close(self) -> None:
        self._closed.set()
        wait([self._executor.submit(int)], STOP_SECONDS)
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _raise_if_closed(self, done: float) -> None:
        if self._closed.is_set():
            raise WorkCancelled
