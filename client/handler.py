"""How a client answers the server's requests, both over gRPC and in a simulation.

Read `RequestHandler._train` first. A training request passes through these parts, which `setup.py`
chooses from the settings:

    global model -> trainer -> transforms -> codec -> upload

The handler does not use the network and does not store the client's state. The state from the
client's last round is passed in with the request, and the new state is returned with the reply.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from ..common import seeds
from ..common.data.shard import OnStep, Shard
from ..common.deciding_metric import deciding_metric
from ..common.device import seeded
from ..common.errors import BadReplyError, ClientBudgetExhausted, FedloomError, InputError
from ..common.intervals import jackknife_scores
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
    ScoreInterval,
    StatisticRequest,
    TrainRequest,
    TrainResponse,
    VectorResponse,
)
from ..common.privacy.mechanisms import Privacy, hides_site_sums, masks_fit, masks_summaries
from ..common.privacy.small_counts import has_small_count
from ..common.statistics import find_statistic
from ..common.statistics.model_scores import MEAN_PROBABILITY, LoadedModel, ModelStatistic
from ..common.tasks.data import ClientData
from ..common.updates.checks import VECTOR
from ..common.updates.codecs.codec import Codec
from ..common.updates.layout import EXTRA, SITE_BIASES
from ..common.updates.round_inputs import ClientRoundInputs, TrainingResult
from ..common.updates.transforms import Transform
from ..common.updates.weights import Weights, checksum
from .privacy.ledger import Ledger
from .privacy.secure_aggregation import SecureAggregationClient
from .privacy.small_scores import shareable_comparison, shareable_scores
from .state_encoding import ClientState
from .train_alone import compare_scores, fit_on_own_rows, train_alone
from .trainer import Trainer

MAX_CAUSE_LENGTH = 300  # An exception's message is cut to this many characters in a log line.


@dataclass(frozen=True)
class HandlerOutput:
    """A client's result for one request. Only the reply and the upload are sent to the server."""

    reply: Reply
    upload: Weights = field(default_factory=dict)
    state: bytes = b""  # After training, the encoded state to store before the reply is sent.
    # If the client's code raised an exception: a one-line summary, and the traceback. Both might
    # quote the data, so they stay on the client.
    cause: str = ""
    traceback: str = ""
    # The scores for the client's own use, even if the reply omits them.
    evaluation: EvaluateResponse | None = None
    comparison: Comparison | None = None


