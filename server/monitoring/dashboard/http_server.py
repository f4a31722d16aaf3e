"""The dashboard's HTTP server. It serves the page's files and a stream of server-sent events."""

import errno
import ipaddress
import os
import socket
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Any, Self
from urllib.parse import urlsplit

# By URL path, the name of the file in this package and its content type.
FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/tables.js": ("tables.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
}
MAX_PORT_ATTEMPTS = 20
MAX_CONNECTIONS = 200


class DashboardServer(ThreadingHTTPServer):
    """An HTTP server, on its own threads, that pushes the run's state to every open dashboard."""

    allow_reuse_address = os.name == "posix"  # On Windows it would take over a port in use.

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.changed = threading.Condition()  # It guards the next four attributes.
        self.viewers = 0
        self.state = ""
        self.publish_count = 0  # It rises even when the same state is published again.
        self.closed = False
        machine_name = socket.gethostname().lower()
        self.allowed_hosts = {"localhost", host.lower(), machine_name, f"{machine_name}.local"}
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)
        super().__init__((host, port), DashboardRequestHandler)

    @classmethod
    def start(cls, host: str, port: int) -> Self:
        """Start serving on `port`, or on the next free port after it.

        The choice is not random, so that open pages find a restarted server again.
        """
        for candidate in range(port, min(port + MAX_PORT_ATTEMPTS, 65536)):
            try:
                server = cls(host.strip("[]"), candidate)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
                return server
        raise OSError(errno.EADDRINUSE, f"port {port} and those after it are in use")

    def publish(self, state: str) -> None:
        """Send the run's state, as one line of JSON, to every open dashboard page."""
        with self.changed:
            self.state = state
            self.publish_count += 1
            self.changed.notify_all()

    def close(self) -> None:
        """Stop the server, after giving open pages up to a second to receive the last state."""
        with self.changed:
            self.closed = True
            self.changed.notify_all()
            self.changed.wait_for(lambda: not self.viewers, timeout=1)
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
    """Answers a browser's GET request for a file of the page, or for the stream of states."""

    server: DashboardServer
    timeout = 10

    def do_GET(self) -> None:
        """Send the requested file, or stream the run's state if the path is /state."""
        path = urlsplit(self.path).path
        if not self._is_host_allowed():
            self.send_error(HTTPStatus.FORBIDDEN, "Open the dashboard by its IP address")
        elif path == "/state":
            self._send_headers("text/event-stream")
            self._stream_states()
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

    def _send_headers(self, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.end_headers()

    def _stream_states(self) -> None:
        """Stream the run's state to a browser, or "alive" if unchanged, until the server closes."""
        server = self.server
        last_sent = ""
        with server.changed:
            server.viewers += 1
            seen = server.publish_count  # A state from before now may be long out of date.
        try:
            self.wfile.write(b"retry: 1000\n\n")
            while not (server.closed and seen == server.publish_count):
                with server.changed:
                    if seen == server.publish_count and not server.closed:
                        server.changed.wait(5)
                    state = server.state
                    was_published = seen != server.publish_count
                    seen = server.publish_count
                # "alive" is sent only after the run's event loop has published, because this
                # thread would keep running even if that loop hung.
                if not was_published:
                    message = ":"  # A comment. Only a write reveals that the tab was closed.
                elif state == last_sent:
                    message = "event: alive\ndata:"
                else:
                    message = f"data: {state}"
                    last_sent = state
                self.wfile.write(f"{message}\n\n".encode())
        finally:
            with server.changed:
                server.viewers -= 1
                server.changed.notify_all()
