"""Training a worker's share of a round's clients, with the global model loaded only once.

Both engines fill a matrix on the training device with one client's trained parameters in each row.
The sequential engine runs a real client's training loop for each row, and the batched engine trains
all rows at once. Everything before and after training is the request handler's own code.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...client.handler import HandlerOutput, RequestHandler
from ...client.trainer import Trainer
from ...common import seeds
from ...common.data.catalog import Indices
from ...common.data.holdout import split_rows
from ...common.data.user_data import UserDataSource
from ...common.device import seed_everything
from ...common.messages import GlobalModel
from ...common.strategies.fedavg import LocalRound
from ...common.updates.round_inputs import ClientRoundInputs, TrainingResult
from .batched_sgd import Gather, StackedClient, gather_pairs, train_stack
from .client_randomness import ClientGenerators
from .work_items import ClientInput, WorkerData

Member = tuple[ClientInput, RequestHandler]  # A virtual client, and the handler of its data.


def why_not_a_vector(trainer: Trainer) -> str | None:
    """Return why a model's state cannot be held in one flat float32 vector, or None if it can."""
    layout = trainer.model.layout
    if type(trainer) is not Trainer:
        return "fit and record dp have their own training loops"
    if layout.personal or trainer.strategy.overrides("personal"):
        return "the clients have personal models"
    if buffer := next(layout.entries_of_kind("buffer"), None):
        return f"the model has the buffer {buffer.name}"
    if layout.frozen or layout.tied or trainer.task.tuning:
        return "the model has frozen or tied parameters"
    parameters = trainer.model.parameters
    is_plain = parameters.keys() == {entry.name for entry in layout.entries} and all(
        (each.dtype, each.layout) == (torch.float32, torch.strided) for each in parameters.values()
    )
    if not is_plain or trainer.device.type == "mps":  # MPS has no float64 for the sums.
        return "it needs plain float32 parameters, on a CPU or with CUDA"
    return None


