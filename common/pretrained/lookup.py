"""Find the model that `--pretrained` names: on the Hugging Face Hub, in torchvision or a folder."""

import json
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError
from ..files import user_path
from ..settings.model import HUB_NAME, TORCHVISION
from ..text import did_you_mean, sanitize
from .allow_list import allowed_transformers_config
from .language_models import language_model_spec
from .library_models import quiet_transformers, torchvision_weights
from .specs import PretrainedSpec, import_library, one_line_errors

# Only these files are downloaded from the Hub, so never any code or pickle.
ALLOW_PATTERNS = (
    "*.json",
    "model.safetensors",
    "model-*-of-*.safetensors",
    "*.txt",
    "*.model",
    "*.jinja",
)
IGNORE_PATTERNS = ("onnx/*", "openvino/*")
PROCESSOR_KEYS = ("size", "crop_size", "do_normalize", "image_mean", "image_std")
MAX_TOKENS = 512
ANY_SIZE_MODEL_TYPES = ("resnet", "convnext", "convnextv2", "regnet", "dinov2")  # In transformers.


def find_pretrained(name: str, *, download: bool = True, chat: bool = False) -> PretrainedSpec:
    """Describe a pretrained model, given its folder or its name on the Hub or in torchvision.

    With `chat`, it is described as a language model, and otherwise as a classifier's backbone.
    """
    folder = user_path(name)
    if not folder.is_dir():
        return find_published(name, download=download, chat=chat)
    modified = sorted((file.name, file.stat().st_mtime_ns) for file in folder.glob("*.j*"))
    return _read_folder(folder.resolve(), name, chat, tuple(modified))


def find_published(name: str, *, download: bool, chat: bool = False) -> PretrainedSpec:
    """Describe a model of the Hub or of torchvision.

    `name` is never treated as a local path, so it is safe to pass a name that a server has sent.
    """
    if name.startswith(TORCHVISION):
        if chat:
            raise InputError(f"{name} takes images. For --chat, choose a language model.")
        return _torchvision_spec(name.removeprefix(TORCHVISION), download=download)
    if not HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise InputError(
            f"pretrained is {name}, which is no folder, and no name as in timm/resnet18.a1_in1k. "
            "For a file of weights, use --init."
        )
    hub = import_library("huggingface_hub")
    patterns = {"allow_patterns": list(ALLOW_PATTERNS), "ignore_patterns": list(IGNORE_PATTERNS)}
    with suppress(Exception):  # If the cache has a complete copy, the Hub is not contacted.
        folder = Path(hub.snapshot_download(name, local_files_only=True, **patterns))
        if _has_config_and_weights(folder):
            return _read_folder(folder, name, chat)
    if not download:
        raise InputError(f"This machine has no copy of {name}.")
    try:
        hub.model_info(name, timeout=20)  # Its errors are clearer than those of the download.
        folder = Path(hub.snapshot_download(name, **patterns))
    except Exception as error:
        raise InputError(_describe_hub_error(name, error, hub)) from error
    return _read_folder(folder, name, chat)


def _has_config_and_weights(folder: Path) -> bool:
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _describe_hub_error(name: str, error: Exception, hub: Any) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, hub.errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its page of the Hub, and set HF_TOKEN."
    if status in (401, 403, 404):
        return (
            f"The Hub has no model {name} that is open to you. Check its spelling, as in "
            "timm/resnet18.a1_in1k, or set HF_TOKEN if it is private."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot save {name} in {error.filename}: {error.strerror}. Set another HF_HOME."
    cause = f"it answers {status}" if status else type(error).__name__
    return (
        f"Cannot get {name} from {os.environ.get('HF_ENDPOINT') or 'the Hub'} ({cause}). Check the "
        "network, or copy the model's folder here and name that."
    )


def _torchvision_spec(name: str, *, download: bool) -> PretrainedSpec:
    models = import_library("torchvision.models")
    known = models.list_models(module=models)
    if name not in known:
        hint = did_you_mean(name.lower(), known)
        raise InputError(f"torchvision has no classifier {name}.{hint}")
    torchvision_weights(name, download=download)  # Fail early if the weights are not available.
    transform = models.get_model_weights(name).DEFAULT.transforms()
    return PretrainedSpec(
        library="torchvision",
        config={"architecture": name},
        side=transform.crop_size[0],
        takes_any_side=not name.startswith(("vit", "maxvit", "inception")),
        mean=transform.mean,
        std=transform.std,
        source=name,
    )


@lru_cache(maxsize=4)
def _read_folder(folder: Path, name: str, chat: bool, cache_key: object = None) -> PretrainedSpec:
    """Describe the pretrained model in a folder. The result is cached until `cache_key` changes."""
    if not _has_config_and_weights(folder):
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{name} is an adapter. Name a whole model, as `export` also writes it."
            )
        raise InputError(
            f"{name} lacks config.json or model.safetensors. fedloom reads no other kind of "
            "weights, as those can hold code. Choose another model, or convert this one."
        )
    with one_line_errors(f"Cannot read {name}"):
        config = _read_json(folder / "config.json")
        if chat:
            return language_model_spec(folder, name, config)
        if "architecture" in config:
            return _timm_spec(folder, name, config)
        return _transformers_spec(folder, name, config)


