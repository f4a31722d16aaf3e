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

from ..client.runner import ClientOptions, ClientRunner, WorkProgress, has_untimed_task, make_loader
from ..client.state import RunStateDir
from ..client.transport.join import join
from ..common.errors import FedloomError
from ..common.invite import Invite
from ..common.messages import Request, TrainRequest
from ..common.settings import (
    AccessSettings,
    ClientFiles,
    ConnectionSettings,
    MachineSettings,
    PrivacyTerms,
    ServerAddressSettings,
    StartMethodSettings,
)
from .child_processes import exit_with_parent, isolated_spawn, preload

if TYPE_CHECKING:
    from ..client.handler import HandlerOutput

# Called after a client has trained, with its index, and the summary and traceback of its exception.
# Both texts are empty if the training did not raise one.
OnTrained = Callable[[int, str, str], None]


class ClientProcesses:
    """Client processes on this machine, which start at once and then wait for the server's address.

    Create them before this process uses gRPC, a GPU or threads, since none of those survives a
    fork. Leaving the `with` block kills them.
    """

    def __init__(
        self, count: int, launch: StartMethodSettings, machine: MachineSettings, files: ClientFiles
    ) -> None:
        context: Any = multiprocessing.get_context(launch.method)
        if launch.method == "fork":
            preload()
        self.processes: list[multiprocessing.Process] = []
        self._pipes: list[Connection] = []
        for index in range(count):
            child_end, parent_end = context.Pipe()
            # It is not a daemon process, which could not start the workers of a user's DataLoader.
            process = context.Process(target=_client_main, args=(child_end, index, machine, files))
            with isolated_spawn(launch.method):
                process.start()
            child_end.close()
            self.processes.append(process)
            self._pipes.append(parent_end)

    def connect(
        self, invite: Invite, insecure: bool, state_folder: Path, on_trained: OnTrained
    ) -> None:
        """Tell the clients to join the server, and in which folder to store their state."""
        # The invite goes through a pipe, since other users can read a command line.
        for index, pipe in enumerate(self._pipes):
            with suppress(OSError):  # The client has already been killed.
                pipe.send((invite.to_text(), insecure, state_folder))
            threading.Thread(
                target=_receive_reports, args=(index, pipe, on_trained), daemon=True
            ).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for process in self.processes:
            process.kill()  # A client's files survive this, and a frozen client could not exit.
        for process in self.processes:
            process.join()


def _receive_reports(index: int, pipe: Connection, on_trained: OnTrained) -> None:
    """Pass each message on whether a client's training failed to `on_trained`, until it exits."""
    with suppress(EOFError, OSError):
        while True:
            cause, traceback = pipe.recv()
            on_trained(index, cause, traceback)


class _ErrorReportingRunner(ClientRunner):
    """A client runner that prints nothing, and sends its training errors to the parent process.

    The errors go through a pipe, because a traceback may quote data and is never sent over gRPC.
    """

    def __init__(
        self, pipe: Connection, machine: MachineSettings, files: ClientFiles, state_folder: Path
    ) -> None:
        super().__init__(
            machine=machine,
            loader=make_loader(files, PrivacyTerms()),
            state_dir=RunStateDir(state_folder),
            log=lambda line: None,
            options=ClientOptions(untimed=has_untimed_task(files)),
        )
        self._pipe = pipe

    async def answer(self, request: Request, progress: WorkProgress) -> "HandlerOutput":
        """Answer one request, and after training, report any exception to the parent process."""
        output = await super().answer(request, progress)
        if isinstance(request.work, TrainRequest):
            self._pipe.send((output.cause, output.traceback))
        return output


def _client_main(
    pipe: Connection, index: int, machine: MachineSettings, files: ClientFiles
) -> None:
    """Run one client process: wait for the invite, take part in the run, and exit."""
    exit_with_parent(index)
    name = f"client-{index + 1}"
    exit_status = 0
    with suppress(EOFError, ConnectionError):  # The parent process has ended.
        invite, insecure, state_folder = pipe.recv()
        runner = _ErrorReportingRunner(pipe, machine, files, state_folder)
        target = ServerAddressSettings(invite=invite)
        access = AccessSettings(insecure=insecure)
        try:
            asyncio.run(join(target, access, ConnectionSettings(name=name), runner))
        except FedloomError as error:
            print(f"{name}: {error}", file=sys.__stderr__, flush=True)
            exit_status = error.exit_status
    os._exit(exit_status)
