"""Give a site an invite of its own, list those that exist, or revoke one."""

from argparse import ArgumentParser, Namespace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.invite import DEFAULT_PORT, Address, Invite
from ..common.settings import AdvertiseSettings
from . import terminal

if TYPE_CHECKING:
    from ..server.transport.invites import Book

GROUPS = [AdvertiseSettings]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=("add", "list", "revoke"))
    parser.add_argument("site", nargs="?", metavar="NAME", help="The site's name.")


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..server.transport.identity import load_identity
    from ..server.transport.invites import Invites

    settings, action, name = AdvertiseSettings.pick(values), arguments.action, arguments.site
    if (action == "list") != (name is None):
        raise InputError("Write `fedloom invite list`, or add or revoke with the site's name.")
    invites = Invites(settings.state_dir)
    if action == "revoke":
        terminal.say(
            f"The invite of {invites.revoke(name)} is revoked. A site that also has the shared "
            "invite can still join, unless the server runs with --named-only."
        )
        return
    fingerprint = load_identity(settings.state_dir, renew=False).code.fingerprint
    with invites.editing() as book:
        if action == "list":
            _show(book, fingerprint)
            return
    addresses = _addresses(settings, book)
    code = invites.add(name, fingerprint)
    terminal.say(f"{name} joins with" + (" one of:" if addresses[1:] else ":"))
    for address in addresses:
        terminal.say(f"  fedloom client {Invite(address, code).spell()}", "bold cyan")
    if not (settings.advertise or book.addresses):
        terminal.say(
            "No server has listened here yet, so the address is a guess. The code after the / "
            "works with any address of this machine."
        )
    terminal.say("It is shown only this once, and is good for one client at a time.")


def _addresses(settings: AdvertiseSettings, book: "Book") -> list[Address]:
    """Unless the settings say otherwise, those of this machine's last server."""
    from ..server.transport.identity import lan_hosts

    last = [Address.parse(text) for text in book.addresses]
    port = settings.port if "port" in settings.model_fields_set else 0
    port = port or (last[0].port if last else DEFAULT_PORT)
    if settings.advertise:
        return [Address.parse(settings.advertise, port)]
    hosts = [address.host for address in last] or lan_hosts() or ["127.0.0.1"]
    return [Address(host, port) for host in hosts]


def _show(book: "Book", fingerprint: bytes) -> None:
    from rich.table import Table
    from rich.text import Text

    def when(time: datetime | None) -> str:
        return time.astimezone().strftime("%Y-%m-%d %H:%M") if time else "never"

    if not book.invites:
        terminal.say("No site has an invite of its own. Make one with: fedloom invite add NAME")
        return
    table = Table("name", "state", "added", "last came", box=None)
    for each in book.invites:
        state = "good" if each.is_good_for(fingerprint) else "void since --new-invite"
        state = f"revoked {when(each.revoked)}" if each.revoked else state
        table.add_row(Text(each.name), state, when(each.added), when(each.last_came))
    terminal.print_table(table)
