"""The server's own passes over data: scoring the global model, and recalibrating BatchNorm."""

import math
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...common import seeds
from ...common.advice import smaller_steps
from ...common.data.catalog import OnProgress
from ...common.data.shard import Shard
from ...common.data.user_data import UserDataShard
from ...common.deciding_metric import check_metric
from ...common.device import move_model, seeded
from ...common.errors import BadReplyError, FedloomError, InputError, WorkCancelled
from ...common.host import cpu_count
from ...common.job import GlobalState, Row
from ...common.settings import Experiment, MachineSettings
from ...common.settings.model import is_standard_model
from ...common.tasks.data import ServerData
from ...common.tasks.task import EVALUATION_BATCH, Task
from ...common.updates.checks import magnitude
from ...common.updates.layout import UpdateLayout
from ...common.updates.weights import load_weights, weights_of

MAX_THREADS = 8  # Each thread holds the activations of one batch.


class Evaluator:
    """Scores the global model on the server's test set, and recalibrates its BatchNorm layers.

    `model` must already hold the run's frozen parameters.
    """

    def __init__(
        self,
        task: Task,
        data: ServerData,
        model: nn.Module,
        layout: UpdateLayout,
        machine: MachineSettings,
        device: torch.device,
        on_progress: OnProgress,
    ) -> None:
        experiment = task.experiment
        self.model = move_model(model, device)
        self.device = device
        # For each metric that had no value on the test set, this holds the reason.
        self.undefined: dict[str, str] = {}
        self._task = task
        self._schedule = experiment.schedule
        self._layout = layout
        self._withheld = data.withheld(experiment)
        self._is_closed = False

        # Clients wait during evaluation, so it may use every core. A user's own model or training
        # step is not assumed to be safe to call from two threads.
        is_thread_safe = is_standard_model(experiment.model.model) and not task.training_step
        self._threads = 1
        if is_thread_safe and device.type == "cpu":
            self._threads = min(max(cpu_count() // machine.threads, 1), MAX_THREADS)

        # With personal layers, only a client has a whole model to score.
        self._test = None
        if data.test and not layout.personal:
            no_augmentation = {"augment": False, "flip": False, "shift": 0}
            settings = experiment.training.model_copy(update=no_augmentation)
            self._test = task.cache_features(data.test, self.model, settings, on_progress)

    @property
    def has_test_set(self) -> bool:
        """Return whether the server scores the model itself."""
        return self._test is not None

    def close(self) -> None:
        """Stop any running scoring or BatchNorm recalibration after its current batch."""
        self._is_closed = True

    def is_due(self, number: int) -> bool:
        """Return whether the model of round `number` is to be scored."""
        return number % self._schedule.eval_every == 0 or number >= self._schedule.rounds

    def measure(self, state: GlobalState, scored: bool, threshold: float | None = None) -> Row:
        """Return the global model's largest weight and, if `scored`, its test metrics."""
        trainable = self._layout.trainable(state.weights).values()
        row: Row = {"largest_weight": max(map(magnitude, trainable))}
        if self._test is None or not scored:
            return row
        load_weights(self.model, self._layout.non_frozen(state.weights))
        with seeded(seeds.derive(self._schedule.seed, "scoring", state.round), self.device):
            try:
                scores = self._task.score(
                    self.model,
                    self._test,
                    self.device,
                    self._stop_if_closed,
                    detailed=True,
                    threads=self._threads,
                    undefined=self.undefined,
                    threshold=threshold,
                )
            except FedloomError:
                raise
            except Exception as error:
                raise scoring_error(error, state.round, self._task) from error
        if not state.round:
            refuse_nan(self._test, scores)
            details = {"classes_never_predicted", *(f"accuracy_{c}" for c in self._task.classes)}
            check_metric(self._task.experiment, [name for name in scores if name not in details])
        elif not math.isfinite(scores.get("loss", 0)):
            raise loss_not_finite_error(self._task.experiment, state.round, "the test set")
        return row | {f"test_{name}": score for name, score in scores.items()}

    def recalibrate(self, state: GlobalState) -> GlobalState:
        """Recompute the global model's BatchNorm statistics on data that the server holds.

        This is done only if training data was set aside for it. The mean of the clients' statistics
        describes their local models, and not the global one.
        """
        data = self._withheld
        if not data:
            return state

        def batches() -> Iterator[Any]:
            # update_bn weighs all batches equally, so they are made about the same size.
            size = math.ceil(len(data) / math.ceil(len(data) / EVALUATION_BATCH))
            for batch in data.batches(size, self.device):
                self._stop_if_closed()
                yield batch.content

        load_weights(self.model, self._layout.non_frozen(state.weights))
        with seeded(seeds.derive(self._schedule.seed, "recalibration", state.round), self.device):
            torch.optim.swa_utils.update_bn(batches(), self.model)
        statistics = {
            name: tensor
            for name, tensor in weights_of(self.model, without=self._layout.frozen).items()
            if name.endswith(("running_mean", "running_var"))
        }
        return replace(state, weights=state.weights | statistics)

    def _stop_if_closed(self, done: float = 0) -> None:
        """Abort a scoring pass by raising Abandoned, if `close` has been called."""
        if self._is_closed:
            raise WorkCancelled


def refuse_nan(test: Shard, scores: Row) -> None:
    """Raise InputError if a NaN or an infinity in the user's test set has made the loss NaN.

    A model may expect NaNs in its inputs, so one is a fault only if it reaches the loss.
    """
    if math.isnan(scores.get("loss", 0)) and isinstance(test, UserDataShard):
        suspects = test.source.stats.suspects(test.rows)
        if rows := [test.source.locate(row)[1] for row, reason in suspects if reason == "nan"]:
            raise InputError(f"Row {min(rows):,} of test has a NaN or an infinity.")


def loss_not_finite_error(experiment: Experiment, number: int, data: str) -> FedloomError:
    """Return the error that ends a run whose model of round `number` has no finite loss on `data`.

    Weights can be finite, and yet so large that the model's outputs overflow.
    """
    return FedloomError(
        f"After round {number} the loss on {data} is infinite or NaN, so the run stops. Look for a "
        f"NaN in that data or in your loss. {smaller_steps(experiment)}".strip()
    )


def scoring_error(error: Exception, number: int, task: Task) -> FedloomError:
    """Return the error to show for an exception that was raised while scoring round `number`.

    If even the untrained model of round 0 cannot be scored, the user's input is at fault.
    """
    details = " ".join(str(error).split())[:400].rstrip(".")
    cause = details if isinstance(error, BadReplyError) else f"{type(error).__name__}: {details}"
    message = f"Cannot score the model of round {number} on the test set: {cause}."
    if task.is_custom and not task.evaluate:
        message += " To score in your own way, give evaluate."
    explained = FedloomError(message) if number else InputError(message)
    if not isinstance(error, BadReplyError):
        explained.add_note("".join(traceback.format_exception(error)).rstrip())
    return explained
