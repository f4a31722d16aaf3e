"""Answering a server's request for many simulated clients on one worker.

The model goes to the worker once for all of them, as tensors. If the server needs only the sum of
their uploads, the worker checks and adds them with the server's own code. It returns whether each
was accepted, and one partial sum.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from ...client.handler import HandlerOutput, RequestHandler
from ...client.privacy.secure_aggregation import SecureAggregationClient
from ...client.setup import build_request_handler
from ...client.trainer import Trainer
from ...common import wire
from ...common.data.source import make_client_shards
from ...common.data.user_data import UserDataSource
from ...common.errors import BadReplyError, FedloomError, WorkCancelled
from ...common.federation import PartialSum, UploadAccumulator, VectorSum
from ...common.messages import (
    EvaluateRequest,
    GlobalModel,
    StatisticRequest,
    TrainRequest,
    TrainResponse,
)
from ...common.privacy.mechanisms import privacy_of
from ...common.tasks.data import ClientData
from ...common.updates.checks import UpdateBounds
from ...common.updates.codecs.uncompressed import Uncompressed
from ...common.updates.layout import detach_extras
from ...common.updates.weights import Weights
from ...server.aggregation.aggregator import Aggregator, RoundInfo
from ...server.aggregation.mean import ExactMean
from ...server.aggregation.update_metrics import MetricsRecordingAggregator
from ...server.jobs.round import UpdateAccumulator
from .cohort_scoring import CohortScorer, scores_by_cross_entropy
from .cohort_training import CohortTrainer, why_not_a_vector
from .engines import MAX_STACK, stack_size
from .stacked_sum import StackedSum
from .work_items import (
    ClientInput,
    WorkerData,
    WorkerSetup,
    holdout_cache,
    kept_client_data,
    trainer_for,
)

# A work item ends early once it carries this many bytes of client state in either direction.
MAX_STATE_BYTES = 64 << 20
MAX_KEPT_CLIENTS = 10_000


@dataclass(frozen=True)
class ClientOutput:
    """One virtual client's answer, and the reason to refuse it if the worker's checks found one."""

    answer: HandlerOutput  # Without its upload, if the worker has checked that.
    masker: SecureAggregationClient
    refusal: BadReplyError | None = None


@dataclass(frozen=True)
class GroupOutput:
    """The replies of the simulated clients that one worker was given, or of the first few.

    A worker may return early, to limit how much client state it holds in memory.
    """

    outputs: list[ClientOutput] = field(default_factory=list)
    partial_sum: PartialSum | None = None
    batching_error: str = ""  # Why some of them were trained one after another instead, if so.


@dataclass(frozen=True)
class SumSettings:
    """What a worker needs in order to check and add updates as the server would."""

    aggregator: Callable[[RoundInfo], Aggregator]
    bounds: UpdateBounds


@dataclass(frozen=True)
class ClientGroup:
    """Work for one simulation worker: answer a request, such as to train, for several clients."""

    setup: WorkerSetup
    clients: Sequence[ClientInput]
    model: GlobalModel | None  # The one in each client's request.
    frozen_sha256: str  # The checksum of the frozen tensors that the model leaves out, if any.
    frozen: Weights | None = None  # Those tensors, for a worker that has others.
    scratch: Path | None = None  # A folder that the workers of this machine share.
    sum_settings: SumSettings | None = None
    vector_length: int = 0  # If the worker is to add the clients' vectors of a statistic.
    are_sites: bool = False  # Whether the clients withhold what real sites would.
    is_batched: bool = False  # Whether the run has the batched engine.

    def __call__(self, worker_data: WorkerData) -> GroupOutput | None:
        """Answer each virtual client's request on this worker.

        Returns None if the worker lacks the model's frozen tensors, which must then be sent to it
        in the field `frozen`.
        """
        trainer = trainer_for(self.setup, worker_data)
        work = _GroupWork(self, trainer, worker_data)
        outputs: list[ClientOutput] = []
        state_bytes = 0
        with trainer.model.verifying_once(self.model, is_read_only=work.is_read_only):
            for stack in work.stacks():
                # Check each time, since the user's code may have changed the tensors.
                if self.frozen_sha256 and self.frozen_sha256 != trainer.model.frozen.sha256:
                    if not self.frozen:
                        break
                    trainer.model.load_tensors(self.frozen)
                answered = work.answer(stack)
                outputs += answered
                state_bytes += sum(len(output.answer.state) for output in answered)
                if state_bytes >= MAX_STATE_BYTES:
                    break
        return GroupOutput(outputs, work.total(), work.batching_error) if outputs else None


class _GroupWork:
    """Computes the replies of the simulated clients on one worker, and sums their uploads."""

    def __init__(self, group: ClientGroup, trainer: Trainer, data: WorkerData) -> None:
        self._group = group
        self._trainer = trainer
        self._data = data
        self.batching_error = ""
        self._first_handler: RequestHandler | None = None
        work = group.clients[0].request.work
        has_one_model = not (
            trainer.model.layout.personal or trainer.strategy.overrides("personal")
        )
        is_built_in = not trainer.task.runs_foreign_code
        self.is_read_only = (
            isinstance(work, EvaluateRequest | StatisticRequest) and has_one_model and is_built_in
        )
        self._trains_cohort = isinstance(work, TrainRequest) and (
            group.is_batched or (stack_size(trainer) > 0 and not why_not_a_vector(trainer))
        )
        self._scores_cohort = (
            isinstance(work, EvaluateRequest)
            and (self.is_read_only or group.is_batched)
            and scores_by_cross_entropy(trainer)
        )

    def stacks(self) -> Iterator[Sequence[ClientInput]]:
        """Split this worker's simulated clients into batches that are trained or scored at once."""
        clients = self._group.clients
        if self._group.is_batched and (self._trains_cohort or self._scores_cohort):
            return ([*stack] for _, stack in groupby(clients, lambda client: client.stack))
        size = 1
        if self._scores_cohort:
            size = MAX_STACK
        elif self._trains_cohort and self._adds_stacks:
            size = stack_size(self._trainer)
        return (clients[start : start + size] for start in range(0, len(clients), size))

    def answer(self, clients: Sequence[ClientInput]) -> list[ClientOutput]:
        """Compute some simulated clients' replies, such as their updates after training.

        If the server needs only the sum of the uploads, they are added to this worker's sum.
        """
        if self._trains_cohort:
            return self._train(clients)
        answers = self._score(clients) if self._scores_cohort else [None] * len(clients)
        return [
            self._output(client, answer or self._answer_alone(client))
            for client, answer in zip(clients, answers, strict=True)
        ]

    def total(self) -> PartialSum | None:
        """Return the sum of this worker's client uploads, if the server needs only their sum."""
        if not self._accumulator:
            return None
        if self._trains_cohort and self._adds_stacks:
            self._stacked_sum.move_into(self._accumulator.total)
        return self._accumulator.total

    # One client at a time

    def _answer_alone(self, client: ClientInput) -> HandlerOutput:
        return self._handler(client).answer(client.request, client.state, self._data.on_step)

    def _handler(self, client: ClientInput) -> RequestHandler:
        """Return the `RequestHandler` that trains and scores the model for one simulated client.

        Most clients' handlers differ only in their data, so an earlier handler is copied where
        possible, with this client's data put in.
        """
        data = self._client_data(client)
        experiment = self._trainer.experiment
        differs = experiment.attack.attack != "none" or self._trainer.task.tuning
        if self._first_handler and not (differs or self._first_handler.privacy.masks_uploads):
            return replace(self._first_handler, data=data, masker=client.masker)
        scratch = self._group.scratch
        handler = build_request_handler(self._trainer, data, client.masker, scratch=scratch)
        self._first_handler = handler
        return handler

    def _client_data(self, client: ClientInput) -> ClientData:
        """Split a simulated client's rows into training and held-out data.

        For tabular data the result is small, and is cached.
        """
        setup = self._group.setup
        source = self._data.source
        kept = kept_client_data(setup) if setup.experiment.is_table else {}
        data = kept.get(client.shard)
        if not (data and data.shard.table is source):
            parts = make_client_shards(source, client.rows, setup.experiment)
            data = ClientData(client.shard, *parts, is_site=self._group.are_sites)
            if len(kept) < MAX_KEPT_CLIENTS:
                kept[client.shard] = data
        return data

    def _output(self, client: ClientInput, answer: HandlerOutput) -> ClientOutput:
        """Package a simulated client's reply, after adding its upload to this worker's sum.

        The upload is added only if the server has asked for a sum.
        """
        if not answer.upload:
            return ClientOutput(answer, client.masker)
        answer = _with_size(answer, len(wire.encode_tensors(answer.upload)))
        if not self._accumulator:
            return ClientOutput(answer, client.masker)
        refusal = _add_upload(self._accumulator, client.shard, answer)
        return ClientOutput(replace(answer, upload={}), client.masker, refusal)

    @cached_property
    def _accumulator(self) -> UploadAccumulator | None:
        group = self._group
        if not group.sum_settings:
            return VectorSum(group.vector_length) if group.vector_length else None
        assert group.model
        first = group.clients[0]
        codec = (self._first_handler or self._handler(first)).codec
        plan = RoundInfo(group.setup.experiment, codec.layout, first.request.round)
        old = codec.layout.with_aliases(group.model.tensors)
        aggregator = group.sum_settings.aggregator(plan)
        return UpdateAccumulator(codec, old, group.sum_settings.bounds, aggregator)

    # Many clients at a time

    def _train(self, clients: Sequence[ClientInput]) -> list[ClientOutput]:
        members = [(client, self._handler(client)) for client in clients]
        trained = None
        if self._group.is_batched:
            with self._or_one_by_one():
                trained = self._cohort.train_together(members)
        answers, parameters = trained or self._cohort.train_in_turn(members)
        if self._adds_stacks and self._add_stack(answers, parameters):
            size = self._upload_size
            return [
                ClientOutput(_with_size(answer, size), client.masker)
                for client, answer in zip(clients, answers, strict=True)
            ]
        outputs = []
        for client, answer, row in zip(clients, answers, parameters, strict=True):
            if self._adds_stacks and isinstance(answer.reply.result, TrainResponse):
                answer = replace(answer, upload=self._trainer.model.layout.unflatten(row))
            outputs.append(self._output(client, answer))
        return outputs

    def _score(self, clients: Sequence[ClientInput]) -> Sequence[HandlerOutput | None]:
        with self._or_one_by_one():
            self._data.on_step(0)
            return self._scorer.score(clients)
        return [None] * len(clients)

    @contextmanager
    def _or_one_by_one(self) -> Iterator[None]:
        """Suppress an error in a `with` block that processes several simulated clients at once.

        The caller then repeats the work client by client, so that only the client that has caused
        the error fails. Running out of memory ends the run instead.
        """
        try:
            with self._trainer.task.rng_lock():
                yield
        except (MemoryError, torch.OutOfMemoryError) as error:  # A rerun may not run out.
            raise FedloomError(
                "A worker has run out of memory. Free some memory, or use fewer --workers if "
                "there are several. Then run the same command."
            ) from error
        except Exception as error:
            if self._trains_cohort and not isinstance(error, WorkCancelled):
                self.batching_error = type(error).__name__

    def _add_stack(self, answers: Sequence[HandlerOutput], parameters: Tensor) -> bool:
        """Add several clients' updates to this worker's sum in one matrix operation.

        Returns False if any update is unusual. The server's code must then check them one by one.
        """
        results = [answer.reply.result for answer in answers]
        usable = [r for r in results if isinstance(r, TrainResponse) and abs(r.loss or 0) < 1e100]
        samples = [response.samples for response in usable]
        if len(usable) < len(answers) or not self._stacked_sum.add(parameters, samples):
            return False
        assert isinstance(self._accumulator, UpdateAccumulator)
        aggregator = self._accumulator.aggregator
        assert isinstance(aggregator, MetricsRecordingAggregator)
        for response in usable:
            aggregator.add_metrics(response.samples, response.loss, response.metrics)
        return True

    @cached_property
    def _adds_stacks(self) -> bool:
        """Whether this worker can sum several clients' updates in one matrix operation.

        This shortcut works only if the aggregator is the plain weighted mean. The run must use no
        compression and no privacy mechanism, and the strategy must not change or add to an update
        after training.
        """
        accumulator = self._accumulator
        return (
            isinstance(accumulator, UpdateAccumulator)
            and isinstance(accumulator.aggregator, MetricsRecordingAggregator)
            and type(accumulator.aggregator.inner) is ExactMean
            and type(accumulator.codec) is Uncompressed
            and not any(map(self._trainer.strategy.overrides, ("extras", "revise", "finish")))
            and not privacy_of(self._trainer.experiment).mechanisms
        )

    @cached_property
    def _stacked_sum(self) -> StackedSum:
        assert self._group.sum_settings
        return StackedSum(self._cohort.start, self._group.sum_settings.bounds)

    @cached_property
    def _upload_size(self) -> int:
        assert self._group.model
        return len(wire.encode_tensors(detach_extras(self._group.model.tensors)[0]))

    @cached_property
    def _cohort(self) -> CohortTrainer:
        assert self._group.model
        uploads = not self._adds_stacks
        return CohortTrainer(self._trainer, self._group.model, self._data, uploads=uploads)

    @cached_property
    def _scorer(self) -> CohortScorer:
        group = self._group
        assert group.model
        self._trainer.model.attributes.restore(b"")
        self._trainer.model.load(group.model)
        is_users_data = isinstance(self._data.source, UserDataSource)
        return CohortScorer(
            trainer=self._trainer,
            holdout_of=lambda client: self._client_data(client).part("holdout"),
            cache=None if is_users_data else holdout_cache(group.setup),
            is_batched=group.is_batched,
            are_sites=group.are_sites,
        )


def _with_size(answer: HandlerOutput, size: int) -> HandlerOutput:
    """Record how many bytes a simulated client's upload would take on a real network."""
    return replace(answer, reply=replace(answer.reply, size=size))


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
