"""A client's copy of the model: loading the global weights into it, and reading its own back."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..common.device import move_model, preserve_rng_state
from ..common.errors import FedloomError
from ..common.messages import GlobalModel
from ..common.strategies.fedavg import Vectors
from ..common.threshold import THRESHOLD
from ..common.train_modes import TrainModeSnapshot
from ..common.updates.layout import UpdateLayout, detach_extras
from ..common.updates.weights import (
    FrozenTensors,
    Weights,
    as_base,
    base_name,
    checksum,
    decode,
    encode,
    load_weights,
    views_of,
    weights_of,
)
from .base_cache import BaseModelCache
from .model_attributes import ModelAttributes

SAMPLED_VALUES = 16  # This many values of each frozen tensor are compared to notice a change.
MAX_MODEL_COPIES = 8


class LocalModel:
    """A client's model, together with which of its tensors are trained, frozen or personal.

    Args:
        module: The model with its initial weights.
        device: The device to move it to.
        personal: The setting that names the layers which stay on each client.
    """

    def __init__(
        self, module: nn.Module, device: torch.device, personal: str | None = None
    ) -> None:
        self.module = move_model(module, device)
        self.layout = UpdateLayout.of(module, personal)
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self.attributes = ModelAttributes(module, device)
        self.threshold: float | None = None  # It came with the last global model, if at all.
        self._train_modes = TrainModeSnapshot(module)
        # The server holds these values, and each client's personal tensors start from them.
        self._initial_personal = self.personal()
        self._frozen: FrozenTensors | None = None
        self._frozen_marks = self._sample_frozen()
        self._verify_once: GlobalModel | None = None  # A model that several virtual clients load.
        self._verified_checksum = ""
        self._is_read_only = False

    @property
    def frozen(self) -> FrozenTensors:
        """Return the names of the model's frozen tensors, and a checksum of their values.

        The checksum is cached, and is computed again only if a frozen tensor has changed.
        """
        marks = self._sample_frozen()
        if self._frozen is None or marks != self._frozen_marks:
            self._frozen = FrozenTensors.of(self.frozen_tensors(), self.layout.frozen)
            self._frozen_marks = marks
        return self._frozen

    def frozen_tensors(self) -> Weights:
        """Return the model's frozen tensors, without copying them.

        The result is the same on every client. It includes the personalized layers, but at their
        initial values, since their trained values differ between clients.
        """
        non_frozen = {entry.name for entry in self.layout.entries}
        return views_of(self.module, without=non_frozen) | self._initial_personal

    def personal(self) -> Weights:
        """Return a copy of the personalized layers' tensors, which never leave the client."""
        if not self.layout.personal:
            return {}
        others = self.module.state_dict().keys() - self.layout.personal
        return weights_of(self.module, without=others)

    def weights(self) -> Weights:
        """Return a copy of the tensors that are not frozen."""
        return weights_of(self.module, without=self.layout.frozen)

    def for_training(self) -> nn.Module:
        """Return the module in training mode, with no gradients left from an earlier round."""
        self._train_modes.train()
        self.module.zero_grad()
        return self.module

    def make_gradients_dense(self) -> None:
        """Convert sparse gradients, such as an embedding's, which few operations accept."""
        for parameter in self.parameters.values():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()

    def load_tensors(self, weights: Weights) -> None:
        """Copy the given tensors of a global model into the client's model.

        They may include frozen tensors and those of personalized layers.
        """
        if not self.layout.frozen.isdisjoint(weights):
            self._frozen = None
            for name in self._initial_personal.keys() & weights.keys():
                self._initial_personal[name] = weights[name].clone()
        self.load_personal(weights)

    def load_personal(self, weights: Weights) -> None:
        """Load a client's personalized layers, and reset any not given to their initial values."""
        if not (weights or self._initial_personal):
            return
        if self._sample_frozen() != self._frozen_marks:
            self._frozen = None
        load_weights(self.module, self._initial_personal | weights)
        self._frozen_marks = self._sample_frozen()

    def load(self, model: GlobalModel) -> tuple[Weights, Vectors]:
        """Load the global model and verify it against the server's checksum.

        Returns:
            The model's non-frozen tensors, and the vectors that the strategy has sent with it.
        """
        sent, received = detach_extras(model.tensors)
        self.threshold = float(received.pop(THRESHOLD)) if THRESHOLD in received else None
        weights = self.layout.with_aliases(sent)
        non_frozen = self.layout.non_frozen(weights)
        if difference := self.layout.find_mismatch(non_frozen):
            raise FedloomError(f"the server's model is not the client's: {difference}")
        self.load_tensors(weights)
        # The weights are read back from the module, since a broken broadcast would otherwise only
        # look like slow learning.
        expected = model.sha256 + self.frozen.sha256
        if model is not self._verify_once or self._verified_checksum != expected:
            if model.sha256 != self.frozen.checksum(self.weights()):
                raise FedloomError("the weights that it loaded do not match the server's checksum")
            self._verified_checksum = expected
        return non_frozen, {name: vector.clone() for name, vector in received.items()}

    def still_holds(self, model: GlobalModel) -> bool:
        """Return whether this global model is already loaded, and cannot have changed since."""
        return model is self._verify_once and self._is_read_only and bool(self._verified_checksum)

    @contextmanager
    def verifying_once(
        self, model: GlobalModel | None, *, is_read_only: bool = False
    ) -> Iterator[None]:
        """Skip repeated checksum checks of one global model inside a `with` block.

        The checksum is verified the first time that `model` is loaded in the block. Set
        `is_read_only` if nothing else in the block changes the client's copy of the model.
        """
        self._verify_once = model
        self._is_read_only = is_read_only
        self._verified_checksum = ""
        try:
            yield
        finally:
            self._verify_once = None

    def _sample_frozen(self) -> list[tuple[int, str]]:
        """Return a cheap summary of the frozen tensors that changes if one of them is written to.

        It holds each tensor's version counter and a few of its values, since a write through
        `.data` does not advance the counter.
        """
        if not self.layout.frozen:
            return []
        marks = []
        tensors = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        for name, tensor in tensors:
            is_constant = name in self.layout.frozen and name not in self.layout.personal
            if is_constant and (size := tensor.numel()):
                dense = torch.atleast_1d(tensor.to_dense())  # type: ignore[no-untyped-call]
                flat_indices = np.arange(0, size, math.ceil(size / SAMPLED_VALUES))
                values = dense[np.unravel_index(flat_indices, dense.shape)]  # MPS has no `take`.
                marks.append((tensor._version, str(values.tolist())))
        return marks


