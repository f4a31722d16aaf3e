"""Jobs on worker processes of this machine, any of which may be killed at any moment.

Each worker has a line of its own. The standard library's pools share one, in which half an answer
from a killed worker blocks every reader for ever.
"""

import asyncio
import multiprocessing
import pickle
import queue
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from ...common.errors import Abandoned, FedloomError
from ..children import follow_parent, preload, sheltered
from .jobs import Job
from .pool import TRIES, TensorPickler

BROKEN = (EOFError, OSError, pickle.UnpicklingError)

T = TypeVar("T")


class ProcessPool:
    def __init__(self, size: int, method: str) -> None:
        if method == "fork":
            preload()
        self.size, self._closed, self._changing = size, False, threading.Lock()
        self._workers = [_Worker(method, place) for place in range(size)]
        self._idle = queue.SimpleQueue[int]()
        for place in range(size):
            self._idle.put(place)
        self._threads = ThreadPoolExecutor(size, "fedloom-pipe")

    async def run(self, job: Job[T]) -> T:
        succeeded, outcome = await asyncio.wrap_future(self._threads.submit(self._run, job))
        if not succeeded:
            raise outcome
        result: T = outcome
        return result

    def can(self, job: Job[T], expected: T) -> bool:
        """Whether a worker does this job, with that result."""
        with suppress(*BROKEN):
            return bool(self._workers[0].ask(job) == (True, expected))
        return False

    def close(self) -> None:
        with self._changing:
            self._closed = True
            for worker in self._workers:
                worker.process.kill()
            for worker in self._workers:
                worker.process.join()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, job: Job[Any]) -> Any:
        place = self._idle.get()
        try:
            for _ in range(TRIES):
                with suppress(*BROKEN):
                    return self._workers[place].ask(job)
                self._replace(place)
        finally:
            self._idle.put(place)
        raise FedloomError(
            f"A worker process died {TRIES} times in a row. If memory ran out, lower --workers. "
            "Run the same command to resume."
        )

    def _replace(self, place: int) -> None:
        with self._changing:
            if self._closed:
                raise Abandoned
            self._workers[place].process.kill()
            self._workers[place].process.join()
            self._workers[place] = _Worker("spawn", place)  # It is too late to fork safely.


class _Worker:
    def __init__(self, method: str, place: int) -> None:
        context: Any = multiprocessing.get_context(method)
        ours, theirs = socket.socketpair()
        with ours, theirs:  # Only with their end closed here does its death close the line.
            self.process, self._line = (
                context.Process(target=_work, args=(theirs, place)),
                _Line(ours),
            )
            with sheltered(method):
                self.process.start()

    def ask(self, job: Job[Any]) -> Any:
        """Raises one of BROKEN if the worker is dead, or dies."""
        self._line.send(job)
        return self._line.receive()


class _Line:
    """Pickles straight to and from a socket. multiprocessing's pipes would copy each answer
    several times, and put its tensors in shared memory, with a file open for each."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever socket.setdefaulttimeout the user's program has called
        self._file = end.makefile("rwb")

    def send(self, value: object) -> None:
        TensorPickler(self._file, pickle.HIGHEST_PROTOCOL).dump(value)
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)


def _work(end: socket.socket, place: int) -> None:
    follow_parent(place)
    line = _Line(end)
    with suppress(*BROKEN):
        while True:
            line.send(_outcome(line.receive()))


def _outcome(job: Job[Any]) -> tuple[bool, Any]:
    try:
        return True, job(job.setup.material())
    except FedloomError as error:
        return False, error
    except Exception as error:
        portable: Exception = RuntimeError(repr(error))
        with suppress(Exception):
            portable = pickle.loads(pickle.dumps(error))
        portable.add_note(f"In a worker:\n{traceback.format_exc()}")
        return False, portable
