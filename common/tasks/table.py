"""The task of predicting one column of a table from its other columns."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..data.parquet_images import find_image_column
from ..data.shard import Shard
from ..data.source import NO_CLASSES, Source, as_test_shard, content_key
from ..errors import InputError
from ..files import user_path
from ..fits.boosting import BoostedTreesMethod
from ..fits.method import Method
from ..fits.regression import Regression
from ..inference.predictions import InferenceRequest, OnnxExport, Predictions, TestSet
from ..leave_reasons import LeaveReason
from ..models.builtin import PoissonOutputLayer, table_model
from ..privacy.mechanisms import privacy_of
from ..settings import PRIVATE, ClientFiles, DataSettings, Experiment
from ..settings.group import split_names
from ..tables.column_settings import add_schema_settings, classes_named_like_missing
from ..tables.feature_encoding import distribution_warnings
from ..tables.schema import Schema
from ..tables.sites import (
    PartitionedTable,
    clear_table_cache,
    partition_table,
    predefined_schema,
    read_sites,
)
from ..tables.source import LabeledTable
from ..text import sanitize
from ..trees.model import BoostedTrees
from .data import ClientData, ClientDataRequest, LoadOptions, ServerData
from .spec import TaskSpec
from .table_metrics import POOLED_METRICS, REGRESSION_METRICS, TableMetrics
from .task import Task, set_clients_to_sites
from .user_code import UserCode

TREE_BATCH_FEATURES = 1 << 21  # Trees are scored on batches of this many feature values.


class TableTask(Task):
    """Predicts a class or a number from the columns of a CSV, Excel or Parquet file.

    The model's shape follows from the table's schema. If the sites hold private tables and no
    schema is given, the task `needs_schema` until they have agreed on one.
    """

    accepts_user_code = False
    min_samples_for_workers = 50_000

    def __init__(self, experiment: Experiment, spec: TaskSpec, code: UserCode) -> None:
        super().__init__(experiment, spec, code)
        if spec.schema:
            self.loss = None if spec.schema.classes else nn.MSELoss()
            self.pooled_metrics = TableMetrics(spec.schema, experiment.data.defaults_version == 1)
            self.metrics = self.pooled_metrics.metrics
            if experiment.model.model == "trees":  # Each call visits every tree.
                self.evaluation_batch = TREE_BATCH_FEATURES // spec.schema.num_features

    @classmethod
    def matches(cls, experiment: Experiment, code: UserCode) -> bool:
        """Return whether the settings name a column to predict, or a schema that has one."""
        return experiment.is_table

    @classmethod
    def complete_settings(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Add the settings that a table's schema file and its number of sites decide."""
        settings = dict(values)
        schema = Schema.read(path) if (path := settings.get("schema")) else None
        if schema:
            settings = add_schema_settings(schema, settings)
        if settings.get("family") in ("gaussian", "poisson") and not schema:
            # A count has few different values, which would otherwise be taken for classes.
            numeric = [*split_names(settings.get("numeric")), settings["target"]]
            settings["numeric"] = list(dict.fromkeys(numeric))
        if names := classes_named_like_missing(settings, schema):
            settings.setdefault("not_missing", ",".join(names))
        experiment = Experiment.from_values(settings)
        dataset = experiment.data.dataset
        _refuse_images(experiment)
        if dataset == PRIVATE:
            settings.setdefault("fraction", 1.0)
        elif sites := len(read_sites(user_path(dataset), experiment.table).site_names):
            set_clients_to_sites(settings, sites, dataset)
            settings.setdefault("fraction", 1.0)
            defaults = DataSettings()
            for name in "partition", "alpha", "noniid_ratio":
                if getattr(experiment.data, name) != getattr(defaults, name):
                    raise InputError(
                        f"{name} splits one file, and {dataset} has its sites already."
                    )
        elif experiment.fit.site_effect:
            raise InputError(
                f"site_effect needs sites, and {dataset} is one table. Name the column of their "
                "names with --site-column, or give a folder with a table for each."
            )
        # The table readers start threads, which would not survive a fork.
        return {"start_method": "spawn"} | settings

    @classmethod
    def read_spec(cls, experiment: Experiment) -> TaskSpec:
        """Derive the schema from the server's tables. With private tables it may be unknown."""
        if experiment.data.dataset == PRIVATE:
            return TaskSpec(schema=predefined_schema(experiment))
        return TaskSpec(schema=partition_table(experiment).source.schema)

    @property
    def needs_schema(self) -> bool:
        """Return whether the sites still have to agree on the table's schema."""
        return self.spec.schema is None

    @property
    def schema(self) -> Schema:
        """Return the table's schema, which must already be known."""
        assert self.spec.schema, "the sites have not agreed on a schema yet"
        return self.spec.schema

    @property
    def metric_names(self) -> list[str]:
        """Return the metrics of the table's target, or those of any target while it is unknown."""
        if self.needs_schema:
            return list(dict.fromkeys(["accuracy", "loss", *POOLED_METRICS, *REGRESSION_METRICS]))
        standard = ["accuracy", "loss"] if self.classes else ["loss"]
        return [*standard, *self.metrics]

    def read(self, path: Path, options: LoadOptions) -> Source:
        """Read the rows of one table that have a target, and encode them with the schema."""
        return LabeledTable.read(path, self.experiment.table).source(self.schema)

    def load_train(self, dataset: str, options: LoadOptions) -> Source | None:
        """Load the tables of all sites as one data set, or return None if they are private."""
        return None if self.has_private_data else self._partition_table().source

    def load_server_data(self, options: LoadOptions, known_hash: str = "") -> ServerData:
        """Load the test table, and assign the training rows to shards unless they are private."""
        experiment = self.experiment
        # The test table is read even without a schema, so that a bad file is reported at once.
        path = experiment.files.test_data
        test = LabeledTable.read(path, experiment.table) if path else None
        counts = {name: [0] * experiment.data.clients for name in self.classes or NO_CLASSES}
        if self.needs_schema:
            return ServerData(None, counts, partition_hash="", clients_report_counts=True)
        test_source = test.source(self.schema) if test else None
        data = ServerData(
            test=as_test_shard(test_source, experiment) if test_source else None,
            test_source=test_source,
            counts=counts,
            partition_hash=self.schema.fingerprint,
            classes=self.classes,
            clients_report_counts=True,
            notes=self.schema.describe(),
        )
        if self.has_private_data:
            return data
        table = self._partition_table()
        data = replace(
            data,
            counts=dict(zip(counts, table.partition.counts.tolist(), strict=True)),
            partition_hash=table.partition.fingerprint(table.source.fingerprint),
            clients_report_counts=False,
            train=table.source,
            partition=table.partition,
            site_names=table.site_names,
            notes=table.notes,
        )
        # A warning can quote a site's values, so a run with privacy prints it and stores nothing.
        if not privacy_of(experiment).sends_metrics:
            return replace(data, notes=[*table.notes, *table.warnings])
        return replace(data, warnings=table.warnings)

    def check_client_files(self, files: ClientFiles) -> None:
        """Raise InputError unless the client names its own table, or its copy of the server's."""
        if self.has_private_data:
            _check_private_table(self.experiment, files)
        elif files.local_data or not files.dataset:
            raise InputError(
                "The server has all the sites' tables, and splits them. Name this machine's copy "
                "with --dataset, or start the server without --dataset."
            )

    def load_client_data(self, request: ClientDataRequest) -> ClientData:
        """Load a real client's rows, with lines for its user that describe the table's schema."""
        data = super().load_client_data(request)
        notes = data.notes if self.has_private_data else self.schema.describe()
        # The schema comes from the server, so its text must not reach the terminal unfiltered.
        return replace(data, notes=[sanitize(line, 2000) for line in notes])

    def load_private_data(self, request: ClientDataRequest) -> ClientData:
        """Encode a client's own table with the schema, and warn about unusual values in it."""
        schema = self.schema
        table = read_private_table(self.experiment, request.files)
        source = table.training_source(schema, self.experiment)
        clear_table_cache()
        rows = np.arange(len(source))
        digest = ""
        if privacy_of(self.experiment).sends_metrics:  # Otherwise it is never sent.
            values = np.sort(source.values, 0)
            targets = np.sort(source.targets)
            digest = replace(source, values=values, targets=targets, times=None).fingerprint
        warnings = distribution_warnings(source.values, schema, rows, source.targets, source.times)
        data = self._client_data(request, source, schema.fingerprint)
        notes = [table.describe(), *source.notes, *data.notes, *schema.describe()]
        return replace(
            data,
            class_counts=source.class_counts(rows),
            training_class_counts=source.class_counts(data.shard.rows),
            digest=digest,
            notes=[*notes, *(f"Warning: {w}" for w in warnings)],
        )

    def load_assigned_shard(self, request: ClientDataRequest) -> ClientData:
        """Take the client's rows from its copy of the tables that the server partitions."""
        assert request.files.dataset
        table = partition_table(self.experiment, user_path(request.files.dataset), self.schema)
        partition_hash = table.partition.fingerprint(table.source.fingerprint)
        rows = table.partition.rows(request.index)
        return self._client_data(request, table.source, partition_hash, rows)

    def client_key(self, index: int, shard: Shard) -> int:
        """Return a hash of a client's rows, from which its random seeds are derived.

        A simulated site and a real one with the same rows therefore get the same seeds.
        """
        return content_key(shard)

    def build_model(self) -> nn.Module:
        """Build the linear model, the MLP or the boosted trees for the schema's columns."""
        if self.experiment.model.model == "trees":
            return BoostedTrees(self.schema)
        model = table_model(str(self.experiment.model.model), self.schema)
        if self.experiment.fit.family == "poisson":
            model.add_module("count", PoissonOutputLayer(self.schema.target))
        return model

    def build_method(self, sites: Mapping[int, str]) -> Method:
        """Return the algorithm that fits a regression or boosted trees from these sites' sums."""
        method = Regression if self.experiment.is_regression else BoostedTreesMethod
        return method(self.experiment, self.schema, sites)

    def predict(self, model: nn.Module, request: InferenceRequest) -> Predictions:
        """Predict the target column for each row of the table given to `fedloom predict`."""
        from ..inference.tables import predict_table

        return predict_table(model, self.schema, self.experiment, request)

    def test_set(self, request: InferenceRequest) -> TestSet:
        """Read the rows of the test table that have a target."""
        from ..inference.tables import read_test_table

        return read_test_table(self.schema, self.experiment, request)

    def export_onnx(self, model: nn.Module, out: Path) -> OnnxExport:
        """Build an ONNX graph that takes the table's raw columns."""
        from ..inference.table_onnx import table_onnx

        return table_onnx(model, self.schema, self.spec.threshold)

    def _partition_table(self) -> PartitionedTable:
        """Return the tables of all sites on this machine, encoded and assigned to shards."""
        # A run of an earlier release has its stored schema, which the tables may no longer give.
        schema = self.schema if self.experiment.data.defaults_version == 1 else None
        return partition_table(self.experiment, schema=schema)

    def _partition_name(self, data: ServerData) -> str:
        """Return the name of the partition method, which is always IID for a regression."""
        return super()._partition_name(data) if data.classes else "iid"


