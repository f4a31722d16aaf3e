"""What the server knows of the thing being learnt, and how it gets that from the settings."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import safetensors.numpy
from torch import nn

from ..data.catalog import DATASETS, Dataset, OnProgress
from ..data.images import ImageSource
from ..data.items import ItemSource
from ..data.labels import RENUMBER, clash
from ..data.partition import WITHHELD, Partition
from ..data.shard import Shard
from ..data.source import ALL, Source, deal, findings, read_folder, whole
from ..errors import InputError
from ..settings import PRIVATE, Experiment, Machine
from ..tables.schema import Schema
from ..tables.sites import Labelled, deal_table, given_schema
from .origin import origin_of
from .own_code import OnRound, OwnCode
from .task import Task
from .task_file import names_in, servers_code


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
    findings: Sequence[str] = ()  # lines on what the user's files hold, for the terminal only
    # Of a user's own code and data:
    sites: Sequence[str] = ()  # the shards' names, if each was given as a data set
    suspects: Sequence[int] = ()  # the training rows that a trial must not miss
    numbering: Mapping[str, int] = field(default_factory=dict)  # each class's label, if known
    largest_target: float = 0.0  # in magnitude, unless the targets are classes
    on_round: OnRound | None = None
    on_progress: OnProgress = lambda *_: None  # shows how far the server's own slow work is
    undefined: dict[str, str] = field(default_factory=dict)  # why a metric had no value on `test`
    # Of a table:
    schema: Schema | None = None
    warnings: Sequence[str] = ()  # about it, which the run may store
    # Set while the sites are still to agree on one. All else in this problem then only stands in.
    with_schema: Callable[[Schema], "Problem"] | None = None


def load_problem(
    experiment: Experiment,
    machine: Machine,
    on_progress: OnProgress = lambda *_: None,
    code: OwnCode | None = None,
    known_split: str = "",
) -> Problem:
    """`known_split` is the partition_hash of a run that has begun."""
    code, data, origin = code or servers_code(experiment), experiment.data, origin_of(experiment)
    if experiment.is_table:
        return _table_problem(experiment, code, on_progress)
    dataset = origin.server_dataset(code)
    # The training pixels are only mapped. The server reads them if it is asked to share them.
    train = code.train or (
        origin.images(dataset, "train", machine, on_progress) if dataset else None
    )
    test = code.test or load_test(experiment, dataset, machine, on_progress)
    classes = dataset.classes if dataset else train.classes if train else ()
    built_in, own = data.dataset in DATASETS, [each for each in (code.train, code.test) if each]
    from_folders = {
        "training image": None if built_in else train,
        "test image": None if built_in and not experiment.files.test_data else test,
    }
    file = experiment.files.task
    lines = [f"{file} defines {', '.join(names_in(file))}."] if file else []
    problem = Problem(
        task=code.task(experiment, dataset, classes or (test.classes if test else ())),
        test=whole(test, experiment) if test else None,
        counts={name: [0] * data.clients for name in classes or ALL},
        partition_hash=hashlib.sha256(json.dumps(classes).encode()).hexdigest()[:16],
        classes=classes,
        of_images=dataset is not None,
        told=True,
        findings=[*lines, *findings(from_folders)],
        numbering=_common_numbering(own),
        largest_target=max(map(_largest_target, own), default=0),
        on_round=code.on_round,
        on_progress=on_progress,
    )
    if not train:
        return problem

    columns, split = deal(train, experiment, known_split)
    sites = [site.name for site in code.train.sites] if code.train and code.train.is_split else []
    suspects = code.train.survey.suspects(np.arange(len(train))) if code.train else ()
    if columns == ALL and not sites and data.partition != "iid":
        line = "The targets are not classes, so the shards are IID, and alpha has no effect."
        problem = replace(problem, findings=[*problem.findings, line])
    return replace(
        problem,
        counts=dict(zip(columns, split.counts.tolist(), strict=True)),
        partition_hash=split.fingerprint(train.fingerprint),
        told=False,
        split=split,
        export=partial(_export, train, split) if isinstance(train, ImageSource) else None,
        withheld=train.shard(split.rows(WITHHELD), experiment),
        sites=sites,
        suspects=[suspect.row for suspect in suspects],
    )


def _table_problem(experiment: Experiment, code: OwnCode, on_progress: OnProgress) -> Problem:
    clients, path = experiment.data.clients, experiment.files.test_data
    test = Labelled.read(path, experiment.table) if path else None

    def with_schema(schema: Schema) -> Problem:
        return Problem(
            task=code.task(experiment, schema, schema.classes),
            test=whole(test.source(schema), experiment) if test else None,
            counts={name: [0] * clients for name in schema.classes or ALL},
            partition_hash=schema.fingerprint,
            classes=schema.classes,
            told=True,
            findings=schema.describe(),
            on_round=code.on_round,
            on_progress=on_progress,
            schema=schema,
        )

    if experiment.data.dataset != PRIVATE:
        dealt = deal_table(experiment)
        problem, privacy = with_schema(dealt.source.schema), experiment.privacy
        is_guarded = privacy.dp != "none" or privacy.secure_aggregation  # A warning quotes a site.
        return replace(
            problem,
            counts=dict(zip(problem.counts, dealt.split.counts.tolist(), strict=True)),
            partition_hash=dealt.split.fingerprint(dealt.source.fingerprint),
            told=False,
            split=dealt.split,
            findings=[*dealt.findings, *(dealt.warnings if is_guarded else ())],
            warnings=() if is_guarded else dealt.warnings,
            sites=dealt.names,
        )
    if schema := given_schema(experiment):
        return with_schema(schema)
    task, counts = Task(partial(nn.Linear, 1, 1)), {ALL[0]: [0] * clients}
    return Problem(task, None, counts, "", told=True, with_schema=with_schema)


def load_test(
    experiment: Experiment, dataset: Dataset | None, machine: Machine, on_progress: OnProgress
) -> Source | None:
    if dataset and (folder := experiment.files.test_data):
        return read_folder(dataset, folder, on_progress, machine)
    return origin_of(experiment).images(dataset, "test", machine, on_progress) if dataset else None


def _common_numbering(sources: Sequence[ItemSource]) -> dict[str, int]:
    numbering: dict[str, int] = {}
    for site in (site for source in sources for site in source.sites):
        if difference := clash(numbering, site.numbering):
            raise InputError(f"{site.name} numbers its classes otherwise: {difference}. {RENUMBER}")
        numbering |= site.numbering
    return numbering


def _largest_target(source: ItemSource) -> float:
    bounds = np.nan_to_num([source.survey.low, source.survey.high])
    return 0.0 if source.classes else float(np.abs(bounds).max())


def _export(train: ImageSource, split: Partition, shard: int) -> bytes:
    rows = split.rows(shard)
    return safetensors.numpy.save(
        {"images": train.images.pixels[rows], "labels": train.labels[rows]}
    )
