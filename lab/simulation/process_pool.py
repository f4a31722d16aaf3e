"""A pool of worker processes on this machine, any of which may be killed at any moment.

Each worker has a socket of its own. The standard library's pools share one pipe, in which half an
answer from a killed worker blocks every reader forever.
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

from ...common.errors import FedloomError, WorkCancelled
from ..child_processes import exit_with_parent, isolated_spawn, preload
from .pool import MAX_ATTEMPTS, TensorPickler
from .work_items import WorkItem

CONNECTION_ERRORS = (EOFError, OSError, pickle.UnpicklingError)

T = TypeVar("T")


class ProcessPool:
    """A pool of worker processes that replaces a dead worker and reruns its interrupted work."""

    def __init__(self, size: int, method: str) -> None:
        if method == "fork":
            preload()
        self.size = size
        self._closed = False
        self._lock = threading.Lock()
        self._workers = [_Worker(method, index) for index in range(size)]
        self._idle = queue.SimpleQueue[int]()
        for index in range(size):
            self._idle.put(index)
        self._threads = ThreadPoolExecutor(size, "fedloom-pipe")

    async def run(self, item: WorkItem[T]) -> T:
        succeeded, outcome = await asyncio.wrap_future(self._threads.submit(self._run, item))
        if not succeeded:
            raise outcome
        result: T = outcome
        return result

    def gives_result(self, item: WorkItem[T], expected: T) -> bool:
        """Return whether a worker can run a piece of work, and its result equals a given value."""
        with suppress(*CONNECTION_ERRORS):
            return bool(self._workers[0].ask(item) == (True, expected))
        return False

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.process.kill()
            for worker in self._workers:
                worker.process.join()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, item: WorkItem[Any]) -> Any:
        index = self._idle.get()
        try:
            for _ in range(MAX_ATTEMPTS):
                with suppress(*CONNECTION_ERRORS):
                    return self._workers[index].ask(item)
                self._replace(index)
        finally:
            self._idle.put(index)
        raise FedloomError(
            f"A worker process died {MAX_ATTEMPTS} times in a row. If memory ran out, lower "
            "--workers. Run the same command to resume."
        )

    def _replace(self, index: int) -> None:
        with self._lock:
            if self._closed:
                raise WorkCancelled
            self._workers[index].process.kill()
            self._workers[index].process.join()
            self._workers[index] = _Worker("spawn", index)  # It is too late to fork safely.


class _Worker:
    def __init__(self, method: str, index: int) -> None:
        context: Any = multiprocessing.get_context(method)
        ours, theirs = socket.socketpair()
        # The worker's death closes the connection only if its end is closed in this process.
        with ours, theirs:
            self.process = context.Process(target=_work, args=(theirs, index))
            self._socket = _PickleSocket(ours)
            with isolated_spawn(method):
                self.process.start()

    def ask(self, item: WorkItem[Any]) -> Any:
        """Run a piece of work on this worker. Raises one of CONNECTION_ERRORS if it has died."""
        self._socket.send(item)
        return self._socket.receive()


class _PickleSocket:
    """A socket that sends and receives pickled objects.

    multiprocessing's pipes would copy each answer several times, and would put its tensors in
    shared memory, with an open file for each.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # The user's program may have set a default timeout.
        self._file = end.makefile("rwb")

    def send(self, value: object) -> None:
        TensorPickler(self._file, pickle.HIGHEST_PROTOCOL).dump(value)
        self._file.flush()

    def receive(self) -> Any:
        return pickle.load(self._file)


def _work(end: socket.socket, index: int) -> None:
    exit_with_parent(index)
    connection = _PickleSocket(end)
    with suppress(*CONNECTION_ERRORS):
        while True:
            connection.send(_run_item(connection.receive()))


def _run_item(item: WorkItem[Any]) -> tuple[bool, Any]:
    try:
        return True, item(item.setup.load_data())
    except FedloomError as error:
        return False, error
    except Exception as error:
        portable: Exception = RuntimeError(repr(error))
        with suppress(Exception):
            portable = pickle.loads(pickle.dumps(error))
        portable.add_note(f"In a worker:\n{traceback.format_exc()}")
        return False, portable
