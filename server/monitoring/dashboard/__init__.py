"""The live dashboard: a read-only web page that follows the state of the run."""

import asyncio
import json
import time
from collections.abc import Coroutine, Mapping
from typing import Any
from urllib.parse import urlsplit

from ....common.docker_compose import in_compose
from ....common.invite import Address
from ....common.settings import DashboardSettings
from ...lan_addresses import lan_hosts
from ...run import Run
from ..status import view_of
from .http_server import DashboardServer
from .state import page_state
from .timeline import Timeline

REFRESH_SECONDS = 0.5
RECONNECT_SECONDS = 2  # A page that has lost its server tries to reconnect once a second.


async def with_dashboard(
    run: Run, settings: DashboardSettings, work: Coroutine[Any, Any, None]
) -> None:
    """Await `work` while serving the dashboard. A failure of the dashboard does not stop `work`."""
    serving = asyncio.create_task(_serve(run, settings)) if settings.dashboard else None
    # A page may still be open from before a restart, and the last few rounds could pass between two
    # of its attempts to reconnect. A resumed run therefore keeps the dashboard up for a moment.
    expects_open_page = bool(run.checkpoint.metrics and settings.dashboard_port)
    earliest_end = time.monotonic() + RECONNECT_SECONDS
    try:
        await asyncio.sleep(0)  # Lets the dashboard print its address before anything else.
        await work
        if serving and expects_open_page:
            await asyncio.wait([serving], timeout=earliest_end - time.monotonic())
    finally:
        if serving:
            serving.cancel()
            await asyncio.gather(serving, return_exceptions=True)


async def _serve(run: Run, settings: DashboardSettings) -> None:
    """Publish the run's state until canceled. Any error becomes a warning event."""
    try:
        timeline = Timeline(run.folder.event_log.read(whole=True))
        run.events.listeners.append(timeline.on_event)
        server = _start_server(run, settings, timeline.last_address)

        def publish() -> None:
            if server.is_watched:
                server.publish(json.dumps(page_state(view_of(run), timeline), allow_nan=False))

        try:
            while True:
                publish()
                await asyncio.sleep(REFRESH_SECONDS)
        except asyncio.CancelledError:
            publish()  # The page keeps showing this last state after the server has exited.
        finally:
            await asyncio.to_thread(server.close)
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        text = f"There is no dashboard ({cause}). Training goes on."
        run.events.emit("warning", text, about="dashboard", cause=cause)


def _start_server(
    run: Run, settings: DashboardSettings, last: Mapping[str, Any]
) -> DashboardServer:
    """Start the HTTP server and announce its address. `last` is the last such announcement.

    With the same settings, a restarted run returns to the port that it had, where open pages look.
    """
    host = settings.dashboard_host.strip("[]")
    requested = str(Address(host, settings.dashboard_port))
    last_port = urlsplit(last["url"]).port if last.get("requested") == requested else None
    server = DashboardServer.start(host, settings.dashboard_port, last_port)
    address = Address(host, server.server_port)
    url = f"http://{Address('127.0.0.1', address.port) if address.is_wildcard else address}"
    text = f"Dashboard: {url}"
    # Nobody can reach a container by its own address.
    if address.is_wildcard and not in_compose() and (hosts := lan_hosts()):
        text += f" (from other machines: http://{Address(hosts[0], address.port)})"
    if last_port not in (None, address.port):
        text += f" (port {last_port} is now in use, so an open page needs this new address)"
    run.events.emit("dashboard", text, url=url, requested=requested)
    return server
