"""How a client answers a request: the same over gRPC and simulated.

    global model -> trainer -> transforms -> codec -> upload

It reads no disk and no network. The state from the client's last turn comes in with the request,
and the next state goes out with the answer. `setup.py` chooses the parts.
"""

import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from ..common import seeds
from ..common.data.shard import Shard
from ..common.device import seeded
from ..common.errors import BudgetSpent, FedloomError, InputError, Refused
from ..common.privacy.disclosure import Disclosure
from ..common.tables.schema import Schema
from ..common.tasks.origin import origin_of
from ..common.updates.codecs.codec import Codec
from ..common.updates.transforms import Transform
from ..common.updates.turn import Trained, Turn
from ..common.updates.weights import decode
from ..proto import federation_pb2 as pb
from .alone import compared, resampled, train_alone
from .memory import Memory
from .privacy.ledger import Ledger
from .privacy.masking import Masker
from .trainer import OnStep, Trainer


@dataclass(frozen=True)
class Holding:
    """The data that a client has."""

    index: int  # its shard's number
    shard: Shard
    holdout: Shard | None = None
    partition_hash: str = ""
    class_counts: Sequence[int] = ()  # only of private data, which the server cannot count
    test: Shard | None = None  # its own, whose scores it never sends
    numbering: Mapping[str, int] = field(default_factory=dict)  # each class's label, if known
    schema: Schema | None = None  # of a table
    findings: Sequence[str] = ()  # lines on what it holds, for this client's terminal only
    digest: str = ""  # of private data, to tell it from other data


@dataclass(frozen=True)
class Ask:
    """A request, and what comes with it."""

    request: pb.Request
    payload: bytes = b""  # the global model
    state: bytes | None = b""  # from the client's last turn that counted; None if that is lost
    features: frozenset[str] = frozenset()  # that both it and the server have
    on_step: OnStep = lambda done: None


@dataclass(frozen=True)
class Answer:
    reply: pb.Reply
    upload: bytes = b""
    state: bytes = b""  # to store before the reply leaves, if the client has trained
    # If its code has raised. They might quote the data, so they are never sent.
    cause: str = ""
    traceback: str = ""
    comparison: pb.Comparison | None = None  # for itself, whether or not the reply has it


