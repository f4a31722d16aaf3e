"""Running fedloom inside a user's program, which has its own event loop and random state."""

import asyncio
import queue
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from .common.device import RNG_LOCK, preserve_rng_state
from .common.errors import WorkCancelled
from .common.host import STOP_SECONDS


@contextmanager
def preserve_global_state() -> Iterator[None]:
    """Restore the random generators, the thread count and the cuDNN flags after the block."""
    cudnn = torch.backends.cudnn
    threads = torch.get_num_threads()
    cudnn_flags = cudnn.deterministic, cudnn.benchmark
    try:
        with ExitStack() as stack, preserve_rng_state():
            yield
            # The generators must not be restored while a call on another thread draws from them.
            stack.enter_context(RNG_LOCK)
    finally:
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = cudnn_flags


class Terminated(SystemExit):
    """Raised in the main thread when SIGTERM arrives during a call to fedloom."""


@contextmanager
def stop_on_sigterm() -> Iterator[None]:
    """Let the block end in an orderly way on SIGTERM, and then let the signal end the process.

    A program that has its own handler for the signal keeps it.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def on_sigterm(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        timer = threading.Timer(STOP_SECONDS, signal.raise_signal, [number])
        timer.daemon = True
        timer.start()
        raise Terminated(128 + number)

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    except Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise  # A container's first process ignores the signal.
    finally:
        if signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class CallingThread:
    """The thread that has called fedloom. It waits for the run, and runs the user's callbacks.

    The run needs a thread of its own, since a notebook's thread already has an event loop. A
    callback must come back to the calling thread: MLflow, for one, knows its active run only there.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_interrupted = False

    def call(self, function: Callable[[Any], object], argument: Any) -> object:
        """Have the calling thread run `function(argument)`, and return the result.

        Use this from another thread, while the calling thread is inside `run`.
        """
        result: Future[object] = Future()

        def call_function() -> None:
            try:
                result.set_result(function(argument))
            except Exception as error:
                result.set_exception(error)

        self._calls.put(call_function)
        while not wait([result], 0.2).done:
            if self._is_interrupted:
                raise WorkCancelled
        return result.result()

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine on a new thread and wait for it. Ctrl-C cancels it."""
        started: Future[asyncio.Task[None]] = Future()
        ended: Future[None] = Future()

        async def main() -> None:
            task = asyncio.create_task(coroutine)
            started.set_result(task)
            await task

        def run_loop() -> None:
            try:
                asyncio.run(main())
            except BaseException as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        ended.add_done_callback(lambda _: self._calls.put(lambda: None))  # This ends the wait.
        threading.Thread(target=run_loop, daemon=True).start()
        try:
            while not ended.done():
                # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
                with suppress(queue.Empty):
                    self._calls.get(timeout=0.2)()
        except (KeyboardInterrupt, SystemExit):
            task = started.result()
            self._is_interrupted = True
            with suppress(RuntimeError):  # The loop may have closed in the meantime.
                task.get_loop().call_soon_threadsafe(task.cancel)
            ended.exception()  # Wait until the run has cleaned up.
            raise
        ended.result()
