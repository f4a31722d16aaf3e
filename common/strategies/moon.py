"""MOON (Li, He and Song, 2021, "Model-Contrastive Federated Learning").

A sample's representation z is the input of the model's last linear layer. A client pulls z towards
the global model's, and away from that of its own model from the last round in which it trained:

    loss + mu * -log(e^(a / T) / (e^(a / T) + e^(b / T)))
    a = cos(z, z_global)        b = cos(z, z_previous)        T = 0.5

The model stays as it is: this is the paper's variant without a projection head.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import InputError
from .fedavg import FedAvg, LocalRound, Vectors

TEMPERATURE = 0.5


class Moon(FedAvg):
    """FedAvg with a contrastive loss on the model's representations."""

    settings_read = ("mu",)

    def penalty(self, model: nn.Module, batch: Any, local: LocalRound) -> Tensor | None:
        """Return mu times the contrastive loss of the batch."""
        if not local.state:  # With no previous model, a = b, and the term has no gradient.
            return None
        z = _representation(model, batch, local)
        if not z.requires_grad:
            raise InputError("moon needs a trained layer before the last linear one. Use fedprox.")
        global_model = local.global_model
        previous_model = local.model_with(local.state["previous"])
        a = functional.cosine_similarity(z, _representation(global_model, batch, local))
        b = functional.cosine_similarity(z, _representation(previous_model, batch, local))
        return self.settings.mu * functional.softplus((b - a) / TEMPERATURE).mean()

    def finish(self, local: LocalRound, delta: Tensor) -> tuple[Vectors, Vectors]:
        """Keep the client's trained parameters as the previous model for its next round."""
        return {}, {"previous": local.start + delta}


def _representation(model: nn.Module, batch: Any, local: LocalRound) -> Tensor:
    """Run the model on the batch, and return the input of its last linear layer."""
    inputs: list[Tensor] = []
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    hooks = [layer.register_forward_pre_hook(lambda _, x: inputs.append(x[0])) for layer in layers]
    try:
        local.loss(model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    if not inputs:
        raise InputError("moon needs a model that ends in an nn.Linear. Use fedprox.")
    return torch.flatten(inputs[-1], 1)
