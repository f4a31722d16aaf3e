"""Create, list or revoke the invites of single sites.

An invite holds the server's address and an access code. Run this command on the server's machine,
and start the server with --named-only to admit only these sites.
"""

from argparse import ArgumentParser, Namespace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.invite import DEFAULT_PORT, Address, Invite
from ..common.settings import AdvertiseSettings
from . import terminal
from .help_screens import CommandHelp

if TYPE_CHECKING:
    from ..server.transport.authentication import InviteList

GROUPS = [AdvertiseSettings]
HELP = CommandHelp(
    usage="add NAME | list | revoke NAME [options]",
    examples=(
        'fedloom invite add "St Mary"',
        "fedloom invite list",
        'fedloom invite revoke "St Mary"',
    ),
    main_arguments="ACTION NAME --advertise --port --state-dir",
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the positional arguments of `fedloom invite` to its parser."""
    parser.add_argument(
        "action", choices=("add", "list", "revoke"), metavar="ACTION", help="add, list or revoke."
    )
    parser.add_argument(
        "site", nargs="?", metavar="NAME", help="Name of the site, for add and revoke."
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Run `fedloom invite add`, `fedloom invite list` or `fedloom invite revoke`."""
    from ..server.transport.authentication import InviteFile
    from ..server.transport.identity import load_identity

    settings = AdvertiseSettings.from_values(values)
    action = arguments.action
    name = arguments.site
    if (action == "list") != (name is None):
        raise InputError("Write `fedloom invite list`, or add or revoke with the site's name.")
    invite_file = InviteFile(settings.state_dir)
    if action == "revoke":
        terminal.say(
            f"The invite of {invite_file.revoke(name)} is revoked. A site that also has the shared "
            "invite can still join, unless the server runs with --named-only."
        )
        return

    fingerprint = load_identity(settings.state_dir, renew=False).code.fingerprint
    with invite_file.editing() as invite_list:  # Unlike read(), this explains an OSError.
        if action == "list":
            _print_invites(invite_list, fingerprint)
            return

    addresses = _addresses_for_invite(settings, invite_list)
    code = invite_file.add(name, fingerprint)
    terminal.say(f"{name} joins with one of:" if len(addresses) > 1 else f"{name} joins with:")
    for address in addresses:
        terminal.say(f"  fedloom client {Invite(address, code).to_text()}", "bold cyan")
    if not (settings.advertise or invite_list.addresses):
        terminal.say(
            "No server has listened here yet, so the address is a guess. The code after the / "
            "works with any address of this machine."
        )
    terminal.say("It is shown only this once, and works for one client at a time.")


def _addresses_for_invite(settings: AdvertiseSettings, invite_list: "InviteList") -> list[Address]:
    """Return the server addresses to put in a new invite, with which a site connects.

    The settings `advertise` and `port` come first, then the addresses of this machine's last
    server, and then the machine's LAN addresses with the default port.
    """
    from ..server.lan_addresses import lan_hosts

    last_used = [Address.parse(text) for text in invite_list.addresses]
    if "port" in settings.model_fields_set and settings.port:
        port = settings.port
    else:
        port = last_used[0].port if last_used else DEFAULT_PORT
    if settings.advertise:
        return [Address.parse(settings.advertise, port)]
    hosts = [address.host for address in last_used] or lan_hosts() or ["127.0.0.1"]
    return [Address(host, port) for host in hosts]


def _print_invites(invite_list: "InviteList", fingerprint: bytes) -> None:
    """Print the sites' invites, and whether each is valid for the server's TLS certificate."""
    from rich.table import Table
    from rich.text import Text

    if not invite_list.invites:
        terminal.say("No site has an invite of its own. Make one with: fedloom invite add NAME")
        return
    table = Table("name", "state", "added", "last joined", box=None)
    for invite in invite_list.invites:
        if invite.revoked:
            state = f"revoked {_format_time(invite.revoked)}"
        elif invite.is_valid_for(fingerprint):
            state = "valid"
        else:
            state = "invalid since --new-invite"
        added = _format_time(invite.added)
        table.add_row(Text(invite.name), state, added, _format_time(invite.last_came))
    terminal.print_table(table)


def _format_time(time: datetime | None) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M") if time else "never"