class CohortTrainer:
    """Trains a round's simulated clients on one worker, several at a time.

    Their trained parameters are collected in a matrix, with a row for each client.

    Args:
        trainer: The worker's trainer, for which `why_not_a_vector` returns None.
        model: The global model of the round.
        data: The worker's data.
        uploads: Whether the answers have uploads. If not, the updates are only in the matrix.
    """

    def __init__(
        self, trainer: Trainer, model: GlobalModel, data: WorkerData, *, uploads: bool
    ) -> None:
        self._trainer = trainer
        self._data = data
        self._uploads = uploads
        self._layout = trainer.model.layout
        self._old, self._received = trainer.model.load(model)
        self._start_on_cpu = self._layout.flatten(self._old)
        self.start = self._start_on_cpu.to(trainer.device)
        self._has_hooks = any(
            map(trainer.strategy.overrides, ("correction", "penalty", "revise", "finish"))
        )

    @torch.no_grad()
    def _copy_parameters(self, vector: Tensor, *, to_model: bool) -> None:
        for entry in self._layout.entries:
            parameter = self._trainer.model.parameters[entry.name]
            part = vector[entry.span].view(entry.shape)
            target, source = (parameter, part) if to_model else (part, parameter)
            target.copy_(source)

    # The sequential engine

    def train_in_turn(self, members: Sequence[Member]) -> tuple[list[HandlerOutput], Tensor]:
        """Train simulated clients one by one, and return their replies and trained parameters."""
        matrix = self.start.new_empty(len(members), len(self.start))
        answers = [
            handler.answer_with(client.request, partial(self._train_one, client, handler, row))
            for (client, handler), row in zip(members, matrix, strict=True)
        ]
        return answers, matrix

    def _train_one(
        self, client: ClientInput, handler: RequestHandler, row: Tensor
    ) -> HandlerOutput:
        turn, local = self._start_round(client, handler)
        self._copy_parameters(self.start, to_model=True)
        metrics, steps = self._trainer.train_global_model(local, handler.data.shard, turn)
        self._copy_parameters(row, to_model=False)
        return self._finish_round(handler, turn, local, steps, row, metrics)

    # The batched engine

    def train_together(self, members: Sequence[Member]) -> tuple[list[HandlerOutput], Tensor]:
        """Train simulated clients at once with `vmap`, and return their replies and parameters."""
        trainer = self._trainer
        rounds = [self._start_round(*member) for member in members]
        order = sorted(range(len(members)), key=lambda index: -rounds[index][1].steps)
        clients, gather = self._stack([members[i] for i in order], [rounds[i] for i in order])
        turn, local = rounds[0]
        seed = seeds.derive(trainer.experiment.schedule.seed, "stack", local.round, turn.key)
        seed_everything(trainer.device, seed)  # The model may draw from NumPy or `random`.
        matrix, losses = train_stack(
            trainer, self.start, clients, local.settings.lr, gather, self._data.on_step
        )
        places = np.argsort(order).tolist()
        if order != sorted(order):
            matrix = matrix[places]

        answers = []
        rows = matrix.cpu() if self._uploads else matrix
        for (client, handler), (turn, local), row, place in zip(
            members, rounds, rows, places, strict=True
        ):
            metrics = {"loss": losses[place]}
            finish = partial(self._finish_round, handler, turn, local, local.steps, row, metrics)
            if self._has_hooks:  # A hook may draw random numbers.
                finish = clients[place].generators.in_all()(finish)
            answers.append(handler.answer_with(client.request, finish))
        return answers, matrix

    def _stack(
        self, members: Sequence[Member], rounds: Sequence[tuple[ClientRoundInputs, LocalRound]]
    ) -> tuple[list[StackedClient], Gather]:
        """Prepare the inputs for training several simulated clients at once with `vmap`.

        Returns each client's batches and gradient correction, and a function that gathers the
        samples of one step for all clients.
        """
        trainer = self._trainer
        experiment = trainer.experiment
        seed = experiment.schedule.seed
        source = self._data.source
        # If a sample is always read alike, one call per step can fetch all clients' batches.
        is_pooled = not (
            isinstance(source, UserDataSource)
            or experiment.training.augments
            or experiment.attack.attack == "label-flip"
        )
        clients = []
        pooled_samples = 0
        reused = np.random.RandomState(0) if is_pooled else None
        for (_, handler), (turn, local) in zip(members, rounds, strict=True):
            shard = handler.data.shard
            correction = None
            if self._has_hooks:
                seed_everything(
                    trainer.device, seeds.derive(seed, "correction", local.round, turn.key)
                )
                correction = trainer.strategy.correction(local)
            dropout_seed = seeds.derive(seed, "dropout", local.round, turn.key)
            generators = ClientGenerators(dropout_seed, trainer.device)
            rng = seeds.generator(seed, "batches", local.round, turn.key, reuse=reused)
            if is_pooled:
                positions = shard.positions(first=pooled_samples)
                batches = iter(
                    list(positions.round_batches(local.settings, trainer.device, rng, local.round))
                )
                pooled_samples += len(shard)
            else:
                batches = shard.round_batches(local.settings, trainer.device, rng, local.round)
                if isinstance(source, UserDataSource):
                    batches = generators.draw_for(batches)
            offsets = shard.logit_offsets()
            clients.append(StackedClient(batches, local.steps, generators, correction, offsets))
        if not is_pooled:
            return clients, gather_pairs

        rows = [split_rows(source, client.rows, experiment)[0] for client, _ in members]
        pooled = source.shard(np.concatenate(rows), experiment)

        def gather(contents: list[Indices], picks: Indices) -> tuple[Tensor, Tensor]:
            positions = np.concatenate(contents)[picks]
            [batch] = pooled.batches_at(positions, len(positions), trainer.device, None)
            inputs, targets = batch.content
            return inputs, targets

        return clients, gather

    # Before and after training

    def _start_round(
        self, client: ClientInput, handler: RequestHandler
    ) -> tuple[ClientRoundInputs, LocalRound]:
        turn = handler.start_round(client.request, client.state)
        start, received = self._start_on_cpu, self._received
        if self._has_hooks:  # A hook may change its vectors in place.
            start, received = start.clone(), {name: v.clone() for name, v in received.items()}
        shard = handler.data.shard
        local = self._trainer.local_round(
            turn, self._old, start, received, shard, self._data.on_step
        )
        return turn, local

    def _finish_round(
        self,
        handler: RequestHandler,
        turn: ClientRoundInputs,
        local: LocalRound,
        steps: int,
        row: Tensor,
        metrics: dict[str, float],
    ) -> HandlerOutput:
        new = self._layout.unflatten(row) if self._uploads else {}
        trained = TrainingResult(self._old, new, {}, {}, metrics)
        return handler.finish_round(turn, self._trainer.finish_round(local, trained, steps))
