"""The server's own passes over data: scoring the global model, and recalibrating BatchNorm."""

import math

import torch
from torch import nn

from ...common.host import cores
from ...common.settings import MODEL_NAMES, Experiment, Machine
from ...common.tasks.task import EVALUATION_BATCH, Shard, Task
from ...common.updates.weights import Weights, load_weights, weights_of

MOST_LANES = 8  # each holds a batch's activations


def lanes_for(experiment: Experiment, machine: Machine, device: torch.device) -> int:
    """Clients wait during evaluation, so it may use every core: but not with a user's model,
    which may not be safe to call from two threads."""
    shareable = device.type == "cpu" and experiment.model.model in MODEL_NAMES
    return min(max(cores() // machine.threads, 1), MOST_LANES) if shareable else 1


def evaluate(
    task: Task, model: nn.Module, weights: Weights, test: Shard, device: torch.device, lanes: int
) -> dict[str, float]:
    load_weights(model, weights)
    scores = task.score(model, test, device, detailed=True, lanes=lanes)
    return {f"test_{name}": score for name, score in scores.items()}


def recalibrate(model: nn.Module, weights: Weights, data: Shard, device: torch.device) -> Weights:
    """Measure BatchNorm's statistics afresh: the clients' mean describes their models, not this."""
    load_weights(model, weights)
    # The batches weigh the same, so they are made about the same size.
    size = math.ceil(len(data) / math.ceil(len(data) / EVALUATION_BATCH))
    torch.optim.swa_utils.update_bn(data.batches(size, device), model)
    statistics = ("running_mean", "running_var")
    return weights | {n: t for n, t in weights_of(model).items() if n.endswith(statistics)}
