"""Centralised training, cut into rounds that see as many samples as the federation's would.

It is one unbroken run of SGD: momentum carries over, and an epoch goes on into the next round.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ...common import seeds
from ...common.data.catalog import Labels
from ...common.data.partition import WITHHELD, Partition
from ...common.device import seed_device
from ...common.errors import FedloomError
from ...common.updates.layout import attach_extras, detach_extras
from ...common.updates.weights import decode, encode, load_weights, weights_of
from ...server.coordination.driver import Driver
from ...server.coordination.sampling import planned_samples
from ...server.evaluation.scores import Row
from ...server.round import GlobalState, Rules
from ...server.run import Play
from ..simulation.jobs import Material, Setup, trainer_for
from ..simulation.pool import Pool


def centralised_round(pool: Pool, setup: Setup, split: Partition) -> Play:
    rows, experiment = np.flatnonzero(split.owner != WITHHELD), setup.experiment

    async def play(driver: Driver, rules: Rules, state: GlobalState) -> tuple[GlobalState, Row]:
        number, momentum = state.round + 1, dict(state.strategy)
        start = int(momentum.pop("seen", 0))
        samples = planned_samples(rules.samples, number, experiment)
        span = range(start, start + samples * experiment.training.local_epochs)
        payload = encode(attach_extras(state.weights, momentum))
        loss, payload = await pool.run(Stretch(setup, rows, number, span, payload))
        if not math.isfinite(loss):
            raise FedloomError(
                f"Training exploded in round {number}. Lower --lr, or set --grad-clip."
            )
        weights, momentum = detach_extras(decode(payload))
        after = GlobalState(number, weights, momentum | {"seen": torch.tensor(span.stop)})
        return after, {"train_loss": loss, "participants": 1, "dropped": 0, "samples": samples}

    return play


@dataclass(frozen=True)
class Stretch:
    """Training on the positions `span` of an endless sequence of epochs over `rows`."""

    setup: Setup
    rows: Labels
    round: int
    span: range
    payload: bytes  # the weights and their momentum

    def __call__(self, material: Material) -> tuple[float, bytes]:
        experiment, trainer = self.setup.experiment, trainer_for(self.setup, material.parts)
        settings = experiment.training
        weights, momentum = detach_extras(decode(self.payload))
        load_weights(trainer.model, weights)
        optimizer = trainer.new_optimizer(experiment.lr_in(self.round))
        for name, values in momentum.items():
            parameter = trainer.parameters[name]
            optimizer.state[parameter]["momentum_buffer"] = torch.empty_like(parameter).copy_(
                values
            )

        seed, size = experiment.schedule.seed, len(self.rows)
        epochs = [
            seeds.generator(seed, "epoch", epoch).permutation(size)
            if settings.shuffle
            else np.arange(size)
            for epoch in range(self.span.start // size, math.ceil(self.span.stop / size))
        ]
        order = np.concatenate(epochs)[self.span.start % size :][: len(self.span)]
        rng = seeds.generator(seed, "batches", self.round)
        seed_device(trainer.device, seeds.derive(seed, "dropout", self.round))
        shard = material.source.shard(self.rows, experiment)
        parts = _even_batches(order, settings.batch_size)
        batches = (b for part in parts for b in shard.batches_in(*part, trainer.device, rng))
        loss = trainer.descend(batches, optimizer)

        momentum = {
            name: optimizer.state[parameter]["momentum_buffer"].contiguous()
            for name, parameter in trainer.parameters.items()
            if "momentum_buffer" in optimizer.state[parameter]
        }
        return loss, encode(attach_extras(weights_of(trainer.model), momentum))


def _even_batches(order: Labels, most: int) -> list[tuple[Labels, int]]:
    """Runs of `order`, each with its batch size. The sizes differ by one at most.

    A round ends anywhere. Were the remainder a batch of its own, a full step on one image could
    come just before evaluation, which can cost ten points on CIFAR-10.
    """
    size, larger = divmod(len(order), math.ceil(len(order) / most))
    cut = larger * (size + 1)
    return [(part, n) for part, n in ((order[:cut], size + 1), (order[cut:], size)) if len(part)]
