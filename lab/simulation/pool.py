"""Where jobs run: on worker processes of this machine, or on a Ray cluster."""

import asyncio
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import cloudpickle

from ...common.errors import FedloomError, InputError
from ...common.host import cores
from ...common.settings import Experiment, Machine, Workers
from ...common.tasks.own_code import OwnCode
from ..launcher import follow_parent, preload, sheltered
from .jobs import Job, Material, Setup, forget

TRIES = 4  # for a job whose worker dies

T = TypeVar("T")


class Pool(Protocol):
    size: int  # jobs that run at once

    async def run(self, job: Job[T]) -> T: ...
    def close(self) -> None: ...


@contextmanager
def open_pool(workers: Workers, machine: Machine, most: int = sys.maxsize) -> Iterator[Pool]:
    """Call this before the process uses a GPU or threads: it may fork."""
    pool: Pool
    if workers.ray_address:
        from .ray_pool import RayPool

        pool = RayPool(workers.ray_address, workers.workers, machine)
    else:
        pool = ProcessPool(min(_size(workers, machine), most), workers.method)
    with closing(pool):
        yield pool


@contextmanager
def open_own_pool(
    workers: Workers, experiment: Experiment, machine: Machine, parts: OwnCode
) -> Iterator[tuple[Pool, Setup]]:
    """A pool for a Python program's own model and data, and the setup for jobs on it."""
    setup = Setup(experiment, machine, None) if parts.train else Setup.of(experiment, machine)
    most = 1 if experiment.mode.centralised else experiment.data.clients
    with tempfile.TemporaryDirectory(prefix="fedloom-") as folder:
        setup = replace(setup, parcel=Path(folder, "parts"))
        assert setup.parcel
        try:
            if min(_size(workers, machine), most) == 1 and not workers.ray_address:
                with closing(ThreadPool(Material.of(setup.dataset, machine, parts))) as thread:
                    yield thread, setup
                return
            _pack(replace(parts, test=None), setup.parcel)
            # The program may have used threads or a GPU already, so it is too late to fork.
            spawning = workers.model_copy(update={"start_method": workers.start_method or "spawn"})
            with open_pool(spawning, machine, most) as pool:
                yield pool, setup
        finally:
            forget(setup)


def _pack(parts: OwnCode, parcel: Path) -> None:
    """cloudpickle carries even a class from a notebook's cell, to the user's own workers only."""
    try:
        parcel.write_bytes(cloudpickle.dumps(parts))
    except Exception as error:
        raise InputError(
            f"The model or data cannot be sent to worker processes ({error}). With workers=1 they "
            "stay in this one."
        ) from error


class ThreadPool:
    """One worker inside this process: it starts at once, and a debugger can follow it."""

    size = 1

    def __init__(self, material: Material) -> None:
        self._material, self._executor = material, ThreadPoolExecutor(1)

    async def run(self, job: Job[T]) -> T:
        return await asyncio.wrap_future(self._executor.submit(job, self._material))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class ProcessPool:
    def __init__(self, size: int, method: str) -> None:
        self.size = min(size, 61) if sys.platform == "win32" else size  # Windows waits on no more.
        if method == "fork":
            preload()
        self._executor = self._start(method)

    def _start(self, method: str) -> ProcessPoolExecutor:
        context = multiprocessing.get_context(method)
        executor = ProcessPoolExecutor(self.size, context, initializer=follow_parent)
        with sheltered(method):
            for _ in range(self.size):  # An executor starts its processes only when it gets work.
                executor.submit(int)
        return executor

    async def run(self, job: Job[T]) -> T:
        for _ in range(TRIES):
            executor = self._executor
            try:
                return await asyncio.wrap_future(executor.submit(_work, job))
            except BrokenProcessPool:
                if self._executor is executor:
                    self._executor = self._start("spawn")  # It is too late to fork safely.
        raise FedloomError(
            f"A worker process died {TRIES} times in a row. If memory ran out, lower --workers. "
            "Run the same command to resume."
        )

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)


def _work(job: Job[T]) -> T:
    return job(job.setup.material())


def _size(workers: Workers, machine: Machine) -> int:
    return workers.workers or max(1, cores() // machine.threads)
