"""The sum of some records' gradients, each clipped on its own. There are two ways to get it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...common.data.catalog import Labels
from ...common.data.shard import Batch, Shard
from ...common.privacy import accounting, noise
from ...common.tasks.forward import forward
from ..trainer import Trainer

MOST_RECORDS, MOST_VALUES = 256, 1 << 18  # of the inputs that pass through the model together

Penalty = Callable[[nn.Module, Any], Tensor | None]


class OneByOne:
    """Nothing that sees a single record can mix two, so this holds for any model and any loss."""

    def __init__(
        self,
        trainer: Trainer,
        data: Shard,
        penalty: Penalty = lambda model, batch: None,
        on_pass: Callable[[], None] = lambda: None,
    ) -> None:
        self.trainer, self.data, self._penalty, self._on_pass = trainer, data, penalty, on_pass
        self.model, self.clip = trainer.model.for_training(), trainer.experiment.privacy.dp_clip
        self.parameters = list(trainer.model.parameters.values())
        self.part = 1  # the number of records in a pass

    @contextmanager
    def prepared(self) -> Iterator[None]:
        yield

    def total(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        """One flat vector, over all the parameters that are trained."""
        total = torch.zeros(sum(p.numel() for p in self.parameters), device=self.trainer.device)
        for start in range(0, len(rows), self.part):
            total += self._of_part(rows[start : start + self.part], rng)
            self._on_pass()
        return total

    def _of_part(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        [record] = self.data.batches_in(rows, 1, self.trainer.device, rng)
        self.model.zero_grad()
        if figures := self.trainer.task.step(self.model, record, self.trainer.objective):
            added = self._penalty(self.model, record.content)
            if (
                loss := figures["loss"] if added is None else figures["loss"] + added
            ).requires_grad:
                loss.backward()
        return noise.clip(self._gradient(), self.clip)

    def _gradient(self) -> Tensor:
        each = (torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters)
        return torch.cat([gradient.to_dense().reshape(-1).float() for gradient in each])


class Together(OneByOne):
    """Many times quicker, and only for fedloom's own models and losses, which keep records apart.

    A first backward pass gives Opacus each record's norm, and a second one the clipped sum.
    """

    @contextmanager
    def prepared(self) -> Iterator[None]:
        opacus = accounting.library("opacus.grad_sample")
        [first] = self.data.batches_in(np.arange(1), 1, self.trainer.device, None)
        values = first.content[0].numel() if isinstance(first.content[0], Tensor) else 1
        self.part = max(min(MOST_VALUES // values, MOST_RECORDS, self._room()), 1)
        # On channels_last inputs, Opacus gives wrong norms for a convolution, and says nothing.
        layers = (layer for layer in self.model.modules() if isinstance(layer, nn.Conv2d))
        in_order = partial(torch.clone, memory_format=torch.contiguous_format)
        hooks = [each.register_forward_pre_hook(lambda _, x: in_order(x[0])) for each in layers]
        self._norms = opacus.GradSampleHooksFastGradientClipping(
            self.model, loss_reduction="sum", strict=False
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")  # of Opacus's own hooks
                yield
        finally:
            self._norms.cleanup()
            for hook in hooks:
                hook.remove()

    def _room(self) -> int:
        """Opacus holds a convolution's gradient for each record of a pass."""
        return (1 << 25) // max((p.numel() for p in self.parameters if p.ndim > 2), default=1)

    def _of_part(self, rows: Labels, rng: np.random.RandomState) -> Tensor:
        [batch] = self.data.batches_in(rows, len(rows), self.trainer.device, rng)
        if (total := self._at_once(batch)).isfinite().all():
            return total
        if len(rows) == 1:
            return torch.zeros_like(total)
        # One record whose gradient is not finite must not wipe out the others'.
        return torch.stack([self._of_part(half, rng) for half in np.array_split(rows, 2)]).sum(0)

    def _at_once(self, batch: Batch) -> Tensor:
        answer = forward(self.model, batch.content)
        outputs, loss = answer.outputs, self.trainer.objective(answer) * batch.size
        [slopes] = torch.autograd.grad(loss, outputs)  # A row is that of one record's own loss.
        outputs.backward(slopes, retain_graph=True)
        factors = (self.clip / self._norms.get_norm_sample()).clamp(max=1)
        self.model.zero_grad()
        self._norms.disable_hooks()
        outputs.backward(slopes * factors[:, None])
        self._norms.enable_hooks()
        return self._gradient()
