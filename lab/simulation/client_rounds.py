"""A piece of simulation work, in which one worker answers for several virtual clients in turn.

The model goes to the worker once for all of them, as tensors. For a sum, the worker checks and adds
their uploads with the server's own code, and returns a verdict for each and one partial sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...client.handler import HandlerOutput
from ...client.privacy.secure_aggregation import SecureAggregationClient
from ...client.setup import build_request_handler
from ...common import wire
from ...common.data.catalog import Labels
from ...common.data.source import make_client_shards
from ...common.errors import BadReplyError
from ...common.federation import PartialSum, UploadAccumulator, VectorSum
from ...common.messages import GlobalModel, Request, TrainResponse, VectorResponse
from ...common.tasks.data import ClientData
from ...common.updates.checks import UpdateBounds
from ...common.updates.codecs.codec import Codec
from ...common.updates.weights import Weights
from ...server.aggregation.aggregator import Aggregator, RoundInfo
from ...server.jobs.round import UpdateAccumulator
from .work_items import WorkerData, WorkerSetup, kept_client_data, trainer_for

# A work item ends early once it carries this many bytes of client state in either direction.
MAX_STATE_BYTES = 64 << 20


@dataclass(frozen=True)
class ClientInput:
    """What a worker needs in order to answer one request as a virtual client."""

    shard: int
    rows: Labels  # The client's rows of the training data.
    request: Request
    state: bytes | None  # From its last accepted round, or None if that is lost.
    masker: SecureAggregationClient


@dataclass(frozen=True)
class ClientOutput:
    """One virtual client's answer, and the reason to refuse it if the worker's checks found one."""

    answer: HandlerOutput  # Without its upload, if the worker has checked that.
    masker: SecureAggregationClient
    refusal: BadReplyError | None = None


@dataclass(frozen=True)
class GroupOutput:
    """The answers of a group of virtual clients, or of the first few if the worker stops early."""

    outputs: list[ClientOutput] = field(default_factory=list)
    partial_sum: PartialSum | None = None


@dataclass(frozen=True)
class SumSettings:
    """What a worker needs in order to check and add updates as the server would."""

    aggregator: Callable[[RoundInfo], Aggregator]
    bounds: UpdateBounds


@dataclass(frozen=True)
class ClientGroup:
    """A task for one simulation worker: answer the same query as each of some virtual clients."""

    setup: WorkerSetup
    clients: Sequence[ClientInput]
    model: GlobalModel | None  # The one in each client's request.
    frozen_sha256: str  # The checksum of the frozen tensors that the model leaves out, if any.
    frozen: Weights | None = None  # Those tensors, for a worker that has others.
    scratch: Path | None = None  # A folder that the workers of this machine share.
    sum_settings: SumSettings | None = None
    vector_length: int = 0  # If the worker is to add the clients' vectors of a statistic.
    are_sites: bool = False  # Whether the clients withhold what real sites would.

    def __call__(self, worker_data: WorkerData) -> GroupOutput | None:
        """Answer each virtual client's request on this worker.

        Returns None if the worker lacks the model's frozen tensors, which must then be sent to it
        in the field `frozen`.
        """
        trainer = trainer_for(self.setup, worker_data)
        outputs: list[ClientOutput] = []
        accumulator: UploadAccumulator | None = None
        state_bytes = 0
        with trainer.model.verifying_once(self.model):
            for client in self.clients:
                # Check before each client, since the user's code may have changed the tensors.
                if self.frozen_sha256 and self.frozen_sha256 != trainer.model.frozen.sha256:
                    if not self.frozen:
                        break
                    trainer.model.load_tensors(self.frozen)
                data = self._client_data(worker_data, client)
                handler = build_request_handler(trainer, data, client.masker, scratch=self.scratch)
                answer = handler.answer(client.request, client.state, worker_data.on_step)
                # Nothing is encoded. The size is what a real client's upload would have.
                size = len(wire.encode_tensors(answer.upload))
                answer = replace(answer, reply=replace(answer.reply, size=size))

                refusal = None
                if self.sum_settings and isinstance(answer.reply.result, TrainResponse):
                    accumulator = accumulator or self._accumulator(handler.codec)
                elif self.vector_length:
                    accumulator = accumulator or VectorSum(self.vector_length)
                if accumulator and isinstance(answer.reply.result, TrainResponse | VectorResponse):
                    refusal = _add_upload(accumulator, client.shard, answer)
                    answer = replace(answer, upload={})
                outputs.append(ClientOutput(answer, client.masker, refusal))
                state_bytes += len(answer.state)
                if state_bytes >= MAX_STATE_BYTES:
                    break
        if not outputs:
            return None
        return GroupOutput(outputs, accumulator.total if accumulator else None)

    def _client_data(self, worker_data: WorkerData, client: ClientInput) -> ClientData:
        """Split a virtual client's rows. An exact fit asks so often that the result is kept."""
        experiment = self.setup.experiment
        kept = kept_client_data(self.setup) if experiment.fit.is_exact else {}
        data = kept.get(client.shard)
        if not (data and data.shard.source is worker_data.source):
            parts = make_client_shards(worker_data.source, client.rows, experiment)
            data = kept[client.shard] = ClientData(client.shard, *parts, is_site=self.are_sites)
        return data

    def _accumulator(self, codec: Codec) -> UpdateAccumulator:
        assert self.sum_settings and self.model
        plan = RoundInfo(self.setup.experiment, codec.layout, self.clients[0].request.round)
        old = codec.layout.with_aliases(self.model.tensors)
        aggregator = self.sum_settings.aggregator(plan)
        return UpdateAccumulator(codec, old, self.sum_settings.bounds, aggregator)


def _add_upload(
    accumulator: UploadAccumulator, shard: int, answer: HandlerOutput
) -> BadReplyError | None:
    if answer.reply.size > accumulator.max_upload_bytes:
        return BadReplyError("it is too large")  # The server refuses the reply for this too.
    try:
        accumulator.add(shard, answer.reply, answer.upload)
    except BadReplyError as refusal:
        return refusal.with_traceback(None)
    return None
