"""Show a running server's round, its clients, and what it is waiting for."""

import asyncio
import dataclasses
import json
from argparse import ArgumentParser, Namespace
from typing import Any

from ..common.settings import AccessSettings, ServerAddressSettings
from ..common.text import sanitize
from . import terminal

GROUPS = [ServerAddressSettings, AccessSettings]


def add_arguments(parser: ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="Print JSON.")
    form.add_argument("--health", action="store_true", help="Only ask the gRPC health check.")


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..client.transport.status import fetch_health, fetch_snapshot
    from . import view

    target, access = ServerAddressSettings.pick(values), AccessSettings.pick(values)
    if arguments.health:
        terminal.say(asyncio.run(fetch_health(target, access)))
        return
    snapshot = asyncio.run(fetch_snapshot(target, access))
    if arguments.json:
        print(json.dumps(dataclasses.asdict(snapshot), indent=2))
        return
    score = f", accuracy {snapshot.test_accuracy:.2%}" if snapshot.test_accuracy is not None else ""
    terminal.say(f"{sanitize(snapshot.run)}: {view.headline(snapshot)}{score}.", "bold")
    terminal.console.print(view.client_table(snapshot))
    terminal.say(view.waiting(snapshot))
