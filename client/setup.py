"""From the server's Welcome to a workload: this machine's data, and this machine's model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from ..common import wire
from ..common.data.catalog import DATASETS, Dataset, OnProgress
from ..common.data.folders import own_dataset
from ..common.data.images import ImageSource
from ..common.data.partition import partition
from ..common.data.source import Source, cut, read_folder
from ..common.data.store import Images, load_images
from ..common.device import choose_device
from ..common.errors import InputError
from ..common.privacy.noise import refuse_uncovered
from ..common.settings import MODEL_NAMES, OWN, PRIVATE, Belongings, Experiment, Machine, Protection
from ..common.tasks.own_code import OwnCode
from ..common.text import plain
from ..proto import federation_pb2 as pb
from .privacy.ledger import Ledger
from .trainer import Trainer
from .workload import Workload


def load_workload(
    welcome: pb.Welcome,
    machine: Machine,
    shared: bytes | None,
    on_progress: OnProgress,
    own: Belongings,
    terms: Protection,
    parts: OwnCode | None = None,
) -> Workload:
    """`shared` is the shard, if the server has sent it."""
    experiment, parts = wire.experiment_of(welcome), parts or OwnCode()
    if parts.build_model or own.model not in (None, *MODEL_NAMES):
        model = experiment.model.model_copy(update={"model": own.model or OWN})
        experiment = replace(experiment, model=model)
    if terms.in_force and experiment.privacy.dp != "local":
        raise InputError(
            "This client takes part only under local differential privacy, and the server's run "
            "has none. Start the server with --dp local."
        )
    private = experiment.data.dataset == PRIVATE
    if not private and (own.local_data or parts.train):
        raise InputError(
            "This client brings its own data, and the server splits a data set instead. Start the "
            "server with --test-data FOLDER or --classes, and no --dataset."
        )
    dataset = _dataset(welcome, experiment, own) if not parts.train else None
    task = parts.task(experiment, dataset, dataset.classes if dataset else ())
    trainer = Trainer(task, experiment, parts.strategy(experiment), choose_device(machine))
    if experiment.privacy.dp != "none":
        refuse_uncovered(trainer.layout)

    source: Source
    partition_hash, counts = welcome.partition_hash, []
    if not dataset:
        assert parts.train
        source, rows = parts.train, np.arange(len(parts.train))
    elif own.local_data:
        source = read_folder(dataset, own.local_data, on_progress)
        rows = np.arange(len(source))
        counts = np.bincount(source.labels, minlength=len(dataset.classes)).tolist()
    elif shared:
        arrays = safetensors.numpy.load(shared)
        source = ImageSource(dataset, Images(arrays["images"], arrays["labels"], ""))
        rows = np.arange(len(source))
    else:
        source = ImageSource(dataset, load_images(dataset, "train", machine, on_progress))
        split = partition(source.labels, len(dataset.classes), experiment.data, welcome.seed)
        rows, partition_hash = split.rows(welcome.shard), split.fingerprint(source.fingerprint)
    shard, holdout = cut(source, rows, experiment)
    ledger = Ledger(terms) if terms.in_force else None
    return Workload(trainer, welcome.shard, shard, partition_hash, holdout, counts, ledger=ledger)


def _dataset(welcome: pb.Welcome, experiment: Experiment, own: Belongings) -> Dataset:
    name, classes = experiment.data.dataset, [plain(name) for name in welcome.classes]
    if name in DATASETS:
        return DATASETS[name]
    if not classes:
        raise InputError("This run's data is no folder of images. Join it with fedloom.join.")
    if name == PRIVATE:
        if not own.local_data:
            raise InputError(
                "In this run each client brings its own images. Name them with --local-data "
                f"FOLDER, with a folder in it for any of: {plain(', '.join(classes))}."
            )
        return own_dataset(name, classes, experiment.data, None)
    if not own.dataset or own.dataset in DATASETS:
        raise InputError("The server splits a folder. Name this machine's copy: --dataset FOLDER.")
    return own_dataset(own.dataset, classes, experiment.data, Path(own.dataset).expanduser())