def _timm_spec(folder: Path, name: str, config: dict[str, Any]) -> PretrainedSpec:
    """Describe a model in timm's folder format, in which torchvision's models are exported too."""
    inputs = config.get("pretrained_cfg", config)
    channels, side, _ = inputs["input_size"]
    if channels != 3:
        raise InputError(f"{name} takes {channels} channels, and fedloom gives it three.")
    return PretrainedSpec(
        library=config.get("library", "timm"),
        config={key: config[key] for key in ("architecture", "model_args") if key in config},
        side=side,
        takes_any_side=not inputs.get("fixed_input_size"),
        mean=inputs["mean"],
        std=inputs["std"],
        source=folder,
    )


def _transformers_spec(folder: Path, name: str, config: dict[str, Any]) -> PretrainedSpec:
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
    if takes_images:
        return _transformers_image_spec(folder, config, parsed)
    return _transformers_text_spec(folder, name, config, parsed)


def _transformers_image_spec(folder: Path, config: dict[str, Any], parsed: Any) -> PretrainedSpec:
    processor = _read_json(folder / "preprocessor_config.json")
    size = processor.get("crop_size") or processor.get("size") or getattr(parsed, "image_size", 224)
    normalizes = processor.get("do_normalize", True)
    return PretrainedSpec(
        library="transformers",
        config=config,
        side=min(size.values()) if isinstance(size, dict) else size,
        takes_any_side=parsed.model_type in ANY_SIZE_MODEL_TYPES,
        mean=processor.get("image_mean", [0.5] * 3) if normalizes else (0, 0, 0),
        std=processor.get("image_std", [0.5] * 3) if normalizes else (1, 1, 1),
        processor={key: processor[key] for key in PROCESSOR_KEYS if key in processor},
        source=folder,
    )


def _transformers_text_spec(
    folder: Path, name: str, config: dict[str, Any], parsed: Any
) -> PretrainedSpec:
    auto_tokenizer = import_library("transformers").AutoTokenizer
    with quiet_transformers():
        tokenizer = auto_tokenizer.from_pretrained(folder, trust_remote_code=False)
    # If the folder has no tokenizer, transformers makes up one with only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer. Save that into its folder too.")
    encoder_limit = _read_json(folder / "sentence_bert_config.json").get("max_seq_length")
    max_positions = getattr(parsed, "max_position_embeddings", MAX_TOKENS + 2)
    special_tokens = tokenizer.special_tokens_map.items()
    return PretrainedSpec(
        library="transformers",
        config=config,
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        special_tokens={role: token for role, token in special_tokens if isinstance(token, str)},
        most_tokens=min(encoder_limit or MAX_TOKENS, tokenizer.model_max_length, max_positions),
        pooling=_read_pooling(folder, name),
        source=folder,
    )


def _read_pooling(folder: Path, name: str) -> Literal["mean", "first"]:
    """Return the pooling that a sentence encoder was trained with, and "mean" for other models.

    For a model that was trained without pooling, the mean serves a new head best.
    """
    config = _read_json(folder / "1_Pooling/config.json")
    enabled = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    mode = str(config.get("pooling_mode") or "+".join(enabled) or "mean")
    mode = mode.removeprefix("pooling_mode_")
    if mode not in ("mean", "mean_tokens", "cls", "cls_token"):
        raise InputError(
            f"{name} pools by {sanitize(mode)}, and fedloom by the mean or the first token."
        )
    return "first" if mode.startswith("cls") else "mean"


def _read_json(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file, or {} if the file does not exist."""
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}
