"""Exiting a command: at its end, after an error, and on Ctrl-C or SIGTERM.

Every file is safe against SIGKILL, so a signal needs no cleanup. A command may still register one
last step, such as writing its report, which gets a limited time.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NoReturn

from ..common.host import STOP_SECONDS
from . import terminal

LastStep = Callable[[str], Awaitable[object]]  # Its argument is "Ctrl-C" or "SIGTERM".

_last_steps: list[LastStep] = []


def handle_signals() -> None:
    """Make Ctrl-C and SIGTERM end this process with the status 130."""
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, partial(_on_signal, os.getpid()))


@contextmanager
def on_interrupt(step: LastStep) -> Iterator[None]:
    """Run `step` before exiting, if a signal arrives inside the block. A second one skips it."""
    _last_steps.append(step)
    try:
        yield
    finally:
        _last_steps.clear()


def _on_signal(pid: int, number: int, frame: object) -> None:
    if os.getpid() != pid:  # A child that was forked a moment ago still has this handler.
        return
    if not _last_steps:
        _exit_interrupted()
    step = _last_steps.pop()

    async def run_step() -> None:
        try:
            _kill_children()
            await step("Ctrl-C" if number == signal.SIGINT else "SIGTERM")
        finally:
            _exit_interrupted()

    threading.Timer(STOP_SECONDS, _exit_interrupted).start()
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        asyncio.run(run_step())
    else:  # The interrupted code may hold a lock that the step needs, so it goes on first.
        asyncio.run_coroutine_threadsafe(run_step(), loop)


def _exit_interrupted() -> NoReturn:
    exit_now(130, f"Interrupted. {terminal.after_interrupt}".strip())


def _kill_children() -> None:
    # A daemon process cannot start children. Without this, a pool's thread could replace a worker
    # that is killed here, and the new one would print a traceback when we are gone.
    multiprocessing.current_process().daemon = True
    children = multiprocessing.active_children()
    for child in children:
        child.kill()
    for child in children:
        child.join(2)


def exit_now(status: int, message: str = "") -> NoReturn:
    """Kill the child processes, restore the terminal, print the message, and exit."""
    try:
        _kill_children()
        terminal.restore()
        if message:
            print(message, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)  # An ordinary exit would wait for a thread that is training.
