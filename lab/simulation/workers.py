"""Choosing a simulation's pool: one thread, worker processes on this machine, or a Ray cluster."""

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

from ...common.device import usable_devices
from ...common.errors import InputError
from ...common.host import cpu_count
from ...common.settings import Experiment, MachineSettings, WorkerSettings
from ...common.tables.schema import Schema
from ...common.tasks.registry import choose_task
from ...common.tasks.task_file import load_server_code
from ...common.tasks.user_code import UserCode
from ..child_processes import exit_with_parent
from .pool import Pool, ThreadPool
from .process_pool import ProcessPool
from .ray_pool import RayPool
from .work_items import SameDataCheck, WorkerData, WorkerSetup, clear_caches

# Each worker holds a CUDA context and a model in its GPU's memory. A second worker keeps the GPU
# busy while the first prepares its next client.
WORKERS_PER_GPU = 2


@contextmanager
def open_pool(
    workers: WorkerSettings, machine: MachineSettings, max_size: int = sys.maxsize
) -> Iterator[Pool]:
    """Start worker processes, or connect to a Ray cluster.

    This may fork, so call it before the process starts threads or uses a GPU.
    """
    pool: Pool
    if workers.ray_address:
        pool = RayPool(workers.ray_address, workers.workers, machine)
    else:
        pool = ProcessPool(min(_pool_size(workers, machine), max_size), workers.method)
    with closing(pool):
        yield pool


@contextmanager
def open_pool_for_command(
    workers: WorkerSettings,
    experiment: Experiment,
    machine: MachineSettings,
    schema: Schema | None = None,
) -> Iterator[tuple[Pool, WorkerSetup]]:
    """Open the worker pool for `fedloom simulate`, and yield it with the settings for its workers.

    Usually the pool starts before any data is loaded. Some tasks use worker processes only if their
    data is large enough, and for those the data is loaded first.
    """
    code = load_server_code(experiment)
    if choose_task(experiment, code).min_samples_for_workers:
        with open_pool_for_code(workers, experiment, machine, code, schema) as opened:
            yield opened
        return
    setup = WorkerSetup.of(experiment, machine)
    with open_pool(workers, machine, _max_useful_workers(experiment)) as pool:
        yield pool, setup


@contextmanager
def open_pool_for_code(
    workers: WorkerSettings,
    experiment: Experiment,
    machine: MachineSettings,
    code: UserCode,
    schema: Schema | None = None,
) -> Iterator[tuple[Pool, WorkerSetup]]:
    """Open a worker pool for a Python program's code, and yield it with its workers' settings.

    Unless the user has asked for workers, the pool is one thread of this process if the data is
    small, or if the code or the data cannot be sent to other processes.
    """
    setup = WorkerSetup.of(experiment, machine, code, schema)
    data = setup.load_with(code)
    # The program may already have used threads or a GPU, so it is too late to fork.
    workers = workers.model_copy(update={"start_method": workers.start_method or "spawn"})
    asks_for_workers = bool(workers.workers or workers.ray_address)
    max_size = _max_useful_workers(experiment)
    is_small = len(data.source) < choose_task(experiment, code).min_samples_for_workers
    if is_small and not asks_for_workers:
        max_size = 1

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedloom-"))
        setup = replace(setup, code_file=Path(folder, "code"))
        stack.callback(clear_caches, setup)
        pool = None
        if workers.ray_address or min(_pool_size(workers, machine), max_size) > 1:
            obstacle = _pickle_code(code, setup)
            if obstacle and asks_for_workers:
                raise InputError(
                    f"The model or data cannot be sent to worker processes ({obstacle}). With "
                    "workers=1, or without workers, they stay in this one."
                )
            if not obstacle:
                pool = stack.enter_context(open_pool(workers, machine, max_size))
        if isinstance(pool, ProcessPool) and not (
            asks_for_workers or _workers_see_same_data(pool, setup, data)
        ):
            pool.close()
            pool = None
        yield pool or stack.enter_context(closing(ThreadPool(data))), setup


def _max_useful_workers(experiment: Experiment) -> int:
    """Return the number of clients that could train at the same time."""
    return 1 if experiment.baseline.centralised else experiment.data.clients


def _pickle_code(code: UserCode, setup: WorkerSetup) -> str | None:
    """Pickle the user's code to a file for the workers. Return the error's text if that fails.

    cloudpickle can carry even a class that was defined in a notebook's cell. The file goes only to
    the user's own workers.
    """
    assert setup.code_file
    if setup.experiment.files.task:  # Each worker reads a task file for itself.
        return None
    try:
        setup.code_file.write_bytes(cloudpickle.dumps(replace(code, test=None, on_round=None)))
    except Exception as error:
        return str(error)
    return None


def _workers_see_same_data(pool: ProcessPool, setup: WorkerSetup, data: WorkerData) -> bool:
    """Return whether a worker reads the same first samples as this process does.

    Code that can be pickled may still fail to load, or may depend on a global variable that only
    this process has set.
    """
    probe = SameDataCheck(setup)
    try:
        return pool.gives_result(probe, probe(data))
    except Exception:  # The preflight check reports what is wrong with the data.
        return False


def _pool_size(workers: WorkerSettings, machine: MachineSettings) -> int:
    """Return the number of workers that the user has set, or else one that suits the machine."""
    if workers.workers:
        return workers.workers
    size = max(1, cpu_count() // machine.threads)
    if size > WORKERS_PER_GPU and machine.device != "cpu":
        will_fork = workers.method == "fork" and torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        gpus = _count_gpus_in_child(machine) if will_fork else _count_gpus(machine)
        if gpus:
            return min(size, WORKERS_PER_GPU * gpus)
    return size


def _count_gpus(machine: MachineSettings) -> int:
    """Return the number of GPUs that the settings allow."""
    return sum(device.type != "cpu" for device in usable_devices(machine))


def _count_gpus_in_child(machine: MachineSettings) -> int:
    """Count the GPUs in a child process.

    Counting initializes CUDA, and workers that were forked afterward could not use it.
    """

    def count(answer: Connection) -> None:
        exit_with_parent()
        with suppress(Exception):  # The run reports the same error when it chooses its device.
            answer.send(_count_gpus(machine))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=count, args=(sender,))
    child.start()
    sender.close()
    try:
        return int(receiver.recv())
    except EOFError:
        return 0
    finally:
        child.join()
