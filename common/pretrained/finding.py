"""From `--pretrained` to a base: on the Hub, among torchvision's, or in a folder."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import user_path
from ..settings.model import HUB_NAME, TORCHVISION
from ..text import nearest, plain
from .base import Base, blaming, library
from .libraries import quiet, safe_config, torchvision_weights

# Neither code nor a pickle is ever fetched.
WANTED = ("*.json", "model.safetensors", "model-*-of-*.safetensors", "*.txt", "*.model")
UNWANTED = ("onnx/*", "openvino/*")
MOST_TOKENS = 512


def find_base(name: str, *, download: bool = True) -> Base:
    if (folder := user_path(name)).is_dir():
        stamp = tuple(
            sorted((file.name, file.stat().st_mtime_ns) for file in folder.glob("*.json"))
        )
        return _in_folder(folder.resolve(), name, stamp)
    return named_base(name, download=download)


def named_base(name: str, *, download: bool) -> Base:
    """Never a folder, so the name may be a server's."""
    if name.startswith(TORCHVISION):
        return _torchvisions(name.removeprefix(TORCHVISION), download)
    if not HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise InputError(
            f"pretrained is {name}, which is no folder, and no name as in timm/resnet18.a1_in1k. "
            "For a file of weights, use --init."
        )
    hub = library("huggingface_hub")
    options = {"allow_patterns": list(WANTED), "ignore_patterns": list(UNWANTED)}
    with suppress(Exception):  # With a whole copy in the cache, the Hub is not asked.
        if _is_whole(folder := Path(hub.snapshot_download(name, local_files_only=True, **options))):
            return _in_folder(folder, name)
    if not download:
        raise InputError(f"This machine has no copy of {name}.")
    try:
        hub.model_info(name, timeout=20)  # The download would give a cause less clearly.
        folder = Path(hub.snapshot_download(name, **options))
    except Exception as error:
        raise InputError(_why_not(name, error, hub)) from error
    return _in_folder(folder, name)


def _is_whole(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _why_not(name: str, error: Exception, hub: Any) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, hub.errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its page of the Hub, and set HF_TOKEN."
    if status in (401, 403, 404):
        return (
            f"The Hub has no model {name} that is open to you. Check its spelling, as in "
            "timm/resnet18.a1_in1k, or set HF_TOKEN if it is private."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot keep {name} in {error.filename}: {error.strerror}. Set another HF_HOME."
    cause = f"it answers {status}" if status else type(error).__name__
    return (
        f"Cannot get {name} from {os.environ.get('HF_ENDPOINT') or 'the Hub'} ({cause}). Check the "
        "network, or copy the model's folder here and name that."
    )


def _torchvisions(name: str, download: bool) -> Base:
    models = library("torchvision.models")
    if name not in (known := models.list_models(module=models)):
        raise InputError(f"torchvision has no classifier {name}.{nearest(name.lower(), known)}")
    torchvision_weights(name, download=download)
    transform = models.get_model_weights(name).DEFAULT.transforms()
    return Base(
        library="torchvision",
        config={"architecture": name},
        side=transform.crop_size[0],
        takes_any_side=not name.startswith(("vit", "maxvit", "inception")),
        mean=transform.mean,
        std=transform.std,
        source=name,
    )


@lru_cache(maxsize=4)
def _in_folder(folder: Path, name: str, _: object = None) -> Base:
    if (folder / "adapter_config.json").exists() and not _is_whole(folder):
        raise InputError(f"{name} is an adapter. Name a whole model, as `export` also writes it.")
    if not _is_whole(folder):
        raise InputError(
            f"{name} lacks config.json or model.safetensors. fedloom reads no other kind of "
            "weights, as those can hold code. Choose another model, or convert this one."
        )
    with blaming(f"Cannot read {name}"):
        config = _json(folder / "config.json")
        if "architecture" not in config:
            return _transformers(folder, name, config)
        own = config.get("pretrained_cfg", config)
        channels, side, _ = own["input_size"]
        if channels != 3:
            raise InputError(f"{name} takes {channels} channels, and fedloom gives it three.")
        return Base(
            library=config.get("library", "timm"),
            config={n: config[n] for n in ("architecture", "model_args") if n in config},
            side=side,
            takes_any_side=not own.get("fixed_input_size"),
            mean=own["mean"],
            std=own["std"],
            source=folder,
        )


def _transformers(folder: Path, name: str, config: dict[str, Any]) -> Base:
    transformers = library("transformers")
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers does not know {name}'s kind, {plain(str(config.get('model_type')))}, "
            "and fedloom never runs a model's own code. Choose another, or upgrade transformers."
        )
    built = transformers.AutoConfig.for_model(**(config := safe_config(config)))
    if type(built) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        processor = safe_config(_json(folder / "preprocessor_config.json"))
        size = (
            processor.get("crop_size") or processor.get("size") or getattr(built, "image_size", 224)
        )
        normalises = processor.get("do_normalize", True)
        return Base(
            library="transformers",
            config=config,
            side=min(size.values()) if isinstance(size, dict) else size,
            takes_any_side=built.model_type
            in ("resnet", "convnext", "convnextv2", "regnet", "dinov2"),
            mean=processor.get("image_mean", [0.5] * 3) if normalises else (0, 0, 0),
            std=processor.get("image_std", [0.5] * 3) if normalises else (1, 1, 1),
            processor=processor,
            source=folder,
        )
    if type(built) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise InputError(
            f"{name} is a {built.model_type}, which is no image classifier and no text encoder. "
            "Choose another, or load it in a --task."
        )
    with quiet():
        found = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if len(found) <= len(found.all_special_tokens):  # It makes up an empty one.
        raise InputError(f"{name} has no tokeniser. Save that into its folder too.")
    own = _json(folder / "sentence_bert_config.json").get("max_seq_length")
    room = getattr(built, "max_position_embeddings", MOST_TOKENS + 2)
    return Base(
        library="transformers",
        config=config,
        tokenizer=found.backend_tokenizer.to_str(),
        special_tokens={n: t for n, t in found.special_tokens_map.items() if isinstance(t, str)},
        most_tokens=min(own or MOST_TOKENS, found.model_max_length, room),
        pooling=_pooling(folder, name),
        source=folder,
    )


def _pooling(folder: Path, name: str) -> Any:
    """As a sentence encoder was trained. For any other the mean serves a new head best."""
    said = _json(folder / "1_Pooling/config.json")
    modes = [key for key, is_on in said.items() if key.startswith("pooling_mode_") and is_on]
    mode = str(said.get("pooling_mode") or "+".join(modes) or "mean").removeprefix("pooling_mode_")
    if mode not in ("mean", "mean_tokens", "cls", "cls_token"):
        raise InputError(
            f"{name} pools by {plain(mode)}, and fedloom by the mean or the first token."
        )
    return "first" if mode.startswith("cls") else "mean"


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}
