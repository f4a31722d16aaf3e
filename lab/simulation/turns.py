"""The job in which virtual clients answer a request, one after another, on one worker.

The model goes to the worker once for all of them. If the aggregator can merge, their updates pass
the server's own `Intake` there, and only a verdict for each and one partial sum come back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from ...client.privacy.masking import Masker
from ...client.setup import make_workload
from ...client.workload import Answer, Ask, Holding, Workload
from ...common import features
from ...common.data.catalog import Labels
from ...common.data.source import cut
from ...common.errors import Refused
from ...common.updates.checks import Bounds
from ...common.updates.in_place import views_of
from ...common.updates.weights import decode
from ...proto import federation_pb2 as pb
from ...server.aggregation.aggregator import Aggregator, Plan
from ...server.intake import Intake
from .jobs import Material, Setup, trainer_for

FEATURES = frozenset(features.OURS)
MOST_STATE = 64 << 20  # bytes of clients' state that a job carries each way, and one state more


@dataclass(frozen=True)
class ClientTurn:
    shard: int
    rows: Labels
    weight: int  # in the mean, as the server has it
    request: pb.Request
    state: bytes | None
    masker: Masker


@dataclass(frozen=True)
class Taken:
    """What came of one turn."""

    answer: Answer  # without its upload, if that went into a partial sum
    masker: Masker
    refusal: Refused | None = None  # why it did not


@dataclass(frozen=True)
class Result:
    taken: list[Taken] = field(default_factory=list)  # of the first turns, or as a rule of all
    partial_sum: Aggregator | None = None
    accepted: dict[int, pb.Reply] = field(default_factory=dict)  # what that is made of


@dataclass(frozen=True)
class Turns:
    setup: Setup
    turns: Sequence[ClientTurn]
    payload: bytes
    frozen_sha256: str  # of the frozen parameters that the requests take it to hold, if any
    frozen: bytes = b""  # those themselves, for a worker that has others
    scratch: Path | None = None  # a folder that the workers of this machine share
    summing: tuple[Callable[[Plan], Aggregator], Bounds] | None = None

    def __call__(self, material: Material) -> Result | None:
        """None if this worker needs `frozen`."""
        trainer, intake, taken = trainer_for(self.setup, material.code), None, list[Taken]()
        payload, room = cast(bytes, bytearray(self.payload)), MOST_STATE  # for `views_of`
        with trainer.model.verifying_once(payload):
            for turn in self.turns:
                # Before each turn, as the user's code may have written to them in the last.
                if self.frozen_sha256 and self.frozen_sha256 != trainer.model.frozen.sha256:
                    if not self.frozen:
                        break
                    trainer.model.put(decode(self.frozen))
                data = Holding(turn.shard, *cut(material.source, turn.rows, self.setup.experiment))
                workload = make_workload(trainer, data, turn.masker, scratch=self.scratch)
                answer = workload.answer(
                    Ask(turn.request, payload, turn.state, FEATURES, material.on_step)
                )
                refusal = None
                if self.summing and answer.reply.HasField("train"):
                    intake = intake or self._intake(workload, payload, *self.summing)
                    refusal, answer = _verdict(intake, turn, answer), replace(answer, upload=b"")
                taken.append(Taken(answer, turn.masker, refusal))
                if (room := room - len(answer.state)) <= 0:
                    break
        if intake:
            return Result(taken, intake.aggregator, intake.accepted)
        return Result(taken) if taken else None

    def _intake(
        self, workload: Workload, payload: bytes, kind: Callable[[Plan], Aggregator], bounds: Bounds
    ) -> Intake:
        codec, weights = workload.codec, {turn.shard: turn.weight for turn in self.turns}
        plan = Plan(self.setup.experiment, codec.layout, self.turns[0].request.train.round)
        old = codec.layout.in_full(views_of(payload))
        return Intake(codec, old, weights.__getitem__, bounds, kind(plan))


def _verdict(intake: Intake, turn: ClientTurn, answer: Answer) -> Refused | None:
    try:
        if objection := intake.objection(turn.shard, answer.reply):
            raise Refused(objection)
        intake.accept(turn.shard, answer.reply, answer.upload)
    except Refused as refusal:
        return refusal
    return None
