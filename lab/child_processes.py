"""Helpers for starting child processes that ignore Ctrl-C and end when their parent does."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from ..common import host


def preload() -> None:
    """Import the client's modules before forking, so that the children share that memory."""
    from ..client import client, setup  # noqa: F401

    gc.freeze()  # The collector would write to every object, and so copy every page.


@contextmanager
def isolated_spawn(method: str) -> Iterator[None]:
    """Make children that are spawned in this block ignore Ctrl-C and skip the main script.

    A spawned child imports for seconds before it can set its own signal handlers. It would also run
    the user's script again, which may have no `if __name__ == "__main__"` guard.
    """
    with ExitStack() as stack:
        if method == "spawn":
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")
            if threading.current_thread() is threading.main_thread():
                handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
                stack.callback(signal.signal, signal.SIGINT, handler)
        yield


def exit_with_parent(local_rank: int | None = None) -> None:
    """Set up a child process to ignore Ctrl-C, and to exit when its parent dies.

    `local_rank` is the child's index among those that train, which decides its GPU.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    host.keep_freed_memory()
    host.local_rank = local_rank
    # The parent has already shown PyTorch's long warning about GPUs that it cannot use.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.cuda$")

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
