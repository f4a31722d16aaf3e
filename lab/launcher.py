"""Starting real client processes on this machine, for `fedloom run`."""

import asyncio
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..client.home import Lodging
from ..client.transport.join import join
from ..client.transport.worker import Meter, Wishes, Worker, is_untimed, loader_for
from ..common.errors import FedloomError
from ..common.invite import Invite
from ..common.messages import Request, TrainRequest
from ..common.settings import (
    AccessSettings,
    ClientFiles,
    ConnectionSettings,
    MachineSettings,
    PrivacyTerms,
    ProcessSettings,
    ServerAddressSettings,
)
from .children import follow_parent, preload, sheltered

if TYPE_CHECKING:
    from ..client.workload import Answer

# Receives a client's index, and the cause and traceback of its exception if its training raised.
OnTrained = Callable[[int, str, str], None]


class LocalClients:
    """Client processes that start early, and wait until they are told where the server is.

    Create them before this process uses gRPC, a GPU or threads, since none of those survives a
    fork.
    """

    def __init__(
        self, number: int, launch: ProcessSettings, machine: MachineSettings, own: ClientFiles
    ) -> None:
        context: Any = multiprocessing.get_context(launch.method)
        if launch.method == "fork":
            preload()
        self.processes: list[multiprocessing.Process] = []
        self._pipes: list[Connection] = []
        for index in range(number):
            theirs, ours = context.Pipe()
            # A daemon process could not start the workers of a user's DataLoader.
            process = context.Process(target=_client, args=(theirs, index, machine, own))
            with sheltered(launch.method):
                process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def release(self, invite: Invite, insecure: bool, states: Path, on_trained: OnTrained) -> None:
        """Tell the clients where the server is, and the folder for their state."""
        # The invite goes through a pipe, since other users can read a command line.
        for index, pipe in enumerate(self._pipes):
            with suppress(OSError):  # It has been killed already.
                pipe.send((invite.spell(), insecure, states))
            threading.Thread(
                target=self._listen, args=(index, pipe, on_trained), daemon=True
            ).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()  # A client's files survive this, and it may be too frozen to exit.
        for process in self.processes:
            process.join()

    def _listen(self, index: int, pipe: Connection, on_trained: OnTrained) -> None:
        with suppress(EOFError, OSError):
            while True:
                on_trained(index, *pipe.recv())


class _ReportingWorker(Worker):
    """A client that reports its tracebacks to the launcher, as they must not be sent over gRPC."""

    pipe: Connection

    async def answer(self, request: Request, meter: Meter) -> "Answer":
        answer = await super().answer(request, meter)
        if isinstance(request.work, TrainRequest):
            self.pipe.send((answer.cause, answer.traceback))
        return answer


def _client(pipe: Connection, index: int, machine: MachineSettings, own: ClientFiles) -> None:
    follow_parent(index)
    name, status = f"client-{index + 1}", 0
    with suppress(EOFError, ConnectionError):
        invite, insecure, states = pipe.recv()
        loader, wishes = loader_for(own, PrivacyTerms()), Wishes(untimed=is_untimed(own))
        worker = _ReportingWorker(machine, loader, Lodging(states), lambda _: None, wishes=wishes)
        worker.pipe = pipe
        settings = (
            ServerAddressSettings(invite=invite),
            AccessSettings(insecure=insecure),
            ConnectionSettings(name=name),
        )
        try:
            asyncio.run(join(*settings, worker))
        except FedloomError as error:
            print(f"{name}: {error}", file=sys.__stderr__, flush=True)
            status = error.exit_status
    os._exit(status)
