"""A training loop that trains several simulated clients at once, as one batched model.

The clients that train together are called a *stack*.

Every parameter gets a first dimension with an entry for each client, and `torch.vmap` runs the
model on all of them at once. The loop follows `Trainer.train_batches` step for step, so the two
agree to rounding. Clients may differ in size:

- A short batch is padded with copies of its last sample, which the loss ignores.
- The clients with the most steps come first, so those that still train are the first rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...client.trainer import Trainer
from ...common.data.catalog import Indices
from ...common.data.item_stats import IGNORE_INDEX
from ...common.data.shard import Batch, OnStep
from ...common.strategies.fedavg import Correction
from ...common.tasks.forward import ForwardResult
from ...common.tasks.loss import Objective
from .client_randomness import ClientGenerators, PerClientDropoutMode

# Takes the contents of some batches, and positions that count through all of their samples.
# Returns the inputs and the targets at those positions.
Gather = Callable[[list[Any], Indices], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class StackedClient:
    """One client's inputs for a round in which several clients train at once with `vmap`."""

    batches: Iterator[Batch]
    steps: int
    generators: ClientGenerators
    correction: Correction | None = None
    logit_offsets: Tensor | None = None


def gather_pairs(contents: list[Any], positions: Indices) -> tuple[Tensor, Tensor]:
    """Pick samples from batches that are pairs of an input tensor and a target tensor."""
    inputs, targets = (torch.cat(column) for column in zip(*contents, strict=True))
    index = torch.from_numpy(positions).to(inputs.device)
    return inputs[index], targets[index]


def train_stack(
    trainer: Trainer,
    start: Tensor,
    clients: Sequence[StackedClient],
    lr: float,
    gather: Gather = gather_pairs,
    on_step: OnStep = lambda done: None,
) -> tuple[Tensor, list[float]]:
    """Train several simulated clients at once with `torch.vmap`, all from the same parameters.

    `start` has those parameters, as a vector on the training device.

    `clients` must be in descending order of their steps. Returns a matrix with each client's
    trained parameters in a row, and each client's mean training loss.
    """
    model = trainer.model.for_training()
    optimizer = _StackedSGD(trainer, start, clients, lr)
    generators = [client.generators for client in clients]
    given = [client.logit_offsets for client in clients if client.logit_offsets is not None]
    offsets = torch.stack(given).to(start.device) if given else None
    loss_sums, loss_samples = start.new_zeros(2, len(clients))

    @torch.vmap
    def forward(parameters: dict[str, Tensor], inputs: Tensor) -> Any:
        return torch.func.functional_call(model, parameters, (inputs,), tie_weights=False)

    for step in range(clients[0].steps):
        batches = [next(client.batches) for client in clients if step < client.steps]
        active = len(batches)
        sizes = [batch.size for batch in batches]
        ends = np.cumsum(sizes)[:, None]
        positions = np.minimum(ends - np.c_[sizes] + np.arange(max(sizes)), ends - 1)
        inputs, targets = (
            tensor.view(*positions.shape, *tensor.shape[1:])
            for tensor in gather([batch.content for batch in batches], positions.ravel())
        )

        parameters = optimizer.parameters(active)
        with PerClientDropoutMode(generators, sizes):
            outputs = forward(parameters, inputs)
        losses = _losses(trainer.objective, outputs, targets, sizes, offsets)
        gradients = torch.autograd.grad(losses.sum(), [*parameters.values()], allow_unused=True)
        optimizer.step(dict(zip(parameters, gradients, strict=True)), active)

        samples = start.new_tensor(sizes).masked_fill_(losses.isnan(), 0)
        loss_sums[:active] += losses.detach().masked_fill(losses.isnan(), 0) * samples
        loss_samples[:active] += samples
        on_step((step + 1) / clients[0].steps)
    return optimizer.as_matrix(), (loss_sums / loss_samples).tolist()


