"""Get a model's files from the Hugging Face Hub, or from its cache if that has all that matter."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..text import format_list
from .allow_list import IMAGE_MODEL_TYPES
from .specs import import_library
from .text_inputs import LENGTH_FILE, POOLING_FILE, read_json

# Only these files are downloaded from the Hub, so never any code or pickle.
PATTERNS = {
    "allow_patterns": [
        *("*.json", "*.txt", "*.model", "*.jinja"),
        *("model.safetensors", "model-*-of-*.safetensors"),
    ],
    "ignore_patterns": ["onnx/*", "openvino/*"],
}
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def hub_folder(name: str, *, download: bool, chat: bool, may_be_partial: bool) -> Path:
    """Return a model's folder in the Hugging Face cache, downloading missing files if allowed.

    A copy that another program has cached may lack files that affect the model's inputs, such as
    its preprocessing settings. If that is possible, the Hub is asked for them. With
    `may_be_partial`, a cached configuration and cached weights are enough.
    """
    hub = import_library("huggingface_hub")
    folder, unknown = None, []
    with suppress(Exception):  # This fails if the cache lacks a file that it knows to exist.
        folder = Path(hub.snapshot_download(name, local_files_only=True, **PATTERNS))
        if has_config_and_weights(folder):
            unknown = [] if may_be_partial else _unknown_files(hub, name, folder, chat)
            if not unknown:
                return folder
    if not download:
        raise InputError(f"This machine has no whole copy of {name}.")
    try:
        commit = hub.model_info(name, timeout=20).sha  # Its errors are clearer than a download's.
        folder = Path(hub.snapshot_download(name, **PATTERNS))
        # If the network fails at its start, a download returns whatever is in the cache.
        hub.get_cached_repo_tree(name, revision=commit)
    except Exception as error:
        problem = _describe_hub_error(name, error, hub)
        if unknown:
            problem += (
                f" The cached copy lacks {format_list(unknown)}. If the model has no such file, "
                f"name {folder}."
            )
        raise InputError(problem) from error
    return folder


def has_config_and_weights(folder: Path) -> bool:
    """Return whether a folder has a model's configuration, and weights as safetensors."""
    return (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))


def _unknown_files(hub: Any, name: str, folder: Path, chat: bool) -> list[str]:
    """Return the preprocessing files that a model may have on the Hub, but the cache lacks."""
    with suppress(hub.errors.CachedRepoTreeNotFoundError):
        hub.get_cached_repo_tree(name)
        return []  # The cache has the list of the model's files, and has been compared with it.
    config = read_json(folder / "config.json")
    if "architecture" in config:
        files = []
    elif config.get("model_type") in IMAGE_MODEL_TYPES.split():
        files = ["preprocessor_config.json"]
    elif chat:
        files = [*TOKENIZER_FILES, "chat_template.jinja", "generation_config.json"]
    else:
        files = [*TOKENIZER_FILES, POOLING_FILE, LENGTH_FILE]
    return [file for file in files if hub.try_to_load_from_cache(name, file) is None]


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