@dataclass(frozen=True)
class RequestHandler:
    """Trains and scores models on one client's data, as the server requests."""

    data: ClientData
    trainer: Trainer
    transforms: Sequence[Transform]  # Change the update before it is encoded, as by clipping it.
    codec: Codec  # Encodes the update as the tensors to upload.
    privacy: Privacy  # Says what the client may send besides its update.
    masker: SecureAggregationClient  # Holds the client's keys for secure aggregation.
    ledger: Ledger | None = None  # Records the client's privacy spending, if it has to.

    @cached_property
    def key(self) -> int:
        """The number that identifies this client when its random seeds are derived."""
        if not self.data.shard:
            return self.data.index
        return self.trainer.task.client_key(self.data.index, self.data.shard)

    @property
    def samples(self) -> int:
        """The number of training records that the client reports, or 1 if that is private."""
        return self.data.shard.num_records if self.privacy.sends_size else 1

    @property
    def tokens(self) -> int:
        """The number of training tokens that the client reports to the server.

        It is 0 if the loss is not averaged over tokens, or if privacy forbids sending the number.
        """
        return self.data.shard.num_tokens if self.privacy.sends_sums else 0

    @property
    def weight(self) -> int:
        """The weight of this client's update when the server averages all clients' updates.

        It is the number of training tokens that the client reports, or else the number of samples.
        """
        return self.tokens or self.samples

    def answer(
        self, request: Request, state: bytes | None = b"", on_step: OnStep = lambda done: None
    ) -> HandlerOutput:
        """Answer one request. An exception in training or scoring becomes a `Failure` reply.

        Args:
            request: The server's request.
            state: The encoded state from the client's last accepted round, or None if it is lost.
            on_step: Called after each step with the share of the work that is done.

        Raises:
            ClientBudgetExhausted, InputError: If every later round would fail too.
        """
        return self.answer_with(request, partial(self._dispatch, request, state, on_step))

    def answer_with(self, request: Request, work: Callable[[], HandlerOutput]) -> HandlerOutput:
        """Return the output of `work` as the answer to a request, or a `Failure` if it raises."""
        try:
            with self.trainer.task.rng_lock():
                output = work()
        except (ClientBudgetExhausted, InputError):
            raise
        except BadReplyError as refusal:
            output = HandlerOutput(Reply(Failure(str(refusal), refusal.fault)))
        except FedloomError as error:
            output = HandlerOutput(Reply(Failure(str(error))))
        except Exception as error:
            output = _output_for_exception(request, error)
        return replace(output, reply=replace(output.reply, exchange=request.exchange))

    def _dispatch(self, request: Request, state: bytes | None, on_step: OnStep) -> HandlerOutput:
        match request.work, request.model:
            case TrainRequest(), GlobalModel() as model:
                return self._train(request, model, state, on_step)
            case EvaluateRequest() as work, GlobalModel() as model:
                return self._evaluate(work, model, state, on_step)
            case CompareRequest() as work, GlobalModel() as model:
                tally: list[float] = []
                own = self._compare(work, model, state, on_step, tally)
                sent = own if self.privacy.sends_metrics else Comparison()
                if self.privacy.sends_metrics and self.data.is_site:
                    pooling = self.trainer.task.pooled_metrics
                    is_masked = hides_site_sums(self.trainer.experiment)
                    sent = shareable_comparison(own, tally, pooling, is_masked=is_masked)
                return HandlerOutput(Reply(sent), comparison=own)
            case StatisticRequest() as work, _:
                return self._compute_statistic(request, work, state, on_step)
        # The remaining requests are the stages of secure aggregation.
        return HandlerOutput(Reply(self.masker.answer(request.work, self.data.index)))

    # Training

    def _train(
        self, request: Request, global_model: GlobalModel, state: bytes | None, on_step: OnStep
    ) -> HandlerOutput:
        """Train the global model on the client's shard, and return the update and the new state."""
        turn = self.start_round(request, state)
        trained = self.trainer.train(turn, global_model, self.data.shard, self._progress(on_step))
        return self.finish_round(turn, trained)

    def finish_round(self, turn: ClientRoundInputs, trained: TrainingResult) -> HandlerOutput:
        """Turn the result of training into the reply, the upload and the client's new state."""
        if not self.privacy.sends_sums:  # A codec may add the loss to the upload.
            trained = replace(trained, metrics={})
        trained = self._apply_transforms(trained, turn)
        upload, codec_state = self.codec.encode(trained, turn)
        new_state = self._encode_state(trained, turn, codec_state)

        metrics = dict(trained.metrics) if self.privacy.sends_metrics else {}
        loss = metrics.pop("loss", None)
        response = TrainResponse(
            samples=self.weight,
            loss=loss,
            metrics=metrics,
            is_stateless=not new_state,
            lost_state=turn.state is None,
        )
        return HandlerOutput(Reply(response), upload, new_state)

    def start_round(self, request: Request, state: bytes | None) -> ClientRoundInputs:
        """Prepare a training round from the server's request and the client's saved state.

        Returns what training needs, such as the strategy's state and the personalized layers. The
        model's attributes outside its state_dict are restored too.
        """
        work = request.work
        assert isinstance(work, TrainRequest)
        for transform in self.transforms:  # A transform may refuse the request before any training.
            transform.check_request(work)
        previous = ClientState.decode(state or b"")
        self.trainer.model.attributes.restore(previous.attributes)
        return ClientRoundInputs(
            request=work,
            key=self.key if self.privacy.seeds_from_data else self.data.index,
            weight=self.weight,
            shard=self.data.index,
            masking=request.masking,
            state=None if state is None else previous.strategy,
            state_round=request.last_counted_round or None,
            codec_state=previous.codec,
            store=previous.store,
            personal=previous.personal,
        )

    def _apply_transforms(self, trained: TrainingResult, turn: ClientRoundInputs) -> TrainingResult:
        """Apply each transform, such as clipping, to the update, and return the new weights."""
        if not self.transforms:  # old + (new - old) may differ from new in the last bit.
            return trained
        layout = self.trainer.model.layout
        delta = layout.delta(trained.new, trained.old)
        for transform in self.transforms:
            delta = transform.apply(delta, turn)
        return replace(trained, new=layout.add(trained.old, delta))

    def _encode_state(
        self, trained: TrainingResult, turn: ClientRoundInputs, codec_state: Weights
    ) -> bytes:
        """Serialize what the client carries over to its next round, such as its personal layers.

        The result is b"" if there is nothing to keep, or if the privacy settings forbid keeping
        state.
        """
        state = ClientState(
            strategy=trained.state,
            codec=codec_state,
            attributes=self.trainer.model.attributes.changes(),
            store=turn.store,
            personal=trained.personal,
        )
        if self.privacy.keeps_state:
            return state.encode()
        if state.store:
            raise InputError(
                "local.store would record who took part, and central dp must not. Use --dp local, "
                "or store nothing."
            )
        return b""

    def _progress(self, on_step: OnStep) -> OnStep:
        """Return the progress callback for training. It reports 0 if the sample count is secret."""
        return on_step if self.privacy.sends_size else _without_share(on_step)

    # Scoring

    def load_for_scoring(self, global_model: GlobalModel, state: bytes | None) -> None:
        """Load a global model for scoring, and then the client's own bias or layers, if any."""
        model = self.trainer.model
        biases = global_model.tensors.get(EXTRA + SITE_BIASES)
        if biases is None and model.still_holds(global_model):
            return
        model.attributes.restore(b"")
        model.load(global_model)
        model.load_personal(ClientState.decode(state or b"").personal)
        if biases is not None:
            model.load_tensors({"output.bias": biases[self.data.index]})

    def score(
        self, data: Shard, round_number: int, on_step: OnStep, tally: list[float] | None = None
    ) -> dict[str, float]:
        """Return the loaded model's loss and metrics on `data`.

        For tabular data, the list `tally` receives the counts and sums from which the metrics are
        computed, if it is given.
        """
        trainer = self.trainer
        with ExitStack() as stack:
            if trainer.task.runs_foreign_code:
                seed = trainer.experiment.schedule.seed
                seed = seeds.derive(seed, "scoring", round_number, self.key)
                stack.enter_context(seeded(seed, trainer.device))
            return trainer.task.score(
                trainer.model.module,
                data,
                trainer.device,
                on_step,
                tally=tally,
                threshold=trainer.model.threshold,
            )

    def _evaluate(
        self, work: EvaluateRequest, model: GlobalModel, state: bytes | None, on_step: OnStep
    ) -> HandlerOutput:
        """Score the global model on the client's holdout, and reply with what may be sent."""
        if not self.privacy.sends_metrics:
            raise BadReplyError("it sends no scores under dp or secure aggregation")
        self.load_for_scoring(model, state)
        if work.all_rows:
            if not self.trainer.experiment.fit.leave_site_out:
                raise BadReplyError("it sends scores on all its rows only under leave_site_out")
            own = self._own_scores(self.data.part("all"), work.round, on_step)
            return HandlerOutput(Reply(self._shareable(own)))
        own = self._own_scores(self.data.part("holdout"), work.round, on_step)
        sent = self._shareable(own, is_masked=hides_site_sums(self.trainer.experiment))
        return HandlerOutput(Reply(sent), evaluation=own)

    def _own_scores(self, data: Shard, round_number: int, on_step: OnStep) -> EvaluateResponse:
        """Score the loaded model on `data`, and return all the scores, including private ones.

        The caller must remove any scores that may not be sent to the server. If `data` is empty,
        there are no scores.
        """
        tally: list[float] = []
        scores = self.score(data, round_number, on_step, tally) if data else {}
        return scores_response(scores, len(data), data.num_tokens, tally)

    def _shareable(self, own: EvaluateResponse, *, is_masked: bool = False) -> EvaluateResponse:
        """Remove the scores that must stay at the client, such as those over very few rows."""
        pooling = self.trainer.task.pooled_metrics
        return shareable_scores(own, pooling, is_masked=is_masked) if self.data.is_site else own

    def _loaded_model(self, round_number: int, on_step: OnStep) -> LoadedModel:
        """Return the loaded model, with its device and functions that score it on any data.

        This is what a `ModelStatistic` receives. Such a statistic is a value that the server asks
        for and that depends on the model, such as the validation scores.
        """
        pooling = self.trainer.task.pooled_metrics

        def evaluate(data: Shard) -> EvaluateResponse:
            own = self._own_scores(data, round_number, on_step)
            if own.tally and pooling and pooling.may_have_threshold:
                own.scores[MEAN_PROBABILITY] = pooling.mean_probability(own.tally)
            return self._shareable(own)

        def tally(data: Shard) -> Sequence[float]:
            return self._own_scores(data, round_number, on_step).tally

        return LoadedModel(self.trainer.model.module, self.trainer.device, evaluate, on_step, tally)

    def _compare(
        self,
        work: CompareRequest,
        models: GlobalModel,
        state: bytes | None,
        on_step: OnStep,
        tally: list[float],
    ) -> Comparison:
        """Compare the final global model with a model trained on this client's data alone.

        This method trains the second model, and scores both on the client's held-out data. For
        tabular data, the list `tally` receives the counts and sums from which the global model's
        metrics are computed.
        """
        final_model, initial_weights = _split_initial_weights(models)
        self.load_for_scoring(final_model, state)
        shard = self.data.shard
        holdout = self.data.holdout
        samples = len(shard) + len(self.data.part("validation"))
        if not holdout:
            return Comparison(samples=samples)

        score = partial(self.score, round_number=work.round, on_step=_without_share(on_step))
        rows_by_class: Sequence[float] = ()
        if pooling := self.trainer.task.pooled_metrics:
            score(holdout, tally=tally)
            rows_by_class = pooling.rows_by_class(tally)
        together = jackknife_scores(score, holdout)
        progress = self._progress(on_step)
        shard.prepare(progress)
        if self.trainer.experiment.fit.is_exact:
            fit_on_own_rows(self.trainer, initial_weights, self.data, progress)
        else:
            train_alone(self.trainer, initial_weights, work, shard, self.key, progress)
        alone = jackknife_scores(score, holdout)
        metric = deciding_metric(self.trainer.experiment, self.trainer.task.spec.schema)
        compared = compare_scores(
            together, alone, samples, len(holdout), metric, holdout.num_records, rows_by_class
        )
        if self.data.is_site and has_small_count(rows_by_class):  # A verdict would rest on them.
            return replace(compared, gain=ScoreInterval(math.nan, math.nan, math.nan))
        return compared

    # Other sums

    def _compute_statistic(
        self, request: Request, work: StatisticRequest, state: bytes | None, on_step: OnStep
    ) -> HandlerOutput:
        """Compute a vector of sums over the client's data, for the server to add across clients.

        An example is the gradient of a regression's loss.
        """
        if not self.privacy.sends_sums:
            raise BadReplyError("it sends no sums without noise under dp")
        statistic = find_statistic(work, request.model)
        experiment = self.trainer.experiment
        statistic.check(experiment)
        is_seen = self.data.is_site and not hides_site_sums(experiment)
        if is_seen and len(self.data.part("all")) < statistic.min_rows():
            raise BadReplyError("it has too few rows to send these sums without masks")
        if isinstance(statistic, ModelStatistic) and request.model:
            self.load_for_scoring(request.model, state)
            model = self._loaded_model(request.round, on_step)
            values = statistic.compute_for_model(self.data, model)
        else:
            values = statistic.compute_at(self.data)
        vector = torch.cat([values, torch.tensor([1])])  # The 1 counts this client.
        is_fit = masks_fit(experiment) and not statistic.by_site
        is_summary = masks_summaries(experiment) and statistic.is_summary
        if is_fit or is_summary or self.privacy.masks_uploads:
            arrays = checksum(request.model.tensors) if request.model else ""
            self.masker.mask(request.masking, vector, f"{work.name} {work.arguments} {arrays}")
        return HandlerOutput(Reply(VectorResponse()), {VECTOR: vector})


