"""The default optimiser: PyTorch's SGD function, without torch.optim.SGD around it.

That class imports PyTorch's compiler, which costs each process as much as importing torch did.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from ..settings import TrainingSettings


class SGD:
    def __init__(self, parameters: Sequence[nn.Parameter], settings: TrainingSettings) -> None:
        self.parameters, self.settings = parameters, settings
        self.param_groups: list[dict[str, Any]] = [{"lr": settings.lr}]
        self.state: dict[Tensor, dict[str, Tensor]] = {
            p: {"momentum_buffer": torch.zeros_like(p)} if settings.momentum else {}
            for p in parameters
        }
        # The fused kernel walks through memory, and is silently wrong on a slice with gaps.
        self._fusable = all(
            p.is_contiguous() or p.stride() == torch.empty_like(p).stride() for p in parameters
        )

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        grads = {p: p.grad for p in self.parameters if p.grad is not None}
        if self.settings.weight_decay:  # It reaches every row of a sparse embedding.
            grads = {p: grad.to_dense() for p, grad in grads.items()}
        plain = all(g.dtype == torch.float32 and not g.is_sparse for g in grads.values())
        sgd(
            list(grads),
            list(grads.values()),
            [self.state[parameter].get("momentum_buffer") for parameter in grads],
            foreach=False,
            fused=self._fusable and plain and bool(grads),
            lr=self.param_groups[0]["lr"],
            momentum=self.settings.momentum,
            weight_decay=self.settings.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


Optimizer: TypeAlias = SGD | torch.optim.Optimizer


def optimizer_for(
    parameters: Sequence[nn.Parameter], settings: TrainingSettings, head_rate: float = 1
) -> Optimizer:
    """The one that the settings name. Under Adam, the last two tensors' rate is `head_rate` times
    the others'."""
    if settings.optimizer == "sgd":
        return SGD(parameters, settings)
    rates = (parameters[:-2], settings.lr), (parameters[-2:], settings.lr * head_rate)
    groups = [{"params": list(some), "lr": lr} for some, lr in rates if some]
    kind = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, weight_decay=settings.weight_decay)
