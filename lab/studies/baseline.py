"""The centralized baseline: training on all the data in one place, for comparison.

It is one unbroken run of SGD, cut into rounds that each see as many samples as a federated round
would. Momentum carries over, and an epoch continues into the next round.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ...common import seeds
from ...common.advice import advise, lower, turn_on
from ...common.data.catalog import Labels
from ...common.data.holdout import split_rows
from ...common.data.partition import WITHHELD
from ...common.data.shard import even_batches
from ...common.device import seed_everything
from ...common.errors import FedloomError
from ...common.federation import Federation
from ...common.job import GlobalState, Row
from ...common.updates.weights import Weights, weights_of
from ...server.coordination.sampling import planned_samples
from ...server.jobs.training import TrainingContext, TrainingJob
from ...server.run import Run
from ..simulation.pool import Pool
from ..simulation.virtual_clients import simulate
from ..simulation.work_items import WorkerData, WorkerSetup, trainer_for

# The checkpoint keeps each parameter's momentum under its name, and these two beside them.
ATTRIBUTES = ".attributes"
SAMPLES_SEEN = "seen"


async def run_simulation(run: Run, pool: Pool, setup: WorkerSetup, engine: str = "auto") -> None:
    """Execute a run on the pool: federated, or centralized if its settings say so."""
    is_baseline = run.experiment.baseline.centralised
    job = BaselineJob(run.context, pool, setup) if is_baseline else None
    await simulate(run, pool, setup, job, engine)


class BaselineJob(TrainingJob):
    """Trains on the pooled data of all shards, without asking any client."""

    def __init__(self, context: TrainingContext, pool: Pool, setup: WorkerSetup) -> None:
        super().__init__(context)
        assert context.data.partition, "a simulation has all the data"
        self._rows = np.flatnonzero(context.data.partition.owner != WITHHELD)
        if self.experiment.data.validation and context.data.train:
            shards = map(context.data.partition.rows, range(self.experiment.data.clients))
            parts = [split_rows(context.data.train, rows, self.experiment)[0] for rows in shards]
            self._rows = np.sort(np.concatenate(parts))
        self._pool = pool
        self._setup = setup

    async def train_round(
        self, federation: Federation, state: GlobalState
    ) -> tuple[GlobalState, Row]:
        """Train centrally on as many samples as all clients would use in one federated round."""
        number = state.round + 1
        momentum = dict(state.strategy)
        start = int(momentum.pop(SAMPLES_SEEN, 0))
        attributes = momentum.pop(ATTRIBUTES, torch.empty(0)).numpy().tobytes()
        sizes = self.context.sample_counts.samples
        samples = planned_samples(sizes, number, self.experiment)
        trained = list(map(self.experiment.training.samples_in_round, sizes))
        span = range(start, start + planned_samples(trained, number, self.experiment))
        before = SgdState(state.weights, momentum, attributes)
        item = CentralizedRound(self._setup, self._rows, number, span, before)
        loss, after = await self._pool.run(item)
        if not math.isfinite(loss):
            advice = advise(self.experiment, lower("lr"), turn_on("grad_clip"), lower("grad_clip"))
            raise FedloomError(f"Training exploded in round {number}. {advice}")

        saved = after.momentum | {SAMPLES_SEEN: torch.tensor(span.stop)}
        if after.attributes:
            saved[ATTRIBUTES] = torch.frombuffer(bytearray(after.attributes), dtype=torch.uint8)
        metrics = {"train_loss": loss, "participants": 1, "dropped": 0, "samples": samples}
        return GlobalState(number, after.weights, saved), metrics


@dataclass(frozen=True)
class SgdState:
    """What centralized training carries from one round to the next."""

    weights: Weights
    momentum: Weights
    attributes: bytes  # The model's attributes outside its state_dict.


@dataclass(frozen=True)
class CentralizedRound:
    """A request to a worker process to train one round of the centralized baseline.

    The baseline trains on all data in one place. Think of its samples as one long list, epoch after
    epoch. `span` is the range of positions in that list that this round trains on.
    """

    setup: WorkerSetup
    rows: Labels
    round: int
    span: range
    state: SgdState

    def __call__(self, worker_data: WorkerData) -> tuple[float, SgdState]:
        """Train a round of the centralized baseline, and return the mean loss and new state."""
        experiment = self.setup.experiment
        trainer = trainer_for(self.setup, worker_data)
        model = trainer.model
        model.load_tensors(self.state.weights)
        model.attributes.restore(self.state.attributes)
        optimizer = trainer.new_optimizer(experiment.lr_in_round(self.round))
        for name, values in self.state.momentum.items():
            parameter = model.parameters[name]
            buffer = torch.empty_like(parameter).copy_(values)
            optimizer.state[parameter]["momentum_buffer"] = buffer

        seed = experiment.schedule.seed
        rng = seeds.generator(seed, "batches", self.round)
        seed_everything(trainer.device, seeds.derive(seed, "dropout", self.round))
        shard = worker_data.source.shard(self.rows, experiment)
        # A round can end anywhere, so the batches are made even and none is left tiny.
        parts = even_batches(self._order(), experiment.training.batch_size)
        batches = (b for part in parts for b in shard.batches_at(*part, trainer.device, rng))
        with trainer.task.rng_lock():
            metrics, _ = trainer.train_batches(
                batches, optimizer, on_step=worker_data.on_step, offsets=shard.logit_offsets()
            )

        momentum = {
            name: optimizer.state[parameter]["momentum_buffer"].float().cpu().contiguous()
            for name, parameter in model.parameters.items()
            if "momentum_buffer" in optimizer.state[parameter]
        }
        state = SgdState(weights_of(model.module), momentum, model.attributes.changes())
        return metrics["loss"], state

    def _order(self) -> Labels:
        """Return the samples that this round trains on, in order, as indices into `self.rows`.

        A round may start or end in the middle of an epoch. If shuffling is on, each epoch has its
        own random order.
        """
        experiment = self.setup.experiment
        size = len(self.rows)
        epochs = [
            seeds.generator(experiment.schedule.seed, "epoch", epoch).permutation(size)
            if experiment.training.shuffle
            else np.arange(size)
            for epoch in range(self.span.start // size, math.ceil(self.span.stop / size))
        ]
        return np.concatenate(epochs)[self.span.start % size :][: len(self.span)]
