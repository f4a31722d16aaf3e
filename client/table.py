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
from ..common.files import user_path
from ..common.privacy.disclosure import Disclosure
from ..common.settings import PRIVATE, Belongings, Experiment
from ..common.tables.features import oddities
from ..common.tables.profile import Profile
from ..common.tables.schema import FEWEST_ROWS, Schema
from ..common.tables.sites import Labelled, deal_table, forget_files, sites_of
from ..common.text import count, listed, plain
from ..proto import federation_pb2 as pb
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

    def ready(self, welcome: pb.Welcome) -> pb.Ready:
        return pb.Ready(samples=self.samples)

    def answer(self, request: pb.Request, payload: bytes, on_step: OnStep) -> Answer:
        try:
            reply = self._reply(request)
        except Refused as refusal:
            reply = pb.Reply(failure=str(refusal))
        reply.exchange = request.exchange
        return Answer(reply)

    def _reply(self, request: pb.Request) -> pb.Reply:
        if request.HasField("outline"):
            columns = self.profile.outline.columns
            names = sum(len(column.categories) for column in columns)
            self.say(f"Sending the names of {len(columns):,} columns and {names:,} categories.")
            for column in filter(lambda column: column.categories, columns):
                self.say(plain(f"  {column.name}: {listed(column.categories)}"))
            return pb.Reply(outline=self.profile.outline)
        if not request.HasField("sums"):
            return self.masker.answer(request, self.shard)
        sums = torch.tensor(self.profile.sums(asked := request.sums.columns))
        if self.is_masked:
            self.masker.mask(pb.TrainRequest(masking=request.sums.masking), sums, "schema")
        masked = ", under masks" * self.is_masked
        self.say(f"Sending the counts and sums of {count(len(asked), 'column')}{masked}.")
        return pb.Reply(sums=pb.Sums(values=sums.tolist()))


def with_own_columns(experiment: Experiment, own: Belongings) -> Experiment:
    columns = own.columns or experiment.table.columns
    return replace(experiment, table=experiment.table.model_copy(update={"columns": columns}))


def informant(welcome: pb.Welcome, experiment: Experiment, own: Belongings) -> Informant:
    if experiment.privacy.dp != "none" or experiment.data.dataset != PRIVATE:
        raise InputError("The server asks about this client's columns, where it should not.")
    file, masked = _own_file(experiment, own), experiment.privacy.secure_aggregation
    samples = len(hold_apart(file.rows, experiment.data.holdout, experiment.schedule.seed)[0])
    return Informant(file.profile(experiment), welcome.shard, samples, masked, file.describe())


def table_holding(
    welcome: pb.Welcome, experiment: Experiment, own: Belongings, test_data: Path | None
) -> Holding:
    schema = Schema.parse(welcome.schema)
    data, lines = Holding(welcome.shard, Shard()), schema.describe()
    if experiment.data.dataset == PRIVATE:
        file = _own_file(experiment, own)
        source = file.source(schema)
        rows = np.arange(len(source))
        forget_files()
        counts = [n * (n >= FEWEST_ROWS) for n in source.class_counts(rows)]
        data = Holding(welcome.shard, *cut(source, rows, experiment), schema.fingerprint, counts)
        if Disclosure.under(experiment.privacy).by_name:  # Otherwise it is never sent.
            values, targets = np.sort(source.values, 0), np.sort(source.targets)
            data = replace(data, digest=replace(source, values=values, targets=targets).fingerprint)
        odd = oddities(source.values, schema, rows, source.targets)
        lines = [file.describe(), *lines, *(f"Warning: {line}" for line in odd)]
    elif own.local_data or not own.dataset:
        raise InputError(
            "The server has all the sites' tables, and deals them. Name this machine's copy with "
            "--dataset, or start the server without --dataset."
        )
    elif not welcome.is_over:
        dealt = deal_table(experiment, user_path(own.dataset), schema)
        parts = cut(dealt.source, dealt.split.rows(welcome.shard), experiment)
        data = Holding(welcome.shard, *parts, dealt.split.fingerprint(dealt.source.fingerprint))
    test = Labelled.read(test_data, experiment.table).source(schema) if test_data else None
    scored = whole(test, experiment) if test else None
    return replace(data, test=scored, schema=schema, findings=[plain(line, 2000) for line in lines])


def _own_file(experiment: Experiment, own: Belongings) -> Labelled:
    if not own.local_data or own.local_data.is_dir():
        target = plain(str(experiment.table.target))
        raise InputError(
            f"In this run each client brings a table with the column {target}. Name its "
            "file with --local-data."
        )
    return sites_of(own.local_data, experiment.table).files[0]
