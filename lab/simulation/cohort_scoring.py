"""Scoring a classifier on many simulated clients' small holdouts, with little overhead for each.

The sequential engine calls the model once for each client, and so gets a real client's scores to
the last bit. The batched engine passes the samples of several clients through the model together.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...client.handler import HandlerOutput, scores_response
from ...client.privacy.small_scores import shareable_scores
from ...client.trainer import Trainer
from ...common import seeds
from ...common.data.shard import Shard
from ...common.device import seeded
from ...common.messages import Reply
from .work_items import ClientInput, HoldoutCache

MAX_CACHED_BYTES = 128 << 20  # Of holdouts on the training device, for one run in one worker.

Pair = tuple[Tensor, Tensor]  # A holdout's inputs and labels.


def scores_by_cross_entropy(trainer: Trainer) -> bool:
    """Return whether a run is scored only by the default cross-entropy loss and accuracy.

    That is not so if the task has its own loss, metrics, evaluation or training step. Nor is it so
    if the task has metrics that are computed over all clients together, or fine-tunes a pretrained
    model.
    """
    task = trainer.task
    has_own_scores = task.loss or task.metrics or task.evaluate or task.training_step
    return not (has_own_scores or task.pooled_metrics or task.tuning)


@dataclass(frozen=True)
class CohortScorer:
    """Scores the global model on the held-out data of many simulated clients, on one worker.

    Attributes:
        trainer: The worker's trainer, for which `scores_by_cross_entropy` is true.
        holdout_of: Returns a client's holdout.
        cache: Where to keep the holdouts, unless the user's code reads them.
        is_batched: Whether samples of several clients may pass through the model together.
        are_sites: Whether the clients withhold what real sites would.
    """

    trainer: Trainer
    holdout_of: Callable[[ClientInput], Shard]
    cache: HoldoutCache | None
    is_batched: bool
    are_sites: bool

    def score(self, clients: Sequence[ClientInput]) -> list[HandlerOutput | None]:
        """Score the model on each simulated client's holdout, and return the clients' replies.

        The entry is None for a client that this fast path cannot handle. It is then scored in the
        usual way.
        """
        trainer = self.trainer
        request = clients[0].request
        seed = trainer.experiment.schedule.seed
        seed = seeds.derive(seed, "scoring", request.round, clients[0].shard)
        seeding = seeded(seed, trainer.device) if trainer.task.runs_foreign_code else nullcontext()
        with seeding, torch.no_grad():
            pairs = [self._pair(client) for client in clients]
            scores = iter(self._scores([pair for pair in pairs if pair]))

        def answer(samples: int) -> HandlerOutput:
            own = scores_response(next(scores), samples)
            sent = shareable_scores(own, None) if self.are_sites else own
            return HandlerOutput(Reply(sent, exchange=request.exchange))

        return [answer(pair[1].shape[0]) if pair else None for pair in pairs]

    def _pair(self, client: ClientInput) -> Pair | None:
        """Return a client's holdout as one (inputs, labels) batch, or None if it is not one.

        It is not if it is empty or too large, or if its targets are not class labels.
        """
        cache = self.cache
        if cache and client.shard in cache.pairs:
            return cache.pairs[client.shard]
        holdout = self.holdout_of(client)
        size = self.trainer.task.evaluation_batch
        pair = None
        if 0 < len(holdout) <= size:
            batch = next(holdout.batches(size, self.trainer.device))
            inputs, labels = batch.content
            if labels.dtype == torch.int64 and labels.shape == (len(holdout),):
                pair = (inputs, labels) if labels.min() >= 0 else None
        if cache and cache.size < MAX_CACHED_BYTES:
            cache.pairs[client.shard] = pair
            cache.size += pair[0].nbytes if pair else 0
        return pair

    def _scores(self, pairs: Sequence[Pair]) -> list[dict[str, float]]:
        if not pairs:
            return []
        model = self.trainer.model.module.eval()
        inputs, labels = zip(*pairs, strict=True)
        sizes = [each.shape[0] for each in labels]
        all_labels = torch.cat(labels)
        if self.is_batched:
            batches = torch.split(torch.cat(inputs), 4 * self.trainer.task.evaluation_batch)
            logits = torch.cat([model(batch) for batch in batches])
            sample_losses = functional.cross_entropy(logits, all_labels, reduction="none").tolist()
            losses = [
                total / size for total, size in zip(_sums(sample_losses, sizes), sizes, strict=True)
            ]
        else:
            outputs = [model(batch) for batch in inputs]
            losses = torch.stack(list(map(functional.cross_entropy, outputs, labels))).tolist()
            logits = torch.cat(outputs)
        correct = _sums((logits.argmax(1) == all_labels).tolist(), sizes)
        return [
            {"loss": loss, "accuracy": hits / size}
            for loss, hits, size in zip(losses, correct, sizes, strict=True)
        ]


def _sums(values: list[float], sizes: Sequence[int]) -> list[float]:
    """Split `values` into consecutive segments of the given lengths, and sum each segment."""
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [sum(values[start:stop]) for start, stop in bounds]
