"""Run a server and its client processes on this machine."""

import asyncio
from argparse import Namespace
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from ..common.settings import (
    AccessSettings,
    ClientFiles,
    DashboardSettings,
    Experiment,
    ListenSettings,
    MachineSettings,
    ProcessSettings,
    ServerLimits,
)
from . import server, terminal

if TYPE_CHECKING:
    from ..server.transport.listener import Door

GROUPS = [*server.GROUPS, ProcessSettings]
MOST_CLIENTS = 256


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..client.state import CLIENTS
    from ..common.data.download import DatasetUnreachableError
    from ..common.errors import InputError
    from ..common.tasks.run_settings import resolve_settings
    from ..lab.launcher import LocalClients
    from ..lab.simulation.pool import ThreadPool
    from ..lab.simulation.preflight import preflight_all
    from ..lab.simulation.work_items import WorkerSetup
    from ..server.monitoring.dashboard import with_dashboard
    from ..server.transport.listener import check_address, serve
    from .hosting import open_run, say_how_to_join
    from .progress import run_with_progress

    values = resolve_settings(values, deals=True)
    listen, access = ListenSettings.pick({"port": 0} | values), AccessSettings.pick(values)
    limits = ServerLimits.pick(values)
    experiment, machine = Experiment.pick(values), MachineSettings.pick(values)
    WorkerSetup.of(experiment, machine)  # It refuses data that this machine does not have.
    number = experiment.data.clients
    if number > MOST_CLIENTS:
        raise InputError(
            f"clients is {number:,}, and run starts at most {MOST_CLIENTS} processes. Use simulate."
        )
    check_address(listen)
    launch, own = ProcessSettings.pick(values), ClientFiles.pick(values)
    with LocalClients(number, launch, machine, own) as clients, ExitStack() as stack:
        try:
            run = stack.enter_context(open_run(values, limits))
        except DatasetUnreachableError as error:
            if "dataset" in values:
                raise
            terminal.say(str(error), "yellow")
            terminal.say("Training on digits instead, a built-in set of 8x8 images.", "yellow")
            # At the usual batch size, its small shards would take too few steps to learn.
            digits = {"batch_size": 8} | values | {"dataset": "digits"}
            run = stack.enter_context(open_run(digits, limits))

        def start_clients(door: "Door") -> None:
            if not run.finished:
                pids = " ".join(str(process.pid) for process in clients.processes)
                terminal.say(f"Client process ids (kill one to see what happens): {pids}")
                say_how_to_join(door, access, run.experiment)
                clients.release(
                    door.local,
                    access.insecure,
                    run.folder.path / CLIENTS,
                    run.client_errors.record,
                )

        if run.task.is_custom:  # Were too many clients to fail theirs, it would wait for ever.
            setup = WorkerSetup.of(run.experiment, machine)
            with closing(ThreadPool(setup.material())) as pool:
                asyncio.run(preflight_all(run, pool, setup))
        work = serve(run, listen, access, start_clients)
        run_with_progress(run, with_dashboard(run, DashboardSettings.pick(values), work))
