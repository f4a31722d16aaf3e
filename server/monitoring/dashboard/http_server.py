"""The dashboard's HTTP server. It serves the page's files and the run's state.

The page contains its first state, and gets later ones by long polling: `/next?seen=N` is answered
when there is a state after number N, which is twice a second. A browser has only six connections to
a host for all its tabs, so a page must not keep one. Scripts can read `/state`, a stream of
server-sent events.
"""

import errno
import ipaddress
import math
import os
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

# By URL path, the name of the file in this package and its content type.
FILES = {
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/tables.js": ("tables.js", "text/javascript"),
    "/connection.js": ("connection.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
}
MAX_PORT_ATTEMPTS = 20
MAX_CONNECTIONS = 200
WAIT_SECONDS = 5  # How long a request waits for a state.
RECENT_SECONDS = 1.5  # An older state may be out of date.
CLOSE_SECONDS = 0.7


class PublishedState(NamedTuple):
    """A state of the run, as it was handed to the HTTP server."""

    json: str
    number: int  # It rises even when the same state is published again.
    changed_in: int  # The number under which this content was first published.
    time: float  # On the monotonic clock.


class DashboardServer(ThreadingHTTPServer):
    """An HTTP server, on its own threads, that pushes the run's state to every open dashboard."""

    allow_reuse_address = os.name == "posix"  # On Windows it would take over a port in use.
    request_queue_size = MAX_CONNECTIONS  # All open pages ask again at the same moment.

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._published = threading.Condition()  # It guards the next three attributes.
        # Numbering starts from the clock, so a page cannot confuse the states of two servers.
        self._state = PublishedState("", time.time_ns() // 10**6, 0, -math.inf)
        self._last_request = -math.inf
        self.closed = False
        machine_name = socket.gethostname().lower()
        self.allowed_hosts = {"localhost", host.lower(), machine_name, f"{machine_name}.local"}
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((host, port), DashboardRequestHandler)

    @classmethod
    def start(cls, host: str, port: int, last_port: int | None = None) -> Self:
        """Start serving on `last_port` if there is one, or else on the first free port from `port`.

        `last_port` is the port that the run had before a restart, where open pages look for it.
        """
        candidates = range(port, min(port + MAX_PORT_ATTEMPTS, 65536))
        for candidate in (last_port, *candidates) if last_port else candidates:
            try:
                server = cls(host.strip("[]"), candidate)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
                return server
        raise OSError(errno.EADDRINUSE, f"port {port} and those after it are in use")

    @property
    def is_watched(self) -> bool:
        """Whether a page or a script has asked for the run's state lately."""
        return time.monotonic() - self._last_request < WAIT_SECONDS + 1

    def publish(self, json: str) -> None:
        """Send the run's state, as one line of JSON, to every open dashboard page."""
        with self._published:
            last = self._state
            number = last.number + 1
            changed_in = last.changed_in if json == last.json else number
            self._state = PublishedState(json, number, changed_in, time.monotonic())
            self._published.notify_all()

    def next_state(self, seen: int) -> PublishedState | None:
        """Wait for a recent state other than number `seen`. Return None if none is published.

        An old state is never returned, because these threads keep running even if the run hangs.
        """

        def has_news() -> bool:
            is_recent = time.monotonic() - self._state.time < RECENT_SECONDS
            return is_recent and self._state.number != seen

        with self._published:
            self._last_request = time.monotonic()
            self._published.wait_for(lambda: has_news() or self.closed, WAIT_SECONDS)
            return self._state if has_news() else None

    def close(self) -> None:
        """Stop the server, after giving open pages a moment to fetch the last state."""
        with self._published:
            self.closed = True
            self._published.notify_all()
        if self.is_watched:
            time.sleep(CLOSE_SECONDS)
        self.shutdown()
        self.server_close()

    def server_bind(self) -> None:
        """Bind the socket without HTTPServer's DNS lookup, which can hang for seconds on a LAN."""
        socketserver.TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Accept a connection only while fewer than MAX_CONNECTIONS are open."""
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Handle a connection, and then free its slot for another."""
        try:
            super().finish_request(request, client_address)
        finally:
            self._connection_slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore errors on a connection, which only mean that a browser tab was closed."""


class DashboardRequestHandler(BaseHTTPRequestHandler):
    """Answers a browser's GET request for a file of the page, or for the run's state."""

    server: DashboardServer
    timeout = 10

    def do_GET(self) -> None:
        """Send the requested file, the run's next state, or the stream of all its states."""
        _, _, path, query, _ = urlsplit(self.path)
        seen = query.removeprefix("seen=")
        if not self._is_host_allowed():
            self.send_error(HTTPStatus.FORBIDDEN, "Open the dashboard by its IP address")
        elif path == "/next" and seen.isdecimal():
            self._send_next_state(int(seen))
        elif path == "/state":
            self._send_headers("text/event-stream")
            self._stream_states()
        elif path == "/":
            self._send_page()
        elif path in FILES:
            name, content_type = FILES[path]
            self._send_headers(content_type)
            self.wfile.write(resources.files(__package__).joinpath(name).read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *args: Any) -> None:
        """Discard the log of HTTP requests, which would clutter the run's terminal."""

    def _is_host_allowed(self) -> bool:
        """Return whether the Host header is an IP address or a name of this machine.

        This prevents DNS rebinding, where a website points its own name here to read the run.
        """
        host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
        try:
            return host in self.server.allowed_hosts or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    def _send_headers(
        self, content_type: str, status: HTTPStatus = HTTPStatus.OK, state_number: int = 0
    ) -> None:
        self.send_response(status)
        if state_number:
            self.send_header("State-Number", str(state_number))
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.end_headers()

    def _send_page(self) -> None:
        """Send index.html with the run's state in it, so that the page is drawn as it loads."""
        state = self.server.next_state(0)
        # Without "<", no text in the state can end the script element that holds it.
        json = state.json.replace("<", "\\u003c") if state else "null"
        page = resources.files(__package__).joinpath("index.html").read_text("utf-8")
        self._send_headers("text/html")
        self.wfile.write(page.replace("FIRST_STATE", json).encode())

    def _send_next_state(self, seen: int) -> None:
        """Answer with the first state after number `seen`, or with no content if it is the same."""
        state = self.server.next_state(seen)
        if not state:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
        elif state.changed_in <= seen <= state.number:
            self._send_headers("application/json", HTTPStatus.NO_CONTENT, state.number)
        else:
            self._send_headers("application/json", HTTPStatus.OK, state.number)
            self.wfile.write(state.json.encode())

    def _stream_states(self) -> None:
        """Send each state as a server-sent event, or "alive" if it is unchanged, until closed."""
        seen = 0
        self.wfile.write(b"retry: 1000\n\n")
        while (state := self.server.next_state(seen)) or not self.server.closed:
            message = ":"  # A comment. Only a write reveals that the reader has gone.
            if state:
                is_new = state.changed_in > seen
                message = f"data: {state.json}" if is_new else "event: alive\ndata:"
                seen = state.number
            self.wfile.write(f"{message}\n\n".encode())
