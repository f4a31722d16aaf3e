"""The models that a setting can name: built-in ones, torchvision's, or a user's own."""

from collections.abc import Callable

import torch
from torch import nn

from ..settings import ModelSettings
from ..settings.model import is_torchvision
from .all_cnn import all_cnn, all_cnn_wide
from .layers import Shape
from .own import own_model
from .plain import lenet, linear, mlp, simple_cnn, small_cnn
from .resnet import resnet18
from .vision import torchvision_model

MODELS: dict[str, Callable[[Shape, int, ModelSettings], nn.Module]] = {
    "small-cnn": small_cnn,
    "simple-cnn": simple_cnn,
    "lenet": lenet,
    "all-cnn": all_cnn,
    "all-cnn-wide": all_cnn_wide,
    "resnet18": resnet18,
    "mlp": mlp,
    "linear": linear,
}


def build_model(settings: ModelSettings, shape: Shape, classes: int) -> nn.Module:
    if is_torchvision(settings.model):
        return torchvision_model(shape, classes, settings)
    if settings.model not in MODELS:
        return own_model(str(settings.model), shape, classes)
    model: nn.Module = MODELS[str(settings.model)](shape, classes, settings)
    # Images are stored with channels last, and convolution and pooling are faster that way.
    model.to(memory_format=torch.channels_last)
    return model
