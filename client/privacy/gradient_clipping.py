"""Ways to compute the sum of the records' clipped gradients, which each step of DP-SGD needs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...common.data.catalog import Labels
from ...common.data.shard import Batch, Shard
from ...common.privacy import noise
from ...common.privacy.accountant import import_dp_library
from ...common.tasks.forward import forward
from ..trainer import Trainer

# Limits on one microbatch, which is the records that pass through the model together.
MAX_MICROBATCH_RECORDS = 256
MAX_MICROBATCH_INPUT_VALUES = 1 << 18
MAX_MICROBATCH_GRADIENT_VALUES = 1 << 25
MAX_GROUP_BATCH = 32  # A larger group passes through the model in parts.

Penalty = Callable[[nn.Module, Any], Tensor | None]


class PerSampleClipping:
    """Computes and clips the gradient of one record at a time.

    Code that sees a single record cannot mix two, so this is correct for any model and any loss.

    Args:
        trainer: The trainer whose model, loss and clipping norm are used.
        data: The client's records.
        penalty: Returns a strategy's term to add to a record's loss, or None.
        on_microbatch: Is called after each pass through the model, and may raise to stop.
    """

    def __init__(
        self,
        trainer: Trainer,
        data: Shard,
        penalty: Penalty = lambda model, batch: None,
        on_microbatch: Callable[[], None] = lambda: None,
    ) -> None:
        self.trainer = trainer
        self.data = data
        self.model = trainer.model.for_training()
        self.max_norm = trainer.experiment.privacy.dp_clip
        self.parameters = list(trainer.model.parameters.values())
        self.microbatch_size = 1
        self._penalty = penalty
        self._on_microbatch = on_microbatch

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """Attach to the model any hooks that per-record clipping needs, for one `with` block."""
        yield

    def clipped_sum(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        """Return the sum of these records' clipped gradients, as one flat vector."""
        size = sum(parameter.numel() for parameter in self.parameters)
        total = torch.zeros(size, device=self.trainer.device)
        for start in range(0, len(rows), self.microbatch_size):
            total += self._microbatch_sum(rows[start : start + self.microbatch_size], rng)
            self._on_microbatch()
        return total

    def _microbatch_sum(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        [record] = self.data.batches_at(rows, 1, self.trainer.device, rng)
        self.model.zero_grad()
        self._add_gradient(record)
        return noise.clip(self._flat_gradient(), self.max_norm)

    def _add_gradient(self, batch: Batch, weight: float = 1) -> None:
        """Add the gradient of a batch's loss, times `weight`, to the parameters' gradients."""
        if metrics := self.trainer.task.step(self.model, batch, self.trainer.objective):
            penalty = self._penalty(self.model, batch.content)
            loss = metrics["loss"] if penalty is None else metrics["loss"] + penalty
            if loss.requires_grad:
                (weight * loss).backward()

    def _flat_gradient(self) -> Tensor:
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters)
        return torch.cat([gradient.to_dense().reshape(-1).float() for gradient in gradients])


class GroupClipping(PerSampleClipping):
    """Clips the mean gradient of each group of rows, such as all visits of one patient.

    A group is then one record, so `clipped_sum` takes the numbers of groups in place of rows.
    """

    @cached_property
    def _rows_by_group(self) -> list[Labels]:
        groups = self.data.groups
        assert groups is not None
        return np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])

    def _microbatch_sum(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        [group] = rows
        members = self._rows_by_group[group]
        self.model.zero_grad()
        for batch in self.data.batches_at(members, MAX_GROUP_BATCH, self.trainer.device, rng):
            self._add_gradient(batch, weight=batch.size / len(members))
        return noise.clip(self._flat_gradient(), self.max_norm)


class GhostClipping(PerSampleClipping):
    """Clips the gradients of many records at once, with the ghost clipping of Opacus.

    A first backward pass gives each record's gradient norm, and a second gives the clipped sum.
    This is many times faster, but is safe only for fedloom's own models and losses, which are
    known to treat each record independently.
    """

    @contextmanager
    def hooks(self) -> Iterator[None]:
        """Attach the hooks with which Opacus measures each record's gradient norm."""
        opacus = import_dp_library("opacus.grad_sample")
        self.microbatch_size = self._largest_microbatch()
        # On channels_last inputs, Opacus silently gives wrong norms for a convolution.
        handles = [
            layer.register_forward_pre_hook(_make_input_contiguous)
            for layer in self.model.modules()
            if isinstance(layer, nn.Conv2d)
        ]
        self._norm_hooks = opacus.GradSampleHooksFastGradientClipping(
            self.model, loss_reduction="sum", strict=False
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's hooks cause it.
                yield
        finally:
            self._norm_hooks.cleanup()
            for handle in handles:
                handle.remove()

    def _largest_microbatch(self) -> int:
        """Return how many records can pass through the model together within the memory limits."""
        [first] = self.data.batches_at(np.arange(1), 1, self.trainer.device, None)
        inputs = first.content[0]
        input_values = inputs.numel() if isinstance(inputs, Tensor) else 1
        # Opacus holds a convolution's whole gradient for each record of a microbatch.
        kernel_values = max((p.numel() for p in self.parameters if p.ndim > 2), default=1)
        size = min(
            MAX_MICROBATCH_RECORDS,
            MAX_MICROBATCH_INPUT_VALUES // input_values,
            MAX_MICROBATCH_GRADIENT_VALUES // kernel_values,
        )
        return max(size, 1)

    def _microbatch_sum(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        [batch] = self.data.batches_at(rows, len(rows), self.trainer.device, rng)
        total = self._two_pass_sum(batch)
        if total.isfinite().all():
            return total
        if len(rows) == 1:
            return torch.zeros_like(total)
        # One record whose gradient is not finite must not wipe out the gradients of the others.
        halves = np.array_split(rows, 2)
        return torch.stack([self._microbatch_sum(half, rng) for half in halves]).sum(0)

    def _two_pass_sum(self, batch: Batch) -> Tensor:
        result = forward(self.model, batch.content)
        outputs = result.outputs
        summed_loss = self.trainer.objective(result) * batch.size
        # Each row is the gradient of one record's own loss with respect to its outputs.
        [output_gradients] = torch.autograd.grad(summed_loss, outputs)
        outputs.backward(output_gradients, retain_graph=True)
        clip_factors = (self.max_norm / self._norm_hooks.get_norm_sample()).clamp(max=1)

        self.model.zero_grad()
        self._norm_hooks.disable_hooks()
        outputs.backward(output_gradients * clip_factors[:, None])
        self._norm_hooks.enable_hooks()
        return self._flat_gradient()


def _make_input_contiguous(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].clone(memory_format=torch.contiguous_format)
