"""Centralised training, cut into rounds that see as many samples as the federation's would.

It is one unbroken run of SGD: momentum carries over, and an epoch goes on into the next round.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ...common import seeds
from ...common.data.catalog import Labels
from ...common.data.partition import WITHHELD
from ...common.data.shard import even_batches
from ...common.device import seed_device
from ...common.errors import FedloomError
from ...common.updates.layout import attach_extras, detach_extras
from ...common.updates.weights import decode, encode, weights_of
from ...server.coordination.driver import Driver
from ...server.coordination.sampling import planned_samples
from ...server.round import Parts
from ...server.run import Play, Run
from ...server.state import GlobalState, Row
from ..simulation.jobs import Material, Setup, trainer_for
from ..simulation.pool import Pool
from ..simulation.virtual_clients import simulate

ATTRIBUTES = ".attributes"  # No parameter's name begins with a dot.


async def simulate_or_centralise(run: Run, pool: Pool, setup: Setup) -> None:
    """Carry `run` to its end on the pool: federated, or in one place if its settings say so."""
    if setup.experiment.mode.centralised:
        run.play = _centralised_round(run, pool, setup)
    await simulate(run, pool, setup)


def _centralised_round(run: Run, pool: Pool, setup: Setup) -> Play:
    assert run.problem.split, "a simulation has all the data"
    rows, experiment = np.flatnonzero(run.problem.split.owner != WITHHELD), setup.experiment

    async def play(driver: Driver, parts: Parts, state: GlobalState) -> tuple[GlobalState, Row]:
        number, momentum = state.round + 1, dict(state.strategy)
        start = int(momentum.pop("seen", 0))
        attributes = momentum.pop(ATTRIBUTES, torch.empty(0)).numpy().tobytes()
        samples = planned_samples(run.sample_counts.samples, number, experiment)
        span = range(start, start + samples * experiment.training.local_epochs)
        payload = encode(attach_extras(state.weights, momentum))
        stretch = Stretch(setup, rows, number, span, payload, attributes)
        loss, payload, attributes = await pool.run(stretch)
        if not math.isfinite(loss):
            raise FedloomError(
                f"Training exploded in round {number}. Lower --lr, or set --grad-clip."
            )
        weights, momentum = detach_extras(decode(payload))
        if attributes:
            momentum[ATTRIBUTES] = torch.frombuffer(bytearray(attributes), dtype=torch.uint8)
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
    attributes: bytes  # the model's, outside its state_dict

    def __call__(self, material: Material) -> tuple[float, bytes, bytes]:
        experiment, trainer = self.setup.experiment, trainer_for(self.setup, material.code)
        settings = experiment.training
        weights, momentum = detach_extras(decode(self.payload))
        trainer.model.put(weights)
        trainer.model.attributes.restore(self.attributes)
        optimizer = trainer.new_optimizer(experiment.lr_in(self.round))
        for name, values in momentum.items():
            parameter = trainer.model.parameters[name]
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
        parts = even_batches(order, settings.batch_size)  # A round ends anywhere.
        batches = (b for part in parts for b in shard.batches_in(*part, trainer.device, rng))
        with trainer.task.alone():
            descent = trainer.descend(
                batches, optimizer, on_step=material.on_step, offsets=shard.offsets()
            )

        momentum = {
            name: optimizer.state[parameter]["momentum_buffer"].contiguous()
            for name, parameter in trainer.model.parameters.items()
            if "momentum_buffer" in optimizer.state[parameter]
        }
        payload = encode(attach_extras(weights_of(trainer.model.module), momentum))
        return descent[0]["loss"], payload, trainer.model.attributes.changes()
