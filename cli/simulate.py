"""Train with virtual clients on a pool of workers, to the same bits as `run`."""

from argparse import Namespace
from typing import Any

from ..common.settings import SIMULATION, Checks, Experiment, Machine, Workers

GROUPS = SIMULATION


def main(values: dict[str, Any], arguments: Namespace) -> None:
    from ..common.tasks.own_settings import with_task
    from ..lab.simulation.jobs import Setup
    from ..lab.simulation.virtual_clients import patient
    from ..lab.simulation.workers import open_pool
    from ..lab.studies.baseline import simulate_or_centralise
    from .hosting import open_run
    from .view import watch

    values = with_task(values, deals=True)
    setup = Setup.of(Experiment.pick(values), Machine.pick(values))
    most = 1 if setup.experiment.mode.centralised else setup.experiment.data.clients
    with (
        open_pool(Workers.pick(values), setup.machine, most) as pool,
        open_run(values, patient(Checks.pick(values))) as run,
    ):
        watch(run, simulate_or_centralise(run, pool, setup), with_clients=False)
