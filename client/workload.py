"""How a client answers a request: the same over gRPC and simulated.

    global model -> trainer -> transforms -> codec -> upload

It reads no disk and no network. The state from the client's last turn comes in with the request,
and the next state goes out with the answer. `setup.py` chooses the parts.
"""

import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from ..common import seeds
from ..common.data.shard import OnStep, Shard
from ..common.device import seeded
from ..common.errors import BudgetSpent, FedloomError, InputError, Refused
from ..common.federation import VECTOR
from ..common.messages import (
    INITIAL_PREFIX,
    CompareRequest,
    Comparison,
    EvaluateRequest,
    EvaluateResponse,
    Failure,
    GlobalModel,
    Reply,
    Request,
    StatisticRequest,
    TrainRequest,
    TrainResponse,
    VectorResponse,
)
from ..common.privacy.disclosure import Disclosure
from ..common.statistics import find_statistic
from ..common.tasks.data import ClientData
from ..common.updates.client_round import Trained, Turn
from ..common.updates.codecs.codec import Codec
from ..common.updates.transforms import Transform
from ..common.updates.weights import Weights
from .alone import compared, resampled, train_alone
from .memory import Memory
from .privacy.ledger import Ledger
from .privacy.masking import Masker
from .trainer import Trainer


@dataclass(frozen=True)
class Answer:
    reply: Reply
    upload: Weights = field(default_factory=dict)
    state: bytes = b""  # to store before the reply leaves, if the client has trained
    # If its code has raised. They might quote the data, so they are never sent.
    cause: str = ""
    traceback: str = ""
    comparison: Comparison | None = None  # for itself, whether or not the reply has it


@dataclass(frozen=True)
class Workload:
    data: ClientData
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
        return self.trainer.task.client_key(index, shard) if shard else index

    @property
    def weight(self) -> int:
        """Of its update in the mean."""
        return len(self.data.shard) if self.disclosure.size else 1

    def answer(
        self, request: Request, state: bytes | None = b"", on_step: OnStep = lambda done: None
    ) -> Answer:
        """Answer one request. An exception in training or scoring costs only this reply.

        `state` is from the client's last accepted round, and is None if it is lost.
        """
        try:
            with self.trainer.task.rng_lock():
                answer = self._work(request, state, on_step)
        except (BudgetSpent, InputError):  # No later round would go any better.
            raise
        except Refused as refusal:
            answer = Answer(Reply(Failure(str(refusal), refusal.fault)))
        except FedloomError as error:
            answer = Answer(Reply(Failure(str(error))))
        except Exception as error:
            work = "scoring" if isinstance(request.work, EvaluateRequest) else "training"
            reply = Reply(Failure(f"{work} raised {type(error).__name__}", "raised"))
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(". :")
            answer = Answer(reply, cause=cause, traceback=traceback.format_exc())
        return replace(answer, reply=replace(answer.reply, exchange=request.exchange))

    def _work(self, request: Request, state: bytes | None, on_step: OnStep) -> Answer:
        match request.work, request.model:
            case TrainRequest() as work, GlobalModel() as model:
                return self._train(request, work, model, state, on_step)
            case EvaluateRequest() as work, GlobalModel() as model:
                return Answer(Reply(self._evaluate(work, model, state, on_step)))
            case CompareRequest() as work, GlobalModel() as model:
                found = self._compare(work, model, state, on_step)
                told = found if self.disclosure.by_name else Comparison()
                return Answer(Reply(told), comparison=found)
            case StatisticRequest() as work, _:
                return self._compute_statistic(request, work)
        return Answer(Reply(self.masker.answer(request.work, self.data.index)))

    def _compute_statistic(self, request: Request, work: StatisticRequest) -> Answer:
        if not self.disclosure.in_sums:
            raise Refused("it sends no sums without noise under dp")
        values = find_statistic(work).compute(self.data.shard)
        vector = torch.cat([values, torch.tensor([1])])  # The 1 counts this client.
        if self.trainer.experiment.privacy.secure_aggregation:
            self.masker.mask(request.masking, vector, f"{work.name} {work.arguments}")
        return Answer(Reply(VectorResponse()), {VECTOR: vector})

    def _train(
        self,
        request: Request,
        work: TrainRequest,
        global_model: GlobalModel,
        state: bytes | None,
        on_step: OnStep,
    ) -> Answer:
        for transform in self.transforms:
            transform.admit(work)
        may, model, memory = self.disclosure, self.trainer.model, Memory.decode(state or b"")
        turn = Turn(
            work,
            self.key if may.seeds_from_data else self.data.index,
            self.weight,
            self.data.index,
            request.masking,
            state=None if state is None else memory.strategy,
            state_round=request.last_counted_round or None,
            kept=memory.codec,
            store=memory.store,
            personal=memory.personal,
        )
        model.attributes.restore(memory.attributes)

        report = on_step if may.size else lambda done: on_step(0)
        trained = self.trainer.train(turn, global_model, self.data.shard, report)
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
        response = TrainResponse(
            samples=self.weight,
            loss=told.pop("loss", None),
            metrics=told,
            is_stateless=not following,
            lost_state=state is None,
        )
        return Answer(Reply(response), upload, following)

    def _transformed(self, trained: Trained, turn: Turn) -> Trained:
        if not self.transforms:  # old + (new - old) may differ in the last bit.
            return trained
        layout = self.trainer.model.layout
        delta = layout.delta(trained.new, trained.old)
        for transform in self.transforms:
            delta = transform.apply(delta, turn)
        return replace(trained, new=layout.add(trained.old, delta))

    def _evaluate(
        self, request: EvaluateRequest, model: GlobalModel, state: bytes | None, on_step: OnStep
    ) -> EvaluateResponse:
        holdout = self.data.holdout
        if not self.disclosure.by_name:
            raise Refused("it tells no scores under dp or secure aggregation")
        self.take_on(model, state)
        if not holdout:
            return EvaluateResponse()
        tally: list[float] = []
        scores = self.score(holdout, request.round, on_step, tally)
        return EvaluateResponse(
            samples=len(holdout),
            tally=tally,
            scores={name: score for name, score in sorted(scores.items()) if math.isfinite(score)},
            undefined=[name for name, score in scores.items() if not math.isfinite(score)],
        )

    def _compare(
        self, request: CompareRequest, model: GlobalModel, state: bytes | None, on_step: OnStep
    ) -> Comparison:
        data = self.data
        final = {n: t for n, t in model.tensors.items() if not n.startswith(INITIAL_PREFIX)}
        initial = {
            n.removeprefix(INITIAL_PREFIX): t for n, t in model.tensors.items() if n not in final
        }
        self.take_on(GlobalModel(final, model.sha256), state)
        if not data.holdout:
            return Comparison(samples=len(data.shard))
        report = on_step if self.disclosure.size else lambda done: on_step(0)
        score = partial(self.score, number=request.round, on_step=lambda done: on_step(0))
        together = resampled(score, data.holdout)
        data.shard.prepare(report)
        train_alone(self.trainer, initial, request, data.shard, self.key, report)
        return compared(
            together, resampled(score, data.holdout), len(data.shard), len(data.holdout)
        )

    def take_on(self, model: GlobalModel, state: bytes | None) -> None:
        """Load the global model, to score it, with this client's own tensors from `state`."""
        self.trainer.model.attributes.restore(b"")
        self.trainer.model.load(model)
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
