"""Settings of the model."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .data import DatasetName
from .group import OWN, Group

WITH_BATCH_NORM = ("all-cnn", "all-cnn-wide", "resnet18")
MODEL_NAMES = ("small-cnn", "simple-cnn", "lenet", *WITH_BATCH_NORM, "mlp", "linear")
PRETRAINED = "pretrained"  # as a model: the setting of that name says which
HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
TORCHVISION = "torchvision/"  # before the name of one of its classifiers
# Known by name, so that settings are checked without importing torchvision.
WITHOUT_BATCH_NORM = r"alexnet|vgg\d+|(convnext|squeezenet|swin|vit).*"
WITH_CONSTANT_BUFFERS = r"(maxvit|swin).*"


def is_torchvision(model: str | None, names: str = r"\w{1,60}") -> bool:
    return bool(re.fullmatch(f"{TORCHVISION}({names})", model or "", re.ASCII))


def is_provided(model: str | None) -> bool:
    """Whether every installation can build this model from its name, with no code of a user's."""
    return model in MODEL_NAMES or is_torchvision(model)


def default_norm(model: str | None) -> str:
    if is_torchvision(model):
        return "none" if is_torchvision(model, WITHOUT_BATCH_NORM) else "batch"
    return "batch" if model in WITH_BATCH_NORM else "none"


def _model(text: str) -> str:
    if is_provided(text) or text in (OWN, PRETRAINED) or re.fullmatch(r"(.+\.py|[\w.]+):\w+", text):
        return text
    raise ValueError(
        f"should be {', '.join(MODEL_NAMES)}, {TORCHVISION}NAME, or a function as in "
        "my_net.py:build"
    )


ModelName = Annotated[str, AfterValidator(_model)]


class ModelSettings(Group):
    """Model"""

    model: ModelName | None = None
    """small-cnn, simple-cnn, lenet, all-cnn, all-cnn-wide, resnet18, mlp, linear, a classifier as
    in torchvision/resnet50, or your function as in my_net.py:build. A table takes linear or mlp.
    Unset: linear for a table, simple-cnn for mnist and fashion-mnist, otherwise small-cnn."""
    activation: Literal["relu", "gelu"] = "relu"
    """The activation function."""
    norm_layer: Literal["none", "batch", "group"] | None = None
    """The normalisation after each convolution. Unset: batch for all-cnn and resnet18, a
    torchvision classifier's own, otherwise none."""
    pretrained: DatasetName | None = None
    """Start from a pretrained model with a new head: a name on the Hugging Face Hub as in
    timm/resnet18.a1_in1k, torchvision/NAME, or a folder. Needs the pretrained extra."""
    tune: Literal["head", "lora", "all"] | None = None
    """What of a pretrained model is trained. Each has its own defaults for local training. Unset:
    head."""
    lora_rank: Annotated[int, Field(ge=1, le=256)] = 8
    """The rank of LoRA's two matrices."""
    lora_freeze_a: bool = False
    """Keep LoRA's first matrix at its random start (FFA-LoRA), so that averaging is exact."""
