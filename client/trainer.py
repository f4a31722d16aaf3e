"""A client's part of a round: some epochs of SGD on its shard, from the global model."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..common import seeds
from ..common.data.shard import Shard
from ..common.device import seed_device
from ..common.settings import Experiment
from ..common.strategies.fedavg import Correction, FedAvg, LocalRound
from ..common.tasks.sgd import Optimizer
from ..common.tasks.task import Task
from ..common.updates.turn import Trained, Turn
from .model import LocalModel

OnStep = Callable[[float], None]  # hears the share that is done, and may raise to abandon the work


class Trainer:
    def __init__(
        self, task: Task, experiment: Experiment, strategy: FedAvg, device: torch.device
    ) -> None:
        self.task, self.experiment, self.strategy, self.device = task, experiment, strategy, device
        self.model = LocalModel(task.initial_model(experiment.schedule.seed), device)
        self.loss = task.loss_on(device)

    def train(self, turn: Turn, payload: bytes, data: Shard, on_step: OnStep) -> Trained:
        """Train the global model, which is in `payload`, and give it before and after.

        `workload.py` calls this and encodes the result. It is the server that takes the difference.
        """
        request, layout = turn.request, self.model.layout
        old, received = self.model.load(payload, request.model_sha256)
        settings = self.experiment.training.model_copy(update={"lr": request.lr})
        steps = settings.local_epochs * math.ceil(len(data) / settings.batch_size)
        sizes = tuple(entry.span.stop - entry.span.start for entry in layout.only("parameter"))
        start = layout.flatten(old)
        local = LocalRound(start, received, turn.state, settings, steps, sizes, turn.state_round)

        seed, place = self.experiment.schedule.seed, (request.round, turn.key)
        seed_device(self.device, seeds.derive(seed, "correction", *place))
        correct = self._corrector(self.strategy.correction(local))
        seed_device(self.device, seeds.derive(seed, "dropout", *place))
        rng, epochs = seeds.generator(seed, "batches", *place), range(settings.local_epochs)
        batches = (b for _ in epochs for b in data.batches(settings.batch_size, self.device, rng))
        # A fresh optimiser: last round's momentum points from weights that no longer exist.
        optimizer = self.new_optimizer(request.lr)
        loss = self.descend(batches, optimizer, correct, lambda step: on_step(step / steps))

        new, kind = self.model.weights(), type(self.strategy)
        revises, finishes = kind.revise is not FedAvg.revise, kind.finish is not FedAvg.finish
        if not (revises or finishes):  # No hook wants the change, so it is not worked out.
            return Trained(old, new, extras={}, state={}, loss=loss)
        delta = layout.flatten(new) - start
        if revises:  # Only then, as start + (new - start) may differ from new in the last bit.
            delta = self.strategy.revise(local, delta)
            new |= layout.unflatten(start + delta)
        extras, state = self.strategy.finish(local, delta)
        return Trained(old, new, extras, state, loss)

    def new_optimizer(self, lr: float) -> Optimizer:
        """The task's optimiser, at this round's learning rate."""
        settings = self.experiment.training
        optimizer = self.task.build_optimizer(list(self.model.parameters.values()), settings)
        for group in optimizer.param_groups:  # A user's optimiser has a rate of its own to decay.
            group["lr"] *= lr / settings.lr
        return optimizer

    def descend(
        self,
        batches: Iterable[tuple[Any, Tensor]],
        optimizer: Optimizer,
        correct: Callable[[], None] = lambda: None,
        on_step: Callable[[int], None] = lambda step: None,
    ) -> float:
        """One step of SGD for each batch. Returns the mean loss."""
        model = self.model.module
        model.train()
        total_loss, samples = torch.zeros((), device=self.device), 0
        for step, (inputs, targets) in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = self.loss(model(inputs), targets)
            loss.backward()  # type: ignore[no-untyped-call]
            if clip := self.experiment.training.grad_clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters.values(), clip)
            correct()
            optimizer.step()
            total_loss.add_(loss.detach(), alpha=len(targets))  # .item() would make a GPU wait
            samples += len(targets)
            on_step(step)
        return total_loss.item() / samples

    def _corrector(self, correction: Correction | None) -> Callable[[], None]:
        """A function that adds the strategy's term to the gradients."""
        if not correction:
            return lambda: None
        parts = self.model.layout.unflatten(correction.offset)
        # Each offset takes its parameter's device and memory layout.
        offsets: list[tuple[Tensor, Tensor]] = [
            (p, torch.empty_like(p).copy_(parts[name])) for name, p in self.model.parameters.items()
        ]

        @torch.no_grad()
        def correct() -> None:
            for parameter, offset in offsets:
                if parameter.grad is not None:
                    parameter.grad += offset
                    if correction.pull:
                        parameter.grad.add_(parameter, alpha=correction.pull)

        return correct
