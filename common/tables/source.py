"""A table as a data set: its rows that have a target, their encoded values, and their batches."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import RandomState
from numpy.typing import DTypeLike, NDArray

from ..data.catalog import Indices
from ..data.holdout import Keys, hash_contents, scramble, split_holdout
from ..data.shard import Batch, Shard
from ..errors import InputError
from ..settings import Experiment, TableSettings
from ..settings.group import split_names
from ..text import format_list, pluralize
from .cell_syntax import normalize_key
from .column_settings import cell_rules
from .feature_encoding import (
    EncodedValues,
    encode_columns,
    encode_targets,
    expand_features,
    read_texts,
    read_times,
)
from .reading import read_table
from .record_keys import table_keys
from .schema import Schema
from .site_summary import SiteRows, SiteSummary, summarize_table
from .table import Table, is_present, missing_markers, require_column

FEATURES_PER_BLOCK = 1 << 18  # Rows are expanded in blocks of about this many feature values.


@dataclass(frozen=True, eq=False)
class TableSource:
    """A table's encoded rows and targets, from which shards fetch batches of features.

    Attributes:
        schema: The schema by which the rows were encoded.
        values: The result of `encode_columns`, with one row for each sample.
        targets: Each sample's class index, or its standardized number for a regression.
        record_keys: The hash of each row that decides if it is held out, if the run needs one.
        notes: Lines for the user that say how the rows are grouped.
        groups: The key of each row's group, or 0 for a row of a file that has no groups.
        times: For a survival model, each row's time, in its own units.
    """

    schema: Schema
    values: EncodedValues
    targets: EncodedValues
    record_keys: Keys | None = None
    notes: Sequence[str] = ()
    groups: Keys | None = None
    times: EncodedValues | None = None

    @property
    def classes(self) -> Sequence[str]:
        """The names of the target's classes. The sequence is empty for a regression."""
        return self.schema.classes

    @property
    def fingerprint(self) -> str:
        """A hash of the schema and of all encoded values, which identifies this data."""
        digest = hashlib.sha256(self.schema.fingerprint.encode())
        for column in *self.values.T, *self._outcomes():
            # NaN has many bit patterns, so it is hashed as infinity, which never occurs.
            digest.update(np.where(np.isnan(column), np.float32("inf"), column).tobytes())
        return digest.hexdigest()

    @property
    def content_hashes(self) -> Keys:
        """A hash of each row's features, target and group, and of the schema, to detect changes."""
        hashes = hash_contents([self.schema.fingerprint.encode()])
        for column in *self._input_hashes(), *map(_float_bits, self._outcomes()):
            hashes = scramble(hashes ^ column)
        return hashes if self.record_keys is None else hashes ^ self.record_keys

    def times_and_events(self, rows: Indices) -> NDArray[np.float64]:
        """Return for each of these rows its time, and 1 if it ends in an event or else 0."""
        assert self.times is not None, "only a survival model has times"
        return np.column_stack([self.times[rows], self.targets[rows]]).astype(np.float64)

    def _outcomes(self) -> list[EncodedValues]:
        """Return the columns that the model predicts: the targets, and any times."""
        return [self.targets] if self.times is None else [self.targets, self.times]

    def _input_hashes(self) -> Iterator[Keys]:
        """Yield each input column's values as 64-bit integers, to be combined into row hashes."""
        return map(_float_bits, self.values.T)

    def __len__(self) -> int:
        return len(self.targets)

    def shard(self, rows: Indices, experiment: Experiment, to_score: bool = False) -> Shard:
        """Return a shard of these rows. A table's rows are the same for training and scoring."""
        shard = Shard(rows, self._fetch, shuffle=experiment.training.shuffle)
        shard.table = self
        return shard

    def class_counts(self, rows: Indices) -> list[int]:
        """Count these rows by class. For a regression, the list holds only the number of rows."""
        if not self.classes:
            return [len(rows)]
        labels = self.targets[rows].astype(np.int64)
        return list(np.bincount(labels, minlength=len(self.classes)).tolist())

    def _fetch(
        self, rows: Indices, batch_size: int, device: torch.device, rng: RandomState | None
    ) -> Iterator[Batch]:
        """Yield batches of (features, targets), expanding the features one block at a time."""
        batches_per_block = max(FEATURES_PER_BLOCK // (self.schema.num_features * batch_size), 1)
        block_size = batch_size * batches_per_block
        for block_start in range(0, len(rows), block_size):
            block = rows[block_start : block_start + block_size]
            inputs = torch.from_numpy(expand_features(self.values[block], self.schema)).to(device)
            targets = torch.from_numpy(self.targets[block]).to(device)
            targets = targets.long() if self.classes else targets[:, None].float()
            if self.times is not None:
                targets = torch.from_numpy(self.times_and_events(block)).float().to(device)
            for start in range(0, len(block), batch_size):
                batch = inputs[start : start + batch_size], targets[start : start + batch_size]
                yield Batch(batch, len(batch[0]))


def _float_bits(column: EncodedValues) -> Keys:
    """Return the bits of each number, with a single pattern for NaN and a single one for zero."""
    numbers = np.where(np.isnan(column), np.inf, column).astype(np.float64) + 0.0
    return numbers.view(np.uint64)


class TextSource(TableSource):
    """A table's column of texts and their classes, for a pretrained text model.

    `values` is one column of strings. A batch holds them as a list, which the model tokenizes.
    """

    @property
    def fingerprint(self) -> str:
        """A hash of the schema, the texts and their classes, which identifies this data."""
        texts = json.dumps([self.schema.fingerprint, *self.values[:, 0]]).encode()
        return hashlib.sha256(texts + self.targets.tobytes()).hexdigest()

    def _input_hashes(self) -> Iterator[Keys]:
        """Yield one array with the hash of each text.

        The style of line ending is ignored, because saving the file again may change it.
        """
        yield hash_contents(json.dumps(text.splitlines()).encode() for text in self.values[:, 0])

    def shard(self, rows: Indices, experiment: Experiment, to_score: bool = False) -> Shard:
        """Return a shard of these rows. The texts are the same for training and scoring."""
        return Shard(
            rows,
            self._fetch,
            shuffle=experiment.training.shuffle,
            rows_to_bytes=self._texts_to_bytes,
        )

    def _fetch(
        self, rows: Indices, batch_size: int, device: torch.device, rng: RandomState | None
    ) -> Iterator[Batch]:
        """Yield batches of (list of texts, class indices)."""
        for start in range(0, len(rows), batch_size):
            batch_rows = rows[start : start + batch_size]
            labels = torch.from_numpy(self.targets[batch_rows]).long().to(device)
            yield Batch((self.values[batch_rows, 0].tolist(), labels), len(batch_rows))

    def _texts_to_bytes(self, rows: Indices) -> bytes:
        """Return the texts of these rows as JSON, by which one shard is told from another."""
        return json.dumps(self.values[rows, 0].tolist()).encode()


@dataclass(frozen=True, eq=False)
class HoldoutRowHashes:
    """A hash of each table row that has a target, which decides whether the row is held out.

    It lets a site choose its held-out rows before the table has been encoded as features.
    """

    record_keys: Keys | None
    are_groups: bool = False


@dataclass(frozen=True, eq=False)
class LabeledTable:
    """A table, together with the indices of its rows that have a value in the target column.

    `markers` are the texts, such as NA, that the other rows have in place of a class.
    """

    table: Table
    rows: Indices
    markers: Sequence[str] = ()
    has_times: bool = False  # Whether a row needs a time too.

    @classmethod
    def read(cls, path: Path, settings: TableSettings) -> "LabeledTable":
        """Read a table file, and raise InputError unless at least one row has a target."""
        target = settings.target or ""
        expected = [normalize_key(name) for name in (target, settings.text) if name]
        table = read_table(path, split_names(settings.columns), expected)
        table.rules = cell_rules(settings)
        key = require_column(table, target)
        rows = np.flatnonzero(is_present(table.column(key, cache=True)))
        if not len(rows):
            raise InputError(f"{path} has no row with a value in {target}.")
        if settings.time:
            rows = rows[~np.isnan(read_times(table, settings.time)[rows])]
            if not len(rows):
                raise InputError(f"{path} has no row with both {target} and {settings.time}.")
        return cls(table, rows, missing_markers(table, key), has_times=bool(settings.time))

    def describe(self) -> str:
        """Return one line with the file's path, its size, and how many rows lack a target."""
        table = self.table
        size = f"{pluralize(len(table), 'row')}, {pluralize(len(table.names), 'column')}"
        line = f"{table.path}: {size}."
        if unlabeled := len(table) - len(self.rows):
            lacking = "no target or no time" if self.has_times else "no target"
            line += f" {pluralize(unlabeled, 'row')} with {lacking} will not be used."
        if self.markers:
            line += f" If {format_list(self.markers)} is a class, name it in --not-missing."
        return line

    def keyed_rows(self, experiment: Experiment) -> HoldoutRowHashes:
        """Return a hash of each row that has a target, which decides whether it is held out.

        The hashes are of the parsed cells, so they can be computed before the sites have agreed on
        how to encode the columns.
        """
        keys, notes = table_keys(self.table, self.rows, experiment, None)
        return HoldoutRowHashes(keys, are_groups=bool(notes))

    def training_rows(self, experiment: Experiment) -> Indices:
        """Return the labeled rows that are not held out, if the table is one site's data."""
        every_row = np.arange(len(self.rows))
        positions, _ = split_holdout(self.keyed_rows(experiment), every_row, experiment)
        return self.rows[positions]

    def training_source(self, schema: Schema, experiment: Experiment) -> TableSource:
        """Encode the labeled rows as a data set that can be split into training and a holdout."""
        keys, notes = table_keys(self.table, self.rows, experiment, schema)
        # Rounding to float32 would show in the sixth digit of a regression's estimates.
        source = self.source(schema, np.float64 if experiment.is_regression else np.float32)
        groups = keys if notes else np.zeros(len(source), np.uint64)
        return replace(source, record_keys=keys, notes=notes, groups=groups)

    def summarize(self, experiment: Experiment) -> SiteSummary:
        """Summarize the table's columns as one site's data, on the rows that the model uses."""
        summarized = self.rows if experiment.is_regression else self.training_rows(experiment)
        rows = SiteRows(self.rows, summarized)
        [summary] = summarize_table(self.table, [rows], experiment.table)
        return summary

    def source(self, schema: Schema, dtype: DTypeLike = np.float32) -> TableSource:
        """Encode the rows that have a target, and return them as a data set."""
        # A slice avoids a copy when every row has a target.
        rows = self.rows if len(self.rows) < len(self.table) else slice(None)
        targets = encode_targets(self.table, schema)[rows].astype(dtype)
        if schema.is_text:
            return TextSource(schema, read_texts(self.table, schema.columns[0].name)[rows], targets)
        last_row_is_used = self.rows[-1] == len(self.table) - 1
        values = encode_columns(self.table, schema, refuse_total=last_row_is_used, dtype=dtype)
        time = schema.time
        times = read_times(self.table, time.name, time.rule())[rows] if time else None
        return TableSource(schema, values[rows], targets, times=times)
