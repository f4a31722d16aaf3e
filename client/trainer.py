"""A client's part of a round: load the global model, train on the shard, return the weights."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..common import seeds
from ..common.device import seed_device
from ..common.errors import FedloomError
from ..common.settings import Experiment
from ..common.strategies.fedavg import Correction, FedAvg, LocalRound, Vectors
from ..common.tasks.sgd import Optimizer
from ..common.tasks.task import Shard, Task
from ..common.updates.layout import Layout, detach_extras
from ..common.updates.weights import Weights, checksum, decode, load_weights, weights_of
from ..proto import federation_pb2 as pb


@dataclass(frozen=True)
class Update:
    old: Weights  # the global model; here and below without its frozen parameters
    new: Weights
    extras: Vectors  # for the server's half of the strategy
    state: Vectors  # for the client to keep, if this update counts
    loss: float


class Trainer:
    def __init__(
        self, task: Task, experiment: Experiment, strategy: FedAvg, device: torch.device
    ) -> None:
        self.task, self.experiment, self.strategy, self.device = task, experiment, strategy, device
        self.model = task.initial_model(experiment.schedule.seed).to(device)
        self.layout = Layout.of(self.model)
        self.parameters = {n: p for n, p in self.model.named_parameters() if p.requires_grad}

    def load(self, payload: bytes, model_sha256: str) -> tuple[Weights, Vectors]:
        """Take on the global model. Returns it, and what the strategy sent along."""
        weights, received = detach_extras(decode(payload))
        if difference := self.layout.difference(self.layout.moving(weights)):
            raise FedloomError(f"the server's model is not the client's: {difference}")
        load_weights(self.model, weights)
        # Read back from the model itself: a broken broadcast would only look like slow learning.
        if checksum(weights_of(self.model)) != model_sha256:
            raise FedloomError("the weights that it loaded do not match the server's checksum")
        return self.layout.moving(weights), received

    def train(
        self,
        request: pb.TrainRequest,
        payload: bytes,
        shard: Shard,
        shard_key: int,
        state: Vectors | None,
        on_step: Callable[[float], None] = lambda done: None,
    ) -> Update:
        """`on_step` hears of every batch, and may raise to abandon the round."""
        old, received = self.load(payload, request.model_sha256)
        settings = self.experiment.training.model_copy(update={"lr": request.lr})
        steps = settings.local_epochs * math.ceil(len(shard) / settings.batch_size)
        sizes = tuple(e.span.stop - e.span.start for e in self.layout.only("parameter"))
        local = LocalRound(self.layout.flatten(old), received, state, settings, steps, sizes)
        correct = self._corrector(self.strategy.correction(local))

        seed = self.experiment.schedule.seed
        rng = seeds.generator(seed, "batches", request.round, shard_key)
        seed_device(self.device, seeds.derive(seed, "dropout", request.round, shard_key))
        # A fresh optimiser: last round's momentum points from weights that no longer exist.
        optimizer = self.new_optimizer(request.lr)
        epochs = range(settings.local_epochs)
        batches = (b for _ in epochs for b in shard.batches(settings.batch_size, self.device, rng))
        loss = self.descend(batches, optimizer, correct, lambda step: on_step(step / steps))

        new = self.layout.moving(weights_of(self.model))
        hooks = type(self.strategy)
        if (hooks.revise, hooks.finish) == (FedAvg.revise, FedAvg.finish):
            return Update(old, new, {}, {}, loss)
        delta = self.layout.flatten(new) - local.start
        if hooks.revise is not FedAvg.revise:  # The detour would cost the last bit.
            delta = self.strategy.revise(local, delta)
            new |= self.layout.unflatten(local.start + delta)
        return Update(old, new, *self.strategy.finish(local, delta), loss)

    def new_optimizer(self, lr: float) -> Optimizer:
        settings = self.experiment.training
        optimizer = self.task.build_optimizer(list(self.parameters.values()), settings)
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
        self.model.train()
        total_loss, samples = torch.zeros((), device=self.device), 0
        for step, (inputs, targets) in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = self.task.loss(self.model(inputs), targets)
            loss.backward()  # type: ignore[no-untyped-call]
            if clip := self.experiment.training.grad_clip:
                torch.nn.utils.clip_grad_norm_(self.parameters.values(), clip)
            correct()
            optimizer.step()
            total_loss.add_(loss.detach(), alpha=len(targets))  # .item() would make a GPU wait
            samples += len(targets)
            on_step(step)
        return total_loss.item() / samples

    def _corrector(self, correction: Correction | None) -> Callable[[], None]:
        if not correction:
            return lambda: None
        parts = self.layout.unflatten(correction.offset)
        # Each offset takes its parameter's device and memory layout.
        offsets: list[tuple[Tensor, Tensor]] = [
            (p, torch.empty_like(p).copy_(parts[name])) for name, p in self.parameters.items()
        ]

        @torch.no_grad()
        def correct() -> None:
            for parameter, offset in offsets:
                if parameter.grad is not None:
                    parameter.grad += offset
                    if correction.pull:
                        parameter.grad.add_(parameter, alpha=correction.pull)

        return correct
