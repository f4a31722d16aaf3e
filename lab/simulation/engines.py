"""Choosing how a simulation trains its clients: one after another, or stacked into one model.

The choice follows from the settings, the model, the data and the device, and never from a timing.
The two engines round differently, so a run keeps the engine with which it began.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ...client.trainer import Trainer
from ...common.data.catalog import Labels
from ...common.data.shard import Batch, Shard
from ...common.data.source import make_client_shards
from ...common.device import seed_everything, seeded
from ...common.errors import InputError
from ...common.text import sanitize
from ...server.coordination.sampling import participation
from ...server.run import Run
from ...server.storage.engine_note import note_engine, stored_engine
from .batched_sgd import StackedClient, train_stack
from .client_randomness import ClientGenerators
from .cohort_training import why_not_a_vector
from .pool import Pool
from .work_items import WorkerData, WorkerSetup, new_trainer, trainer_for

MIN_COHORT = 32  # With fewer clients in a round, `auto` takes the sequential engine.
# On a CPU, batching saves only the overhead of each operation. That matters if a step is small:
# if the parameters times the batch size are at most this many.
MAX_STEP_SIZE = 1 << 21
MAX_STACK = 64  # The number of clients in one stack, so that a cohort can use several workers.
CPU_STACK_VALUES = 1 << 22  # The most parameters in one stack, of all its clients together.
GPU_STACK_VALUES = 1 << 27


@dataclass(frozen=True)
class Engine:
    """Whether a simulation trains its clients one by one or batched, and the reason for that."""

    name: str
    reason: str
    stack_size: int = 1  # The most clients that train as one model.

    def stacks(self, samples: Mapping[int, int]) -> list[list[int]]:
        """Split a round's clients into groups, each of which trains at once as one batched model.

        `samples` maps each client's shard to its number of samples. Clients of similar size are
        grouped together. The groups do not depend on the number of workers, so neither does the
        result of training.
        """
        shards = sorted(samples, key=lambda shard: (-samples[shard], shard))
        count = math.ceil(len(shards) / self.stack_size)
        bounds = (len(shards) * index // count for index in range(count + 1))
        return [shards[start:stop] for start, stop in itertools.pairwise(bounds)]


def stack_size(trainer: Trainer) -> int:
    """Return how many clients can train at once in one batched model, given its size.

    It is 0 for a very large model.
    """
    values = CPU_STACK_VALUES if trainer.device.type == "cpu" else GPU_STACK_VALUES
    return min(values // max(trainer.model.layout.size, 1), MAX_STACK)


async def choose_engine(run: Run, pool: Pool, setup: WorkerSetup, wanted: str) -> Engine:
    """Choose whether a simulation trains its clients one by one or batched with `vmap`.

    That choice is the engine, and is recorded for the checkpoint. `wanted` is the setting `engine`.

    Raises:
        InputError: If the user wants an engine that the run cannot have.
    """
    stored = stored_engine(run.checkpoint)
    if stored and wanted not in ("auto", stored):
        raise InputError(
            f"{run.folder.path} was trained with the {stored} engine, and the {wanted} one rounds "
            "differently. Leave out --engine, or choose another --out."
        )
    name = stored or wanted
    reason = "the run began with it" if stored else "you chose it"
    engine = Engine("sequential", reason)
    if name != "sequential" and not run.finished:
        engine = await _batched_if_possible(run, pool, setup, reason if name == "batched" else "")
        if name == "batched" and engine.name != name:
            raise InputError(
                f"The batched engine cannot train this run, since {engine.reason}. Use --engine "
                "sequential."
            )
    if not run.finished:
        note_engine(run.folder.journal, run.checkpoint, engine.name, is_given=wanted != "auto")
        if not (run.experiment.fit.is_exact or run.experiment.baseline.centralised):
            run.events.emit("engine", f"Engine: {engine.name}, since {engine.reason}.")
    return engine


async def _batched_if_possible(run: Run, pool: Pool, setup: WorkerSetup, why_given: str) -> Engine:
    experiment = run.experiment
    if experiment.fit.is_exact or experiment.baseline.centralised:
        return Engine("sequential", "no client trains by SGD")
    cohort = round(participation(1, experiment) * experiment.data.clients, 6)
    if cohort < MIN_COHORT and not why_given:
        return Engine("sequential", f"a round has fewer than {MIN_COHORT} clients")
    if experiment.data.defaults_version == 1 and not why_given:
        return Engine("sequential", "the run has the defaults of the first release")
    if experiment.schedule.buffer:
        return Engine("sequential", "buffered rounds ask one client at a time")
    assert run.data.partition
    largest = int(np.argmax(run.sample_counts.samples))
    return await pool.run(BatchingCheck(setup, run.data.partition.rows(largest), why_given))


@dataclass(frozen=True)
class BatchingCheck:
    """A test, run on a worker, of whether a run's clients can be trained batched with `vmap`.

    It returns the batched engine if so, and otherwise the sequential one with the reason.
    """

    setup: WorkerSetup
    rows: Labels  # Those of the largest shard.
    why_given: str  # If it is not empty, the batched engine is taken even where it is slower.

    def __call__(self, data: WorkerData) -> Engine:
        trainer = trainer_for(self.setup, data)
        obstacle = why_not_a_vector(trainer) or _why_not_plain_sgd(trainer)
        if not (obstacle or self.why_given):
            obstacle = _why_no_faster(trainer)
        if not obstacle:
            shard = make_client_shards(data.source, self.rows, self.setup.experiment)[0]
            with seeded(0, trainer.device):
                obstacle = _why_engines_disagree(new_trainer(self.setup, data), shard)
        if obstacle:
            return Engine("sequential", obstacle)
        reason = self.why_given or "a round has many clients, and the model is small"
        return Engine("batched", reason, max(stack_size(trainer), 1))


def _why_not_plain_sgd(trainer: Trainer) -> str | None:
    settings = trainer.experiment.training
    if trainer.task.code.optimizer or settings.optimizer != "sgd":
        return "only the default optimizer, sgd, can be batched"
    if trainer.task.training_step or trainer.strategy.overrides("penalty"):
        return "training_step and a strategy's penalty cannot be batched"
    if settings.precision != "fp32":
        return f"precision {settings.precision} cannot be batched"
    return None


def _why_no_faster(trainer: Trainer) -> str | None:
    if trainer.device.type != "cpu":
        return "the batched engine is untested on a GPU"
    if any(isinstance(each, nn.modules.conv._ConvNd) for each in trainer.model.module.modules()):
        return "a CPU is slower at batched convolutions"
    if trainer.model.layout.size * trainer.experiment.training.batch_size > MAX_STEP_SIZE:
        return "on a CPU, only smaller models or batches gain from batching"
    return None


def _why_engines_disagree(trainer: Trainer, shard: Shard) -> str | None:
    """Return why batched and one-by-one training of clients give different results, if they do.

    Two clients are trained for two steps in each way.

    This finds whatever `torch.vmap` cannot run, and models whose samples affect each other.
    """
    settings = trainer.experiment.training
    model = trainer.model
    initial = model.weights()
    start = model.layout.flatten(initial)
    try:
        epoch = shard.batches(settings.batch_size, trainer.device, np.random.RandomState(0))
        full = next(epoch)
        if not (isinstance(full.content, tuple | list) and len(full.content) == 2):
            return "its batches are not pairs of inputs and targets"
        size = math.ceil(full.size / 2)
        half = Batch([tensor[:size] for tensor in full.content], size)
        rounds = [full, half], [half, full]
        clients = [
            StackedClient(iter(batches), 2, ClientGenerators(seed, trainer.device))
            for seed, batches in enumerate(rounds)
        ]
        batched, _ = train_stack(trainer, start.to(trainer.device), clients, settings.lr)
        for seed, batches in enumerate(rounds):
            model.load_tensors(initial)
            seed_everything(trainer.device, seed)
            trainer.train_batches(batches, trainer.new_optimizer(settings.lr))
            expected = model.layout.flatten(model.weights())
            tolerance = 1e-3 * torch.dist(expected, start) + 1e-6 * torch.linalg.norm(start)
            if expected.isfinite().all() and not batched[seed].cpu().dist(expected) <= tolerance:
                return "the model trains differently in a stack, as if its samples interact"
    except Exception as error:
        cause = sanitize(" ".join(str(error).split()).partition(". ")[0], 150).rstrip(".")
        return f"a trial under torch.vmap raised {type(error).__name__}: {cause}"
    if changed := model.attributes.changed_names():
        return f"training changes the model's attribute {changed[0]}"
    return None
