"""What a client works with, and how it answers a request: the same over gRPC and simulated."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..common.errors import Refused
from ..common.settings import PRIVATE
from ..common.strategies.fedavg import Vectors
from ..common.tasks.task import Shard
from ..common.updates.layout import attach_extras
from ..common.updates.weights import decode, encode, weights_of
from ..proto import federation_pb2 as pb
from . import upload
from .privacy.ledger import Ledger
from .privacy.masking import Masker
from .trainer import Trainer

OnStep = Callable[[float], None]


class Memory:
    """What a client keeps between requests. Work that the server did not count is rolled back.

    It holds bytes and not tensors, so that a simulation can pass it between processes.
    """

    def __init__(self) -> None:
        self._states = {"": encode({})}  # by the exchange that made each
        self.masker = Masker()

    def recall(self, last_counted: str) -> Vectors | None:
        """None if it was another process that last trained this shard."""
        self._states = {name: kept for name, kept in self._states.items() if name == last_counted}
        return decode(self._states[last_counted]) if self._states else None

    def keep(self, exchange: str, state: Vectors) -> None:
        self._states[exchange] = encode({name: t.contiguous() for name, t in state.items()})


@dataclass(frozen=True)
class Workload:
    trainer: Trainer
    index: int
    shard: Shard
    partition_hash: str = ""
    holdout: Shard | None = None
    class_counts: Sequence[int] = ()  # only of private data, which the server cannot count
    memory: Memory = field(default_factory=Memory)
    ledger: Ledger | None = None

    def ready(self) -> pb.Ready:
        experiment = self.trainer.experiment
        discreet = experiment.privacy.dp != "none" or experiment.privacy.secure_aggregation
        return pb.Ready(
            # The server knows the size of a shard that it has dealt.
            samples=self._weight if experiment.data.dataset == PRIVATE else len(self.shard),
            partition_hash=self.partition_hash,
            tensors=self.trainer.layout.signature(weights_of(self.trainer.model)),
            class_counts=() if discreet else self.class_counts,
        )

    def answer(
        self, request: pb.Request, payload: bytes, on_step: OnStep = lambda done: None
    ) -> tuple[pb.Reply, bytes]:
        reply, sent, masker = pb.Reply(exchange=request.exchange), b"", self.memory.masker
        try:
            match request.WhichOneof("work"):
                case "train":
                    response, sent = self._train(request, payload, on_step)
                    reply.train.CopyFrom(response)
                case "evaluate":
                    reply.evaluate.CopyFrom(self._evaluate(request.evaluate, payload, on_step))
                case "keys":
                    reply.keys.CopyFrom(masker.advertise(request.keys, self.index))
                case "shares":
                    reply.shares.CopyFrom(masker.share(request.shares))
                case "unmask":
                    reply.revealed.CopyFrom(masker.reveal(request.unmask))
                case _:
                    raise Refused("it does not know this kind of request, and needs an upgrade")
        except Refused as refusal:
            reply.failure = str(refusal)
        reply.size = len(sent)
        return reply, sent

    def _train(
        self, request: pb.Request, payload: bytes, on_step: OnStep
    ) -> tuple[pb.TrainResponse, bytes]:
        experiment, layout, train = self.trainer.experiment, self.trainer.layout, request.train
        privacy, response = experiment.privacy, pb.TrainResponse(samples=self._weight)
        if self.ledger:
            self.ledger.afford(upload.noise_multiplier(train, self.ledger))
        state = self.memory.recall(request.last_counted)
        residual = state.pop(upload.RESIDUAL, None) if state else None
        # The share that is done would give away the number of batches.
        report = on_step if privacy.dp == "none" else lambda done: on_step(0)
        update = self.trainer.train(train, payload, self.shard, self._key, state, report)

        if privacy.dp == "local":
            update = upload.privatised(update, layout, experiment, train, self._key, self.ledger)
        tensors, kept = attach_extras(update.new, update.extras), update.state
        if privacy.secure_aggregation:
            tensors = upload.masked(update, layout, self._weight, train, self.memory.masker)
        elif experiment.compression.compress != "none":
            tensors, lost = upload.compressed(update, layout, experiment.compression, residual)
            kept = kept | lost
        self.memory.keep(request.exchange, kept)
        if privacy.dp == "none" and not privacy.secure_aggregation:
            response.loss = update.loss
        return response, encode(tensors)

    def _evaluate(
        self, request: pb.EvaluateRequest, payload: bytes, on_step: OnStep
    ) -> pb.EvaluateResponse:
        trainer, privacy = self.trainer, self.trainer.experiment.privacy
        if privacy.dp != "none" or privacy.secure_aggregation:
            raise Refused("it tells no scores under dp or secure aggregation")
        trainer.load(payload, request.model_sha256)
        if not self.holdout:
            return pb.EvaluateResponse()
        scores = trainer.task.score(trainer.model, self.holdout, trainer.device, on_step)
        return pb.EvaluateResponse(samples=len(self.holdout), scores=scores)

    @property
    def _weight(self) -> int:
        return len(self.shard) if self.trainer.experiment.privacy.dp == "none" else 1

    @cached_property
    def _key(self) -> int:
        """What this client's randomness derives from. With private data, the shard's number
        depends on who joined first, so the data's own first batch stands in for it."""
        if self.trainer.experiment.data.dataset != PRIVATE:
            return self.index
        torch.manual_seed(0)  # for a data set that transforms at random
        batch = next(self.shard.batches(8, torch.device("cpu")))
        tensors = (part.reshape(-1) for part in batch if isinstance(part, torch.Tensor))
        content = b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors)
        return int.from_bytes(hashlib.sha256(content).digest()[:8]) + len(self.shard)
