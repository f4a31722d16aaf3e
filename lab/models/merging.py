"""From fedloom's classifier back to the library's own: LoRA merged, and the head in its place."""

from typing import Any

from torch import nn

from ...common.errors import InputError
from ...common.pretrained.base import Tuning
from ...common.pretrained.classifier import Classifier
from ...common.pretrained.libraries import native
from ...common.updates.weights import Weights


def merge_lora(model: nn.Module) -> None:
    """W + 2 B A takes the place of W, so the answers stay and peft's layers go."""
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if hasattr(m, "lora_A")}
    for name, layer in layers.items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())


def head_weights(model: Classifier) -> Weights:
    """By the names that the library has for them."""
    return {f"{model.head_name}.{name}": each for name, each in model.head.state_dict().items()}


def as_native(model: Classifier, tuning: Tuning) -> Any:
    """It merges `model`'s LoRA on the way."""
    own, head = native(tuning.base, len(tuning.classes))
    if own.get_submodule(head).bias is None:
        raise InputError(
            f"{tuning.base.library}'s head for this model has no bias, and the run's has one. Use "
            "--format onnx."
        )
    merge_lora(model)
    own.load_state_dict(model.body.state_dict() | head_weights(model))
    return own
