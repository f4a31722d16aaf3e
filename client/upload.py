"""An update's way out of a client: clip, add noise, and then compress or mask."""

import math
import os
from dataclasses import replace

import torch

from ..common.errors import Refused
from ..common.privacy import noise
from ..common.settings import NOISE_RANGE, CompressionSettings, Experiment
from ..common.updates.checks import Bounds, checked_delta, fixed_point
from ..common.updates.codecs import compression
from ..common.updates.layout import Layout, attach_extras
from ..common.updates.weights import Weights
from ..proto import federation_pb2 as pb
from .privacy.ledger import Ledger
from .privacy.masking import Masker
from .trainer import Update

RESIDUAL = ".residual"  # kept beside the strategy's state


def noise_multiplier(request: pb.TrainRequest, ledger: Ledger | None) -> float:
    if not NOISE_RANGE[0] <= request.noise_multiplier <= NOISE_RANGE[1]:
        raise Refused("the request has no usable noise multiplier")
    return max(request.noise_multiplier, (ledger and ledger.terms.dp_floor) or 0)


def privatised(
    update: Update,
    layout: Layout,
    experiment: Experiment,
    request: pb.TrainRequest,
    shard_key: int,
    ledger: Ledger | None,
) -> Update:
    """Local differential privacy. Whatever is done to the result afterwards costs nothing more."""
    privacy, multiplier = experiment.privacy, noise_multiplier(request, ledger)
    source = noise.entropy(privacy, experiment.schedule.seed, "noise", request.round, shard_key)
    if ledger:
        ledger.spend(multiplier)
        source = os.urandom  # A server's wish for seeded noise would void this client's terms.
    delta = noise.clip(layout.delta(update.new, update.old), privacy.dp_clip)
    delta += noise.gaussian(len(delta), multiplier * privacy.dp_clip, source)
    return replace(update, new=layout.add(update.old, delta), extras={}, loss=0.0)


def compressed(
    update: Update, layout: Layout, settings: CompressionSettings, residual: torch.Tensor | None
) -> tuple[Weights, Weights]:
    """What to upload, and what to keep for the next round."""
    # Packing would hide a NaN from the server.
    checked_delta(update.new, update.old, layout, Bounds(math.inf, math.inf))
    delta = layout.flatten(update.new) - layout.flatten(update.old)
    if residual is not None:
        delta += residual
    packed, kept = compression.pack(delta, settings), {}
    if settings.compress == "topk":
        kept[RESIDUAL] = delta - compression.unpack(packed, len(delta), settings)
    buffers = {entry.name: update.new[entry.name] for entry in layout.only("buffer")}
    return attach_extras(packed | buffers, update.extras), kept


def masked(
    update: Update, layout: Layout, samples: int, request: pb.TrainRequest, masker: Masker
) -> Weights:
    """The very integers that the server would have added, under masks. It cannot check them any
    more, so the client does."""
    layout = layout.with_extras({name: len(vector) for name, vector in update.extras.items()})
    bounds = Bounds(request.masking.max_weight, request.masking.max_change)
    delta = checked_delta(attach_extras(update.new, update.extras), update.old, layout, bounds)
    if not math.isfinite(update.loss):
        raise Refused("its loss is not finite")
    most = 2**38 / samples / max(len(request.masking.sealed), 1)  # so that the sum cannot wrap
    loss = torch.tensor([update.loss], dtype=torch.float64).clamp_(-most, most)
    vector = torch.cat([fixed_point(delta, samples), fixed_point(loss, samples), torch.tensor([1])])
    masker.mask(request, vector)
    return {"masked": vector}
