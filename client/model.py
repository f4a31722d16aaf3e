"""A client's copy of the model: taking on the global weights, and giving back its own."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from ..common.device import move_model
from ..common.errors import FedloomError
from ..common.messages import GlobalModel
from ..common.strategies.fedavg import Vectors
from ..common.train_modes import TrainModeSnapshot
from ..common.updates.frozen import Frozen
from ..common.updates.layout import Layout, detach_extras
from ..common.updates.weights import Weights, load_weights, weights_of
from .attributes import Attributes

PROBES = 16  # values that are looked at in each frozen tensor


class LocalModel:
    def __init__(
        self, module: nn.Module, device: torch.device, personal: str | None = None
    ) -> None:
        self.module, self.layout = move_model(module, device), Layout.of(module, personal)
        self.parameters = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self.attributes = Attributes(module, device)
        self._modes = TrainModeSnapshot(module)
        self._first = self.personal()  # as the server has them, and as each client's begin
        self._frozen: Frozen | None = None
        self._marks = self._look()
        self._shared: GlobalModel | None = None  # a model that several turns load
        self._verified = ""  # the checksum that it has been found to have

    @property
    def frozen(self) -> Frozen:
        """The frozen parameters that it holds. They are hashed again only if they have changed."""
        if (marks := self._look()) != self._marks or self._frozen is None:
            self._frozen, self._marks = Frozen.of(self.frozen_tensors(), self.layout.frozen), marks
        return self._frozen

    def frozen_tensors(self) -> Weights:
        moving = {entry.name for entry in self.layout.entries}
        return weights_of(self.module, without=moving) | self._first

    def personal(self) -> Weights:
        """A copy of the personal tensors."""
        if not self.layout.personal:
            return {}
        others = self.module.state_dict().keys() - self.layout.personal
        return weights_of(self.module, without=others)

    def for_training(self) -> nn.Module:
        """In training mode, and with no gradient left from another turn."""
        self._modes.train()
        self.module.zero_grad()
        return self.module

    def make_gradients_dense(self) -> None:
        """An embedding's may be sparse, which few operations take."""
        for parameter in self.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()

    def weights(self) -> Weights:
        """A copy of those that are not frozen."""
        return weights_of(self.module, without=self.layout.frozen)

    def put(self, weights: Weights) -> None:
        """Load these tensors of a global model, and leave the others as they are."""
        if not self.layout.frozen.isdisjoint(weights):
            self._frozen = None
            self._first |= {n: weights[n].clone() for n in self._first if n in weights}
        self.wear(weights)

    def wear(self, own: Weights) -> None:
        """Load these tensors. Any other personal one becomes what it was at first."""
        if not (own or self._first):
            return
        if self._look() != self._marks:
            self._frozen = None
        load_weights(self.module, self._first | own)
        self._marks = self._look()

    def load(self, model: GlobalModel) -> tuple[Weights, Vectors]:
        """Take on the global model. Returns its moving tensors, and the strategy's vectors."""
        sent, received = detach_extras(model.tensors)
        weights = self.layout.in_full(sent)
        moving = self.layout.moving(weights)
        if difference := self.layout.difference(moving):
            raise FedloomError(f"the server's model is not the client's: {difference}")
        self.put(weights)
        # Read back from the model itself: a broken broadcast would only look like slow learning.
        if model is not self._shared or self._verified != model.sha256 + self.frozen.sha256:
            if model.sha256 != self.frozen.checksum(self.weights()):
                raise FedloomError("the weights that it loaded do not match the server's checksum")
            self._verified = model.sha256 + self.frozen.sha256
        return moving, {name: vector.clone() for name, vector in received.items()}

    @contextmanager
    def verifying_once(self, model: GlobalModel | None) -> Iterator[None]:
        """In this block, only the first load of that very model is read back."""
        self._shared, self._verified = model, ""
        try:
            yield
        finally:
            self._shared = None

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return itertools.chain(self.module.named_parameters(), self.module.named_buffers())

    def _look(self) -> list[tuple[int, str]]:
        """A cheap sign of any write to a frozen parameter. One through `.data` has no version."""
        marks = []
        for name, parameter in self._tensors() if self.layout.frozen else ():
            is_still = name in self.layout.frozen and name not in self.layout.personal
            if is_still and (size := parameter.numel()):
                dense = torch.atleast_1d(parameter.to_dense())  # type: ignore[no-untyped-call]
                places = np.unravel_index(np.arange(0, size, -(-size // PROBES)), dense.shape)
                values = dense[places]  # Not `take`, which MPS lacks.
                marks.append((parameter._version, str(values.tolist())))
        return marks
