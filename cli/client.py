"""Join a server, and train on one shard until the run is finished."""

import asyncio
from argparse import ArgumentParser, Namespace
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

GROUPS = CLIENT_GROUPS


def add_arguments(parser: ArgumentParser) -> None:
    # Flags only: the variables and the config keys of these names are the server's.
    parser.add_argument(
        "--out",
        type=user_path,
        metavar="FOLDER",
        help="Keep the final model, this client's own scores and its privacy statement here.",
    )
    parser.add_argument(
        "--test-data",
        type=user_path,
        metavar="PATH",
        help="This client's own test set, of the kind that it trains on. Its scores stay here.",
    )


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..client.home import Home
    from ..client.transport.join import join
    from ..client.transport.worker import Wishes, Worker, is_untimed, loader_for

    own, stay, test = ClientFiles.pick(values), ConnectionSettings.pick(values), arguments.test_data
    terms, wants_model = PrivacyTerms.pick(values), bool(arguments.out or test or own.local_data)
    loader, home = loader_for(own, terms, None, test), Home(stay.state_dir, own)
    wishes = Wishes(wants_model, arguments.out, is_untimed(own), terms)
    machine = MachineSettings.pick(values)
    worker = Worker(machine, loader, home, terminal.say, terminal.show_progress, wishes)
    asyncio.run(join(ServerAddressSettings.pick(values), AccessSettings.pick(values), stay, worker))
