"""Train with a server and client processes on this machine.

A dashboard shows the run. Repeat the command to resume a run that was interrupted.
"""

import asyncio
from argparse import Namespace
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from ..common.errors import InputError
from ..common.settings import (
    AccessSettings,
    ClientFiles,
    DashboardSettings,
    Experiment,
    ListenSettings,
    MachineSettings,
    ServerLimits,
    StartMethodSettings,
)
from . import server, terminal
from .help_screens import CommandHelp

if TYPE_CHECKING:
    from ..server.run import Run
    from ..server.transport.listener import Endpoints

GROUPS = [*server.GROUPS, StartMethodSettings]
HELP = CommandHelp(
    usage="[options]",
    examples=(
        "fedloom run --dataset digits",
        "fedloom run --dataset digits --clients 5 --alpha 0.1 --rounds 50",
        "fedloom run --dataset mnist --strategy fedprox --out runs/fedprox",
    ),
    main_arguments=(
        "--dataset --clients --alpha --rounds --fraction --model --local-epochs --lr "
        "--strategy --dp --out --config"
    ),
)
MAX_CLIENT_PROCESSES = 256


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Start the client processes and the server, and show the run's progress until it ends."""
    from ..client.state import CLIENTS_FOLDER
    from ..lab.launcher import ClientProcesses
    from ..lab.run_setup import resolve_command_settings, schema_to_resume
    from ..lab.simulation.work_items import WorkerSetup
    from ..server.transport.listener import check_address, serve
    from .progress import run_with_progress
    from .server_startup import say_how_to_join

    given = values
    values = resolve_command_settings(given, has_all_data=True, earlier=arguments.superseded)
    listen = ListenSettings.from_values({"port": 0} | values)
    access = AccessSettings.from_values(values)
    limits = ServerLimits.from_values(values)
    experiment = Experiment.from_values(values)
    machine = MachineSettings.from_values(values)
    # This refuses data that this machine does not have.
    WorkerSetup.of(experiment, machine, schema=schema_to_resume(values))
    num_clients = experiment.data.clients
    if num_clients > MAX_CLIENT_PROCESSES:
        raise InputError(
            f"clients is {num_clients:,}, and run starts at most {MAX_CLIENT_PROCESSES} processes. "
            "Use simulate."
        )
    check_address(listen)

    launch = StartMethodSettings.from_values(values)
    files = ClientFiles.from_values(values)
    with ClientProcesses(num_clients, launch, machine, files) as clients, ExitStack() as stack:
        run = _open_run_or_use_digits(given, values, limits, stack)
        if run.task.is_custom:
            _preflight_all_shards(run, machine)

        def connect_clients(endpoints: "Endpoints") -> None:
            if run.finished:
                return
            pids = " ".join(str(process.pid) for process in clients.processes)
            terminal.say(f"Client process ids (kill one to see what happens): {pids}")
            say_how_to_join(endpoints, access, run.experiment)
            clients.connect(
                invite=endpoints.local,
                insecure=access.insecure,
                state_folder=run.folder.path / CLIENTS_FOLDER,
                on_trained=run.client_errors.record,
            )

        serving = serve(run, listen, access, connect_clients)
        run_with_progress(run, serving, dashboard=DashboardSettings.from_values(values))


def _open_run_or_use_digits(
    given: dict[str, Any], values: dict[str, Any], limits: ServerLimits, stack: ExitStack
) -> "Run":
    """Open a run. If the default data set cannot be downloaded, train on digits instead.

    Digits is a small built-in set of 8x8 images. `given` holds only the settings that the user
    gave, and `values` holds them with the defaults filled in. The run is closed when `stack` exits.
    """
    from ..common.data.download import DatasetUnreachableError
    from ..lab.run_setup import resolve_command_settings
    from .server_startup import open_run

    try:
        return stack.enter_context(open_run(values, limits))
    except DatasetUnreachableError as error:
        if "dataset" in given:
            raise
        terminal.say(str(error), "yellow")
        terminal.say("Training on digits instead, a built-in set of 8x8 images.", "yellow")
        digits = resolve_command_settings(
            given | {"dataset": "digits"}, has_all_data=True, earlier={"batch_size": 8}
        )
        return stack.enter_context(open_run(digits, limits))


def _preflight_all_shards(run: "Run", machine: MachineSettings) -> None:
    """Check the user's code on every shard before the server starts.

    The clients check their shards too, but if too many of them failed, the run would wait for ever.
    """
    from ..lab.simulation.pool import ThreadPool
    from ..lab.simulation.preflight import preflight_all
    from ..lab.simulation.work_items import WorkerSetup

    setup = WorkerSetup.of(run.experiment, machine)
    with closing(ThreadPool(setup.load_data())) as pool:
        asyncio.run(preflight_all(run, pool, setup))
