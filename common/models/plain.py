"""Small models that are a plain stack of layers."""

import math
from collections import OrderedDict

from torch import nn

from ..settings import ModelSettings
from .layers import Shape, activation, norm

Layers = OrderedDict[str, nn.Module]


def small_cnn(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    layers, features = _convolutions(shape, settings, widths=(32, 64), kernel=3, padding=1)
    return nn.Sequential(layers | _dense(settings, features, 128, classes))


def simple_cnn(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    layers, features = _convolutions(shape, settings, widths=(16, 32), kernel=5, padding=2)
    return nn.Sequential(layers | _dense(settings, features, 128, classes))


def lenet(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    """NIID-Bench's model. It pads only images that its convolutions would otherwise use up."""
    padding = 0 if min(shape[:2]) >= 16 else 2
    layers, features = _convolutions(shape, settings, widths=(6, 16), kernel=5, padding=padding)
    return nn.Sequential(layers | _dense(settings, features, 120, 84, classes))


def mlp(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    return nn.Sequential(_dense(settings, math.prod(shape), 200, 200, classes))


def linear(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    return nn.Sequential(_dense(settings, math.prod(shape), classes))


def _convolutions(
    shape: Shape, settings: ModelSettings, widths: tuple[int, int], kernel: int, padding: int
) -> tuple[Layers, int]:
    height, width, channels = shape
    layers = Layers()
    for index, out in enumerate(widths, 1):
        layers[f"conv{index}"] = nn.Conv2d(channels, out, kernel, padding=padding)
        if settings.norm_layer:
            layers[f"norm{index}"] = norm(settings.norm_layer, out)
        rest = [(f"act{index}", activation(settings)), (f"pool{index}", nn.MaxPool2d(2))]
        # max(relu(x)) = relu(max(x)), and pooling first leaves ReLU a quarter of the values.
        # GELU is not monotonic, so it has to come first.
        layers.update(rest[::-1] if settings.activation == "relu" else rest)
        height, width = ((side + 2 * padding - kernel + 1) // 2 for side in (height, width))
        channels = out
    return layers, height * width * channels


def _dense(settings: ModelSettings, *widths: int) -> Layers:
    layers = Layers(flatten=nn.Flatten())
    for index in range(1, len(widths)):
        layers[f"fc{index}"] = nn.Linear(widths[index - 1], widths[index])
        if index < len(widths) - 1:
            layers[f"fc{index}_act"] = activation(settings)
    return layers
