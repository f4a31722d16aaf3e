"""Connecting to a server, and explaining why a connection has failed.

gRPC reports every fault of the network or of TLS as UNAVAILABLE. A plain socket tells them apart,
and fetches the server's certificate so that it can be checked before the token is sent.
"""

import asyncio
import errno
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ...common import wire
from ...common.errors import FedloomError, InputError
from ...common.files import read_small_file
from ...common.invite import CERTIFICATE_NAME, DEFAULT_PORT, Address, Invite, fingerprint
from ...common.messages import Snapshot
from ...common.operator_key import PROOF_HEADER, operator_proof
from ...common.settings import AccessSettings, ServerAddressSettings
from ...common.text import sanitize
from ...proto import federation_pb2 as pb
from ...proto.federation_pb2_grpc import FederationStub

CONNECT_SECONDS = 6

CLIENT_OPTIONS = [
    *wire.CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback connections.
    ("grpc.use_local_subchannel_pool", 1),  # No backoff carries over from a failed attempt.
    ("grpc.enable_retries", 0),  # Retries would keep a copy of what was sent.
]


class ServerUnavailable(FedloomError):
    """The server cannot be reached now, but a later attempt may succeed."""


class InviteNeededError(InputError):
    """The server accepts only those who have its invite, and only its address was given."""


@dataclass(frozen=True)
class ServerChannel:
    """An open gRPC channel to the server, with the metadata that each call must carry."""

    channel: grpc.aio.Channel
    metadata: tuple[tuple[str, str], ...]
    address: Address


def read_invite(target: ServerAddressSettings, access: AccessSettings) -> Invite:
    """Return the server's address and access code (the invite) that the client is to use.

    It comes from the command line or the invite file. The default is a server on this machine.
    """
    text = _read(access.invite_file) if access.invite_file else target.invite
    invite = Invite.parse(text or f"127.0.0.1:{DEFAULT_PORT}")
    if invite.address.is_wildcard:
        raise InputError(
            f"{invite.address.host} means 'every address' to a server, and a client cannot "
            "connect to it. Use an address that the server printed, or 127.0.0.1 on the server's "
            "own machine."
        )
    return invite


