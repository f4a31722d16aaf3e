"""Running inside someone else's program, which has its own event loop and its own random state."""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from .common.device import GENERATORS, generators_kept
from .common.errors import Abandoned
from .common.text import printable


def say(text: str) -> None:
    print(printable(text), flush=True)


@contextmanager
def as_guest() -> Iterator[None]:
    """Leave the random generators and PyTorch's switches as they were."""
    cudnn = torch.backends.cudnn
    threads, switches = torch.get_num_threads(), (cudnn.deterministic, cudnn.benchmark)
    try:
        with ExitStack() as last, generators_kept():
            yield
            last.enter_context(GENERATORS)  # Not while another thread's call is drawing.
    finally:
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = switches


class Host:
    """The thread that has called fedloom. MLflow, for one, knows its run only on that thread."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self.gone = False

    def call(self, function: Callable[[Any], object], argument: Any) -> object:
        """From another thread, while this one waits in `complete`."""
        outcome: Future[object] = Future()

        def run() -> None:
            try:
                outcome.set_result(function(argument))
            except Exception as error:
                outcome.set_exception(error)

        self.calls.put(run)
        while not wait([outcome], 0.2).done:
            if self.gone:
                raise Abandoned
        return outcome.result()


def complete(work: Coroutine[Any, Any, None], host: Host | None = None) -> None:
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

    host = host or Host()
    ended.add_done_callback(lambda _: host.calls.put(lambda: None))
    threading.Thread(target=run, daemon=True).start()
    try:
        while not ended.done():
            with suppress(queue.Empty):  # On Windows, Ctrl-C does not end a wait without a limit.
                host.calls.get(timeout=0.2)()
    except (KeyboardInterrupt, SystemExit):
        task, host.gone = begun.result(), True
        with suppress(RuntimeError):  # It has just ended.
            task.get_loop().call_soon_threadsafe(task.cancel)
        ended.exception()
        raise
    ended.result()
