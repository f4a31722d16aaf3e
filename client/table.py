"""A real client's table: what it tells of it before there is a schema, and its rows afterwards."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from ..common.data.partition import split_holdout
from ..common.data.shard import OnStep
from ..common.errors import InputError, Refused
from ..common.federation import VECTOR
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
from ..common.settings import PRIVATE, ClientFiles, Experiment
from ..common.tables.profile import Profile
from ..common.tasks.table import read_private_table
from ..common.text import format_list, pluralize, sanitize
from .privacy.masking import Masker
from .workload import Answer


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


def informant(welcome: Welcome, experiment: Experiment, files: ClientFiles) -> Informant:
    """Read a client's private table, and return the object that answers the schema requests."""
    if experiment.privacy.dp != "none" or experiment.data.dataset != PRIVATE:
        raise InputError("The server asks about this client's columns, where it should not.")
    table = read_private_table(experiment, files)
    train_rows, _ = split_holdout(table.rows, experiment.data.holdout, experiment.schedule.seed)
    return Informant(
        profile=table.profile(experiment),
        shard=welcome.shard,
        samples=len(train_rows),
        is_masked=experiment.privacy.secure_aggregation,
        finding=table.describe(),
    )
