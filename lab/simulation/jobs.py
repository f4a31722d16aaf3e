"""The work that a worker process does, wherever it runs. It keeps nothing that affects a result."""

import pickle
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch

from ...client.trainer import Trainer
from ...client.workload import Memory, Workload
from ...common.data.catalog import Dataset, Labels
from ...common.data.images import ImageSource
from ...common.data.source import Source, cut, find_dataset
from ...common.data.store import load_images
from ...common.device import choose_device
from ...common.errors import InputError
from ...common.settings import PRIVATE, Experiment, Machine
from ...common.tasks.own_code import OwnCode
from ...common.updates.weights import checksum, decode, encode, load_weights, weights_of
from ...proto import federation_pb2 as pb

MOST_TRAINERS = 16

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Setup:
    """Small enough to go with each job. Its `material` is fetched once for each worker."""

    experiment: Experiment
    machine: Machine
    dataset: Dataset | None
    parcel: Path | None = None  # the pickled OwnCode of the user's own Python program

    @classmethod
    def of(cls, experiment: Experiment, machine: Machine) -> "Setup":
        if experiment.data.dataset == PRIVATE:
            raise InputError(
                "Private data is with its owners, so this command cannot train on it. Use "
                "`fedloom server` and `fedloom client --local-data`, or split one --dataset FOLDER."
            )
        return cls(experiment, machine, find_dataset(experiment))

    def material(self) -> "Material":
        return _material(self.dataset, self.machine, self.parcel)


@dataclass(frozen=True)
class Material:
    source: Source
    parts: OwnCode

    @classmethod
    def of(cls, dataset: Dataset | None, machine: Machine, parts: OwnCode) -> "Material":
        """Images are mapped from the cache, so all processes of a machine share one copy."""
        if dataset:
            return cls(ImageSource(dataset, load_images(dataset, "train", machine)), parts)
        assert parts.train
        return cls(parts.train, parts)


@lru_cache(maxsize=4)
def _material(dataset: Dataset | None, machine: Machine, parcel: Path | None) -> Material:
    return Material.of(dataset, machine, pickle.loads(parcel.read_bytes()) if parcel else OwnCode())


class Job(Protocol[Result]):
    @property
    def setup(self) -> Setup: ...

    def __call__(self, material: Material) -> Result: ...


_trainers: dict[Setup, Trainer] = {}


def trainer_for(setup: Setup, parts: OwnCode) -> Trainer:
    if setup not in _trainers:
        if len(_trainers) == MOST_TRAINERS:
            del _trainers[next(iter(_trainers))]
        experiment, dataset = setup.experiment, setup.dataset
        torch.set_num_threads(setup.machine.threads)
        task = parts.task(experiment, dataset, dataset.classes if dataset else ())
        device = choose_device(setup.machine)
        _trainers[setup] = Trainer(task, experiment, parts.strategy(experiment), device)
    return _trainers[setup]


def forget(setup: Setup) -> None:
    """For a process that lives on after its run, as a notebook's does."""
    _trainers.pop(setup, None)
    _material.cache_clear()


@dataclass(frozen=True)
class ClientTurn:
    """One virtual client answers one request. Tensors and messages travel as bytes: a pickled
    tensor would go through shared memory, and keep a file open for as long as it lives."""

    setup: Setup
    shard: int
    rows: Labels
    request: bytes
    payload: bytes
    frozen: bytes  # the parameters that a real client would still have from its first round
    memory: Memory

    def __call__(self, material: Material) -> tuple[bytes, bytes, Memory]:
        """The Reply, its payload, and what the client remembers afterwards."""
        trainer = trainer_for(self.setup, material.parts)
        if self.frozen:
            load_weights(trainer.model, decode(self.frozen))
        shard, holdout = cut(material.source, self.rows, self.setup.experiment)
        workload = Workload(trainer, self.shard, shard, holdout=holdout, memory=self.memory)
        reply, upload = workload.answer(pb.Request.FromString(self.request), self.payload)
        return reply.SerializeToString(), upload, self.memory


@dataclass(frozen=True)
class Stopwatch:
    """Seconds per training sample, from a few batches, and seconds to pass on one update."""

    setup: Setup

    def __call__(self, material: Material) -> tuple[float, float]:
        experiment, trainer = self.setup.experiment, trainer_for(self.setup, material.parts)
        size = experiment.training.batch_size
        shard = material.source.shard(np.arange(min(6 * size, len(material.source))), experiment)
        optimizer = trainer.new_optimizer(experiment.training.lr)
        for _ in range(2):  # The first pass only warms up.
            began = time.perf_counter()
            trainer.descend(
                shard.batches(size, trainer.device, np.random.RandomState(0)), optimizer
            )
            trained, weights = time.perf_counter(), weights_of(trainer.model)
            trainer.load(encode(weights), checksum(weights))
        # The pipes, the server's checks and its sums take about three times as long again.
        return (trained - began) / len(shard), 4 * (time.perf_counter() - trained)
