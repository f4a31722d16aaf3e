"""A client's part of a round: some epochs of SGD on its shard, from the global model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..common import seeds
from ..common.data.shard import Batch, Shard
from ..common.device import autocast_for, seed_everything
from ..common.errors import Refused
from ..common.messages import GlobalModel
from ..common.settings import Experiment
from ..common.strategies.fedavg import Correction, FedAvg, LocalRound
from ..common.tasks.figures import Means
from ..common.tasks.objective import Objective
from ..common.tasks.sgd import Optimizer
from ..common.tasks.task import Task
from ..common.updates.checks import checked_penalty, checked_vectors
from ..common.updates.turn import Trained, Turn
from .model import LocalModel
from .spares import Spares

OnStep = Callable[[float], None]  # hears the share that is done, and may raise to abandon the work
Corrects = Callable[[LocalRound], Correction | None]
Descent = tuple[dict[str, float], int]  # the mean loss and other figures, and the steps taken


class Trainer:
    def __init__(
        self, task: Task, experiment: Experiment, strategy: FedAvg, device: torch.device
    ) -> None:
        self.task, self.experiment, self.strategy, self.device = task, experiment, strategy, device
        seed, personal = experiment.schedule.seed, experiment.strategy.personal
        self.model = LocalModel(task.initial_model(seed), device, personal)
        self.objective = Objective(task.loss).on(device)
        self._spares = Spares(
            self.model, lambda: LocalModel(task.initial_model(seed), device, personal)
        )

    def train(self, turn: Turn, global_model: GlobalModel, data: Shard, on_step: OnStep) -> Trained:
        """Train the global model, and give it before and after.

        `workload.py` calls this and encodes the result. It is the server that takes the difference.
        """
        request, model, layout, strategy = (
            turn.request,
            self.model,
            self.model.layout,
            self.strategy,
        )
        old, received = model.load(global_model)
        model.wear(own := {n: t for n, t in turn.personal.items() if n in layout.personal})
        data.prepare(on_step)
        settings = self.experiment.training.model_copy(update={"lr": request.lr})
        steps = settings.local_epochs * data.steps(settings.batch_size)
        sizes = tuple(entry.span.stop - entry.span.start for entry in layout.only("parameter"))
        start = layout.flatten(old)
        local = LocalRound(start, received, turn.state, settings, steps, sizes, turn.state_round)
        local = replace(local, round=request.round, client=turn.shard, device=self.device)
        local = replace(local, progress=on_step, store=turn.store, loss=self._loss)
        local = replace(local, model_with=self._spares.for_turn(old, own))

        figures, steps = self.train_shared(local, data, turn)
        new, own = model.weights(), model.personal()
        if strategy.overrides("personal"):  # A second model, which stays here.
            model.wear(turn.personal or old)
            self.train_locally(local, data, turn.key, strategy.personal)
            own = model.weights() | model.personal()

        if not (strategy.overrides("revise") or strategy.overrides("finish")):
            return Trained(old, new, {}, {}, figures, own)  # No hook wants the change worked out.
        delta, local = layout.flatten(new) - start, replace(local, steps=steps)
        if strategy.overrides("revise"):  # Only then: start + (new - start) may differ from new.
            delta = strategy.revise(local, delta)
            new |= layout.unflatten(start + delta)
        extras, state = (checked_vectors(v, "finish") for v in strategy.finish(local, delta))
        return Trained(old, new, extras, state, figures, own)

    def train_shared(self, local: LocalRound, data: Shard, turn: Turn) -> Descent:
        """The training whose result is uploaded."""
        return self.train_locally(local, data, turn.key, self.strategy.correction)

    def rehearse(self, data: Shard) -> None:
        """For a site's trial: raises if this kind of trainer cannot work with the data."""

    def train_locally(self, local: LocalRound, data: Shard, key: int, hook: Corrects) -> Descent:
        """All randomness follows from the seed, the round and the client's `key`."""
        seed, settings, place = self.experiment.schedule.seed, local.settings, (local.round, key)
        seed_everything(self.device, seeds.derive(seed, "correction", *place))
        correct = self.corrector(hook(local))
        seed_everything(self.device, seeds.derive(seed, "dropout", *place))
        rng, epochs = seeds.generator(seed, "batches", *place), range(settings.local_epochs)
        batches = (b for _ in epochs for b in data.batches(settings.batch_size, self.device, rng))
        # A fresh optimiser: last round's momentum points from weights that no longer exist.
        return self.descend(
            batches,
            self.new_optimizer(settings.lr),
            correct,
            lambda step: local.progress(step / local.steps),
            lambda model, batch: checked_penalty(self.strategy.penalty(model, batch, local)),
            data.offsets(),
        )

    def new_optimizer(self, lr: float) -> Optimizer:
        """The task's optimiser, at this round's learning rate."""
        settings = self.experiment.training
        optimizer = self.task.build_optimizer(list(self.model.parameters.values()), settings)
        for group in optimizer.param_groups:  # A user's optimiser has a rate of its own to decay.
            if group.get("lr"):
                group["lr"] *= lr / settings.lr
        return optimizer

    def descend(
        self,
        batches: Iterable[Batch],
        optimizer: Optimizer,
        correct: Callable[[], None] = lambda: None,
        on_step: Callable[[int], None] = lambda step: None,
        penalty: Callable[[nn.Module, Any], Tensor | None] = lambda model, batch: None,
        offsets: Tensor | None = None,
    ) -> Descent:
        """One step of SGD for each batch."""
        model, means, steps = self.model.for_training(), Means(), 0
        objective, settings = replace(self.objective, offsets=offsets), self.experiment.training
        for batch in batches:
            optimizer.zero_grad()
            with autocast_for(settings.precision, self.device):
                if (figures := self.task.step(model, batch, objective)) is None:
                    continue
                added = penalty(model, batch.content)
            (figures["loss"] if added is None else figures["loss"] + added).backward()
            if clip := settings.grad_clip:
                self.model.make_gradients_dense()
                torch.nn.utils.clip_grad_norm_(self.model.parameters.values(), clip)
            correct()
            optimizer.step()
            means.add(figures, batch.size)
            on_step(steps := steps + 1)
        optimizer.zero_grad()  # The gradients are as large as the model.
        if not steps:
            raise Refused("it has no batch that the model can train on")
        return means.of_training(), steps

    def corrector(self, correction: Correction | None) -> Callable[[], None]:
        """A function that adds the strategy's term to the gradients."""
        if not correction:
            return lambda: None
        parts = self.model.layout.unflatten(correction.offset)
        # Each offset takes its parameter's device and memory layout.
        offsets: list[tuple[Tensor, Tensor]] = [
            (p, torch.empty_like(p).copy_(parts[name]))
            for name, p in self.model.parameters.items()
            if name in parts
        ]

        @torch.no_grad()
        def correct() -> None:
            self.model.make_gradients_dense()
            for parameter, offset in offsets:
                if parameter.grad is not None:
                    parameter.grad += offset
                    if correction.pull:
                        parameter.grad.add_(parameter, alpha=correction.pull)

        return correct

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        figures = self.task.step(model, Batch(batch, 0), self.objective)
        return figures["loss"] if figures else torch.zeros((), device=self.device)
