"""A table's rows as shards."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..data.catalog import Labels
from ..data.shard import Batch, Shard
from ..settings import Experiment
from .features import Values, features
from .schema import Schema

BLOCK_VALUES = 1 << 18  # features that are made at a time


@dataclass(frozen=True, eq=False)
class TableSource:
    schema: Schema
    values: Values
    targets: Values

    @property
    def classes(self) -> Sequence[str]:
        return self.schema.classes

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.schema.fingerprint.encode())
        for column in *self.values.T, self.targets:  # A NaN may have any bits.
            digest.update(np.where(np.isnan(column), np.float32("inf"), column).tobytes())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.targets)

    def shard(self, rows: Labels, experiment: Experiment, to_score: bool = False) -> "TableShard":
        return TableShard(self, rows, experiment.training.shuffle)

    def class_counts(self, rows: Labels) -> list[int]:
        """For a regression, the one count of all."""
        labels = self.targets[rows].astype(np.int64) * bool(self.classes)
        return list(np.bincount(labels, minlength=len(self.classes) or 1).tolist())


class TextSource(TableSource):
    """Its values are one column of texts."""

    @property
    def fingerprint(self) -> str:
        texts = json.dumps([self.schema.fingerprint, *self.values[:, 0]]).encode()
        return hashlib.sha256(texts + self.targets.tobytes()).hexdigest()

    def shard(self, rows: Labels, experiment: Experiment, to_score: bool = False) -> "TableShard":
        return TextShard(self, rows, experiment.training.shuffle)


@dataclass(frozen=True, eq=False)
class TableShard(Shard):
    source: TableSource
    rows: Labels
    shuffle: bool

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, places: Labels) -> "TableShard":
        return replace(self, rows=self.rows[places])

    def batches(
        self, size: int, device: torch.device, rng: np.random.RandomState | None = None
    ) -> Iterator[Batch]:
        order = rng.permutation(len(self)) if rng and self.shuffle else np.arange(len(self))
        return self.batches_in(order, size, device, rng)

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        source, schema = self.source, self.source.schema
        block = size * max(BLOCK_VALUES // (schema.width * size), 1)
        for start in range(0, len(order), block):
            rows = self.rows[order[start : start + block]]
            inputs = torch.from_numpy(features(source.values[rows], schema)).to(device)
            targets = torch.from_numpy(source.targets[rows]).to(device)
            targets = targets.long() if schema.classes else targets[:, None]
            for first in range(0, len(rows), size):
                batch = inputs[first : first + size], targets[first : first + size]
                yield Batch(batch, len(batch[0]))


class TextShard(TableShard):
    """A batch has its texts as a list. The model has the tokeniser."""

    def content(self) -> bytes:
        return json.dumps(self.source.values[self.rows[:8], 0].tolist()).encode()

    def batches_in(
        self, order: Labels, size: int, device: torch.device, rng: np.random.RandomState | None
    ) -> Iterator[Batch]:
        for start in range(0, len(order), size):
            rows = self.rows[order[start : start + size]]
            labels = torch.from_numpy(self.source.targets[rows]).long().to(device)
            yield Batch((self.source.values[rows, 0].tolist(), labels), len(rows))
