"""The server's own passes over data: scoring the global model, and recalibrating BatchNorm."""

import math
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...common import seeds
from ...common.data.items import ItemShard
from ...common.data.shard import Shard
from ...common.device import move_model, seeded
from ...common.errors import Abandoned, FedloomError, InputError, Refused
from ...common.host import cores
from ...common.settings import Experiment, Machine
from ...common.settings.model import is_provided
from ...common.tasks.problem import Problem
from ...common.tasks.task import EVALUATION_BATCH, Task
from ...common.updates.checks import magnitude
from ...common.updates.layout import Layout
from ...common.updates.weights import load_weights, weights_of
from ..state import GlobalState, Row

MOST_LANES = 8  # each holds a batch's activations


class Evaluator:
    def __init__(
        self,
        experiment: Experiment,
        problem: Problem,
        model: nn.Module,
        layout: Layout,
        machine: Machine,
        device: torch.device,
    ) -> None:
        """`model` already has the run's frozen parameters."""
        self.model, self.device = move_model(model, device), device
        self._schedule, self._problem, self._layout = experiment.schedule, problem, layout
        # Clients wait during evaluation, so it may use every core: but not with a user's model,
        # which may not be safe to call from two threads.
        shareable = device.type == "cpu" and is_provided(experiment.model.model)
        shareable &= not problem.task.training_step
        self._lanes = min(max(cores() // machine.threads, 1), MOST_LANES) if shareable else 1
        self._closed = False
        test = None if layout.personal else problem.test  # Only a client has a whole model.
        self._test = test and problem.task.quickest(
            test,
            self.model,
            experiment.training.model_copy(update={"augment": False, "flip": False, "shift": 0}),
            problem.on_progress,
        )

    def close(self) -> None:
        """Ends a pass that is under way, after its present batch."""
        self._closed = True

    def is_due(self, number: int) -> bool:
        """Whether this round's model is scored."""
        return number % self._schedule.eval_every == 0 or number >= self._schedule.rounds

    def measure(self, state: GlobalState, scored: bool) -> Row:
        """The columns that follow from the global model, with its test scores if `scored`."""
        task, test = self._problem.task, self._test
        trainable = self._layout.trainable(state.weights).values()
        row: Row = {"largest_weight": max(map(magnitude, trainable))}
        if test is None or not scored:
            return row
        load_weights(self.model, self._layout.moving(state.weights))
        with seeded(seeds.derive(self._schedule.seed, "scoring", state.round), self.device):
            try:
                scores = task.score(
                    self.model,
                    test,
                    self.device,
                    self._go_on,
                    detailed=True,
                    lanes=self._lanes,
                    undefined=self._problem.undefined,
                )
            except FedloomError:
                raise
            except Exception as error:
                raise scoring_error(error, state.round, task) from error
        if not state.round:
            refuse_nan(test, scores)
        return row | {f"test_{name}": score for name, score in scores.items()}

    def recalibrate(self, state: GlobalState) -> GlobalState:
        """Measure BatchNorm's statistics afresh, if data is withheld for that. The clients' mean
        describes their models, and not this one."""
        if not (data := self._problem.withheld):
            return state

        def batches() -> Iterator[Any]:
            # The batches weigh the same, so they are made about the same size.
            size = math.ceil(len(data) / math.ceil(len(data) / EVALUATION_BATCH))
            for batch in data.batches(size, self.device):
                self._go_on()
                yield batch.content

        load_weights(self.model, self._layout.moving(state.weights))
        with seeded(seeds.derive(self._schedule.seed, "recalibration", state.round), self.device):
            torch.optim.swa_utils.update_bn(batches(), self.model)
        measured = weights_of(self.model, without=self._layout.frozen)
        fresh = {n: t for n, t in measured.items() if n.endswith(("running_mean", "running_var"))}
        return replace(state, weights=state.weights | fresh)

    def _go_on(self, done: float = 0) -> None:
        if self._closed:
            raise Abandoned


def refuse_nan(test: Shard, scores: Row) -> None:
    """A model may expect a NaN, so one is a fault only if it reaches the loss."""
    if math.isnan(scores.get("loss", 0)) and isinstance(test, ItemShard):
        suspects = test.source.survey.suspects(test.rows)
        if rows := [test.source.locate(row)[1] for row, why in suspects if why == "nan"]:
            raise InputError(f"Row {min(rows):,} of test has a NaN or an infinity.")


def scoring_error(error: Exception, number: int, task: Task) -> FedloomError:
    """If even the new model cannot be scored, an argument is wrong."""
    words = " ".join(str(error).split())[:400].rstrip(".")
    cause = words if isinstance(error, Refused) else f"{type(error).__name__}: {words}"
    cure = " To score in your own way, give evaluate." * (task.is_own and not task.evaluate)
    explained = (FedloomError if number else InputError)(
        f"Cannot score the model of round {number} on the test set: {cause}.{cure}"
    )
    if not isinstance(error, Refused):
        explained.add_note("".join(traceback.format_exception(error)).rstrip())
    return explained
