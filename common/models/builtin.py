"""The built-in models: small CNNs, All-CNN and ResNet-18 for images, and two models for tables.

The names of the layers are stored in checkpoints, and the order in which the layers are created
decides their random initial weights. Neither may change.
"""

import itertools
import math
from collections import OrderedDict
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..settings import ModelSettings

if TYPE_CHECKING:
    from ..tables.schema import ColumnSchema, Schema

ImageShape = tuple[int, int, int]  # height, width, channels
Layers = OrderedDict[str, nn.Module]

PATCH_SIZE = 4  # The kernel size of All-CNN's first layer.
TABLE_HIDDEN_UNITS = 64


def activation_layer(settings: ModelSettings) -> nn.Module:
    """Return the activation that the settings name: GELU or ReLU."""
    return nn.GELU() if settings.activation == "gelu" else nn.ReLU()


def norm_layer(kind: str | None, channels: int) -> nn.Module:
    """Return BatchNorm for "batch", GroupNorm for "group", and the identity for anything else."""
    if kind == "batch":
        return nn.BatchNorm2d(channels)
    if kind == "group":  # GroupNorm has no running statistics that skewed shards could distort.
        return nn.GroupNorm(2, channels)
    return nn.Identity()


# Small models


def small_cnn(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build a CNN with 3x3 convolutions to 32 and 64 channels, and 128 hidden units."""
    layers, features = _conv_layers(shape, settings, widths=(32, 64), kernel=3, padding=1)
    return nn.Sequential(layers | _dense_layers(settings, features, 128, classes))


def simple_cnn(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build a CNN with 5x5 convolutions to 16 and 32 channels, and 128 hidden units."""
    layers, features = _conv_layers(shape, settings, widths=(16, 32), kernel=5, padding=2)
    return nn.Sequential(layers | _dense_layers(settings, features, 128, classes))


def lenet(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build NIID-Bench's LeNet. It pads only images that are too small for its convolutions."""
    padding = 0 if min(shape[:2]) >= 16 else 2
    layers, features = _conv_layers(shape, settings, widths=(6, 16), kernel=5, padding=padding)
    return nn.Sequential(layers | _dense_layers(settings, features, 120, 84, classes))


def mlp(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build a perceptron for images, with two hidden layers of 200 units."""
    return nn.Sequential(_dense_layers(settings, math.prod(shape), 200, 200, classes))


def linear(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build a single linear layer from an image's pixels to the classes."""
    return nn.Sequential(_dense_layers(settings, math.prod(shape), classes))


def _conv_layers(
    shape: ImageShape, settings: ModelSettings, widths: tuple[int, int], kernel: int, padding: int
) -> tuple[Layers, int]:
    """Return a pooled convolution for each width, and the number of features that they output."""
    height, width, channels = shape
    layers = Layers()
    for index, out_channels in enumerate(widths, 1):
        layers[f"conv{index}"] = nn.Conv2d(channels, out_channels, kernel, padding=padding)
        if settings.norm_layer:
            layers[f"norm{index}"] = norm_layer(settings.norm_layer, out_channels)
        activation = f"act{index}", activation_layer(settings)
        pooling = f"pool{index}", nn.MaxPool2d(2)
        # max(relu(x)) = relu(max(x)), and pooling first leaves ReLU a quarter of the values.
        # GELU is not monotonic, so it has to come before the pooling.
        is_relu = settings.activation == "relu"
        layers.update([pooling, activation] if is_relu else [activation, pooling])
        height, width = ((side + 2 * padding - kernel + 1) // 2 for side in (height, width))
        channels = out_channels
    return layers, height * width * channels


def _dense_layers(settings: ModelSettings, *widths: int) -> Layers:
    """Return linear layers from each width to the next, with activations between them."""
    layers = Layers(flatten=nn.Flatten())
    for index in range(1, len(widths)):
        layers[f"fc{index}"] = nn.Linear(widths[index - 1], widths[index])
        if index < len(widths) - 1:
            layers[f"fc{index}_act"] = activation_layer(settings)
    return layers


# All-CNN


def all_cnn(
    shape: ImageShape,
    classes: int,
    settings: ModelSettings,
    widths: tuple[int, int, int] = (24, 32, 96),
) -> nn.Module:
    """Build All-CNN: five convolutions, initialized so that they learn in few rounds.

    The first layer halves each side of the image, which offsets the cost of the extra layers.
    """
    narrow, middle, wide = widths
    norm_kind = settings.norm_layer or "batch"
    sides = [side // 2 for side in shape[:2]]
    channels = shape[2]
    layers = Layers()
    for index, out_channels in enumerate((narrow, middle, middle, wide, wide), 1):
        kernel, stride = (PATCH_SIZE, 2) if index == 1 else (3, 1)
        conv = nn.Conv2d(channels, out_channels, kernel, stride, 1, bias=norm_kind == "none")
        if index == 1:
            filters = cosine_filters(channels)[: out_channels // 2]
            # Each filter comes with both signs, so that the ReLU loses no information.
            conv.weight.data[: 2 * len(filters)] = torch.cat([filters, -filters])
        else:  # The first outputs copy the inputs, so the network starts out as a shallow one.
            nn.init.dirac_(conv.weight.data[:channels])
        layers[f"conv{index}"] = conv
        if index in (2, 4):
            layers[f"pool{index}"] = nn.MaxPool2d(2, ceil_mode=True)
            sides = [math.ceil(side / 2) for side in sides]
        layers[f"norm{index}"] = norm_layer(norm_kind, out_channels)
        layers[f"act{index}"] = activation_layer(settings)
        channels = out_channels
    # Averaging each quarter of the image keeps some information about where things are.
    quarter = math.ceil(sides[0] / 2), math.ceil(sides[1] / 2)
    layers["mean"] = nn.AvgPool2d(quarter, ceil_mode=True)
    num_quarters = math.prod(min(side, 2) for side in sides)
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(num_quarters * channels, classes))
    return nn.Sequential(layers)


def all_cnn_wide(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build All-CNN with 32, 64 and 128 channels."""
    return all_cnn(shape, classes, settings, widths=(32, 64, 128))


def cosine_filters(channels: int) -> Tensor:
    """Return the filters of a patch's discrete cosine transform, as in JPEG, coarsest first.

    On photographs their outputs are nearly uncorrelated, and BatchNorm then gives each the same
    variance. So the layer whitens its input without having seen any client's data.
    """

    def cosine_basis(length: int) -> Tensor:
        rows = torch.cos(
            torch.outer(torch.arange(length), torch.arange(length) + 0.5) * math.pi / length
        )
        return nn.functional.normalize(rows)

    def fineness(frequency: tuple[int, ...]) -> float:
        color, vertical, horizontal = frequency
        color_penalty = color + 2.5 if color else 0  # Color is less informative than brightness.
        return vertical**2 + horizontal**2 + color_penalty

    frequencies = itertools.product(range(channels), range(PATCH_SIZE), range(PATCH_SIZE))
    colors = cosine_basis(channels)
    waves = cosine_basis(PATCH_SIZE)
    return torch.stack(
        [
            colors[color, :, None, None] * torch.outer(waves[vertical], waves[horizontal])
            for color, vertical, horizontal in sorted(frequencies, key=fineness)
        ]
    )


# ResNet-18


def resnet18(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build ResNet-18 (He et al., 2016) for small images, with a 3x3 stem and no first pooling."""
    channels = 64
    layers = Layers()
    layers["stem"] = _conv_norm(shape[2], channels, settings, kernel=3, stride=1)
    layers["act"] = activation_layer(settings)
    for stage, width in enumerate((64, 128, 256, 512), 1):
        # BatchNorm cannot train on one value per channel, which a last batch of one image would
        # give it on a 1x1 feature map. So the map stops shrinking at 2x2.
        stride = 2 if stage > 1 and min(shape[:2]) > 2 ** (stage - 1) else 1
        layers[f"stage{stage}"] = nn.Sequential(
            ResidualBlock(channels, width, stride, settings),
            ResidualBlock(width, width, 1, settings),
        )
        channels = width
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    return nn.Sequential(layers)


class ResidualBlock(nn.Module):
    """ResNet's basic block: two 3x3 convolutions, with a shortcut around them."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, settings: ModelSettings
    ) -> None:
        super().__init__()
        self.first = _conv_norm(in_channels, out_channels, settings, kernel=3, stride=stride)
        self.second = _conv_norm(out_channels, out_channels, settings, kernel=3, stride=1)
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels or stride != 1:
            self.shortcut = _conv_norm(in_channels, out_channels, settings, kernel=1, stride=stride)
        self.act = activation_layer(settings)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the two convolutions, and add the shortcut."""
        y: Tensor = self.act(self.second(self.act(self.first(x))) + self.shortcut(x))
        return y


def _conv_norm(
    in_channels: int, out_channels: int, settings: ModelSettings, *, kernel: int, stride: int
) -> nn.Module:
    kind = settings.norm_layer or "batch"
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=kind == "none")
    return nn.Sequential(OrderedDict(conv=conv, norm=norm_layer(kind, out_channels)))


# Tables


class PoissonOutputLayer(nn.Module):
    """The last layer of a Poisson regression, which turns log counts into standardized counts."""

    mean: Tensor
    scale: Tensor
    MAX_LOG_COUNT = 35.0  # The square of a larger count would overflow.

    def __init__(self, target: "ColumnSchema") -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(target.mean))
        self.register_buffer("scale", torch.tensor(target.scale))

    def forward(self, log_counts: Tensor) -> Tensor:
        """Convert predicted log counts to counts, and standardize them as the target is."""
        return (log_counts.clamp(max=self.MAX_LOG_COUNT).exp() - self.mean) / self.scale


@torch.no_grad()
def table_model(name: str, schema: "Schema") -> nn.Sequential:
    """Build the "linear" or "mlp" model for a table's encoded columns.

    The model outputs a logit for each class, or the standardized target of a regression.
    """
    num_outputs = len(schema.classes) or 1
    if name == "linear":
        layer = nn.Linear(schema.num_features, num_outputs)
        layer.weight.zero_()
        layer.bias.zero_()
        return nn.Sequential(OrderedDict(output=layer))
    hidden = nn.Linear(schema.num_features, TABLE_HIDDEN_UNITS)
    # Each column's last feature flags a missing or unknown value. A flag that is never set in
    # training keeps its initial weights, so those must have no effect.
    column_ends = itertools.accumulate(column.num_features for column in schema.columns)
    hidden.weight[:, [end - 1 for end in column_ends]] = 0
    output = nn.Linear(TABLE_HIDDEN_UNITS, num_outputs)
    return nn.Sequential(OrderedDict(hidden=hidden, relu=nn.ReLU(), output=output))
