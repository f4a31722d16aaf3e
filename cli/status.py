"""Show the progress and the clients of a running server.

It also says what the server is waiting for.
"""

import asyncio
import dataclasses
import json
from argparse import ArgumentParser, Namespace
from typing import Any

from ..common.errors import InputError
from ..common.invite import Invite
from ..common.metric_info import metric_info
from ..common.settings import AccessSettings, ServerAddressSettings
from ..common.settings.runtime import StateDirSettings
from ..common.text import sanitize
from . import progress, terminal
from .help_screens import CommandHelp

GROUPS = [ServerAddressSettings, AccessSettings, StateDirSettings]
HELP = CommandHelp(
    usage="[INVITE] [options]",
    examples=(
        "fedloom status --own-server",
        "fedloom status INVITE",
        "fedloom status INVITE --json",
    ),
    main_arguments="INVITE --json --health --own-server --invite-file",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `fedloom status`."""
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="Print the status as JSON.")
    output.add_argument(
        "--health",
        action="store_true",
        help="Only check that the server is up. This uses the gRPC health check.",
    )
    parser.add_argument(
        "--own-server",
        action="store_true",
        help="Ask the server that was started on this machine. This uses the shared invite in "
        "the state folder, which is needed if the server runs with --named-only.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Ask a running server for its status, and print it."""
    from ..client.transport.channel import (
        InviteNeededError,
        fetch_health,
        fetch_snapshot,
        read_invite,
    )

    address = ServerAddressSettings.from_values(values)
    access = AccessSettings.from_values(values)
    state_dir = StateDirSettings.from_values(values).state_dir
    if arguments.own_server:
        from ..server.transport.identity import load_identity

        code = load_identity(state_dir, renew=False).code
        invite = Invite(read_invite(address, access).address, code)
        address = ServerAddressSettings(invite=invite.to_text())
        access = access.model_copy(update={"invite_file": None})
    try:
        if arguments.health:
            terminal.say(asyncio.run(fetch_health(address, access)))
            return
        snapshot = asyncio.run(fetch_snapshot(address, access, state_dir))
    except InviteNeededError as error:
        raise InputError(
            f"{error} On the server's own machine, add --own-server instead."
        ) from error
    if arguments.json:
        print(json.dumps(dataclasses.asdict(snapshot), indent=2))
        return
    headline = f"{sanitize(snapshot.run)}: {progress.describe_progress(snapshot)}"
    if snapshot.test_accuracy is not None:
        accuracy = metric_info("accuracy").format(snapshot.test_accuracy)
        headline += f", {sanitize(snapshot.accuracy_source)} accuracy {accuracy}"
    terminal.say(f"{headline}.", "bold")
    terminal.console.print(progress.client_table(snapshot))
    for departure in snapshot.departures:
        terminal.say(sanitize(departure.describe(), 500), "yellow")
    if snapshot.anonymous and not snapshot.withheld:
        terminal.say("Only the server's operator sees the other clients' names and sizes.", "dim")
    terminal.say(progress.describe_wait(snapshot))
