"""Join a server, and train until its run is finished.

The server chooses the model and the training settings.
"""

import asyncio
from argparse import ArgumentParser, Namespace
from collections.abc import Coroutine
from typing import Any

from ..common.files import user_path
from ..common.settings import (
    CLIENT_GROUPS,
    AccessSettings,
    ClientFiles,
    ConnectionSettings,
    MachineSettings,
    PrivacyTerms,
    ServerAddressSettings,
)
from . import terminal
from .exiting import on_interrupt
from .help_screens import CommandHelp

GROUPS = CLIENT_GROUPS
HELP = CommandHelp(
    usage="[INVITE] [options]",
    examples=(
        "fedloom client",
        "fedloom client INVITE --name anna",
        "fedloom client INVITE --local-data patients.csv --name north --out results",
    ),
    main_arguments=(
        "INVITE --local-data --name --out --test-data --task --require --dp-budget "
        "--invite-file --stay --device --config"
    ),
)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags for the client's result folder and its own test set."""
    # These are only flags. The variables and config keys of the same names belong to the server.
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FOLDER",
        help="Folder for the final model and your own results. It also gets this client's "
        "privacy statement.",
    )
    parser.add_argument(
        "--test-data",
        type=user_path,
        metavar="PATH",
        help="Your own test set, whose scores stay on this machine. It has the same form as the "
        "training data.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Join the server that the settings name, and answer its requests until the run ends."""
    from ..client.runner import ClientOptions, ClientRunner, has_untimed_task, make_loader
    from ..client.state import StateDir
    from ..client.transport.join import join

    files = ClientFiles.from_values(values)
    connection = ConnectionSettings.from_values(values)
    terms = PrivacyTerms.from_values(values)
    options = ClientOptions(
        wants_model=bool(arguments.out or arguments.test_data or files.local_data),
        out=arguments.out,
        untimed=has_untimed_task(files),
        terms=terms,
        inputs=(files.local_data, arguments.test_data),
    )
    runner = ClientRunner(
        machine=MachineSettings.from_values(values),
        loader=make_loader(files, terms, test_data=arguments.test_data),
        state_dir=StateDir(connection.state_dir, files),
        log=terminal.say,
        on_progress=terminal.show_progress,
        options=options,
    )
    target = ServerAddressSettings.from_values(values)
    asyncio.run(_take_part(join(target, AccessSettings.from_values(values), connection, runner)))


async def _take_part(joining: Coroutine[Any, Any, None]) -> None:
    """Await the client's work. A signal cancels it, so that it tells the server why it leaves."""
    task = asyncio.create_task(joining)

    async def stop(signal_name: str) -> None:
        task.cancel()
        await asyncio.wait([task])

    with on_interrupt(stop):
        await asyncio.wait([task])
        if task.cancelled():
            await asyncio.Future()  # The process exits as soon as `stop` returns.
    task.result()
