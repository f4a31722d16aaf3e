"""Start a server, for clients on this or other machines.

It prints the command with which clients join. Repeat the command to resume a run.
"""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from ..common.settings import (
    SERVER_GROUPS,
    AccessSettings,
    DashboardSettings,
    ListenSettings,
    ServerLimits,
)
from ..common.text import format_duration
from . import terminal
from .help_screens import CommandHelp
from .progress import has_keyboard, start_on_enter

if TYPE_CHECKING:
    from ..server.transport.listener import Endpoints

GROUPS = SERVER_GROUPS
HELP = CommandHelp(
    usage="[options]",
    examples=(
        "fedloom server --dataset digits --clients 3",
        "fedloom server --host 0.0.0.0 --dataset digits --clients 30 --wait-for-all",
        "fedloom server --host 0.0.0.0 --clients 4 --target diagnosis --named-only",
    ),
    main_arguments=(
        "--host --port --clients --wait-for-all --named-only --dataset --target --classes "
        "--model --rounds --out --config"
    ),
)


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Open the run, and serve its clients until it is finished."""
    from ..lab.run_setup import resolve_command_settings
    from ..server.transport.listener import check_address, serve
    from .progress import run_with_progress
    from .server_startup import open_run, say_how_to_join

    listen = ListenSettings.from_values(values)
    access = AccessSettings.from_values(values)
    check_address(listen)
    values = resolve_command_settings(values, has_all_data=False, earlier=arguments.superseded)
    with open_run(values, ServerLimits.from_values(values), keep_leases=True) as run:

        def announce(endpoints: "Endpoints") -> None:
            if not run.finished:
                say_how_to_join(endpoints, access, run.experiment)
                if has_keyboard():
                    terminal.say("Press Enter to start with the clients that have joined.")

        last_line = ""
        if listen.linger:
            linger = format_duration(listen.linger)
            last_line = f"Staying for {linger}, to tell late clients that it is finished."
        serving = start_on_enter(run, serve(run, listen, access, announce, listen.linger))
        run_with_progress(
            run, serving, dashboard=DashboardSettings.from_values(values), last_line=last_line
        )
