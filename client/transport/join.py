"""A client's whole life: dial, take part, and dial again until the run is finished."""

import asyncio
import os
import random
import secrets
import socket
import time

from ...common import wire
from ...common.compose import in_compose
from ...common.errors import BudgetSpent, FedloomError, InputError, NeverCounted
from ...common.finished_marker import read_finished_marker
from ...common.messages import Finished, run_tag
from ...common.settings import AccessSettings, ConnectionSettings, ServerAddressSettings
from ...common.text import format_duration, sanitize
from ...proto import federation_pb2 as pb
from ...proto.federation_pb2_grpc import FederationStub
from .dial import Unavailable, connect, read_invite
from .session import Loyalty, Session
from .worker import Worker

MAX_PAUSE = 1.0  # seconds between dials; a finished server lingers for longer than this


async def join(
    target: ServerAddressSettings, access: AccessSettings, stay: ConnectionSettings, worker: Worker
) -> None:
    try:
        await _take_part(target, access, stay, worker)
    except FedloomError as error:
        if not worker.outcome:
            worker.break_off(error)
        raise


async def _take_part(
    target: ServerAddressSettings, access: AccessSettings, stay: ConnectionSettings, worker: Worker
) -> None:
    say, loyalty = worker.say, Loyalty(stay.stay)
    hello = pb.Hello(
        protocol_version=wire.PROTOCOL_VERSION,
        lease=secrets.token_bytes(32),
        # A host may have several clients, and a room several hosts of one name.
        name=sanitize(stay.name or f"{socket.gethostname()[:59]}-{secrets.token_hex(2)}", 64),
        pid=0 if in_compose() else os.getpid(),  # In a container it is the same for all.
        version=wire.VERSION,
        wants_model=worker.wishes.model,
        untimed=worker.wishes.untimed,
    )
    if access.insecure:
        say("Warning: with --insecure, others on the network can read and change the updates.")
    contact, pause, said, between_runs = time.monotonic(), 0.1, "", False
    while True:
        session = Session(worker, loyalty)
        del hello.claims[:]
        if worker.welcome:
            hello.shard = worker.welcome.shard
            hello.claims.add(run=run_tag(worker.welcome.run), shard=hello.shard)
        hello.claims.extend(map(wire.to_proto, await asyncio.to_thread(worker.home.claims)))
        try:
            finished = await _dial_or_read(target, access, session, hello, loyalty)
        except BudgetSpent as spent:
            say(str(spent))
            if worker.wishes.model and worker.welcome:
                await worker.conclude(worker.welcome.run, None, str(spent))
            return
        except Unavailable as error:
            if session.answered:
                contact, pause, said, between_runs = time.monotonic(), 0.1, "", False
            limit = format_duration(stay.reconnect_timeout)
            if not between_runs and time.monotonic() - contact >= stay.reconnect_timeout:
                raise FedloomError(
                    f"Giving up after {limit} without the server. {error}"
                ) from error
            if not between_runs and str(error) != said:
                say(f"{error} Trying again for up to {limit}.")
                said = str(error)
        else:
            if not (between_runs and said == finished.run):
                say(sanitize(finished.result) + (" Staying for the next run." if stay.stay else ""))
                if worker.wishes.model:
                    epsilon = finished.epsilon if 0 < (finished.epsilon or 0) < 1e300 else None
                    await worker.conclude(finished.run, session.final, epsilon=epsilon)
                    hello.has_model_of = finished.run
            if not stay.stay:
                if finished.never_counted:
                    raise NeverCounted(
                        "None of this client's updates went into the model: "
                        f"{sanitize(finished.never_counted)}."
                    )
                return
            said, between_runs = finished.run, True
        await asyncio.sleep(pause * random.uniform(0.5, 1))  # so that clients do not dial in step
        pause = min(2 * pause, MAX_PAUSE)


async def _dial_or_read(
    target: ServerAddressSettings,
    access: AccessSettings,
    session: Session,
    hello: pb.Hello,
    loyalty: Loyalty,
) -> Finished:
    """A server that has gone may have left a note. It counts only if it is of this client's run,
    since an earlier run's lies there until the next server starts. Compose starts that first."""
    try:
        return await _dial(target, access, session, hello)
    except Unavailable:
        note = read_finished_marker(access.invite_file) if access.invite_file else None
        if note and (note.run == loyalty.run or in_compose()):
            return note
        raise


async def _dial(
    target: ServerAddressSettings, access: AccessSettings, session: Session, hello: pb.Hello
) -> Finished:
    invite = read_invite(target, access)
    try:
        async with connect(invite, access.insecure) as connection:
            stub = FederationStub(connection.channel)  # type: ignore[no-untyped-call]
            return await session.run(stub.Join(metadata=connection.metadata), hello)
    except InputError as error:
        if read_invite(target, access) != invite:
            raise Unavailable("The invite file changed during the dial.") from error
        raise
