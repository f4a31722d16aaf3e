"""Build torchvision's classifiers with fresh weights, for the run's images and classes.

These models expect large color images, so a hook adapts the images on their way in. The model
itself is unchanged, and its state_dict stays interchangeable with torchvision's.
"""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..leave_reasons import LeaveReason
from ..settings import ModelSettings
from ..settings.model import TORCHVISION
from ..text import did_you_mean
from .builtin import ImageShape, norm_layer

DEFAULT_MIN_SIDE = 32  # Most classifiers halve an image five times.
MIN_SIDES = {"alexnet": 63, "inception_v3": 75}  # These need more, because they do not pad.
MAXVIT_SIDE = 224  # MaxViT cuts its last feature map, a 32nd of the image, into windows of 7.


def torchvision_model(shape: ImageShape, classes: int, settings: ModelSettings) -> nn.Module:
    """Build the untrained torchvision classifier that `settings.model` names."""
    name = str(settings.model).removeprefix(TORCHVISION)
    models = _import_torchvision_models()
    # Allow only classifiers: the name may come from a server, and some detectors download weights.
    known = models.list_models(module=models)
    if name not in known:
        hint = did_you_mean(name.lower(), known) or f" It has {', '.join(known)}."
        raise InputError(f"The torchvision on this machine has no classifier {name}.{hint}")
    side, options = _input_side_and_options(name, max(shape[:2]))
    model: nn.Module = models.get_model(name, weights=None, num_classes=classes, **options)
    if settings.norm_layer in ("group", "none"):
        _replace_batch_norm(model, settings.norm_layer)
    # BatchNorm cannot train on one value per channel, which a last batch of one image would give
    # it on a 1x1 feature map. At twice its minimum side, every classifier's last map is 2x2.
    single_image_side = side
    if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        single_image_side = max(side, 2 * MIN_SIDES.get(name, DEFAULT_MIN_SIDE))
    model.register_forward_pre_hook(partial(_adapt_images, side, single_image_side))
    return model


def _import_torchvision_models() -> Any:
    try:
        from torchvision import models  # This takes seconds, which other runs need not spend.
    except (ImportError, OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot import torchvision: {error}. Install it together with torch, from one index.",
            leave_reason=LeaveReason.MISSING_PACKAGE,
        ) from error
    return models


def _input_side_and_options(name: str, side: int) -> tuple[int, dict[str, Any]]:
    """Return the image size to use for a torchvision model, and its constructor's arguments.

    The size is the smallest side length in pixels that the model accepts and is at least `side`.
    """
    side = max(side, MIN_SIDES.get(name, DEFAULT_MIN_SIDE))
    if name in ("googlenet", "inception_v3"):
        # Their auxiliary heads would make the output a tuple. They warn without `init_weights`.
        return side, {"aux_logits": False, "init_weights": True}
    if name.startswith("vit_"):
        patch_size = int(name.rpartition("_")[2])
        side = patch_size * math.ceil(side / patch_size)
        return side, {"image_size": side}
    if name.startswith("maxvit_"):
        side = MAXVIT_SIDE * math.ceil(side / MAXVIT_SIDE)
        return side, {"input_size": (side, side)}
    return side, {}


def _replace_batch_norm(model: nn.Module, kind: str) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            model.set_submodule(name, norm_layer(kind, layer.num_features))


def _adapt_images(
    side: int, single_image_side: int, model: nn.Module, inputs: tuple[Tensor]
) -> Tensor:
    """Enlarge images that are too small, and repeat a gray channel three times."""
    (images,) = inputs
    if model.training and len(images) == 1:
        side = single_image_side
    if min(images.shape[2:]) < side:
        images = nn.functional.interpolate(images, (side, side), mode="bilinear")
    return images.expand(-1, 3, -1, -1)
