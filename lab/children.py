"""Starting child processes that share this one's imports, ignore Ctrl-C, and die with it."""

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
    """Import once what every client needs. Forked children then share that memory."""
    from ..client import seat, setup  # noqa: F401

    gc.freeze()  # The collector would write to every object, and so copy every page.


@contextmanager
def sheltered(method: str) -> Iterator[None]:
    """A child spawned in this block is born ignoring Ctrl-C, for its seconds of importing. Nor
    does it run the user's script again, which may have no `if __name__ == "__main__"`."""
    with ExitStack() as stack:
        if method == "spawn":
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = ModuleType("__main__")
            if threading.current_thread() is threading.main_thread():
                handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
                stack.callback(signal.signal, signal.SIGINT, handler)
        yield


def follow_parent(place: int | None = None) -> None:
    """In a child: leave Ctrl-C to the parent, and never outlive it, however it dies.

    `place` is its number among the children that train.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    host.keep_freed_memory()
    host.place = place
    # PyTorch says at length which GPUs it cannot use. Once, in the parent, is enough.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"torch\.cuda$")

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
