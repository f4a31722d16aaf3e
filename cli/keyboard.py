"""Enter in a server's terminal, which starts training with the clients that are there."""

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import terminal

if TYPE_CHECKING:
    from ..server.run import Run


def has_keyboard() -> bool:
    """A pipe or a file is left unread: it may be the rest of the script that started us."""
    return bool(sys.stdin and sys.stdin.isatty())


async def heeding_enter(run: "Run", work: Coroutine[Any, Any, None]) -> None:
    """Do `work`, which serves `run`."""

    def on_enter() -> None:
        if not ((wait := run.driver.coordinator.waiting_for()) and wait.on == "clients"):
            return
        if run.driver.start_now():
            terminal.say("Starting with the clients that are ready. Others may join later.")
        else:
            needed = run.experiment.min_clients
            terminal.say(f"Too few clients are ready: a round needs {needed} (--min-clients).")

    def listen() -> None:
        while True:
            try:
                if not os.read(0, 1024):
                    return
            except OSError:  # The server is a background job for now.
                time.sleep(1)
                continue
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(on_enter)

    loop = asyncio.get_running_loop()
    if has_keyboard():
        if sys.platform != "win32":  # Or a read would suspend a background job.
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=listen, daemon=True).start()
    await work
