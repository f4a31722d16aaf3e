"""Real client processes on this machine, for `fedloom run`."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, Self

from ..client.transport.join import join
from ..client.transport.worker import Worker, loader_for
from ..common.errors import FedloomError
from ..common.host import keep_freed_memory
from ..common.invite import Invite
from ..common.settings import Access, Belongings, Launch, Machine, Protection, Stay, Target


class LocalClients:
    """Processes that wait until `release` tells them where the server is.

    Create them before this process uses gRPC, a GPU or threads: none of those survives a fork.
    """

    def __init__(self, number: int, launch: Launch, machine: Machine, own: Belongings) -> None:
        context: Any = multiprocessing.get_context(launch.method)
        if launch.method == "fork":
            preload()
        self.processes: list[multiprocessing.Process] = []
        self._pipes: list[Connection] = []
        for index in range(number):
            theirs, ours = context.Pipe(duplex=False)
            process = context.Process(
                target=_client, args=(theirs, index, machine, own), daemon=True
            )
            with sheltered(launch.method):
                process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def release(self, invite: Invite, insecure: bool) -> None:
        # Through a pipe, since other users can read a command line.
        for pipe in self._pipes:
            with suppress(OSError):  # It has been killed already.
                pipe.send((invite.spell(), insecure))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()  # A client keeps nothing on the disk, and may be frozen.
        for process in self.processes:
            process.join()


def preload() -> None:
    """Import once what every client needs. Forked children then share that memory."""
    from ..client import setup as loading  # noqa: F401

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


def follow_parent() -> None:
    """In a child: leave Ctrl-C to the parent, and never outlive it, however it dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    keep_freed_memory()

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _client(pipe: Connection, index: int, machine: Machine, own: Belongings) -> None:
    follow_parent()
    name, status = f"client-{index + 1}", 0
    with suppress(EOFError):
        invite, insecure = pipe.recv()
        worker = Worker(machine, lambda *_: None, loader_for(own, Protection()))
        settings = Target(invite=invite), Access(insecure=insecure), Stay(name=name)
        try:
            asyncio.run(join(*settings, worker, say=lambda _: None))
        except FedloomError as error:
            print(f"{name}: {error}", file=sys.__stderr__, flush=True)
            status = error.exit_status
    os._exit(status)
