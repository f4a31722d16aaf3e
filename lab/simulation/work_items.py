"""The pieces of work that a simulation sends to its workers, and what a worker caches for them.

A worker may be a thread, a process or a Ray task. Nothing that it caches affects a result.
"""

import hashlib
import pickle
import time
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...client.privacy.secure_aggregation import SecureAggregationClient
from ...client.setup import build_trainer
from ...client.trainer import Trainer
from ...common.data.catalog import Labels
from ...common.data.holdout import isolates_records, splits_by_content
from ...common.data.shard import OnStep
from ...common.data.source import Source
from ...common.data.user_data import UserDataSource
from ...common.errors import InputError
from ...common.messages import GlobalModel, Request
from ...common.settings import PRIVATE, Experiment, MachineSettings
from ...common.tables.schema import Schema
from ...common.tasks.data import ClientData, LoadOptions
from ...common.tasks.registry import create_task, rebuild_task
from ...common.tasks.spec import TaskSpec
from ...common.tasks.task_file import load_server_code
from ...common.tasks.user_code import UserCode

MAX_CACHED_TRAINERS = 16

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class WorkerData:
    """The training data and the user's code, which each simulation worker loads once for a run.

    Attributes:
        source: The training data of all clients.
        spec: The task's spec, so that a Ray node needs none of the user's files.
        user_code: The user's own model and functions.
        on_step: Is called during training. A pool that cannot kill its worker raises from it.
    """

    source: Source
    spec: TaskSpec
    user_code: UserCode
    on_step: OnStep = lambda done: None


@dataclass(frozen=True)
class WorkerSetup:
    """The settings from which a simulation worker loads a run's data and builds its trainer.

    They are small enough to send with each piece of work.

    Attributes:
        experiment: The run's settings.
        machine: The device, the threads and the cache folders for the worker to use.
        data_key: A hash that is equal for runs that can share one `WorkerData`, as in a sweep.
        code_file: The pickled `UserCode` of the user's Python program, if there is one.
        schema: The schema of a stored run on a table, if it must not be derived again.
    """

    experiment: Experiment
    machine: MachineSettings
    data_key: str
    code_file: Path | None = None
    schema: Schema | None = None

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        machine: MachineSettings,
        code: UserCode | None = None,
        schema: Schema | None = None,
    ) -> "WorkerSetup":
        """Return the settings for a run's workers. Raise InputError unless its data is local."""
        code = code or load_server_code(experiment)
        if not code.train:
            refuse_private_data(experiment)
        data = experiment.data
        identity = (
            create_task(experiment, code, schema).spec.encode(),
            (data.dataset, data.image_size, data.grey, data.bit_depth),
            (data.partition == "natural", data.label_column),
            # These decide how the records are read, and which keys they have.
            (splits_by_content(experiment), isolates_records(experiment)),
            (experiment.table, experiment.is_regression),
            (experiment.model.pretrained, experiment.files.task),
        )
        data_key = hashlib.sha256(ascii(identity).encode()).hexdigest()
        return cls(experiment, machine, data_key, schema=schema)

    def load_data(self) -> WorkerData:
        """Return the run's data and code, loading them on the first call in this process."""
        return _load_worker_data(self)

    def load_with(self, code: UserCode) -> WorkerData:
        """Load a run's training data for a worker, given user code that is already imported."""
        task = create_task(self.experiment, code, self.schema)
        source = task.load_train(self.experiment.data.dataset, LoadOptions(self.machine))
        assert source
        return WorkerData(source, task.spec, code)


@dataclass(frozen=True)
class ClientInput:
    """What a worker needs in order to answer one request as a virtual client."""

    shard: int
    rows: Labels  # The client's rows of the training data.
    request: Request
    state: bytes | None  # From its last accepted round, or None if that is lost.
    masker: SecureAggregationClient
    stack: int = 0  # For the batched engine, a number that it shares with those it trains with.


class WorkItem(Protocol[Result]):
    """A picklable piece of work that a pool runs on one of its workers."""

    @property
    def setup(self) -> WorkerSetup:
        """Return the settings from which a worker loads the data for this piece of work."""

    def __call__(self, data: WorkerData, /) -> Result: ...


