"""`Task`, the base class that connects one kind of data, such as images or tables, to a run.

A task is everything that depends on the kind of data: reading it, building the model, the loss, the
metrics, predicting and exporting. The server, a real client, a simulation worker and a saved model
all build the same task from the settings and a `TaskSpec`, and none of them tests which kind it is.

A new kind of data must define `matches`, `read_spec`, `read` and `build_model`. The other methods
have defaults that suit a PyTorch Dataset of (input, target) pairs.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import seeds
from ..combination_checks import check_parts
from ..data.catalog import Labels, OnProgress
from ..data.holdout import describe_split
from ..data.partition import Partition
from ..data.shard import Batch, Shard
from ..data.source import (
    NO_CLASSES,
    Source,
    as_test_shard,
    content_key,
    make_client_shards,
    partition_user_data,
)
from ..data.user_data import UserDataShard, UserDataSource
from ..device import RNG_LOCK
from ..errors import BadReplyError, InputError
from ..files import user_path
from ..fingerprints.data import private_data_part
from ..fits.method import Method
from ..inference.predictions import InferenceRequest, OnnxExport, Predictions, TestSet
from ..models.user_models import initialize_lazy_layers, output_field
from ..pretrained.specs import FineTuningSpec
from ..settings import CUSTOM, MODEL_NAMES, PRIVATE, ClientFiles, Experiment, TrainingSettings
from ..strategies import build_strategy
from ..strategies.fedavg import FedAvg
from ..tables.schema import Schema
from ..text import pluralize
from ..traits import PartTraits
from .data import ClientData, ClientDataRequest, LoadOptions, ServerData
from .forward import ForwardResult, forward, record_step
from .loss import Loss, Objective
from .metrics import Metric, ScoreAccumulator, map_in_threads, returned_metrics, scalars_in
from .optimizers import Optimizer, build_custom_optimizer, build_optimizer
from .spec import TaskSpec
from .table_metrics import TableMetrics
from .user_code import UserCode

EVALUATION_BATCH = 128

BatchMetrics = dict[str, Any]  # "loss", and any other numbers that a training step returns

CLIENT_HAS_OWN_DATA = (
    "This client brings its own data, and the server splits a data set instead. Start the server "
    "with --test-data FOLDER or --classes, and no --dataset."
)


class Task(ABC):
    """One kind of data, with its model, its loss and its metrics.

    Args:
        experiment: The settings of the run.
        spec: What the task knows about the data, from `read_spec` or from the server.
        code: The user's own model, data and functions, which replace the task's defaults.
    """

    # False if the task always uses its own data reader, model and loss.
    accepts_user_code: ClassVar[bool] = True
    # A simulation with fewer samples trains in one process, since workers would take longer to
    # start than the training takes.
    min_samples_for_workers: ClassVar[int] = 0
    # What the output of `fedloom evaluate` calls one sample.
    sample_noun: ClassVar[str] = "sample"
    # True if the loss is a mean over tokens, which then weigh the clients' updates and scores.
    weighs_by_tokens: ClassVar[bool] = False
    # True if the initial model is useful as it is, so that the clients score it too, as round 0.
    scores_initial_model: ClassVar[bool] = False

    def __init__(self, experiment: Experiment, spec: TaskSpec, code: UserCode) -> None:
        self.experiment = experiment
        self.spec = spec
        self.code = code
        self.loss: Loss | None = code.loss  # `Objective` describes the default.
        self.metrics: Mapping[str, Metric] = code.metrics or {}
        # These replace the forward pass and loss, all of local training, and all of scoring.
        self.training_step = code.training_step
        self.fit = code.fit
        self.evaluate = code.evaluate
        # This computes the metrics that are not a mean of the clients' metrics, such as AUC.
        self.pooled_metrics: TableMetrics | None = None
        self.tuning: FineTuningSpec | None = None  # It is set if a pretrained model is fine-tuned.
        self.evaluation_batch = EVALUATION_BATCH  # The number of samples that are scored at once.
        self.is_custom = self.accepts_user_code and code.is_given

    # Choosing and describing the task

    @classmethod
    @abstractmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Return whether the server's settings and code describe this kind of data."""

    @classmethod
    def complete_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the user's settings, plus those that the data decides, such as `clients`."""
        return dict(values)

    @classmethod
    def parts(cls, code: UserCode) -> list[PartTraits]:
        """Declare which options cannot be used with this kind of data, and which it ignores."""
        return code.parts()

    @classmethod
    @abstractmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Read what the model's shape depends on, such as the classes, from the server's files."""

    @property
    def needs_schema(self) -> bool:
        """Return whether the sites must agree on a table's schema before a model can be built."""
        return False

    def with_schema(self, schema: Schema) -> Self:
        """Return a copy of the task that uses the table schema on which the sites have agreed."""
        return type(self)(self.experiment, replace(self.spec, schema=schema), self.code)

    @property
    def classes(self) -> Sequence[str]:
        """Return the class names in the order of their labels, or nothing for a regression."""
        return self.spec.class_names

    @property
    def has_private_data(self) -> bool:
        """Return whether each client brings its own data, and gets no shard of a shared set."""
        return self.experiment.data.dataset == PRIVATE

    @property
    def numbering(self) -> Mapping[str, int]:
        """Return the mapping from class names to labels, if the user's data sets declare one."""
        return self.code.numbering

    @property
    def largest_target(self) -> float:
        """Return the largest absolute regression target in the user's data sets, or 0."""
        return self.code.largest_target

    # Reading data

    @abstractmethod
    def read(self, path: Path, options: LoadOptions) -> Source:
        """Read all samples in one file or folder."""

    def load_train(self, dataset: str, options: LoadOptions) -> Source | None:
        """Load the training set to partition, or return None if the data is private.

        `dataset` is this machine's value of the setting of that name.
        """
        return None if dataset == PRIVATE else self.read(user_path(dataset), options)

    def load_test(self, path: Path | None, options: LoadOptions) -> Source | None:
        """Load the test set that the user's code supplies, or else the one at `path`."""
        if self.code.test:
            return self.code.test
        return self.read(path, options) if path else None

    def partition(self, train: Source, known_hash: str) -> tuple[Sequence[str], Partition]:
        """Partition the training set into shards, and return the class names and the partition.

        `known_hash` is the partition hash of a run that has already begun, or else empty.
        """
        assert isinstance(train, UserDataSource), (
            "a task with another kind of Source overrides this"
        )
        return partition_user_data(train, self.experiment, known_hash)

    def describe_sources(self, sources: Mapping[str, Source | None]) -> list[str]:
        """Return lines that tell the user what was found in some data sets.

        Each key of `sources` is "training" or "test", or empty for a client's private data.
        """
        return []

    # The server's data

    def load_server_data(self, options: LoadOptions, known_hash: str = "") -> ServerData:
        """Load the server's test set, and partition the training set unless it is private.

        `known_hash` is the partition hash of a run that has already begun.
        """
        experiment = self.experiment
        train = self.load_train(experiment.data.dataset, options)
        test = self.load_test(experiment.files.test_data, options)
        self.code.check_numbering()
        classes = self._counted_classes(train)
        notes = self.describe_sources({"training": train, "test": test})
        data = ServerData(
            test=as_test_shard(test, experiment) if test else None,
            test_source=test,
            counts={name: [0] * experiment.data.clients for name in classes or NO_CLASSES},
            partition_hash=hashlib.sha256(json.dumps(classes).encode()).hexdigest()[:16],
            classes=classes,
            clients_report_counts=True,
            notes=[self.code.summary, *notes] if self.code.summary else notes,
        )
        if not train:
            return data
        names, partition = self.partition(train, known_hash)
        return replace(
            data,
            counts=dict(zip(names, partition.counts.tolist(), strict=True)),
            partition_hash=partition.fingerprint(train.fingerprint),
            clients_report_counts=False,
            train=train,
            partition=partition,
            notes=[*data.notes, *describe_split(train, experiment)],
        )

    def describe_data(self, data: ServerData, samples: int) -> str:
        """Return a phrase that says how many samples the run trains on, and where they are."""
        settings = self.experiment.data
        if data.clients_report_counts:
            classes = f", {len(data.classes)} classes" if data.classes else ""
            return f"Own data at {pluralize(settings.clients, 'site')}{classes}"
        if self.experiment.baseline.centralised:
            where = "in one place"
        elif data.has_sites:
            where = f"at {pluralize(settings.clients, 'site')}"
        else:
            where = f"in {pluralize(settings.clients, 'shard')} ({self._partition_name(data)})"
        name = "Your data" if settings.dataset in (CUSTOM, PRIVATE) else settings.dataset
        noun = "row" if self.experiment.is_table else "sample"
        text = f"{name}: {pluralize(samples, f'training {noun}')} {where}"
        return f"{text}, and {pluralize(len(data.test), f'test {noun}')}" if data.test else text

    def encode_shard(self, data: ServerData, index: int) -> bytes:
        """Serialize one client's share of the data, for the server to send under `--share-data`.

        Empty bytes mean that this data is not public, and is not sent.
        """
        return b""

    def _counted_classes(self, train: Source | None) -> Sequence[str]:
        """Return the names of the classes whose samples the server counts for each client."""
        return train.classes if train else ()

    def _partition_name(self, data: ServerData) -> str:
        """Return the name of the method that partitioned the training set."""
        return self.experiment.data.split_name

    # A client's data

    def check_client_files(self, files: ClientFiles) -> None:
        """Raise InputError unless a client's settings name the data that this run needs."""
        if self.has_private_data:
            if not files.local_data:
                raise InputError(
                    "In this run each client brings its own data. Name it with --local-data."
                )
        elif files.local_data:
            raise InputError(CLIENT_HAS_OWN_DATA)
        elif not files.dataset:
            raise InputError(
                "The server splits one data set. Name this machine's copy with --dataset."
            )

    def load_client_data(self, request: ClientDataRequest) -> ClientData:
        """Load a real client's training shard, its holdout and its own test set."""
        if self.has_private_data:
            data = self.load_private_data(request)
        elif request.is_over:
            data = ClientData(request.index, Shard())
        else:
            data = self.load_assigned_shard(request)
        has_test = request.test_data or self.code.test
        test = self.load_test(request.test_data, request.options) if has_test else None
        if not test:
            return data
        notes = dict.fromkeys([*data.notes, *self.describe_sources({"test": test})])
        return replace(data, test=as_test_shard(test, self.experiment), notes=list(notes))

    def load_private_data(self, request: ClientDataRequest) -> ClientData:
        """Load the data that a client brings, and split off its holdout."""
        assert request.files.local_data
        source = self.read(request.files.local_data, request.options)
        return self._client_data(request, source, request.partition_hash)

    def load_assigned_shard(self, request: ClientDataRequest) -> ClientData:
        """Partition a client's copy of the training set as the server does, and take its shard."""
        dataset = request.files.dataset or self.experiment.data.dataset
        train = self.load_train(dataset, request.options)
        assert train
        _, partition = self.partition(train, request.partition_hash)
        rows = partition.rows(request.index)
        if not len(rows):
            raise InputError(f"This machine's copy of the data has no shard {request.index}.")
        return self._client_data(request, train, partition.fingerprint(train.fingerprint), rows)

    def client_key(self, index: int, shard: Shard) -> int:
        """Return the number from which a client's random seeds are derived.

        With private data, a shard's index says only who joined first, so the key is a hash of
        the data instead. The same goes for a user's Dataset, so that it trains to the same bits
        whether it is simulated or brought by a client.
        """
        if self.has_private_data or isinstance(shard, UserDataShard):
            return content_key(shard)
        return index

    def _client_data(
        self,
        request: ClientDataRequest,
        source: Source,
        partition_hash: str,
        rows: Labels | None = None,
    ) -> ClientData:
        """Split the given rows of `source`, or all, for training, validation and the holdout."""
        if rows is None:
            rows = np.arange(len(source))
        shard, holdout, validation = make_client_shards(source, rows, self.experiment)
        notes = describe_split(source, self.experiment)
        data = ClientData(request.index, shard, holdout, validation, partition_hash, notes=notes)
        if self.has_private_data:
            part = private_data_part(source, [shard, holdout, validation], request.files.local_data)
            data = replace(data, fingerprint=[part])
        if not isinstance(source, UserDataSource):
            return data
        site, _ = source.locate(rows[0])
        # The fingerprint of a user's Dataset covers only its targets, so add some of its inputs.
        digest = source.fingerprint + str(content_key(shard))
        return replace(data, numbering=site.numbering, digest=digest)

    # The model and its training

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Build a new model. `initial_model` seeds the random generator before it calls this."""

    def initial_model(self, seed: int) -> nn.Module:
        """Build the model with the initial weights that follow from the run's seed."""
        with RNG_LOCK, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seeds.derive(seed, "initial model"))
            model = self.build_model()
            if not isinstance(model, nn.Module):
                raise InputError(f"model returns a {type(model).__name__}, and not an nn.Module.")
            initialize_lazy_layers(model, self._run_example if self.has_example else None)
        return model

    @property
    def has_example(self) -> bool:
        """Return whether this machine can make an example batch, to initialize lazy layers."""
        return False

    def example_batch(self) -> Batch:
        """Return a batch from which lazy layers can take their shapes."""
        raise NotImplementedError

    def build_method(self, sites: Mapping[int, str]) -> Method:
        """Return the algorithm that fits the model from sums over the sites' rows, without SGD.

        Only tasks on tables implement this, for regressions and boosted trees. `sites` maps each
        client's number to its site's name.
        """
        raise NotImplementedError

    def build_optimizer(
        self, parameters: Sequence[nn.Parameter], settings: TrainingSettings
    ) -> Optimizer:
        """Build the user's own optimizer, or else the one that the settings name."""
        if self.code.optimizer:
            return build_custom_optimizer(self.code.optimizer, parameters)
        return build_optimizer(parameters, settings)

    def build_strategy(self) -> FedAvg:
        """Return the run's strategy, and refuse one that cannot work with the user's code."""
        strategy = build_strategy(self.experiment.strategy, self.code.strategy)
        # The server checks its own settings later, together with the model.
        check_parts(self.experiment, strategy, self.parts(self.code), on_client=True)
        return strategy

    def cache_features(
        self,
        data: Shard,
        model: nn.Module,
        settings: TrainingSettings,
        on_progress: OnProgress = lambda *_: None,
        file: Path | None = None,
    ) -> Shard:
        """Return a shard of cached backbone features if only a head is trained, or else `data`.

        With `file`, the features are also saved there for other processes.
        """
        return data

    @cached_property
    def runs_foreign_code(self) -> bool:
        """Return whether the model, the data or the scores come from a user's or a library's code.

        Such code may draw random numbers or change the model even while it scores.
        """
        own_functions = replace(self.code, on_round=None, strategy=None, summary=None)
        is_built_in = self.experiment.is_table or self.experiment.model.model in MODEL_NAMES
        return own_functions.is_given or self.tuning is not None or not is_built_in

    def rng_lock(self) -> AbstractContextManager[object]:
        """Return the lock to hold while a client trains or scores.

        A user's code draws from the process's global random generators, so clients that are
        threads of one process must not run it at the same time.
        """
        return RNG_LOCK if self.is_custom else nullcontext()

    def split_batch(self, model: nn.Module, batch: Batch) -> list[tuple[Batch, int]]:
        """Split a batch into parts that fit in memory, and whose gradients are accumulated.

        Each part comes with its weight in the batch's mean loss.
        """
        return [(batch, batch.size)]

    def step(self, model: nn.Module, batch: Batch, objective: Objective) -> BatchMetrics | None:
        """Compute a batch's loss for the backward pass. Return None to skip the batch."""
        saved_buffers = []
        if batch.size == 1:
            saved_buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        try:
            if self.training_step:
                return self._custom_step(model, batch)
            return {"loss": objective(forward(model, batch.content))}
        except ValueError as error:
            if batch.size > 1 or "more than 1 value per channel" not in str(error):
                raise
        # BatchNorm cannot train on a single sample. Skip the batch, as drop_last would have.
        for buffer, values in saved_buffers:
            buffer.copy_(values)
        return None

    def _custom_step(self, model: nn.Module, batch: Batch) -> BatchMetrics | None:
        """Call the user's `training_step`, and check what it returns."""
        assert self.training_step
        result = self.training_step(model, batch.content)
        if result is None:
            return None
        loss = result if isinstance(result, Tensor) else output_field(result, "loss")
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            raise BadReplyError(
                "training_step should return the batch's loss as a tensor of one number, or a dict "
                'that has it as "loss"'
            )
        others = scalars_in(result) if isinstance(result, Mapping) else {}
        return others | {"loss": loss}

    def _run_example(self, model: nn.Module) -> None:
        """Pass the example batch through the model as a training step would."""
        (self.training_step or forward)(model, self.example_batch().content)

    # Scoring

    @property
    def metric_names(self) -> list[str] | None:
        """Return the metrics that `--metric` may name, or None if only scoring can show them."""
        code_is_at_sites = self.is_custom and self.has_private_data and not self.code.sources
        if self.evaluate or self.training_step or (code_is_at_sites and not self.code.read_data):
            return None
        return list(dict.fromkeys(["accuracy", "loss", *self.metrics]))

    def derived_scores(self, means: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics that are computed from the clients' mean scores, such as perplexity.

        Averaging such a metric over the clients would give a wrong value.
        """
        return {}

    def score(
        self,
        model: nn.Module,
        data: Shard,
        device: torch.device,
        on_step: Callable[[float], None] = lambda done: None,
        *,
        detailed: bool = False,
        threads: int = 1,
        undefined: dict[str, str] | None = None,
        tally: list[float] | None = None,
        threshold: float | None = None,
    ) -> dict[str, float]:
        """Return the model's loss and other metrics on a data set.

        Args:
            model: The model to score. It is put in evaluation mode.
            data: The samples to score it on.
            device: The device that the model is on.
            on_step: Is called with the share of the work that is done, and may raise to stop it.
            detailed: Whether to add the accuracy of each class, which a client would not share.
            threads: How many batches to score at a time. It does not change the result.
            undefined: Receives the reason for each metric that has no value on this data.
            tally: Receives the counts and sums from which the server computes pooled metrics.
            threshold: The probability above which the second of two classes is predicted.
        """
        model.eval()
        data.prepare(on_step)
        if self.evaluate:
            return returned_metrics(self.evaluate(model, data.as_user_dataset()), "evaluate")
        pooling, functions = self.pooled_metrics, self.metrics
        if pooling and threshold:
            pooling = replace(pooling, threshold=threshold)
            functions = pooling.metrics
        scores = ScoreAccumulator(Objective(self.loss).on(device), functions, threshold)

        @torch.no_grad()
        def run_batch(batch: Batch) -> tuple[int, ForwardResult | None]:
            if not self.training_step:
                return batch.size, forward(model, batch.content)
            # The user's loss may contain a gradient, as a gradient penalty does.
            with torch.enable_grad(), record_step(model) as recorder:
                metrics = self._custom_step(model, batch)
            if metrics:
                scores.add_custom_step(metrics, recorder, model, batch)
            return batch.size, None

        done = 0
        with torch.no_grad():
            batches = data.batches(self.evaluation_batch, device)
            for size, result in map_in_threads(run_batch, batches, threads):
                if result:
                    scores.add(result, size)
                done += size
                on_step(min(done / len(data), 1))
            metrics = scores.result({} if undefined is None else undefined)
        if pooling and tally is not None:
            tally += pooling.tally(*scores.outputs_and_targets())
        return metrics | scores.class_accuracies(self.classes) if detailed else metrics

    # Using a saved model

    def check_restored(self, folder: Path) -> None:  # noqa: B027
        """Raise InputError if a saved model's folder lacks what is needed to use the model."""

    def predict(self, model: nn.Module, request: InferenceRequest) -> Predictions:
        """Return the model's predictions for the inputs of `fedloom predict`."""
        raise InputError("This run's task reads its own data. Use its model in Python.")

    def test_set(self, request: InferenceRequest) -> TestSet:
        """Load the data on which `fedloom evaluate` scores a saved model."""
        request.refuse_columns()
        options = LoadOptions(request.machine, request.on_progress)
        test = self.load_test(self.experiment.files.test_data, options)
        if not test:
            raise InputError("This run has no test set. Name one with --test-data.")
        return TestSet(test, self.sample_noun)

    def export_onnx(self, model: nn.Module, out: Path) -> OnnxExport:
        """Convert the model, with the preparation of its inputs, to ONNX for the file `out`."""
        raise InputError(
            "This run's task prepares the model's inputs with its own code, which fedloom cannot "
            "put into ONNX. Use --format safetensors."
        )


def set_clients_to_sites(settings: dict[str, Any], sites: int, dataset: str) -> None:
    """Set `clients` to a data set's number of sites, or raise InputError if it differs."""
    if settings.setdefault("clients", sites) != sites:
        raise InputError(
            f"clients is {settings['clients']}, but {dataset} has {pluralize(sites, 'site')}."
        )