class ModelCopies:
    """Further copies of a client's model, for a strategy that compares it with other models.

    A copy is built when a strategy first asks for it, and is reused in later rounds.
    """

    def __init__(self, model: LocalModel, build: Callable[[], LocalModel]) -> None:
        self._model = model
        self._build = build
        self._copies: list[LocalModel] = []

    def for_round(self, start: Weights, personal: Weights) -> Callable[[Tensor], nn.Module]:
        """Return a function that turns a flat vector of parameters into a frozen model.

        A strategy calls it as `LocalRound.model_with`, during one round of one client. Tensors that
        are not in the vector come from `start` (the weights at the start of the round) and
        `personal` (the client's personalized layers).
        """
        loaded_vectors: list[Tensor] = []

        def model_with(vector: Tensor) -> nn.Module:
            for copy, loaded in zip(self._copies, loaded_vectors, strict=False):
                if loaded is vector:
                    return copy.module
            if len(loaded_vectors) == MAX_MODEL_COPIES:
                raise ValueError(
                    f"model_with makes {MAX_MODEL_COPIES} copies a round: pass the same tensors"
                )
            if len(loaded_vectors) == len(self._copies):
                # The result must not depend on whether this worker has built the copy before.
                with preserve_rng_state():
                    self._copies.append(self._build())
                self._copies[-1].module.requires_grad_(False)
            copy = self._copies[len(loaded_vectors)]
            if copy.frozen != self._model.frozen:
                copy.load_tensors(self._model.frozen_tensors())
            copy.load_personal(start | personal | copy.layout.unflatten(vector))
            copy.attributes.restore(b"")
            loaded_vectors.append(vector)
            return copy.module.eval()

        return model_with


def load_cached_frozen(model: LocalModel, key: str, cache_dir: Path) -> None:
    """Load a model's frozen tensors from the client's disk cache, if they are there.

    `key` is the checksum of the wanted tensors. A missing or damaged file is ignored, since the
    server then sends the tensors.
    """
    with suppress(OSError, ValueError, KeyError, RuntimeError):  # The server then sends them.
        tensors = decode(BaseModelCache(cache_dir).path(key, ".safetensors").read_bytes())
        if checksum(tensors) == key:
            names = (name for name in model.layout.frozen if base_name(name) in tensors)
            model.load_tensors({name: tensors[base_name(name)] for name in names})


def cache_frozen(model: LocalModel, cache_dir: Path) -> None:
    """Save the model's frozen tensors in the cache, so that a later run need not send them."""
    tensors = as_base(model.frozen_tensors())
    BaseModelCache(cache_dir).save(checksum(tensors), ".safetensors", encode(tensors))
