"""Run the server, for clients that are started separately."""

from argparse import Namespace
from functools import partial
from typing import Any

from ..common.settings import SERVER, Access, Board, Limits, Listen

GROUPS = SERVER


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..server.monitoring.dashboard import shown
    from ..server.transport.listener import check_address, serve
    from .hosting import open_run, say_how_to_join
    from .view import watch

    listen, access = Listen.pick(values), Access.pick(values)
    check_address(listen)
    with open_run(values, Limits.pick(values), keep_leases=True) as run:
        announce = (lambda _: None) if run.finished else partial(say_how_to_join, access=access)
        work = serve(run, listen, access, announce, listen.linger)
        watch(run, shown(run, Board.pick(values), work))
