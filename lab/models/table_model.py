"""A model that was trained on a table, ready to answer for new rows or to be scored on them."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ...common.data.source import whole
from ...common.errors import InputError
from ...common.models.tabular import table_model
from ...common.settings import Experiment
from ...common.settings.table import names_in
from ...common.tables.features import Values, encode, features
from ...common.tables.profile import is_present, key_in
from ...common.tables.schema import Schema
from ...common.tables.shards import BLOCK_VALUES
from ...common.tables.sites import Labelled
from ...common.tables.table import Table
from ...common.tasks.own_code import OwnCode
from ...common.tasks.task import Task
from ...common.text import count, plain
from ...common.updates.layout import Layout, first_difference
from ...common.updates.weights import load_weights, weights_of
from ..reports.stored import Stored
from .answers import DECIMALS, Answers
from .rows import read_rows, remarks


@dataclass(frozen=True)
class TableModel:
    schema: Schema
    experiment: Experiment  # At a site it has only the target and the model.
    network: nn.Module

    @classmethod
    def of(cls, stored: Stored) -> "TableModel":
        schema, weights = stored.schema, stored.weights
        assert schema
        name = "mlp" if "hidden.weight" in weights else "linear"
        network, signature = table_model(name, schema), Layout().signature
        if difference := first_difference(
            signature(weights_of(network)), signature(weights), "the schema's"
        ):
            raise InputError(
                f"The model in {stored.folder} does not fit its schema: {difference}. "
                "Restore model.safetensors and schema.toml as one run wrote them."
            )
        if not all(tensor.isfinite().all() for tensor in weights.values()):
            raise InputError(
                f"The model in {stored.folder} has weights that are not finite. "
                "Choose an earlier --round, or train with a lower --lr."
            )
        load_weights(network, weights)
        settings = {"target": schema.target.name, "model": name}
        return cls(schema, stored.experiment or Experiment.pick(settings), network.eval())

    def predict(self, path: Path, columns: Sequence[str]) -> tuple[Table, Answers, list[str]]:
        """The table, an answer for each of its rows, and what its owner should know."""
        table, notes = self._read(path, columns)
        values = encode(table, self.schema)
        return table, self._answers(values), notes + remarks(table, values, self.schema)

    def evaluate(
        self, path: Path | None, columns: Sequence[str]
    ) -> tuple[int, dict[str, float], list[str]]:
        """The number of rows that have a target, the scores on them, and notes."""
        schema, path = self.schema, path or self._own_test()
        table, notes = self._read(path, columns)
        target = key_in(table, schema.target.name, "Scoring needs it, and predict does not.")
        if not len(rows := np.flatnonzero(is_present(table.column(target)))):
            raise InputError(f"{path} has no value in {plain(schema.target.name)} to score by.")
        if unused := len(table) - len(rows):
            notes.append(f"Left out: {count(unused, 'row')} with no {schema.target.name}.")
        shard = whole(Labelled(table, rows).source(schema), self.experiment)
        device, undefined = next(self.network.parameters()).device, dict[str, str]()
        scores = self._task().score(self.network, shard, device, detailed=True, undefined=undefined)
        notes += self._remarks(table)
        return len(rows), scores, notes + [f"No {n}: {why}." for n, why in undefined.items()]

    def _task(self) -> Task:
        return OwnCode().task(self.experiment, self.schema, self.schema.classes)

    def _remarks(self, table: Table) -> list[str]:
        return remarks(table, encode(table, self.schema), self.schema)

    def _own_test(self) -> Path:
        if not (path := self.experiment.files.test_data):
            raise InputError("This folder names no test table. Name one with --test-data.")
        if not path.exists():
            raise InputError(f"The run's test table {path} is not here. Name it with --test-data.")
        return path

    def _read(self, path: Path, columns: Sequence[str]) -> tuple[Table, list[str]]:
        return read_rows(path, self.schema, columns, names_in(self.experiment.table.columns))

    @torch.no_grad()
    def _answers(self, values: Values) -> Answers:
        # In double precision, a row's digits do not depend on which rows are beside it.
        schema, network = self.schema, copy.deepcopy(self.network).double()
        numbers = np.empty((len(values), len(schema.classes) or 1))
        block = max(BLOCK_VALUES // schema.width, 1)
        for start in range(0, len(values), block):
            inputs = torch.from_numpy(features(values[start : start + block], schema))
            outputs = network(inputs.double())
            numbers[start : start + block] = outputs.softmax(1) if schema.classes else outputs
        if schema.classes:
            return Answers(schema.classes, numbers)
        target = schema.target
        decimals = DECIMALS - math.ceil(math.log10(target.scale))
        return Answers((), (numbers * target.scale + target.mean).round(decimals))
