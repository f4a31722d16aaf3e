"""Run the server, for clients that are started separately."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from ..common.settings import SERVER, Access, Board, Limits, Listen
from ..common.text import duration
from . import terminal
from .keyboard import has_keyboard, heeding_enter

if TYPE_CHECKING:
    from ..server.transport.listener import Door

GROUPS = SERVER


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.tasks.own_settings import with_task
    from ..server.monitoring.dashboard import shown
    from ..server.transport.listener import check_address, serve
    from .hosting import open_run, say_how_to_join
    from .view import watch

    listen, access = Listen.pick(values), Access.pick(values)
    check_address(listen)
    with open_run(with_task(values, deals=False), Limits.pick(values), keep_leases=True) as run:

        def announce(door: "Door") -> None:
            if not run.finished:
                say_how_to_join(door, access, run.experiment)
                if has_keyboard():
                    terminal.say("Press Enter to start with whoever is there.")

        work = heeding_enter(run, serve(run, listen, access, announce, listen.linger))
        staying = (
            f"Staying for {duration(listen.linger)}, to tell late clients that it is finished."
        )
        watch(run, shown(run, Board.pick(values), work), last_line=staying * bool(listen.linger))