def _read(path: Path) -> str:
    try:
        text = read_small_file(path).decode("utf-8-sig")
    except FileNotFoundError as error:
        raise ServerUnavailable(f"The invite file {path} does not exist yet.") from error
    except OSError as error:
        raise InputError(f"Cannot read the invite file {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"The invite file {path} is not UTF-8 text. Save it as UTF-8.") from error
    if not text.strip():
        raise ServerUnavailable(f"The invite file {path} is empty.")
    return text


@asynccontextmanager
async def connect(invite: Invite, insecure: bool) -> AsyncIterator[ServerChannel]:
    """Open a channel to the server. A gRPC error inside the block becomes a FedloomError."""
    address = invite.address
    code = invite.code
    allows_unencrypted = address.is_loopback or insecure
    reached, certificate = await _probe(address, tls=bool(code) or not allows_unencrypted)
    if code:
        if certificate is None:
            raise InputError(
                f"{address} does not speak TLS, so it is not the server that made this invite. "
                "Ask for the line that the running server printed."
            )
        if fingerprint(certificate) != code.fingerprint:
            raise InputError(
                f"The certificate of {address} is not the one in the invite, so the token was not "
                "sent. The invite was replaced, or this is another machine: ask for a new one."
            )
        credentials = grpc.ssl_channel_credentials(ssl.DER_cert_to_PEM_cert(certificate).encode())
        options = [*CLIENT_OPTIONS, ("grpc.ssl_target_name_override", CERTIFICATE_NAME)]
        channel = grpc.aio.secure_channel(str(reached), credentials, options)
    elif certificate:
        raise _needs_invite(address)
    elif not allows_unencrypted:
        raise InputError(
            f"{address} is beyond this machine and offers no encryption. If its server runs with "
            "--insecure and you trust the network, add --insecure here too."
        )
    else:
        channel = grpc.aio.insecure_channel(str(reached), CLIENT_OPTIONS)
    try:
        async with channel:
            yield ServerChannel(channel, (code.metadata,) if code else (), address)
    except grpc.aio.AioRpcError as error:
        raise await _explain(error, invite) from error


async def _explain(error: grpc.aio.AioRpcError, invite: Invite) -> FedloomError:
    address = invite.address
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return InputError(
            f"{address} refused the invite's token: it is replaced or revoked, or the server "
            "takes only named invites. Ask for the current invite."
        )
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return InputError(f"{address} is a gRPC server, but not fedloom. Check the port.")
    if not invite.code and (await _probe(address, tls=True))[1]:
        return _needs_invite(address)
    return ServerUnavailable(
        f"{address} accepts connections, but no fedloom server answered "
        f"({sanitize(error.code().name.lower())}). If this goes on, check the port."
    )


def _needs_invite(address: Address) -> InviteNeededError:
    return InviteNeededError(
        f"{address} accepts only clients with an invite. Give the whole invite that the server "
        f"printed: {address}/CODE."
    )


async def _probe(address: Address, tls: bool) -> tuple[Address, bytes | None]:
    """Open a plain socket, and return the address that answers and its TLS certificate, if any."""
    context = None
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE  # The caller compares it with the invite's fingerprint.
        context.set_alpn_protocols(["h2"])
    try:
        return await asyncio.to_thread(_handshake, address, context)
    except socket.gaierror as error:
        text = f"The name {address.host} is not known here. Check it, or use an IP address."
        raise ServerUnavailable(text) from error
    except ConnectionRefusedError as error:
        advice = "" if address.is_loopback else " with --host 0.0.0.0"
        text = f"Nothing is listening at {address}. Start the server{advice}, or check the port."
        raise ServerUnavailable(text) from error
    except OSError as error:
        if error.errno == errno.ENETUNREACH:
            text = f"This machine has no route to {address}. Join the server's network."
        elif isinstance(error, ConnectionError | ssl.SSLError):
            text = f"{address} closed the connection at once. It may be restarting."
        else:
            text = (
                f"No answer from {address}. Check that its machine is awake, that its firewall "
                "allows the port, and that the Wi-Fi does not isolate clients (try a hotspot)."
            )
        raise ServerUnavailable(text) from error


def _handshake(address: Address, context: ssl.SSLContext | None) -> tuple[Address, bytes | None]:
    with socket.create_connection((address.host, address.port), CONNECT_SECONDS) as raw:
        peer: Any = raw.getpeername()
        reached = Address(peer[0], address.port)
        if context is None:
            return reached, None
        try:
            with context.wrap_socket(raw) as secured:
                return reached, secured.getpeercert(binary_form=True)
        except (ssl.SSLEOFError, ssl.SSLSyscallError, ssl.SSLZeroReturnError):
            raise
        except ssl.SSLError:  # It answered, with something other than TLS.
            return reached, None


async def fetch_snapshot(
    target: ServerAddressSettings, access: AccessSettings, state_dir: Path | None = None
) -> Snapshot:
    """Ask a server for its progress and its clients, without joining the run.

    The server names its clients only if `state_dir` is its own state folder.
    """
    invite = read_invite(target, access)
    # Without TLS, another machine could pass the proof on to a server on this one.
    may_prove = invite.code or invite.address.is_loopback
    proof = operator_proof(state_dir, invite) if state_dir and may_prove else ""
    async with connect(invite, access.insecure) as connection:
        metadata = (*connection.metadata, (PROOF_HEADER, proof)) if proof else connection.metadata
        stub = FederationStub(connection.channel)  # type: ignore[no-untyped-call]
        snapshot: pb.Snapshot = await stub.Status(
            pb.StatusRequest(), metadata=metadata, timeout=CONNECT_SECONDS
        )
    return wire.from_proto(Snapshot, snapshot)


async def fetch_health(target: ServerAddressSettings, access: AccessSettings) -> str:
    """Return the server's answer to the gRPC health check, such as SERVING."""
    async with connect(read_invite(target, access), access.insecure) as connection:
        stub = health_pb2_grpc.HealthStub(connection.channel)
        reply = await stub.Check(health_pb2.HealthCheckRequest(), timeout=CONNECT_SECONDS)
    return str(health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status))
