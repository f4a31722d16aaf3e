"""A client's local training: some epochs of SGD on its shard, starting from the global model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..common import seeds
from ..common.data.shard import Batch, OnStep, Shard
from ..common.device import autocast_for, move_model, seed_everything
from ..common.errors import BadReplyError, InputError
from ..common.messages import GlobalModel
from ..common.settings import Experiment
from ..common.strategies.fedavg import Correction, FedAvg, LocalRound, Vectors
from ..common.tasks.loss import Objective
from ..common.tasks.metrics import WeightedMeans, returned_metrics
from ..common.tasks.optimizers import Optimizer
from ..common.tasks.task import Task
from ..common.updates.checks import checked_penalty, checked_vectors
from ..common.updates.round_inputs import ClientRoundInputs, TrainingResult
from ..common.updates.weights import Weights
from .model import LocalModel, ModelCopies

CorrectionHook = Callable[[LocalRound], Correction | None]
MetricsAndSteps = tuple[dict[str, float], int]


class Trainer:
    """Trains a client's copy of the model with fedloom's training loop and the strategy's hooks."""

    def __init__(
        self, task: Task, experiment: Experiment, strategy: FedAvg, device: torch.device
    ) -> None:
        self.task = task
        self.experiment = experiment
        self.strategy = strategy
        self.device = device
        self.model = self._new_model()
        self.objective = Objective(task.loss).on(device)
        self._copies = ModelCopies(self.model, self._new_model)

    def train(
        self, turn: ClientRoundInputs, global_model: GlobalModel, data: Shard, on_step: OnStep
    ) -> TrainingResult:
        """Train the global model on `data` for one round, and return its weights before and after.

        The request handler encodes the result, and the server takes the difference.
        """
        model = self.model
        layout = model.layout
        strategy = self.strategy
        old, received = model.load(global_model)
        model.load_personal(self._own_layers(turn))
        data.prepare(on_step)
        local = self.local_round(turn, old, layout.flatten(old), received, data, on_step)

        metrics, steps = self.train_global_model(local, data, turn)
        new = model.weights()
        personal = model.personal()
        if strategy.overrides("personal"):  # Train a second model, which stays on the client.
            model.load_personal(turn.personal or old)
            self.train_locally(local, data, turn.key, strategy.personal)
            personal = model.weights() | model.personal()
        trained = TrainingResult(old, new, {}, {}, metrics, personal)
        return self.finish_round(local, trained, steps)

    def local_round(
        self,
        turn: ClientRoundInputs,
        old: Weights,
        start: Tensor,
        received: Vectors,
        data: Shard,
        on_step: OnStep,
    ) -> LocalRound:
        """Build the `LocalRound` object, which tells a strategy about a client's current round.

        `old` holds the model's tensors before local training. `start` holds its parameters at that
        time, as one flat vector.
        """
        layout = self.model.layout
        settings = self.experiment.training.model_copy(update={"lr": turn.request.lr})
        return LocalRound(
            start=start,
            received=received,
            state=turn.state,
            settings=settings,
            steps=settings.steps_in_round(data.num_batches(settings.batch_size)),
            sizes=tuple(
                entry.span.stop - entry.span.start for entry in layout.entries_of_kind("parameter")
            ),
            state_round=turn.state_round,
            round=turn.request.round,
            client=turn.shard,
            device=self.device,
            progress=on_step,
            store=turn.store,
            loss=self._batch_loss,
            model_with=self._copies.for_round(old, self._own_layers(turn)),
        )

    def finish_round(
        self, local: LocalRound, trained: TrainingResult, steps: int
    ) -> TrainingResult:
        """Let the strategy post-process a client's update after `steps` steps of local training.

        The strategy may change the update, add further vectors to upload, and keep state for the
        next round.
        """
        layout = self.model.layout
        strategy = self.strategy
        if not (strategy.overrides("revise") or strategy.overrides("finish")):
            return trained  # No hook needs the delta.
        local = replace(local, steps=steps)
        new = trained.new
        delta = layout.flatten(new) - local.start
        # Rebuild the weights only if the delta changes, since start + (new - start) may round
        # differently from new.
        if strategy.overrides("revise"):
            delta = strategy.revise(local, delta)
            new = new | layout.unflatten(local.start + delta)
        extras, state = (checked_vectors(v, "finish") for v in strategy.finish(local, delta))
        return replace(trained, new=new, extras=extras, state=state)

    def train_global_model(
        self, local: LocalRound, data: Shard, turn: ClientRoundInputs
    ) -> MetricsAndSteps:
        """Train the model whose update is uploaded to the server."""
        return self.train_locally(local, data, turn.key, self.strategy.correction)

    def check_data(self, data: Shard) -> None:
        """Raise an error before round 1 if this trainer cannot work with the client's data."""

    def train_locally(
        self, local: LocalRound, data: Shard, key: int, hook: CorrectionHook
    ) -> MetricsAndSteps:
        """Train the model on `data` for one round's local epochs.

        `hook` lets the strategy supply a correction that is added to the gradients in each step.
        All randomness follows from the run's seed, the round, and `key`, a number for this client.
        """
        seed = self.experiment.schedule.seed
        settings = local.settings
        seed_everything(self.device, seeds.derive(seed, "correction", local.round, key))
        correct_gradients = self.gradient_corrector(hook(local))
        seed_everything(self.device, seeds.derive(seed, "dropout", local.round, key))
        rng = seeds.generator(seed, "batches", local.round, key)
        return self.train_batches(
            data.round_batches(settings, self.device, rng, local.round),
            # The optimizer is new, since last round's momentum belongs to other weights.
            self.new_optimizer(settings.lr),
            correct_gradients=correct_gradients,
            on_step=lambda step: local.progress(step / local.steps),
            penalty=lambda net, batch: checked_penalty(self.strategy.penalty(net, batch, local)),
            offsets=data.logit_offsets(),
        )

    def new_optimizer(self, lr: float) -> Optimizer:
        """Build the task's optimizer, and set it to this round's learning rate `lr`."""
        settings = self.experiment.training
        optimizer = self.task.build_optimizer(list(self.model.parameters.values()), settings)
        # Each parameter group may have a rate of its own, so all are scaled by the same factor.
        for group in optimizer.param_groups:
            if group.get("lr"):
                group["lr"] *= lr / settings.lr
        return optimizer

    def train_batches(
        self,
        batches: Iterable[Batch],
        optimizer: Optimizer,
        *,
        correct_gradients: Callable[[], None] = lambda: None,
        on_step: Callable[[int], None] = lambda step: None,
        penalty: Callable[[nn.Module, Any], Tensor | None] = lambda model, batch: None,
        offsets: Tensor | None = None,
    ) -> MetricsAndSteps:
        """Run the training loop, with one optimizer step for each batch.

        Args:
            batches: The batches of all epochs.
            optimizer: The optimizer of the model's parameters.
            correct_gradients: Changes the gradients in place before each step.
            on_step: Is called with the number of steps taken, and may raise to stop training.
            penalty: Returns a term to add to a batch's loss, or None.
            offsets: A value for each class, which is added to the logits in the loss.
        """
        settings = self.experiment.training
        model = self.model.for_training()
        objective = replace(self.objective, logit_offsets=offsets)
        means = WeightedMeans()
        steps = 0

        def add_gradients(batch: Batch) -> bool:
            """Accumulate the gradients of a batch's parts. Return False if the task skips it."""
            parts = self.task.split_batch(model, batch)
            total_weight = sum(weight for _, weight in parts)
            for part, weight in parts:
                with autocast_for(settings.precision, self.device):
                    metrics = self.task.step(model, part, objective)
                    if metrics is None:
                        return False
                    extra_loss = penalty(model, part.content)
                loss = metrics["loss"] if extra_loss is None else metrics["loss"] + extra_loss
                if len(parts) > 1:
                    loss = loss * (weight / total_weight)
                    on_step(steps)  # A long step must not look like a stall.
                loss.backward()
                means.add(metrics, weight)
            return True

        for batch in batches:
            optimizer.zero_grad()
            if not add_gradients(batch):
                continue
            if settings.grad_clip:
                self.model.make_gradients_dense()
                torch.nn.utils.clip_grad_norm_(self.model.parameters.values(), settings.grad_clip)
            correct_gradients()
            optimizer.step()
            steps += 1
            on_step(steps)
        optimizer.zero_grad()  # This frees the gradients, which are as large as the model.
        if not steps:
            raise BadReplyError("it has no batch that the model can train on")
        return means.training_result(), steps

    def gradient_corrector(self, correction: Correction | None) -> Callable[[], None]:
        """Return a function that adds a strategy's correction term to the current gradients."""
        if not correction:
            return lambda: None
        by_name = self.model.layout.unflatten(correction.offset)
        # Each offset gets the device and the memory layout of its parameter.
        offsets: list[tuple[Tensor, Tensor]] = [
            (parameter, torch.empty_like(parameter).copy_(by_name[name]))
            for name, parameter in self.model.parameters.items()
            if name in by_name
        ]

        @torch.no_grad()
        def correct_gradients() -> None:
            self.model.make_gradients_dense()
            for parameter, offset in offsets:
                if parameter.grad is not None:
                    parameter.grad += offset
                    if correction.pull:
                        parameter.grad.add_(parameter, alpha=correction.pull)

        return correct_gradients

    def _own_layers(self, turn: ClientRoundInputs) -> Weights:
        """Return the client's own values of the personalized layers, which it never uploads."""
        return {name: t for name, t in turn.personal.items() if name in self.model.layout.personal}

    def _new_model(self) -> LocalModel:
        """Build the run's initial model on this trainer's device."""
        module = self.task.initial_model(self.experiment.schedule.seed)
        return LocalModel(module, self.device, self.experiment.strategy.personal)

    def _batch_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the task's loss on a batch, for a strategy's hooks. A skipped batch gives 0."""
        metrics = self.task.step(model, Batch(batch, 0), self.objective)
        return metrics["loss"] if metrics else torch.zeros((), device=self.device)


class CustomFitTrainer(Trainer):
    """Trains with the user's own `fit` function in place of fedloom's training loop."""

    def train_locally(
        self, local: LocalRound, data: Shard, key: int, hook: CorrectionHook
    ) -> MetricsAndSteps:
        """Call `fit` under the round's seed, and check that it left the frozen tensors alone."""
        assert self.task.fit
        seed = seeds.derive(self.experiment.schedule.seed, "fit", local.round, key)
        seed_everything(self.device, seed)
        model = self.model.for_training()
        frozen = self.model.frozen
        try:
            result: object = self.task.fit(model, data.as_user_dataset(), local)
        finally:  # Lightning leaves the model on the CPU, and a GAN may leave half of it frozen.
            move_model(model, self.device)
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name in self.model.parameters)
        if self.model.frozen != frozen:
            raise InputError(
                "fit has changed a parameter that the new model has frozen, or the statistics of a "
                "frozen BatchNorm in eval(), and those are in no update. Build the model with "
                "requires_grad=True and in train() for all that fit ever trains."
            )
        if result is None or result is model:
            return {}, local.steps
        return returned_metrics(result, "fit"), local.steps
