"""Opening the server's port: unencrypted on loopback, and with TLS and a token beyond it."""

import asyncio
import errno
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from ...common import wire
from ...common.errors import InputError
from ...common.files import read_small_file, write_atomically
from ...common.finished_marker import remove_finished_marker, write_finished_marker
from ...common.invite import Address, Invite
from ...common.operator_key import create_operator_key
from ...common.settings import AccessSettings, ListenSettings
from ..lan_addresses import lan_hosts
from ..monitoring import status
from ..run import Run
from ..storage.engine_note import note_real_clients
from ..storage.run_folder import INVITE
from .authentication import AuthInterceptor, InviteFile, Metadata, comes_from_operator
from .identity import load_identity
from .service import LAST_MESSAGE_SECONDS, FederationService

WSAEACCES = 10013  # The Windows error for a reserved port, even one that is not in use.
NAMED_ONLY = "Only clients with an invite of their own may join: fedloom invite add NAME"
INVITE_TEXT = re.compile(rb"\S+:[0-9]+(/[-\w]+)?")  # HOST:PORT/CODE
SERVER_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.so_reuseport", 0),  # Otherwise a second server could bind the port and take clients.
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    # A connection that never makes a call does not keep its socket.
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 10_000),
    ("grpc.max_concurrent_streams", 8),
]


@dataclass(frozen=True)
class Endpoints:
    """The connection strings (invites) with which clients can reach a listening server."""

    invites: list[Invite]  # For other machines, the likeliest address first. Empty with named_only.
    local: Invite  # For clients on this machine.


def check_address(listen: ListenSettings) -> None:
    """Refuse an address that cannot be bound, before data is loaded and with the reason."""
    address = Address(listen.host.strip("[]"), listen.port)
    if listen.advertise and Address.parse(listen.advertise).is_wildcard:
        raise InputError(f"advertise is {listen.advertise}, which no client can dial.")
    try:
        family, _, _, _, where = socket.getaddrinfo(address.host, address.port)[0]
        with socket.socket(family) as probe:
            if os.name == "posix":  # gRPC also ignores an earlier server's closed connections.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except (OSError, UnicodeError) as error:
        raise InputError(_why_not_bound(address, error)) from error


def _why_not_bound(address: Address, error: OSError | UnicodeError) -> str:
    if not isinstance(error, OSError):
        return f"Cannot listen on {address}: it is not a host name. Check --host."
    if getattr(error, "winerror", None) == WSAEACCES:
        return (
            f"Windows has reserved port {address.port}, usually for Hyper-V, WSL or Docker. Choose "
            "another --port, such as 15051, outside the ranges that `netsh interface ipv4 show "
            "excludedportrange protocol=tcp` lists."
        )
    if error.errno == errno.EADDRINUSE:
        return f"Port {address.port} is in use. Stop what is using it, or choose another --port."
    if error.errno == errno.EACCES and 0 < address.port < 1024:
        return f"Port {address.port} needs an administrator's rights. Choose a --port from 1024 up."
    return f"Cannot listen on {address}: {error.strerror}. Check --host."


async def serve(
    run: Run,
    listen: ListenSettings,
    access: AccessSettings,
    on_open: Callable[[Endpoints], None],
    linger: float = 0,
) -> None:
    """Execute a run with clients that connect over gRPC.

    `on_open` is called once the port is open. After the run, the server stays for `linger` seconds
    to tell late clients that it has finished.
    """
    note_real_clients(run.folder.path, run.folder.journal, run.checkpoint)
    address = Address(listen.host.strip("[]"), listen.port)
    secure = listen.named_only or not (address.is_loopback or access.insecure)
    identity = load_identity(listen.state_dir, listen.new_invite) if secure else None
    code = identity.code if identity else None
    _allow_many_sockets()

    create_operator_key(listen.state_dir)

    def is_operator(metadata: Metadata) -> bool:
        return comes_from_operator(metadata, listen.state_dir, endpoints.local)

    invites = InviteFile(listen.state_dir)
    auth = None
    if code:
        auth = AuthInterceptor(code, invites, listen.named_only, run.events, is_operator)
    service = FederationService(run, listen.share_data, auth, is_operator)
    server = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[auth] if auth else [])
    service.add_to(server)
    try:
        if identity:
            pair = identity.key.encode(), identity.certificate.encode()
            port = server.add_secure_port(str(address), grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError as error:
        raise InputError(f"Cannot listen on {address}. Is the port in use?") from error

    local = Address("127.0.0.1" if address.is_wildcard else address.host, port)
    if listen.advertise:
        addresses = [Address.parse(listen.advertise, port)]
    else:
        addresses = [Address(host, port) for host in lan_hosts() if address.is_wildcard] or [local]
    shared = [] if listen.named_only else [Invite(each, code) for each in addresses]
    endpoints = Endpoints(shared, Invite(local, code))
    if auth:
        with invites.editing() as invite_file:
            invite_file.addresses = list(map(str, addresses))
    if shared and not address.is_loopback:
        with run.folder.writing(INVITE) as path:
            run.folder.files.claim([INVITE])
        _write_invite(path, endpoints.invites[0])
    if access.invite_file:
        remove_finished_marker(access.invite_file)
        _write_invite(access.invite_file, endpoints.invites[0])

    await server.start()
    revocations = asyncio.create_task(service.enforce_revocations())
    try:
        if not (secure or address.is_loopback):
            run.events.emit(
                "warning",
                "Warning: with --insecure, anyone who can reach this port can join, read the "
                "model and change it, and nothing is encrypted.",
                about="insecure",
            )
        on_open(endpoints)
        await run.execute()
        finished = service.finish()
        if access.invite_file:
            write_finished_marker(access.invite_file, finished)
        status.announce_result(run)
        await asyncio.sleep(linger)
        await service.wait_for_final_models()
    except Exception:
        # The error may name other sites and describe their data.
        service.stop("it stopped with an error, which only its own terminal and log show")
        raise
    finally:
        revocations.cancel()
        service.stop("it is stopping")
        await server.stop(LAST_MESSAGE_SECONDS)


def _write_invite(path: Path, invite: Invite) -> None:
    try:
        old_text = read_small_file(path).strip() if path.is_file() else b""
        if old_text and not INVITE_TEXT.fullmatch(old_text):
            raise InputError(f"{path} holds something else than an invite. Name another file.")
        write_atomically(path, f"{invite.to_text()}\n".encode(), is_secret=True)
    except OSError as error:
        raise InputError(f"Cannot write the invite to {path}: {error.strerror}.") from error


def _allow_many_sockets() -> None:
    """Raise the limit on open files, which idle connections would otherwise soon use up."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            most = 10_240 if hard == resource.RLIM_INFINITY else hard
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
