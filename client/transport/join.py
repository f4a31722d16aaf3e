"""A client's main loop: connect, take part, and reconnect until the run has finished."""

import asyncio
import os
import random
import secrets
import socket
import time

from ...common import wire
from ...common.docker_compose import in_compose
from ...common.errors import (
    ClientBudgetExhausted,
    FedloomError,
    InputError,
    NeverCountedError,
    NotAMemberError,
)
from ...common.finished_marker import read_finished_marker
from ...common.messages import NOT_A_MEMBER, Finished, run_tag, ticket_proof
from ...common.settings import AccessSettings, ConnectionSettings, ServerAddressSettings
from ...common.text import format_duration, sanitize
from ...proto import federation_pb2 as pb
from ...proto.federation_pb2_grpc import FederationStub
from ..runner import ClientRunner
from .channel import ServerUnavailable, connect, read_invite
from .connection import SameRunGuard, ServerConnection

# The seconds between two attempts to connect. After a run, a server waits for longer than the
# maximum, so that every client can learn that the run has finished.
FIRST_RETRY_DELAY = 0.1
MAX_RETRY_DELAY = 1.0


async def join(
    target: ServerAddressSettings,
    access: AccessSettings,
    settings: ConnectionSettings,
    runner: ClientRunner,
) -> None:
    """Take part in a server's run until it has finished or the client's privacy budget is spent.

    With `settings.stay`, the client then waits for the server's next run, and joins that too.

    Raises:
        NeverCounted: If the run has finished without accepting any of this client's updates.
        FedloomError: If the server refuses the client or cannot be reached for too long.
    """
    if access.insecure:
        runner.log(
            "Warning: with --insecure, others on the network can read and change the updates."
        )
    try:
        await _ReconnectLoop(target, access, settings, runner).run()
    except FedloomError as error:
        is_server_gone = isinstance(error.__cause__, ServerUnavailable)
        await runner.leave_after_error(error, is_server_gone=is_server_gone)
        raise


