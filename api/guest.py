"""Running inside someone else's program, which has its own event loop and its own random state."""

import asyncio
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .common.text import printable


def say(text: str) -> None:
    print(printable(text), flush=True)


@contextmanager
def as_guest() -> Iterator[None]:
    """Leave PyTorch's generator and its switches as they were."""
    cudnn = torch.backends.cudnn
    threads, switches = torch.get_num_threads(), (cudnn.deterministic, cudnn.benchmark)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = switches


def complete(work: Coroutine[Any, Any, None]) -> None:
    """Wait for `work`. It runs on another thread, since a notebook's own already has a loop."""
    begun: Future[asyncio.Task[None]] = Future()
    ended: Future[None] = Future()

    async def main() -> None:
        begun.set_result(task := asyncio.create_task(work))
        await task

    def run() -> None:
        try:
            asyncio.run(main())
        except BaseException as error:
            ended.set_exception(error)
        else:
            ended.set_result(None)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while not ended.done():
            thread.join(0.2)  # On Windows, Ctrl-C does not end a wait that has no limit.
    except KeyboardInterrupt:
        task = begun.result()
        with suppress(RuntimeError):  # It has just ended.
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.exception()
        raise
    ended.result()