def refuse_private_data(experiment: Experiment) -> None:
    """Raise InputError if the clients bring their own data, for a command that needs all of it."""
    if experiment.data.dataset == PRIVATE:
        raise InputError(
            "Private data is with its owners, so this command cannot read it. Use `fedloom "
            "server` and `fedloom client --local-data`, or split one --dataset FOLDER."
        )


@lru_cache(maxsize=16)
def _load_worker_data(setup: WorkerSetup) -> WorkerData:
    """Load a run's training data and the user's code on a simulation worker.

    The code comes from the --task file, or from the pickle of the user's Python program.
    """
    if setup.code_file and not setup.experiment.files.task:
        return setup.load_with(pickle.loads(setup.code_file.read_bytes()))
    return setup.load_with(load_server_code(setup.experiment))


_trainers: dict[WorkerSetup, Trainer] = {}


def new_trainer(setup: WorkerSetup, data: WorkerData) -> Trainer:
    """Build a trainer with a new model for the run, on this worker."""
    torch.set_num_threads(setup.machine.threads)
    return build_trainer(rebuild_task(setup.experiment, data.spec, data.user_code), setup.machine)


def trainer_for(setup: WorkerSetup, data: WorkerData) -> Trainer:
    """Return the trainer that this simulation worker reuses for all of its work in a run."""
    if setup not in _trainers:
        if len(_trainers) == MAX_CACHED_TRAINERS:
            oldest = next(iter(_trainers))
            del _trainers[oldest]
        _trainers[setup] = new_trainer(setup, data)
    return _trainers[setup]


@lru_cache(maxsize=2)
def kept_client_data(setup: WorkerSetup) -> dict[int, ClientData]:
    """Return this worker's cache of simulated clients' tabular data, by shard number."""
    return {}


@dataclass
class HoldoutCache:
    """A worker's cache of clients' held-out data as ready batches, reused in every scored round."""

    pairs: dict[int, tuple[Tensor, Tensor] | None] = field(default_factory=dict)  # By shard.
    size: int = 0  # In bytes.


@lru_cache(maxsize=2)
def holdout_cache(setup: WorkerSetup) -> HoldoutCache:
    """Return this worker's cache of a run's holdouts."""
    return HoldoutCache()


def clear_caches(setup: WorkerSetup) -> None:
    """Free a run's trainer and data, in a process that outlives the run, such as a notebook."""
    _trainers.pop(setup, None)
    _load_worker_data.cache_clear()
    kept_client_data.cache_clear()
    holdout_cache.cache_clear()


@dataclass(frozen=True)
class SameDataCheck:
    """A check that a worker process reads the same data as the main process.

    It runs on the worker, and returns the first samples as bytes for comparison.
    """

    setup: WorkerSetup

    def __call__(self, data: WorkerData) -> bytes:
        rows = np.arange(min(8, _first_site_size(data.source)))
        return data.source.shard(rows, self.setup.experiment).identifying_bytes()


@dataclass(frozen=True)
class SpeedProbe:
    """A task for a simulation worker that times a few batches, to estimate a run's duration.

    It returns the seconds per training sample, and the seconds to pass on one update.
    """

    setup: WorkerSetup

    def __call__(self, data: WorkerData) -> tuple[float, float]:
        if data.user_code.fit:  # A custom `fit` cannot be run on a few batches.
            return 0, 0
        experiment = self.setup.experiment
        batch_size = experiment.training.batch_size
        trainer = trainer_for(self.setup, data)
        model = trainer.model
        rows = np.arange(min(6 * batch_size, _first_site_size(data.source)))
        shard = data.source.shard(rows, experiment)
        optimizer = trainer.new_optimizer(experiment.training.lr)
        for _ in range(2):  # The first pass only warms up.
            began = time.perf_counter()
            batches = shard.batches(batch_size, trainer.device, np.random.RandomState(0))
            trainer.train_batches(batches, optimizer)
            trained = time.perf_counter()
            weights = model.weights()
            model.load(GlobalModel(weights, model.frozen.checksum(weights)))
        # Checking an update and adding it to the sum take about as long as loading a model does.
        return (trained - began) / len(shard), 2 * (time.perf_counter() - trained)


def _first_site_size(source: Source) -> int:
    """Return the number of samples of the first site, if the data comes from the user's code.

    For any other data, return the total number of samples.
    """
    return source.site_starts[1] if isinstance(source, UserDataSource) else len(source)
