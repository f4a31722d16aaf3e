"""Join a server, and train on one shard until the run is finished."""

import asyncio
from argparse import Namespace
from typing import Any

from ..common.settings import CLIENT, Access, Belongings, Machine, Protection, Stay, Target
from . import terminal

GROUPS = CLIENT


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..client.transport.join import join
    from ..client.transport.worker import Worker, loader_for

    loader = loader_for(Belongings.pick(values), Protection.pick(values))
    worker = Worker(Machine.pick(values), terminal.show_progress, loader)
    settings = Target.pick(values), Access.pick(values), Stay.pick(values)
    asyncio.run(join(*settings, worker, terminal.say))
