"""What the server knows of the thing being learnt, and how it gets that from the settings."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import safetensors.numpy

from ..data.catalog import DATASETS, Dataset, OnProgress
from ..data.images import ImageSource
from ..data.partition import WITHHELD, Partition, partition
from ..data.shard import Shard
from ..data.source import Source, findings, read_folder, whole
from ..settings import Experiment, Machine
from .origin import origin_of
from .own_code import OwnCode
from .task import Task


@dataclass(frozen=True)
class Problem:
    task: Task
    test: Shard | None
    counts: Mapping[str, Sequence[int]]  # for each class, its samples in each shard
    partition_hash: str
    classes: Sequence[str] = ()
    of_images: bool = False  # whether fedloom reads the images, and so can predict from files
    told: bool = False  # whether the counts are unknown until clients tell them
    split: Partition | None = None
    export: Callable[[int], bytes] | None = None  # a shard's data, if that is public
    withheld: Shard | None = None  # training data that no client has, to recalibrate BatchNorm
    findings: Sequence[str] = ()  # lines on what the user's folders hold, for the terminal only


def load_problem(
    experiment: Experiment,
    machine: Machine,
    on_progress: OnProgress = lambda *_: None,
    code: OwnCode | None = None,
    split: Partition | None = None,
) -> Problem:
    """`split` is for `code.train`, if that is not to be split as the settings say."""
    code, data, origin = code or OwnCode(), experiment.data, origin_of(experiment)
    dataset = origin.server_dataset(code)
    # The training pixels are only mapped. The server reads them if it is asked to share them.
    train = code.train or (
        origin.images(dataset, "train", machine, on_progress) if dataset else None
    )
    test = code.test or load_test(experiment, dataset, machine, on_progress)
    classes = dataset.classes if dataset else train.classes if train else ()
    task = code.task(experiment, dataset, classes or (test.classes if test else ()))
    columns = classes or ["samples"]
    built_in = data.dataset in DATASETS
    from_folders = {
        "training image": None if built_in else train,
        "test image": None if built_in and not experiment.files.test_data else test,
    }
    problem = Problem(
        task=task,
        test=whole(test, experiment) if test else None,
        counts={name: [0] * data.clients for name in columns},
        partition_hash=hashlib.sha256(json.dumps(classes).encode()).hexdigest()[:16],
        classes=classes,
        of_images=dataset is not None,
        told=True,
        findings=findings(from_folders),
    )
    if not train:
        return problem

    if not train.classes:  # There are no labels to skew.
        data = data.model_copy(update={"partition": "iid", "min_classes": 1})
    split = split or partition(train.labels, len(columns), data, experiment.schedule.seed)
    return replace(
        problem,
        counts=dict(zip(columns, split.counts.tolist(), strict=True)),
        partition_hash=split.fingerprint(train.fingerprint),
        told=False,
        split=split,
        export=partial(_export, train, split) if isinstance(train, ImageSource) else None,
        withheld=train.shard(split.rows(WITHHELD), experiment),
    )


def load_test(
    experiment: Experiment, dataset: Dataset | None, machine: Machine, on_progress: OnProgress
) -> Source | None:
    if dataset and (folder := experiment.files.test_data):
        return read_folder(dataset, folder, on_progress)
    return origin_of(experiment).images(dataset, "test", machine, on_progress) if dataset else None


def _export(train: ImageSource, split: Partition, shard: int) -> bytes:
    rows = split.rows(shard)
    return safetensors.numpy.save(
        {"images": train.images.pixels[rows], "labels": train.labels[rows]}
    )