def _losses(
    objective: Objective, outputs: Tensor, targets: Tensor, sizes: list[int], offsets: Tensor | None
) -> Tensor:
    """Return each client's mean loss on its batch, without the padding."""
    if not objective.loss and (outputs.ndim, targets.ndim, targets.dtype) == (3, 2, torch.int64):
        slots = torch.arange(targets.shape[1], device=targets.device)
        labels = targets.masked_fill(slots >= targets.new_tensor(sizes)[:, None], IGNORE_INDEX)
        logits = outputs if offsets is None else outputs + offsets[: len(sizes), None]
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(1) / (labels != IGNORE_INDEX).sum(1)
    # Any other loss need not be a mean over the samples, so it is called for each client.
    by_client = []
    for index, (output, target, size) in enumerate(zip(outputs, targets, sizes, strict=True)):
        own = objective if offsets is None else replace(objective, logit_offsets=offsets[index])
        by_client.append(own(ForwardResult(output[:size], target[:size])).reshape(()))
    return torch.stack(by_client)


class _StackedSGD:
    """An SGD optimizer for several clients at once, whose parameters are stacked in tensors.

    It applies gradient clipping and the strategy's gradient correction to each client separately.
    """

    def __init__(
        self, trainer: Trainer, start: Tensor, clients: Sequence[StackedClient], lr: float
    ) -> None:
        self._settings = trainer.experiment.training
        self._entries = list(trainer.model.layout.entries_of_kind("parameter"))
        self._lr = lr
        self._shape = len(clients), len(start)
        self._weights = self._split(start.expand(self._shape))
        self._momenta: dict[str, Tensor] = {}
        if self._settings.momentum:
            self._momenta = {name: torch.zeros_like(w) for name, w in self._weights.items()}
        self._offsets: dict[str, Tensor] = {}
        if any(client.correction for client in clients):
            none = Correction(torch.zeros(len(start)))
            corrections = [client.correction or none for client in clients]
            offsets = torch.stack([each.offset.to(start) for each in corrections])
            self._offsets = self._split(offsets)
            self._pulls = start.new_tensor([each.pull for each in corrections])

    def parameters(self, active: int) -> dict[str, Tensor]:
        """Return the parameters of the first `active` clients, ready for a backward pass."""
        return {name: w[:active].detach().requires_grad_() for name, w in self._weights.items()}

    def step(self, gradients: dict[str, Tensor | None], active: int) -> None:
        """Update the first `active` clients' parameters. One with no gradient stays as it is."""
        settings = self._settings
        known = {name: gradient for name, gradient in gradients.items() if gradient is not None}
        if settings.grad_clip:
            squares = sum(g.reshape(active, -1).square().sum(1) for g in known.values())
            factors = (settings.grad_clip / (squares**0.5 + 1e-6)).clamp(max=1)
            known = {name: g * _by_client(factors, g) for name, g in known.items()}
        for name, gradient in known.items():
            weight = self._weights[name][:active]
            if self._offsets:
                gradient = gradient + self._offsets[name][:active]
                gradient.addcmul_(weight, _by_client(self._pulls[:active], weight))
            if settings.weight_decay:
                gradient = gradient.add(weight, alpha=settings.weight_decay)
            if settings.momentum:
                momentum = self._momenta[name][:active]
                gradient = torch.add(gradient, momentum, alpha=settings.momentum, out=momentum)
            weight.sub_(gradient, alpha=self._lr)

    def as_matrix(self) -> Tensor:
        """Return each client's parameters as one row, in the order of the model's layout."""
        matrix = next(iter(self._weights.values())).new_empty(self._shape)
        for entry in self._entries:
            weight = self._weights[entry.name]
            matrix[:, entry.span].view_as(weight).copy_(weight)
        return matrix

    def _split(self, matrix: Tensor) -> dict[str, Tensor]:
        """Copy a matrix with a row for each client into a tensor for each parameter."""
        tensors = {}
        for entry in self._entries:
            tensor = matrix[:, entry.span].view(len(matrix), *entry.shape)
            if len(entry.shape) == 2:  # A linear layer's gradient comes transposed under vmap.
                tensors[entry.name] = tensor.mT.clone(memory_format=torch.contiguous_format).mT
            else:
                tensors[entry.name] = tensor.clone(memory_format=torch.contiguous_format)
        return tensors


def _by_client(values: Tensor, like: Tensor) -> Tensor:
    """Reshape one value per client to broadcast over a tensor whose first axis is the client."""
    return values.view(-1, *[1] * (like.ndim - 1))
