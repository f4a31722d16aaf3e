"""What a pool of workers does, and the simplest one. `workers.py` chooses among them."""

import asyncio
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch

from ...common.errors import Abandoned
from ...common.updates.weights import bytes_of
from .jobs import Job, Material

TRIES = 4  # for a job whose worker dies
PATIENCE = 2  # seconds to wait for a batch to end, when a thread is told to stop

T = TypeVar("T")


class Pool(Protocol):
    size: int  # jobs that run at once

    async def run(self, job: Job[T]) -> T: ...

    def close(self) -> None:
        """End the jobs that are under way, without waiting for them."""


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
