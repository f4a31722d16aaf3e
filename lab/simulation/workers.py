"""From the settings to a pool: a thread, worker processes of this machine, or a Ray cluster."""

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import torch

from ...common.device import devices_for
from ...common.errors import InputError
from ...common.host import cores
from ...common.settings import Experiment, Machine, Workers
from ...common.tasks.own_code import OwnCode
from ..children import follow_parent
from .jobs import Material, Setup, forget
from .pool import Pool, ThreadPool
from .process_pool import ProcessPool
from .ray_pool import RayPool

# Each worker has a context and a model in its GPU's memory. A second one keeps the GPU busy while
# the first prepares its next turn.
WORKERS_PER_GPU = 2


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
    # The program may have used threads or a GPU already, so it is too late to fork.
    workers = workers.model_copy(update={"start_method": workers.start_method or "spawn"})
    with tempfile.TemporaryDirectory(prefix="fedloom-") as folder:
        setup = replace(setup, parcel=Path(folder, "code"))
        assert setup.parcel
        try:
            if not workers.ray_address and min(_size(workers, machine), most) == 1:
                with closing(ThreadPool(Material.of(setup.dataset, machine, code))) as thread:
                    yield thread, setup
                return
            _pack(replace(code, test=None), setup.parcel)
            with open_pool(workers, machine, most) as pool:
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
    if workers.workers:
        return workers.workers
    size = max(1, cores() // machine.threads)
    if size > WORKERS_PER_GPU and machine.device != "cpu":
        forks = workers.method == "fork" and torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        if gpus := (_count_gpus_in_child if forks else _count_gpus)(machine):
            return min(size, WORKERS_PER_GPU * gpus)
    return size


def _count_gpus(machine: Machine) -> int:
    return sum(device.type != "cpu" for device in devices_for(machine))


def _count_gpus_in_child(machine: Machine) -> int:
    """Counting starts CUDA, and workers that were forked after that could not use it."""

    def count(answer: Connection) -> None:
        follow_parent()
        with suppress(Exception):  # The run meets the same error when it chooses its device.
            answer.send(_count_gpus(machine))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=count, args=(theirs,))
    child.start()
    theirs.close()
    try:
        return int(ours.recv())
    except EOFError:
        return 0
    finally:
        child.join()
