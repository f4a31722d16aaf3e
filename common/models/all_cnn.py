"""Five convolutions that start out well, which counts for much when there are few rounds."""

import itertools
import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from ..settings import ModelSettings
from .layers import Shape, activation, norm

PATCH = 4


def all_cnn(
    shape: Shape, classes: int, settings: ModelSettings, widths: tuple[int, int, int] = (24, 32, 96)
) -> nn.Module:
    """The first layer halves each side, which pays for the depth."""
    (narrow, middle, wide), kind = widths, settings.norm_layer or "batch"
    layers, sides, channels = OrderedDict[str, nn.Module](), [s // 2 for s in shape[:2]], shape[2]
    for index, out in enumerate((narrow, middle, middle, wide, wide), 1):
        kernel, stride = (PATCH, 2) if index == 1 else (3, 1)
        conv = nn.Conv2d(channels, out, kernel, stride, 1, bias=kind == "none")
        if index == 1:
            filters = cosine_filters(channels)[: out // 2]
            # Each with both signs, so that the ReLU loses nothing.
            conv.weight.data[: 2 * len(filters)] = torch.cat([filters, -filters])
        else:  # Its first outputs pass the inputs on, so the net begins as a shallow one.
            nn.init.dirac_(conv.weight.data[:channels])
        layers[f"conv{index}"] = conv
        if index in (2, 4):
            layers[f"pool{index}"] = nn.MaxPool2d(2, ceil_mode=True)
            sides = [math.ceil(side / 2) for side in sides]
        layers[f"norm{index}"] = norm(kind, out)
        layers[f"act{index}"], channels = activation(settings), out
    # A mean for each quarter of the image keeps a little of where things are.
    layers["mean"] = nn.AvgPool2d(
        (math.ceil(sides[0] / 2), math.ceil(sides[1] / 2)), ceil_mode=True
    )
    quarters = math.prod(min(side, 2) for side in sides)
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(quarters * channels, classes))
    return nn.Sequential(layers)


def all_cnn_wide(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    return all_cnn(shape, classes, settings, widths=(32, 64, 128))


def cosine_filters(channels: int) -> Tensor:
    """The discrete cosine transform of a patch, as in JPEG, with the coarsest filters first.

    On photographs their outputs are nearly uncorrelated, and BatchNorm then gives each the same
    variance. So the layer whitens its input, without having seen anyone's data.
    """

    def waves(length: int) -> Tensor:
        rows = torch.cos(
            torch.outer(torch.arange(length), torch.arange(length) + 0.5) * math.pi / length
        )
        return nn.functional.normalize(rows)

    def fineness(colour: int, down: int, across: int) -> float:
        return down**2 + across**2 + (colour and colour + 2.5)  # Colour says less than brightness.

    kinds = itertools.product(range(channels), range(PATCH), range(PATCH))
    colours, lines = waves(channels), waves(PATCH)
    return torch.stack(
        [
            colours[colour, :, None, None] * torch.outer(lines[down], lines[across])
            for colour, down, across in sorted(kinds, key=lambda kind: fineness(*kind))
        ]
    )
