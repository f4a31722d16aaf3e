"""The work that a worker process does, wherever it runs. It keeps nothing that affects a result."""

import pickle
import time
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch

from ...client.setup import make_trainer
from ...client.trainer import OnStep, Trainer
from ...client.trial import try_out
from ...common.data.catalog import Dataset, Labels
from ...common.data.images import ImageSource
from ...common.data.items import ItemSource
from ...common.data.source import Source, cut
from ...common.data.store import load_images
from ...common.errors import Unfit
from ...common.messages import GlobalModel
from ...common.pretrained.finding import find_base
from ...common.settings import PRIVATE, Experiment, MachineSettings
from ...common.tables.schema import Schema
from ...common.tables.sites import partition_table
from ...common.tasks.origin import origin_of
from ...common.tasks.own_code import OwnCode
from ...common.tasks.task_file import servers_code

MOST_TRAINERS = 16

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Setup:
    """Small enough to go with each job. Its `material` is fetched once for each worker."""

    experiment: Experiment
    machine: MachineSettings
    dataset: Dataset | Schema | None
    parcel: Path | None = None  # the pickled OwnCode of the user's own Python program

    @classmethod
    def of(
        cls, experiment: Experiment, machine: MachineSettings, code: OwnCode | None = None
    ) -> "Setup":
        if experiment.is_table and experiment.data.dataset != PRIVATE:
            return cls(experiment, machine, partition_table(experiment).source.schema)
        has_items = (code or servers_code(experiment)).train
        dataset = None if has_items else origin_of(experiment).dataset_to_split()
        return cls(experiment, machine, dataset)

    def material(self) -> "Material":
        return _material(self)

    def with_code(self, code: OwnCode) -> "Material":
        """Images are mapped from the cache, so all processes of a machine share one copy."""
        if name := self.experiment.model.pretrained:  # A Ray node need not find it for itself.
            code = replace(code, base=find_base(name))
        if isinstance(dataset := self.dataset, Schema):
            return Material(partition_table(self.experiment).source, code)
        if dataset:
            return Material(ImageSource(dataset, load_images(dataset, "train", self.machine)), code)
        assert code.train
        return Material(code.train, code)


@dataclass(frozen=True)
class Material:
    """The data and the code that jobs work with."""

    source: Source
    code: OwnCode
    on_step: OnStep = lambda done: None  # A pool that cannot kill its worker stops it here.


@lru_cache(maxsize=16)
def _material(setup: Setup) -> Material:
    if setup.parcel and not setup.experiment.files.task:
        return setup.with_code(pickle.loads(setup.parcel.read_bytes()))
    return setup.with_code(servers_code(setup.experiment))


class Job(Protocol[Result]):
    @property
    def setup(self) -> Setup: ...

    def __call__(self, material: Material) -> Result: ...


_trainers: dict[Setup, Trainer] = {}


def trainer_for(setup: Setup, code: OwnCode) -> Trainer:
    """The one that all of this worker's jobs for the run share."""
    if setup not in _trainers:
        if len(_trainers) == MOST_TRAINERS:
            del _trainers[next(iter(_trainers))]
        torch.set_num_threads(setup.machine.threads)
        _trainers[setup] = make_trainer(setup.experiment, setup.machine, setup.dataset, code)
    return _trainers[setup]


def forget(setup: Setup) -> None:
    """For a process that lives on after its run, as a notebook's does."""
    _trainers.pop(setup, None)
    _material.cache_clear()


@dataclass(frozen=True)
class Trials:
    """Some virtual clients' trials, with the failures by shard."""

    setup: Setup
    rows: dict[int, Labels]  # by shard

    def __call__(self, material: Material) -> dict[int, Unfit]:
        setup, failures, trainer = self.setup, {}, None
        torch.set_num_threads(setup.machine.threads)
        for shard, rows in self.rows.items():
            material.on_step(0)
            trainer = trainer or make_trainer(
                setup.experiment, setup.machine, setup.dataset, material.code
            )
            try:
                try_out(trainer, *cut(material.source, rows, setup.experiment))
            except Unfit as unfit:
                failures[shard], trainer = unfit, None  # There is no telling what it has left.
        return failures


@dataclass(frozen=True)
class Probe:
    """Whether a worker has the user's data as it is here: that of its first items."""

    setup: Setup

    def __call__(self, material: Material) -> bytes:
        rows = np.arange(_first_size(material.source))[:8]
        return material.source.shard(rows, self.setup.experiment).content()


def _first_size(source: Source) -> int:
    """Of the first site, if there are several."""
    return source.starts[1] if isinstance(source, ItemSource) else len(source)


@dataclass(frozen=True)
class Stopwatch:
    """Seconds per training sample, from a few batches, and seconds to pass on one update."""

    setup: Setup

    def __call__(self, material: Material) -> tuple[float, float]:
        if material.code.fit:  # There is no telling.
            return 0, 0
        experiment, trainer = self.setup.experiment, trainer_for(self.setup, material.code)
        size, model = experiment.training.batch_size, trainer.model
        shard = material.source.shard(
            np.arange(min(6 * size, _first_size(material.source))), experiment
        )
        optimizer = trainer.new_optimizer(experiment.training.lr)
        for _ in range(2):  # The first pass only warms up.
            began = time.perf_counter()
            trainer.descend(
                shard.batches(size, trainer.device, np.random.RandomState(0)), optimizer
            )
            trained, weights = time.perf_counter(), model.weights()
            model.load(GlobalModel(weights, model.frozen.checksum(weights)))
        # The checks and the sums take about as long again.
        return (trained - began) / len(shard), 2 * (time.perf_counter() - trained)
