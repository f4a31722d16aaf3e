"""Building a client's optimizer: the default SGD, Adam or AdamW, or the user's own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from ..errors import InputError
from ..settings import TrainingSettings

OptimizerBuilder = Callable[[Any], torch.optim.Optimizer]


class SGD:
    """Stochastic gradient descent that calls PyTorch's `sgd` function directly.

    `torch.optim.SGD` gives the same results, but it imports PyTorch's compiler, which takes each
    process as long as importing torch does.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], settings: TrainingSettings) -> None:
        self.parameters = parameters
        self.settings = settings
        self.param_groups: list[dict[str, Any]] = [{"lr": settings.lr}]
        self.state: dict[Tensor, dict[str, Tensor]] = {
            p: {"momentum_buffer": torch.zeros_like(p)} if settings.momentum else {}
            for p in parameters
        }
        # The fused kernel assumes dense memory, and is silently wrong on a slice with gaps.
        self._can_fuse = all(
            p.is_contiguous() or p.stride() == torch.empty_like(p).stride() for p in parameters
        )

    def zero_grad(self) -> None:
        """Set the gradient of every parameter to None."""
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Update every parameter that has a gradient."""
        grads = {p: p.grad for p in self.parameters if p.grad is not None}
        if self.settings.weight_decay:  # Weight decay reaches every row of a sparse embedding.
            grads = {p: grad.to_dense() for p, grad in grads.items()}
        are_dense_float32 = all(
            grad.dtype == torch.float32 and not grad.is_sparse for grad in grads.values()
        )
        sgd(
            list(grads),
            list(grads.values()),
            [self.state[parameter].get("momentum_buffer") for parameter in grads],
            foreach=False,
            fused=self._can_fuse and are_dense_float32 and bool(grads),
            lr=self.param_groups[0]["lr"],
            momentum=self.settings.momentum,
            weight_decay=self.settings.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


Optimizer: TypeAlias = SGD | torch.optim.Optimizer


def build_optimizer(
    parameters: Sequence[nn.Parameter], settings: TrainingSettings, head_lr_factor: float = 1
) -> Optimizer:
    """Build the optimizer that the settings name.

    With Adam or AdamW, the learning rate of the last two tensors, which are the head's weight and
    bias, is multiplied by `head_lr_factor`.
    """
    if settings.optimizer == "sgd":
        return SGD(parameters, settings)
    backbone = {"params": list(parameters[:-2]), "lr": settings.lr}
    head = {"params": list(parameters[-2:]), "lr": settings.lr * head_lr_factor}
    groups = [group for group in (backbone, head) if group["params"]]
    optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, weight_decay=settings.weight_decay)


def build_custom_optimizer(
    build: OptimizerBuilder, parameters: Sequence[nn.Parameter]
) -> torch.optim.Optimizer:
    """Call the user's `optimizer` function, and check that the training loop can use its result."""
    optimizer = build(parameters)
    if not hasattr(optimizer, "param_groups") or isinstance(optimizer, torch.optim.LBFGS):
        raise InputError(
            f"optimizer returns a {type(optimizer).__name__}, and fedloom's loop takes one "
            "optimizer that needs no closure. For LBFGS, a scheduler or two optimizers, give fit."
        )
    return optimizer
