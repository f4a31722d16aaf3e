"""Join a server, and train on one shard until the run is finished."""

import asyncio
from argparse import Namespace
from typing import Any

from ..common.settings import CLIENT, Access, Belongings, Machine, Protection, Stay, Target
from . import terminal

GROUPS = CLIENT


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..client.home import Home
    from ..client.transport.join import join
    from ..client.transport.worker import Worker, loader_for

    own, stay = Belongings.pick(values), Stay.pick(values)
    loader, home = loader_for(own, Protection.pick(values)), Home(stay.state_dir, own)
    worker = Worker(Machine.pick(values), loader, home, terminal.say, terminal.show_progress)
    asyncio.run(join(Target.pick(values), Access.pick(values), stay, worker))