@dataclass(frozen=True)
class Workload:
    data: Holding
    trainer: Trainer
    transforms: Sequence[Transform]
    codec: Codec
    disclosure: Disclosure
    masker: Masker
    ledger: Ledger | None = None

    @cached_property
    def key(self) -> int:
        """What its randomness derives from, with the seed and the round."""
        index, shard = self.data.index, self.data.shard
        return origin_of(self.trainer.experiment).key(index, shard) if shard else index

    @property
    def weight(self) -> int:
        """Of its update in the mean."""
        return len(self.data.shard) if self.disclosure.size else 1

    def answer(self, ask: Ask) -> Answer:
        """An exception in training or scoring costs this one reply, and no more."""
        try:
            with self.trainer.task.alone():
                answer = self._work(ask)
        except (BudgetSpent, InputError):  # No later round would go any better.
            raise
        except Refused as refusal:
            answer = Answer(pb.Reply(failure=str(refusal), fault=refusal.fault))
        except FedloomError as error:
            answer = Answer(pb.Reply(failure=str(error)))
        except Exception as error:
            work = "scoring" if ask.request.HasField("evaluate") else "training"
            reply = pb.Reply(failure=f"{work} raised {type(error).__name__}", fault="raised")
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(". :")
            answer = Answer(reply, cause=cause, traceback=traceback.format_exc())
        answer.reply.exchange, answer.reply.size = ask.request.exchange, len(answer.upload)
        return answer

    def _work(self, ask: Ask) -> Answer:
        request = ask.request
        match request.WhichOneof("work"):
            case "train":
                return self._train(ask)
            case "evaluate":
                return Answer(pb.Reply(evaluate=self._evaluate(ask)))
            case "compare":
                found = self._compare(ask)
                told = found if self.disclosure.by_name else pb.Comparison()
                return Answer(pb.Reply(comparison=told), comparison=found)
        return Answer(self.masker.answer(request, self.data.index))

    def _train(self, ask: Ask) -> Answer:
        request, state = ask.request, ask.state
        for transform in self.transforms:
            transform.admit(request.train)
        may, model, memory = self.disclosure, self.trainer.model, Memory.decode(state or b"")
        turn = Turn(
            request.train,
            self.key if may.seeds_from_data else self.data.index,
            self.weight,
            ask.features,
            self.data.index,
            state=None if state is None else memory.strategy,
            state_round=request.last_counted_round or None,
            kept=memory.codec,
            store=memory.store,
            personal=memory.personal,
        )
        model.attributes.restore(memory.attributes)

        report = ask.on_step if may.size else lambda done: ask.on_step(0)
        trained = self.trainer.train(turn, ask.payload, self.data.shard, report)
        trained = self._transformed(trained if may.in_sums else replace(trained, figures={}), turn)
        upload, kept = self.codec.encode(trained, turn)

        memory = Memory(
            trained.state, kept, model.attributes.changes(), turn.store, trained.personal
        )
        if turn.store and not may.remembers:
            raise InputError(
                "local.store would record who took part, and central dp must not. Use --dp local, "
                "or store nothing."
            )
        following = memory.encode() if may.remembers else b""
        told = dict(trained.figures) if may.by_name else {}
        response = pb.TrainResponse(
            samples=self.weight,
            loss=told.pop("loss", None),
            figures=told,
            keeps_nothing=not following,
            lost_state=state is None,
        )
        return Answer(pb.Reply(train=response), upload, following)

    def _transformed(self, trained: Trained, turn: Turn) -> Trained:
        if not self.transforms:  # old + (new - old) may differ in the last bit.
            return trained
        layout = self.trainer.model.layout
        delta = layout.delta(trained.new, trained.old)
        for transform in self.transforms:
            delta = transform.apply(delta, turn)
        return replace(trained, new=layout.add(trained.old, delta))

    def _evaluate(self, ask: Ask) -> pb.EvaluateResponse:
        request, holdout = ask.request.evaluate, self.data.holdout
        if not self.disclosure.by_name:
            raise Refused("it tells no scores under dp or secure aggregation")
        self.take_on(ask.payload, request.model_sha256, ask.state)
        if not holdout:
            return pb.EvaluateResponse()
        tally: list[float] = []
        scores = self.score(holdout, request.round, ask.on_step, tally)
        return pb.EvaluateResponse(
            samples=len(holdout),
            tally=tally,
            scores={name: score for name, score in scores.items() if math.isfinite(score)},
            undefined=[name for name, score in scores.items() if not math.isfinite(score)],
        )

    def _compare(self, ask: Ask) -> pb.Comparison:
        request, data = ask.request.compare, self.data
        cut = len(ask.payload) - request.start_size
        self.take_on(ask.payload[:cut], request.model_sha256, ask.state)
        if not data.holdout:
            return pb.Comparison(samples=len(data.shard))
        report = ask.on_step if self.disclosure.size else lambda done: ask.on_step(0)
        score = partial(self.score, number=request.round, on_step=lambda done: ask.on_step(0))
        together = resampled(score, data.holdout)
        data.shard.prepare(report)
        train_alone(self.trainer, decode(ask.payload[cut:]), request, data.shard, self.key, report)
        return compared(
            together, resampled(score, data.holdout), len(data.shard), len(data.holdout)
        )

    def take_on(self, payload: bytes, sha256: str, state: bytes | None) -> None:
        """Load the global model, to score it, with this client's own tensors from `state`."""
        self.trainer.model.attributes.restore(b"")
        self.trainer.model.load(payload, sha256)
        self.trainer.model.wear(Memory.decode(state or b"").personal)

    def score(
        self, data: Shard, number: int, on_step: OnStep, tally: list[float] | None = None
    ) -> dict[str, float]:
        trainer = self.trainer
        seed = seeds.derive(trainer.experiment.schedule.seed, "scoring", number, self.key)
        with seeded(seed, trainer.device):
            return trainer.task.score(
                trainer.model.module, data, trainer.device, on_step, tally=tally
            )
