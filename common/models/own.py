"""A user's own model, from a function that this machine's user has named."""

import torch
from torch import nn

from ..errors import InputError
from ..importing import cause_in, import_own
from ..modes import Modes
from ..settings import OWN
from ..text import nearest
from .layers import Shape
from .outputs import scores_in


def own_model(name: str, shape: Shape, classes: int) -> nn.Module:
    if name == OWN:
        raise InputError(
            "This run's model is its author's own. Name this machine's copy, as in "
            "--model my_net.py:build."
        )
    place, _, function = name.rpartition(":")
    try:
        module = import_own(place, "model")
        if not callable(build := getattr(module, function, None)):
            raise InputError(f"{place} has no function {function}.{nearest(function, dir(module))}")
        model = build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build the model {name}: {cause_in(place, error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returns {type(model).__name__}, and should return an nn.Module.")
    _try_out(model, name, shape, classes)
    return model


@torch.no_grad()
def _try_out(model: nn.Module, name: str, shape: Shape, classes: int) -> None:
    """One blank batch finds a misfit before any client does, and gives lazy layers a shape."""
    height, width, channels = shape
    modes = Modes(model)
    try:
        outputs = model.cpu().eval()(torch.zeros(2, channels, height, width))
    except Exception as error:
        raise InputError(
            f"{name} fails on images of {channels}x{height}x{width}: "
            f"{cause_in(name.rpartition(':')[0], error)}. Check --image-size and --grey."
        ) from error
    modes.restore()
    scores = scores_in(outputs)
    got = type(outputs).__name__ if scores is None else list(scores.shape)
    if got != [2, classes]:
        raise InputError(f"{name} answers 2 images with {got}, and there are {classes} classes.")
