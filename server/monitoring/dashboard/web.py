"""The dashboard's HTTP server: the page's files and one event stream, on threads of their own."""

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

FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/charts.js": ("charts.js", "text/javascript"),
    "/sites.js": ("sites.js", "text/javascript"),
    "/elements.js": ("elements.js", "text/javascript"),
}
PORTS_TRIED = 20
MOST_CONNECTIONS = 200


class Site(ThreadingHTTPServer):
    allow_reuse_address = os.name == "posix"  # On Windows it would take a port that is in use.

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.viewers, self.state, self.closed = 0, "", False
        self.published = 0  # how often, whether or not the state was new
        self.changed = threading.Condition()
        self.names = {"localhost", host.lower(), (own := socket.gethostname().lower())}
        self.names |= {f"{own}.local"}
        self._room = threading.Semaphore(MOST_CONNECTIONS)
        super().__init__((host, port), Handler)

    @classmethod
    def open(cls, host: str, port: int) -> Self:
        """The next port, and not any: a restarted server then finds its open pages again."""
        for candidate in range(port, min(port + PORTS_TRIED, 65536)):
            try:
                site = cls(host.strip("[]"), candidate)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                threading.Thread(target=site.serve_forever, args=(0.1,), daemon=True).start()
                return site
        raise OSError(errno.EADDRINUSE, f"port {port} and those after it are in use")

    def publish(self, state: str) -> None:
        with self.changed:
            self.state, self.published = state, self.published + 1
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
            self.changed.wait_for(lambda: not self.viewers, timeout=1)
        self.shutdown()
        self.server_close()

    def server_bind(self) -> None:
        # HTTPServer's own looks the host's name up, which can hang for seconds on a LAN.
        socketserver.TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            super().finish_request(request, client_address)
        finally:
            self._room.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A closed tab is no news."""


class Handler(BaseHTTPRequestHandler):
    server: Site
    timeout = 10

    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        if not self._knows_host():
            self.send_error(HTTPStatus.FORBIDDEN, "Open the dashboard by its IP address")
        elif path == "/state":
            self._begin("text/event-stream")
            self._stream()
        elif path in FILES:
            name, kind = FILES[path]
            self._begin(kind)
            self.wfile.write(resources.files(__package__).joinpath(name).read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _knows_host(self) -> bool:
        """Or a web site could point its own name at this address, and read the run."""
        host = urlsplit(f"//{self.headers.get('Host', '')}").hostname or ""
        try:
            return host in self.server.names or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    def _begin(self, kind: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Cache-Control", "no-store")
        self.send_header("Content-Security-Policy", "default-src 'self'; img-src data:")
        self.end_headers()

    def _stream(self) -> None:
        site, sent = self.server, ""
        with site.changed:
            site.viewers += 1
            seen = site.published  # What was published before may be long out of date.
        try:
            self.wfile.write(b"retry: 1000\n\n")
            while not (site.closed and seen == site.published):
                with site.changed:
                    if seen == site.published and not site.closed:
                        site.changed.wait(5)
                    state, alive, seen = site.state, seen != site.published, site.published
                # Only the run's own loop vouches for it: this thread would outlast a hung one.
                if not alive:
                    message = ":"  # A write is how a tab that has closed comes to light.
                elif state == sent:
                    message = "event: alive\ndata:"
                else:
                    message, sent = f"data: {state}", state
                self.wfile.write(f"{message}\n\n".encode())
        finally:
            with site.changed:
                site.viewers -= 1
                site.changed.notify_all()

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal is the run's."""
