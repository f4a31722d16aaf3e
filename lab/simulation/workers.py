"""From the settings to a pool: a thread, worker processes of this machine, or a Ray cluster."""

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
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
from .jobs import Material, Probe, Setup, forget
from .pool import Pool, ThreadPool
from .process_pool import ProcessPool
from .ray_pool import RayPool

# Each worker has a context and a model in its GPU's memory. A second one keeps the GPU busy while
# the first prepares its next turn.
WORKERS_PER_GPU = 2
SMALL_TABLE = 50_000  # rows, which train in less time than workers take to start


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
    """A pool for a Python program's own code or for a table, and the setup for jobs on it.
    Unless workers are asked for, what cannot be sent to any stays in this process."""
    setup = Setup.of(experiment, machine, code)
    most = 1 if experiment.mode.centralised else experiment.data.clients
    # The program may have used threads or a GPU already, so it is too late to fork.
    workers = workers.model_copy(update={"start_method": workers.start_method or "spawn"})
    material = setup.with_code(code)
    is_asked = workers.workers or workers.ray_address
    is_quick = experiment.is_table and not experiment.model.pretrained
    if is_quick and len(material.source) < SMALL_TABLE and not is_asked:
        most = 1
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedloom-"))
        setup, pool = replace(setup, parcel=Path(folder, "code")), None
        stack.callback(forget, setup)
        if workers.ray_address or min(_size(workers, machine), most) > 1:
            obstacle = _pack(code, setup)
            if obstacle and is_asked:
                raise InputError(
                    f"The model or data cannot be sent to worker processes ({obstacle}). With "
                    "workers=1, or without workers, they stay in this one."
                )
            if not obstacle:
                pool = stack.enter_context(open_pool(workers, machine, most))
        if isinstance(pool, ProcessPool) and not (is_asked or _arrives(pool, setup, material)):
            pool.close()
            pool = None
        yield pool or stack.enter_context(closing(ThreadPool(material))), setup


def _pack(code: OwnCode, setup: Setup) -> str | None:
    """cloudpickle carries even a class from a notebook's cell, to the user's own workers only.
    Returns what keeps it from that, if anything."""
    assert setup.parcel
    try:
        if not setup.experiment.files.task:  # Each worker reads that for itself.
            setup.parcel.write_bytes(cloudpickle.dumps(replace(code, test=None, on_round=None)))
    except Exception as error:
        return str(error)
    return None


def _arrives(pool: ProcessPool, setup: Setup, material: Material) -> bool:
    """What can be pickled may still fail to load, or lean on a global that only this process has
    set."""
    try:
        return pool.can(Probe(setup), Probe(setup)(material))
    except Exception:  # The trial says what is wrong with the data.
        return False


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