def scores_response(
    scores: dict[str, float], samples: int, tokens: int = 0, tally: Sequence[float] = ()
) -> EvaluateResponse:
    """Build the reply with a client's scores. For a NaN or infinite one, only its name is sent."""
    return EvaluateResponse(
        samples=samples,
        tokens=tokens,
        tally=list(tally),
        scores={name: score for name, score in sorted(scores.items()) if math.isfinite(score)},
        undefined=[name for name, score in scores.items() if not math.isfinite(score)],
    )


def _output_for_exception(request: Request, error: Exception) -> HandlerOutput:
    """Return a failure that tells the server only the type of the exception being handled."""
    activity = "scoring" if isinstance(request.work, EvaluateRequest) else "training"
    error_type = type(error).__name__
    message = " ".join(str(error).split())[:MAX_CAUSE_LENGTH]
    return HandlerOutput(
        Reply(Failure(f"{activity} raised {error_type}", "raised")),
        cause=f"{error_type}: {message}".rstrip(". :"),
        traceback=traceback.format_exc(),
    )


def _without_share(on_step: OnStep) -> OnStep:
    """Wrap a progress callback so that it shows activity, but not the fraction that is done."""
    return lambda done: on_step(0)


def _split_initial_weights(models: GlobalModel) -> tuple[GlobalModel, Weights]:
    """Split the tensors that the server has sent into the final model and the initial weights.

    A client gets both for --compare-alone, and trains a model of its own from the initial weights.
    """
    final: Weights = {}
    initial: Weights = {}
    for name, tensor in models.tensors.items():
        if name.startswith(INITIAL_PREFIX):
            initial[name.removeprefix(INITIAL_PREFIX)] = tensor
        else:
            final[name] = tensor
    return GlobalModel(final, models.sha256), initial
