"""torchvision's classifiers, with fresh weights, fitted to the run's images and classes.

They are made for large colour images. So it is the images that are adapted, on their way in. The
state_dict stays torchvision's own, and weights move freely between the two.
"""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..settings import ModelSettings
from ..settings.model import TORCHVISION
from ..text import nearest
from .layers import Shape, norm

# Most classifiers halve an image five times. These two need more, as they do not pad.
LEAST_SIDE = 32
LEAST_SIDES = {"alexnet": 63, "inception_v3": 75}
MAXVIT_SIDE = 224  # It cuts its last map, a 32nd of the image, into windows of 7.


def torchvision_model(shape: Shape, classes: int, settings: ModelSettings) -> nn.Module:
    name, models = str(settings.model).removeprefix(TORCHVISION), _import_models()
    # A server may have chosen the name, and some detectors would download their backbone.
    if name not in (known := models.list_models(module=models)):
        hint = nearest(name.lower(), known) or f" It has {', '.join(known)}."
        raise InputError(f"The torchvision on this machine has no classifier {name}.{hint}")
    side, options = _side_and_options(name, max(shape[:2]))
    model: nn.Module = models.get_model(name, weights=None, num_classes=classes, **options)
    if settings.norm_layer in ("group", "none"):
        _replace_batch_norm(model, settings.norm_layer)
    # BatchNorm cannot train on one value per channel, which a last batch of one image would give
    # it on a 1x1 map. At this size every classifier's last map is at least 2x2.
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    lone_side = max(side, 2 * LEAST_SIDES.get(name, LEAST_SIDE)) if has_batch_norm else side
    model.register_forward_pre_hook(partial(_adapt, side, lone_side))
    return model


def _import_models() -> Any:
    try:
        from torchvision import models  # It takes seconds, which other runs need not spend.
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot import torchvision: {error}. Install it together with torch, from one index."
        ) from error
    return models


def _side_and_options(name: str, side: int) -> tuple[int, dict[str, Any]]:
    """The least side that this classifier takes and that loses no pixel, and how to build it."""
    side = max(side, LEAST_SIDES.get(name, LEAST_SIDE))
    if name in ("googlenet", "inception_v3"):
        # Their auxiliary heads would answer with a tuple. They warn unless `init_weights` is given.
        return side, {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        patch = int(name.rpartition("_")[2])
        side = patch * math.ceil(side / patch)
        return side, {"image_size": side}
    if name.startswith("maxvit_"):
        side = MAXVIT_SIDE * math.ceil(side / MAXVIT_SIDE)
        return side, {"input_size": (side, side)}
    return side, {}


def _replace_batch_norm(model: nn.Module, kind: str) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, norm(kind, layer.num_features))


def _adapt(side: int, lone_side: int, model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    (images,) = inputs
    if model.training and len(images) == 1:
        side = lone_side
    if min(images.shape[2:]) < side:
        images = nn.functional.interpolate(images, (side, side), mode="bilinear")
    return images.expand(-1, 3, -1, -1)  # Grey becomes three equal colours.
