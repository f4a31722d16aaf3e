"""Settings of the model."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from .group import OWN, Group

MODEL_NAMES = ("small-cnn", "simple-cnn", "lenet", "resnet18", "mlp")


def _model(text: str) -> str:
    if text in (*MODEL_NAMES, OWN) or re.fullmatch(r"(.+\.py|[\w.]+):\w+", text):
        return text
    raise ValueError(f"should be {', '.join(MODEL_NAMES)}, or a function as in my_net.py:build")


ModelName = Annotated[str, AfterValidator(_model)]


class ModelSettings(Group):
    """Model"""

    model: ModelName | None = None
    """small-cnn, simple-cnn, lenet, resnet18, mlp, or your function as in my_net.py:build. Unset:
    simple-cnn for mnist and fashion-mnist, otherwise small-cnn."""
    activation: Literal["relu", "gelu"] = "relu"
    """The activation function."""
    norm_layer: Literal["none", "batch", "group"] | None = None
    """The normalisation after each convolution. Unset: batch for resnet18, otherwise none."""