def read_private_table(experiment: Experiment, files: ClientFiles) -> LabeledTable:
    """Read the table that a client names with `--local-data`."""
    _check_private_table(experiment, files)
    assert files.local_data
    return read_sites(files.local_data, experiment.table).files[0]


def _refuse_images(experiment: Experiment) -> None:
    """Raise InputError if the table is a set of images, which --target cannot classify."""
    dataset, table = experiment.data.dataset, experiment.table
    if dataset == PRIVATE or table.text or experiment.data.defaults_version == 1:
        return
    column = None
    with suppress(InputError):  # The table's reader says what is wrong with the file.
        column = find_image_column(user_path(dataset))
    if column and column.casefold() not in map(str.casefold, split_names(table.ignore)):
        raise InputError(
            f"{dataset} has images, and --target would read it as a table. To classify the images, "
            f"give --label-column {table.target} instead. To use only the other columns, add "
            f"--ignore {sanitize(column)}."
        )


def _check_private_table(experiment: Experiment, files: ClientFiles) -> None:
    """Raise InputError unless `--local-data` names a single file."""
    if not files.local_data or files.local_data.is_dir():
        target = sanitize(str(experiment.table.target))
        raise InputError(
            f"In this run each client brings a table with the column {target}. Name its "
            "file with --local-data.",
            leave_reason=LeaveReason.WRONG_FILES,
        )
