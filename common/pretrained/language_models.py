"""Describe the causal language model in a folder, for tuning on chats."""

from pathlib import Path
from typing import Any

import safetensors

from ..errors import InputError
from ..text import sanitize
from .allow_list import allowed_transformers_config
from .library_models import quiet_transformers
from .specs import ChatSpec, PretrainedSpec, import_library

# For a model without a chat template: each turn is a line, and an answer ends the text.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
)
HALF_TYPES = {"BF16": "bfloat16", "F16": "float16"}  # By their names in a safetensors file.
EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def language_model_spec(folder: Path, name: str, config: dict[str, Any]) -> PretrainedSpec:
    """Describe a language model by its layers, its tokenizer and its chat template.

    `config` is the content of the folder's config.json, and `name` is what messages call it.
    """
    transformers = import_library("transformers")
    _check_kind(name, config)
    config = allowed_transformers_config(config)
    parsed = transformers.AutoConfig.for_model(**config)
    with quiet_transformers():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            generation = transformers.GenerationConfig.from_pretrained(folder)
        else:
            generation = transformers.GenerationConfig.from_model_config(parsed)
    # If the folder has no tokenizer, transformers makes up one with only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) or not tokenizer.eos_token:
        raise InputError(f"{name} has no tokenizer with an eos_token. Save one into its folder.")

    ends = generation.eos_token_id
    stop_tokens = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
    special_tokens = tokenizer.special_tokens_map.items()
    return PretrainedSpec(
        library="transformers",
        config=config,
        tokenizer=tokenizer.backend_tokenizer.to_str(),
        special_tokens={role: token for role, token in special_tokens if isinstance(token, str)},
        chat=ChatSpec(
            template=tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE,
            dtype=_stored_dtype(folder),
            positions=getattr(parsed, "max_position_embeddings", None),
            stop_tokens=tuple(sorted(stop_tokens)),
            repetition_penalty=generation.repetition_penalty or 1,
        ),
        source=folder,
    )


def _check_kind(name: str, config: dict[str, Any]) -> None:
    """Raise InputError unless a configuration is that of a decoder with unquantized weights."""
    kind = str(config.get("model_type") or config.get("architecture"))
    auto = import_library("transformers.models.auto.modeling_auto")
    is_decoder = (
        kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    if not is_decoder:
        raise InputError(
            f"{name} is a {sanitize(kind, 60)}, which is no causal language model that "
            f"transformers knows. For --chat, choose one such as {EXAMPLE}."
        )
    if config.get("quantization_config"):
        raise InputError(f"{name} is quantized. Choose the model that it was made from.")


def _stored_dtype(folder: Path) -> Any:
    """Return the name of the 16-bit type of all the model's matrices, or else "float32"."""
    types = set()
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            tensors = map(file.get_slice, file.keys())
            types |= {each.get_dtype() for each in tensors if len(each.get_shape()) == 2}
    return HALF_TYPES.get(types.pop(), "float32") if len(types) == 1 else "float32"
