"""Train with virtual clients on a pool of workers, to the same bits as `run`."""

from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from ..common.settings import SIMULATION, Checks, Experiment, Machine, Workers

GROUPS = SIMULATION


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.tasks.own_code import OwnCode
    from ..common.tasks.own_settings import with_task
    from ..lab.simulation.jobs import Setup
    from ..lab.simulation.virtual_clients import patient
    from ..lab.simulation.workers import open_own_pool, open_pool
    from ..lab.studies.baseline import simulate_or_centralise
    from .hosting import open_run
    from .view import watch

    values = with_task(values, deals=True)
    experiment, machine, workers = (
        Experiment.pick(values),
        Machine.pick(values),
        Workers.pick(values),
    )
    with ExitStack() as stack:
        if experiment.is_table:
            pool, setup = stack.enter_context(
                open_own_pool(workers, experiment, machine, OwnCode())
            )
        else:
            setup = Setup.of(experiment, machine)
            most = 1 if experiment.mode.centralised else experiment.data.clients
            pool = stack.enter_context(open_pool(workers, machine, most))
        run = stack.enter_context(open_run(values, patient(Checks.pick(values))))
        watch(run, simulate_or_centralise(run, pool, setup), with_clients=False)
