"""Find the model that `--pretrained` names: on the Hugging Face Hub, in torchvision or a folder."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import user_path
from ..settings.model import HUB_NAME, TORCHVISION
from ..text import did_you_mean, sanitize
from .allow_list import allowed_transformers_config
from .first_defaults import first_image_spec
from .hub import has_config_and_weights, hub_folder
from .image_inputs import timm_spec, torchvision_spec, transformers_image_spec
from .language_models import language_model_spec
from .library_models import fetch_torchvision_weights
from .specs import PretrainedSpec, import_library, one_line_errors
from .text_inputs import read_json, text_encoder_spec


def find_pretrained(
    name: str, *, download: bool = True, chat: bool = False, checks_inputs: bool = True
) -> PretrainedSpec:
    """Describe a pretrained model, given its folder or its name on the Hub or in torchvision.

    Args:
        name: The value of `--pretrained`.
        download: Whether files that this machine lacks may be downloaded.
        chat: Whether to describe it as a language model, and not as a classifier's backbone.
        checks_inputs: Whether the inputs must be those of the model's own processor. They need not
            be for a client, which takes only the weights, or with `defaults_version` 1.
    """
    folder = user_path(name)
    if not folder.is_dir():
        return find_published(name, download=download, chat=chat, checks_inputs=checks_inputs)
    return _read_folder(folder.resolve(), name, chat, checks_inputs)


def find_published(
    name: str, *, download: bool, chat: bool = False, checks_inputs: bool = True
) -> PretrainedSpec:
    """Describe a model of the Hub or of torchvision, as `find_pretrained` does.

    `name` is never treated as a local path, so it is safe to pass a name that a server has sent.
    """
    if name.startswith(TORCHVISION):
        if chat:
            raise InputError(f"{name} takes images. For --chat, choose a language model.")
        return _find_in_torchvision(name.removeprefix(TORCHVISION), download=download)
    if not HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise InputError(
            f"pretrained is {name}, which is no folder, and no name as in timm/resnet18.a1_in1k. "
            "For a file of weights, use --init."
        )
    folder = hub_folder(name, download=download, chat=chat, may_be_partial=not checks_inputs)
    return _read_folder(folder, name, chat, checks_inputs)


def refuse_wrong_inputs(base: PretrainedSpec, name: str) -> None:
    """Raise InputError if the old preprocessing would give a pretrained model wrong inputs.

    This applies to a new run that asks for the old defaults with `defaults_version` 1.
    """
    right = find_pretrained(name, chat=bool(base.chat))
    for field in "side", "mean", "std", "bgr", "tokenizer", "most_tokens", "pooling":
        if getattr(base, field) != getattr(right, field):
            raise InputError(f"defaults_version 1 would give {name} wrong inputs. Leave it out.")


def _find_in_torchvision(name: str, *, download: bool) -> PretrainedSpec:
    models = import_library("torchvision.models")
    known = models.list_models(module=models)
    if name not in known:
        hint = did_you_mean(name.lower(), known)
        raise InputError(f"torchvision has no classifier {name}.{hint}")
    fetch_torchvision_weights(name, download=download)  # Fail early if they are not available.
    return torchvision_spec(name)


def _read_folder(folder: Path, name: str, chat: bool, checks_inputs: bool) -> PretrainedSpec:
    """Describe the pretrained model in a folder. The result is cached until a file changes."""
    files = (file for pattern in ("*", "1_Pooling/*") for file in folder.glob(pattern))
    modified = sorted((str(file), file.stat().st_mtime_ns) for file in files if file.is_file())
    return _read_files(folder, name, chat, checks_inputs, tuple(modified))


@lru_cache(maxsize=4)
def _read_files(
    folder: Path, name: str, chat: bool, checks_inputs: bool, cache_key: object
) -> PretrainedSpec:
    """Describe the pretrained model in a folder. The result is cached until `cache_key` changes."""
    if not has_config_and_weights(folder):
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{name} is an adapter. Name a whole model, as `export` also writes it."
            )
        raise InputError(
            f"{name} lacks config.json or model.safetensors. fedloom reads no other kind of "
            "weights, as those can hold code. Choose another model, or convert this one."
        )
    with one_line_errors(f"Cannot read {name}"):
        config = read_json(folder / "config.json")
        if chat:
            return language_model_spec(folder, name, config)
        if "architecture" in config:
            return timm_spec(folder, name, config)
        return _transformers_spec(folder, name, config, checks_inputs)


def _transformers_spec(
    folder: Path, name: str, config: dict[str, Any], checks_inputs: bool
) -> PretrainedSpec:
    transformers = import_library("transformers")
    model_type = config.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know {name}'s kind, {sanitize(str(model_type))}, "
            "and fedloom never runs a model's own code. Choose another, or upgrade transformers."
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    takes_images = config_class in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    if not (takes_images or config_class in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING):
        raise InputError(
            f"{name} is a {model_type}, which is no image classifier and no text encoder. "
            "Choose another, or load it in a --task."
        )
    config = allowed_transformers_config(config)
    parsed = transformers.AutoConfig.for_model(**config)
    if not takes_images:
        return text_encoder_spec(folder, name, config, parsed, checks_inputs=checks_inputs)
    if checks_inputs:
        return transformers_image_spec(folder, name, config, parsed)
    return first_image_spec(folder, config, parsed)
