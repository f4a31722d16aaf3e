"""Train with simulated clients, without a network.

Use it for quick experiments and for many clients. Repeat the command to resume a run.
"""

from argparse import Namespace
from typing import Any

from ..common.settings import (
    SIMULATION_GROUPS,
    Experiment,
    MachineSettings,
    UpdateLimits,
    WorkerSettings,
)
from .help_screens import CommandHelp

GROUPS = SIMULATION_GROUPS
HELP = CommandHelp(
    usage="[options]",
    examples=(
        "fedloom simulate --dataset digits --alpha 0.1 --strategy fedprox",
        "fedloom simulate --dataset mnist --clients 1000 --fraction 0.1",
        "fedloom simulate --dataset clinics --target diagnosis --compare-alone",
    ),
    main_arguments=(
        "--dataset --target --clients --alpha --rounds --fraction --model --local-epochs --lr "
        "--strategy --out --config"
    ),
)


def main(values: dict[str, Any], arguments: Namespace) -> None:
    """Start the workers, open the run, and train until it is finished."""
    from ..lab.run_setup import resolve_command_settings, schema_to_resume
    from ..lab.simulation.virtual_clients import simulation_limits
    from ..lab.simulation.workers import open_pool_for_command
    from ..lab.studies.baseline import run_simulation
    from .progress import run_with_progress
    from .server_startup import open_run

    values = resolve_command_settings(values, has_all_data=True, earlier=arguments.superseded)
    experiment = Experiment.from_values(values)
    machine = MachineSettings.from_values(values)
    workers = WorkerSettings.from_values(values)
    # The pool comes first, since it may fork, and loading the data may start threads.
    with (
        open_pool_for_command(workers, experiment, machine, schema_to_resume(values)) as (
            pool,
            setup,
        ),
        open_run(values, simulation_limits(UpdateLimits.from_values(values))) as run,
    ):
        simulation = run_simulation(run, pool, setup, workers.engine)
        run_with_progress(run, simulation, with_clients=False)
