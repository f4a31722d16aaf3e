"""Build the model that the settings name: a built-in one, torchvision's, or the user's own."""

from collections.abc import Callable

import torch
from torch import nn

from ..settings import ModelSettings
from ..settings.model import is_torchvision
from .builtin import (
    ImageShape,
    all_cnn,
    all_cnn_wide,
    lenet,
    linear,
    mlp,
    resnet18,
    simple_cnn,
    small_cnn,
)
from .torchvision_models import torchvision_model
from .user_models import build_user_model

MODELS: dict[str, Callable[[ImageShape, int, ModelSettings], nn.Module]] = {
    "small-cnn": small_cnn,
    "simple-cnn": simple_cnn,
    "lenet": lenet,
    "all-cnn": all_cnn,
    "all-cnn-wide": all_cnn_wide,
    "resnet18": resnet18,
    "mlp": mlp,
    "linear": linear,
}


def build_model(settings: ModelSettings, shape: ImageShape, classes: int) -> nn.Module:
    """Build the image classifier that `settings.model` names, for this many classes."""
    if is_torchvision(settings.model):
        return torchvision_model(shape, classes, settings)
    if settings.model not in MODELS:
        return build_user_model(str(settings.model), shape, classes)
    model: nn.Module = MODELS[str(settings.model)](shape, classes, settings)
    # Images are stored with channels last, and convolution and pooling are faster that way.
    model.to(memory_format=torch.channels_last)
    return model
