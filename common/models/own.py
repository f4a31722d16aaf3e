"""A user's own model, from a function that this machine's user has named, and saved weights."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import user_path
from ..settings import OWN
from ..text import nearest
from ..updates.layout import first_difference
from ..updates.weights import load_weights, weights_of
from .layers import Shape


def own_model(name: str, shape: Shape, classes: int) -> nn.Module:
    if name == OWN:
        raise InputError(
            "This run's model is its author's own. Name this machine's copy, as in "
            "--model my_net.py:build."
        )
    place, _, function = name.rpartition(":")
    try:
        module = _import(place)
        if not callable(build := getattr(module, function, None)):
            raise InputError(f"{place} has no function {function}.{nearest(function, dir(module))}")
        model = build()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot build the model {name}: {_cause(error, place)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returns {type(model).__name__}, and should return an nn.Module.")
    _try_out(model, name, shape, classes)
    return model


@cache
def _import(place: str) -> ModuleType:
    # Last on the path, so that a user's file finds its neighbours and shadows no library.
    if not place.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(place)
    path = user_path(place).resolve()
    if not path.is_file():
        raise InputError(f"The model's file {place} does not exist. Name it with --model.")
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"fedloom_own_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cause(error: Exception, place: str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename.endswith(Path(place).name)]
    where = f" (line {lines[-1]})" if lines else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{where}"


@torch.no_grad()
def _try_out(model: nn.Module, name: str, shape: Shape, classes: int) -> None:
    """One blank batch finds a misfit before any client does, and gives lazy layers a shape."""
    height, width, channels = shape
    try:
        outputs = model.cpu().eval()(torch.zeros(2, channels, height, width))
    except Exception as error:
        raise InputError(
            f"{name} fails on images of {channels}x{height}x{width}: "
            f"{_cause(error, name.rpartition(':')[0])}. Check --image-size and --grey."
        ) from error
    got = list(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    if got != [2, classes]:
        raise InputError(f"{name} answers 2 images with {got}, and there are {classes} classes.")


def load_saved(model: nn.Module, path: Path) -> None:
    """Load a state_dict as people save it: bare, inside a checkpoint, or from DataParallel."""
    saved: Any
    try:
        if path.suffix == ".safetensors":
            saved = safetensors.torch.load(path.read_bytes())
        else:
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read the weights in {path}: {error.strerror}.") from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged, or holds more than weights. Save model.state_dict() with "
            "torch.save, or as a .safetensors file."
        ) from error
    if not isinstance(saved, Mapping):
        raise InputError(f"{path} holds a {type(saved).__name__}, and not a state_dict.")
    wrappers = "state_dict", "model_state_dict", "model"
    saved = next((saved[key] for key in wrappers if isinstance(saved.get(key), dict)), saved)
    own, tensors = weights_of(model), {n: t for n, t in saved.items() if isinstance(t, Tensor)}
    if not any(name.startswith("module.") for name in own):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    ours, theirs = ({n: str(list(t.shape)) for n, t in side.items()} for side in (own, tensors))
    if difference := first_difference(ours, theirs, "the model"):
        raise InputError(f"The weights in {path} do not fit: {difference}.")
    load_weights(model, tensors)
