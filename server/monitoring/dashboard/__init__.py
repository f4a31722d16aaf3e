"""The live dashboard: a read-only page, to which the run's state is pushed."""

import asyncio
import json
import time
from collections.abc import Coroutine
from typing import Any

from ....common.invite import Address
from ....common.settings import Board
from ...run import Run
from .state import Timeline, page_state
from .web import Site

REFRESH_SECONDS = 0.5
REDIAL_SECONDS = 2  # for a page that has lost its server, and dials once a second, to be back


async def shown(run: Run, board: Board, work: Coroutine[Any, Any, None]) -> None:
    """Do `work` with the dashboard up. Whatever goes wrong with the page, the work goes on."""
    showing = asyncio.create_task(_show(run, board)) if board.dashboard else None
    # A page may be open from before a restart, and a few last rounds can fit between its dials.
    awaited = bool(run.checkpoint.metrics and board.dashboard_port)
    earliest_end = time.monotonic() + REDIAL_SECONDS
    try:
        await asyncio.sleep(0)  # so that its address is the first thing said
        await work
        if showing and awaited:
            await asyncio.wait([showing], timeout=earliest_end - time.monotonic())
    finally:
        if showing:
            showing.cancel()
            await asyncio.gather(showing, return_exceptions=True)


async def _show(run: Run, board: Board) -> None:
    try:
        timeline = Timeline(run.record.log.stored())
        run.events.listeners.append(timeline.note)
        site = Site.open(board.dashboard_host, board.dashboard_port)
        address = Address(board.dashboard_host.strip("[]"), site.server_port)
        local = Address("127.0.0.1", address.port) if address.is_wildcard else address
        run.events.say("dashboard", f"Dashboard: http://{local}", url=f"http://{local}")

        def publish() -> None:
            if site.viewers:
                site.publish(json.dumps(page_state(run, timeline), allow_nan=False))

        try:
            while True:
                publish()
                await asyncio.sleep(REFRESH_SECONDS)
        except asyncio.CancelledError:
            publish()  # The page keeps this last state when the server has gone.
        finally:
            await asyncio.to_thread(site.close)
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        text = f"There is no dashboard ({cause}). Training goes on."
        run.events.say("warning", text, about="dashboard", cause=cause)
