"""Separate random numbers for simulated clients that train at once in one batched model.

Each client gets the numbers that it would draw if it trained alone.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...common.data.shard import Batch
from ...common.device import seed_everything

# These multiply their input by a random mask.
DROPOUTS = (functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d)


class ClientGenerators:
    """One client's states of the global random generators, while several clients take turns."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        self._device = device
        self._modules: list[Any] = [torch]
        if device.type != "cpu":
            self._modules.append(torch.get_device_module(device))
        self._torch_states: list[Tensor] = []
        self._other_states: tuple[Any, Any] | None = None

    @contextmanager
    def in_torch(self) -> Iterator[None]:
        """Make PyTorch draw this client's next random numbers during the block."""
        if not self._torch_states:
            seed_everything(self._device, self._seed)
        for module, state in zip(self._modules, self._torch_states, strict=False):
            module.set_rng_state(state)
        yield
        self._torch_states = [module.get_rng_state() for module in self._modules]

    @contextmanager
    def in_all(self) -> Iterator[None]:
        """Make PyTorch, NumPy and `random` draw this client's random numbers during the block.

        A user's Dataset may call any of them.
        """
        if self._other_states:
            random.setstate(self._other_states[0])
            np.random.set_state(self._other_states[1])
        else:
            seed_everything(self._device, self._seed)
        with self.in_torch():
            yield
            self._other_states = random.getstate(), np.random.get_state()

    def draw_for(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the batches of a user's data, each read with this client's random numbers."""
        while True:
            with self.in_all():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch


class PerClientDropoutMode(TorchFunctionMode):
    """Replaces dropout inside `torch.vmap`, so that each client draws its own mask.

    Args:
        generators: The generators of each client in the stack.
        sizes: The number of samples in each client's batch, without the padding.
    """

    def __init__(self, generators: Sequence[ClientGenerators], sizes: Sequence[int]) -> None:
        super().__init__()
        self._generators = generators
        self._sizes = sizes

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in DROPOUTS or not kwargs["training"]:
            return function(*args, **(kwargs or {}))

        def draw_masks(stacked: Tensor) -> Tensor:
            masks = stacked.new_ones(stacked.shape)
            for mask, generators, size in zip(masks, self._generators, self._sizes, strict=False):
                # The first dimension may also be the samples times the length of a sequence.
                unpadded = mask[: len(mask) * size // max(self._sizes)]
                with generators.in_torch():
                    function(unpadded, p=kwargs["p"], training=True, inplace=True)
            return masks

        [inputs] = args
        masks = _OnWholeStack.apply(inputs.detach(), draw_masks)
        return inputs.mul_(masks) if kwargs["inplace"] else inputs * masks


class _OnWholeStack(torch.autograd.Function):
    """Calls a function on all clients' inputs at once, from code that runs inside `torch.vmap`.

    The function runs outside `vmap`, with the clients as its input's first dimension.
    """

    @staticmethod
    def setup_context(*_: Any) -> None:
        """Save nothing for the backward pass, since this autograd function's input has no gradient.

        PyTorch requires this method of a custom autograd function that is used with `torch.vmap`.
        """

    @staticmethod
    def vmap(
        info: Any, dimensions: Any, stacked: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        return function(stacked.movedim(dimensions[0], 0)), 0
