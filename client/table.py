"""A real client's table: what it tells of it before there is a schema, and its rows afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from ..common.data.partition import hold_apart
from ..common.data.shard import Shard
from ..common.data.source import cut, whole
from ..common.errors import InputError, Refused
from ..common.federation import VECTOR
from ..common.files import user_path
from ..common.messages import (
    ColumnSumsRequest,
    Failure,
    OutlineRequest,
    Ready,
    Reply,
    Request,
    VectorResponse,
    Welcome,
)
from ..common.privacy.disclosure import Disclosure
from ..common.settings import PRIVATE, ClientFiles, Experiment
from ..common.tables.feature_encoding import distribution_warnings
from ..common.tables.profile import Profile
from ..common.tables.schema import MIN_ROWS_TO_SHARE, Schema
from ..common.tables.sites import clear_table_cache, partition_table, read_sites
from ..common.tables.source import LabeledTable
from ..common.text import format_list, pluralize, sanitize
from .privacy.masking import Masker
from .trainer import OnStep
from .workload import Answer, Holding


@dataclass(frozen=True)
class Informant:
    """A client while the sites agree on the schema. It answers in place of a `Seat`."""

    profile: Profile
    shard: int
    samples: int
    is_masked: bool
    finding: str
    say: Callable[[str], None] = lambda line: None
    masker: Masker = field(default_factory=Masker)

    def ready(self, welcome: Welcome) -> Ready:
        return Ready(samples=self.samples)

    def answer(self, request: Request, on_step: OnStep) -> Answer:
        try:
            answer = self._answer(request)
        except Refused as refusal:
            answer = Answer(Reply(Failure(str(refusal))))
        return replace(answer, reply=replace(answer.reply, exchange=request.exchange))

    def _answer(self, request: Request) -> Answer:
        if isinstance(request.work, OutlineRequest):
            columns = self.profile.outline.columns
            names = sum(len(column.categories) for column in columns)
            self.say(f"Sending the names of {len(columns):,} columns and {names:,} categories.")
            for column in filter(lambda column: column.categories, columns):
                self.say(sanitize(f"  {column.name}: {format_list(column.categories)}"))
            return Answer(Reply(self.profile.outline))
        if not isinstance(request.work, ColumnSumsRequest):
            return Answer(Reply(self.masker.answer(request.work, self.shard)))
        sums = torch.tensor(self.profile.sums(asked := request.work.columns))
        if self.is_masked:
            self.masker.mask(request.masking, sums, "schema")
        masked = ", under masks" * self.is_masked
        self.say(f"Sending the counts and sums of {pluralize(len(asked), 'column')}{masked}.")
        return Answer(Reply(VectorResponse()), {VECTOR: sums})


def with_own_columns(experiment: Experiment, own: ClientFiles) -> Experiment:
    columns = own.columns or experiment.table.columns
    return replace(experiment, table=experiment.table.model_copy(update={"columns": columns}))


def informant(welcome: Welcome, experiment: Experiment, own: ClientFiles) -> Informant:
    if experiment.privacy.dp != "none" or experiment.data.dataset != PRIVATE:
        raise InputError("The server asks about this client's columns, where it should not.")
    file, masked = _own_file(experiment, own), experiment.privacy.secure_aggregation
    samples = len(hold_apart(file.rows, experiment.data.holdout, experiment.schedule.seed)[0])
    return Informant(file.profile(experiment), welcome.shard, samples, masked, file.describe())


def table_holding(
    welcome: Welcome, experiment: Experiment, own: ClientFiles, test_data: Path | None
) -> Holding:
    schema = Schema.parse(welcome.schema)
    data, lines = Holding(welcome.shard, Shard()), schema.describe()
    if experiment.data.dataset == PRIVATE:
        file = _own_file(experiment, own)
        source = file.source(schema)
        rows = np.arange(len(source))
        clear_table_cache()
        counts = [n * (n >= MIN_ROWS_TO_SHARE) for n in source.class_counts(rows)]
        data = Holding(welcome.shard, *cut(source, rows, experiment), schema.fingerprint, counts)
        if Disclosure.under(experiment.privacy).by_name:  # Otherwise it is never sent.
            values, targets = np.sort(source.values, 0), np.sort(source.targets)
            data = replace(data, digest=replace(source, values=values, targets=targets).fingerprint)
        odd = distribution_warnings(source.values, schema, rows, source.targets)
        lines = [file.describe(), *lines, *(f"Warning: {line}" for line in odd)]
    elif own.local_data or not own.dataset:
        raise InputError(
            "The server has all the sites' tables, and deals them. Name this machine's copy with "
            "--dataset, or start the server without --dataset."
        )
    elif not welcome.is_over:
        dealt = partition_table(experiment, user_path(own.dataset), schema)
        parts = cut(dealt.source, dealt.split.rows(welcome.shard), experiment)
        data = Holding(welcome.shard, *parts, dealt.split.fingerprint(dealt.source.fingerprint))
    test = LabeledTable.read(test_data, experiment.table).source(schema) if test_data else None
    scored = whole(test, experiment) if test else None
    return replace(
        data, test=scored, schema=schema, findings=[sanitize(line, 2000) for line in lines]
    )


def _own_file(experiment: Experiment, own: ClientFiles) -> LabeledTable:
    if not own.local_data or own.local_data.is_dir():
        target = sanitize(str(experiment.table.target))
        raise InputError(
            f"In this run each client brings a table with the column {target}. Name its "
            "file with --local-data."
        )
    return read_sites(own.local_data, experiment.table).files[0]