class _ReconnectLoop:
    """Connects to the server again and again, and decides when to stop."""

    def __init__(
        self,
        target: ServerAddressSettings,
        access: AccessSettings,
        settings: ConnectionSettings,
        runner: ClientRunner,
    ) -> None:
        self._target = target
        self._access = access
        self._settings = settings
        self._runner = runner
        self._guard = SameRunGuard(allows_new_runs=settings.stay)
        # A host may have several clients, and a classroom may have several hosts of one name.
        name = settings.name or f"{socket.gethostname()[:59]}-{secrets.token_hex(2)}"
        self._hello = pb.Hello(
            protocol_version=wire.PROTOCOL_VERSION,
            version=wire.VERSION,
            lease=secrets.token_bytes(32),
            name=sanitize(name, 64),
            pid=0 if in_compose() else os.getpid(),  # All containers would have the same id.
            wants_model=runner.options.wants_model,
            untimed=runner.options.untimed,
        )
        self._has_connected = False
        self._reset_retries()

    def _reset_retries(self) -> None:
        self._last_contact = time.monotonic()
        self._retry_delay = FIRST_RETRY_DELAY
        self._last_logged_error = ""
        # The id of the run that has just finished, while the client waits for the next one.
        self._finished_run: str | None = None

    async def run(self) -> None:
        """Connect until the run has finished, or until an error ends the client's part in it."""
        runner = self._runner
        while True:
            await self._update_claims()
            connection = ServerConnection(runner, self._guard, self._hello)
            try:
                finished = await self._connect_or_read_marker(connection)
            except ClientBudgetExhausted as error:
                runner.log(str(error))
                if runner.options.wants_model and runner.welcome:
                    await runner.finish(runner.welcome.run, None, ending=str(error))
                return
            except ServerUnavailable as error:
                if connection.has_heard_from_server:
                    self._has_connected = True
                    self._reset_retries()
                self._on_unavailable(error)
            else:
                await self._on_finished(finished, connection)
                if not self._settings.stay:
                    return
            # The random factor keeps clients from all connecting at the same moment.
            await asyncio.sleep(self._retry_delay * random.uniform(0.5, 1))
            self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_DELAY)

    async def _update_claims(self) -> None:
        """List the shard numbers that this client held before, to ask for on reconnecting.

        The shard whose data is already loaded comes first.
        """
        hello = self._hello
        del hello.claims[:]
        if welcome := self._runner.welcome:
            hello.shard = welcome.shard
            hello.claims.add(run=run_tag(welcome.run), shard=welcome.shard)
        stored_claims = await asyncio.to_thread(self._runner.state_dir.claims)
        hello.claims.extend(map(wire.to_proto, stored_claims))

    async def _connect_or_read_marker(self, connection: ServerConnection) -> Finished:
        """Connect to the server once, and answer its requests until the run has finished.

        A server that finishes leaves a marker file that says so. If the server cannot be reached,
        the message in that file is returned, provided that it is about this client's run.
        """
        try:
            return await self._connect(connection)
        except ServerUnavailable:
            invite_file = self._access.invite_file
            marker = read_finished_marker(invite_file) if invite_file else None
            # An earlier run's marker remains until the next server starts, so the marker must name
            # this client's run. Docker Compose starts the server first, so there it is never stale.
            if marker and (marker.run == self._guard.run or in_compose()):
                return marker
            raise

    async def _connect(self, connection: ServerConnection) -> Finished:
        invite = read_invite(self._target, self._access)
        certificate = invite.code.fingerprint if invite.code else b""
        tickets = await asyncio.to_thread(self._runner.state_dir.memberships.tickets)
        self._hello.proofs[:] = [ticket_proof(ticket, certificate) for ticket in tickets]
        try:
            async with connect(invite, self._access.insecure) as server:
                stub = FederationStub(server.channel)  # type: ignore[no-untyped-call]
                return await connection.run(stub.Join(metadata=server.metadata))
        except InputError as error:
            if read_invite(self._target, self._access) != invite:
                raise ServerUnavailable("The invite file changed while connecting.") from error
            raise

    def _on_unavailable(self, error: ServerUnavailable) -> None:
        """Log why the server cannot be reached, and give up after the reconnect timeout."""
        if self._finished_run is not None:  # Between two runs, a client waits quietly and for ever.
            return
        timeout = self._settings.reconnect_timeout
        limit = format_duration(timeout)
        cause = str(error)
        if self._has_connected and isinstance(error.__cause__, ConnectionRefusedError):
            cause = "The server has stopped."  # The address has worked, so it needs no checking.
        if time.monotonic() - self._last_contact >= timeout:
            raise FedloomError(f"Giving up after {limit} without the server. {cause}") from error
        if cause != self._last_logged_error:
            self._last_logged_error = cause
            self._runner.log(f"{cause} Trying again for up to {limit}.")

    async def _on_finished(self, finished: Finished, connection: ServerConnection) -> None:
        """Log the end of a run and collect the client's results, once for each run."""
        if finished.run == self._finished_run:
            return
        self._finished_run = finished.run
        self._hello.has_model_of = finished.run
        suffix = " Staying for the next run." if self._settings.stay else ""
        try:
            await self._collect_result(finished, connection, sanitize(finished.result) + suffix)
        except NotAMemberError as error:
            if not self._settings.stay:
                raise
            self._runner.log(f"{error}{suffix}")
        if finished.never_counted and not self._settings.stay:
            raise NeverCountedError(
                "None of this client's updates went into the model: "
                f"{sanitize(finished.never_counted)}."
            )

    async def _collect_result(
        self, finished: Finished, connection: ServerConnection, summary: str
    ) -> None:
        """Print a finished run's summary and save its final model, if this client took part."""
        if finished.is_refused:
            raise NotAMemberError(NOT_A_MEMBER)
        runner = self._runner
        # A restarted client learns only from loading its data whether the result is its own.
        is_restarted = not (runner.welcome and runner.welcome.run == finished.run)
        if not is_restarted:
            runner.log(summary)
        if runner.options.wants_model:
            is_valid_epsilon = 0 < (finished.epsilon or 0) < 1e300
            epsilon = finished.epsilon if is_valid_epsilon else None
            await runner.finish(finished.run, connection.final_model(), epsilon=epsilon)
        if is_restarted:
            runner.log(summary)
