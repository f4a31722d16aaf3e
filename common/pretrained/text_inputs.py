"""Describe the text encoder in a folder, and prepare texts for it with its own tokenizer."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import safetensors
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..text import sanitize
from .allow_list import load_tokenizer
from .library_models import quiet_transformers
from .specs import PretrainedSpec, import_library

MAX_TOKENS = 512
POOLING_FILE = "1_Pooling/config.json"  # These two are written by sentence-transformers.
LENGTH_FILE = "sentence_bert_config.json"


def text_encoder_spec(
    folder: Path, name: str, config: dict[str, Any], parsed: Any, *, checks_inputs: bool
) -> PretrainedSpec:
    """Describe a text encoder by its layers, its tokenizer, its limit of tokens and its pooling.

    With `checks_inputs`, raise InputError if the encoder's pooling is unknown, or if the encoder
    needs an input that fedloom does not pass to it.
    """
    transformers = import_library("transformers")
    with quiet_transformers():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):  # This builds the layers without their weights.
            model = transformers.AutoModelForTokenClassification.from_config(parsed)
    # If the folder has no tokenizer, transformers makes up one with only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer. Save that into its folder too.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"{name}'s {type(tokenizer).__name__} is Python code, and fedloom sends sites only a "
            "tokenizer.json. Choose another model, or load it in a --task."
        )
    trained_length = read_json(folder / LENGTH_FILE).get("max_seq_length") or MAX_TOKENS
    special_tokens = tokenizer.special_tokens_map.items()
    base = PretrainedSpec(
        library="transformers",
        config=config,
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        special_tokens={role: token for role, token in special_tokens if isinstance(token, str)},
        most_tokens=min(trained_length, tokenizer.model_max_length, *_position_limits(model)),
        truncation_side=tokenizer.truncation_side,
        pooling=_read_pooling(folder, name),
        omitted_layers=_layers_without_weights(model, folder),
        source=folder,
    )
    if checks_inputs:
        _check_inputs(tokenizer, folder, name)
    return base


def truncating_tokenizer(base: PretrainedSpec) -> Any:
    """Return a text encoder's tokenizer, set to cut texts at the encoder's limit."""
    tokenizer = load_tokenizer(base)
    tokenizer.no_padding()
    tokenizer.enable_truncation(base.most_tokens, direction=base.truncation_side)
    return tokenizer


def build_tokenize(base: PretrainedSpec) -> Callable[[Sequence[str]], tuple[Tensor, Tensor]]:
    """Return a function from texts to their padded token ids and their attention mask."""
    tokenizer = truncating_tokenizer(base)
    pad_id = base.config.get("pad_token_id") or 0
    max_characters = 100 * base.most_tokens  # Truncation would drop the rest anyway.
    keeps_start = base.truncation_side == "right"
    kept = slice(max_characters) if keeps_start else slice(-max_characters, None)

    def tokenize(texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        encodings = (tokenizer.encode(text[kept]) for text in texts)
        rows = [torch.tensor(encoding.ids or [pad_id]) for encoding in encodings]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad_id)
        lengths = torch.tensor([[len(row)] for row in rows])
        return ids, (torch.arange(ids.shape[1]) < lengths).long()

    return tokenize


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a JSON file, or {} if the file does not exist."""
    return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}


def _check_inputs(tokenizer: Any, folder: Path, name: str) -> None:
    """Raise InputError if an encoder's pooling is unknown, or it needs more inputs than it gets."""
    modules = folder / "modules.json"
    has_pooling = modules.exists() and b'"1_Pooling"' in modules.read_bytes()
    if has_pooling and not (folder / POOLING_FILE).exists():
        raise InputError(f"{name} lacks {POOLING_FILE}. Copy the model's subfolders too.")
    for key, values in tokenizer("a").items():
        # Token types that are all 0 are what a model assumes without them.
        if key not in ("input_ids", "attention_mask") and any(values):
            raise InputError(
                f"{name} also takes {key}, and fedloom gives it only token ids and an attention "
                "mask. Choose another model, or load it in a --task."
            )


def _position_limits(model: Any) -> list[int]:
    """Return the limits on the number of tokens that a model's configuration and its layers set."""
    declared = getattr(model.config, "max_position_embeddings", 0)
    limits = [declared] if declared > 0 else []  # XLNet declares -1, for no limit.
    for name, layer in model.named_modules():
        # In RoBERTa and its relatives, positions are numbered from just after the padding index.
        padding = getattr(layer, "padding_idx", None)
        if name.endswith(".position_embeddings") and padding is not None:
            limits.append(len(layer.weight) - padding - 1)
    return limits


def _layers_without_weights(model: Any, folder: Path) -> tuple[str, ...]:
    """Return a token classifier's layers between the encoder and the head that the folder lacks.

    ModernBERT's classifier has such a layer. A model that was saved as a bare encoder does not.
    """
    saved: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            saved |= {key.partition(".")[0] for key in list(file.keys())}
    if model.base_model is model:
        return ()
    added = [
        name
        for name, layer in model.named_children()
        if layer is not model.base_model and list(layer.parameters())
    ]
    return tuple(name for name in added[:-1] if name not in saved)  # The last is the head.


def _read_pooling(folder: Path, name: str) -> Literal["mean", "first"]:
    """Return the pooling that a sentence encoder was trained with, and "mean" for other models.

    For a model that was trained without pooling, the mean serves a new head best.
    """
    config = read_json(folder / POOLING_FILE)
    enabled = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    mode = str(config.get("pooling_mode") or "+".join(enabled) or "mean")
    mode = mode.removeprefix("pooling_mode_")
    if mode not in ("mean", "mean_tokens", "cls", "cls_token"):
        raise InputError(
            f"{name} pools by {sanitize(mode)}, and fedloom by the mean or the first token."
        )
    return "first" if mode.startswith("cls") else "mean"
