"""Attacks that a hostile client carries out on its own, for studies of robust aggregation.

Those in which attackers collude are in `server/aggregation/collusion.py`. Only parameters are
attacked: a BatchNorm variance with its sign flipped would make every output NaN, which says nothing
about an aggregator.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import seeds
from ..data.item_stats import target_key, target_of
from ..data.shard import Batch, Shard
from ..errors import InputError
from .round_inputs import ClientRoundInputs
from .transforms import Transform


@dataclass(frozen=True)
class SignFlipAttack(Transform):
    """An attack that reverses and scales the update: delta <- -scale * delta."""

    scale: float
    parameters: int

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        delta[: self.parameters] *= -self.scale
        return delta


@dataclass(frozen=True)
class NoiseAttack(Transform):
    """An attack that replaces each value of the update by a draw from N(0, scale^2)."""

    scale: float
    parameters: int
    seed: int

    def apply(self, delta: Tensor, turn: ClientRoundInputs) -> Tensor:
        rng = seeds.generator(self.seed, "attack", turn.request.round, turn.key)
        delta[: self.parameters] = torch.from_numpy(rng.normal(0, self.scale, self.parameters))
        return delta


def flip_labels(shard: Shard, num_classes: int) -> Shard:
    """Return a copy of the shard in which each label y becomes num_classes - 1 - y."""
    offsets = shard.logit_offsets()
    flipped_offsets = None if offsets is None else offsets.flip(0)
    return shard.with_transform(partial(_flip_batch, num_classes), logit_offsets=flipped_offsets)


def _flip_batch(num_classes: int, batch: Batch) -> Batch:
    content = batch.content
    if not (num_classes and isinstance(labels := target_of(content), Tensor)):
        raise InputError("label-flip needs labels that are classes. Choose another attack.")
    flipped = torch.where(labels < 0, labels, num_classes - 1 - labels)
    if isinstance(content, Mapping):
        return Batch({**content, target_key(content): flipped}, batch.size)
    parts = *content[:-1], flipped
    return Batch(content._make(parts) if hasattr(content, "_make") else parts, batch.size)
