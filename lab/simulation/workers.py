"""From the settings to a pool: a thread, worker processes of this machine, or a Ray cluster."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import cloudpickle

from ...common.errors import InputError
from ...common.host import cores
from ...common.settings import Experiment, Machine, Workers
from ...common.tasks.own_code import OwnCode
from .jobs import Material, Setup, forget
from .pool import Pool, ThreadPool
from .process_pool import ProcessPool
from .ray_pool import RayPool


@contextmanager
def open_pool(workers: Workers, machine: Machine, most: int = sys.maxsize) -> Iterator[Pool]:
    """Call this before the process uses a GPU or threads: it may fork."""
    pool: Pool
    if workers.ray_address:
        pool = RayPool(workers.ray_address, workers.workers, machine)
    else:
        pool = ProcessPool(min(_size(workers, machine), most), workers.method)
    with closing(pool):
        yield pool


@contextmanager
def open_own_pool(
    workers: Workers, experiment: Experiment, machine: Machine, code: OwnCode
) -> Iterator[tuple[Pool, Setup]]:
    """A pool for a Python program's own model and data, and the setup for jobs on it."""
    setup = Setup(experiment, machine, None) if code.train else Setup.of(experiment, machine)
    most = 1 if experiment.mode.centralised else experiment.data.clients
    with tempfile.TemporaryDirectory(prefix="fedloom-") as folder:
        setup = replace(setup, parcel=Path(folder, "code"))
        assert setup.parcel
        try:
            if min(_size(workers, machine), most) == 1 and not workers.ray_address:
                with closing(ThreadPool(Material.of(setup.dataset, machine, code))) as thread:
                    yield thread, setup
                return
            _pack(replace(code, test=None), setup.parcel)
            # The program may have used threads or a GPU already, so it is too late to fork.
            spawning = workers.model_copy(update={"start_method": workers.start_method or "spawn"})
            with open_pool(spawning, machine, most) as pool:
                yield pool, setup
        finally:
            forget(setup)


def _pack(code: OwnCode, parcel: Path) -> None:
    """cloudpickle carries even a class from a notebook's cell, to the user's own workers only."""
    try:
        parcel.write_bytes(cloudpickle.dumps(code))
    except Exception as error:
        raise InputError(
            f"The model or data cannot be sent to worker processes ({error}). With workers=1 they "
            "stay in this one."
        ) from error


def _size(workers: Workers, machine: Machine) -> int:
    return workers.workers or max(1, cores() // machine.threads)
