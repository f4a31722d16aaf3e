"""Build a causal language model with transformers and peft, and compute its loss on answers."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import InputError
from ..pretrained.allow_list import allowed_transformers_config
from ..pretrained.classifier import LORA_SCALE
from ..pretrained.library_models import quiet_transformers
from ..pretrained.specs import FineTuningSpec, import_library, one_line_errors
from ..text import format_list
from .precision import computing_with
from .tokenizer import TokenizedChat

# The memory for the activations of one forward pass. It does not follow the machine's free memory,
# since a batch that is split differently gives other bits.
MAX_ACTIVATION_BYTES = 1 << 30
ACTIVATIONS_PER_LAYER = 20  # About this many vectors of the hidden size are kept for each token.
MAX_LENGTH_RATIO = 1.5  # The chats in one forward pass differ in length by at most this factor.


def build_language_model(tuning: FineTuningSpec) -> nn.Module:
    """Build the model to tune: a peft model with LoRA, or a transformers model to train whole.

    It has the pretrained weights if this machine has them, and random ones otherwise.
    """
    seed = torch.initial_seed()
    with one_line_errors("Cannot build the pretrained model"), quiet_transformers():
        model = _load_base(tuning)
        # The adapters must start alike, however many random numbers loading the base drew.
        torch.default_generator.manual_seed(seed)
        if tuning.tune == "lora":
            model = _add_lora(model, tuning)
    model.has_constant_buffers = True
    _store_tied_weights_once(model)
    module: nn.Module = model.train()
    return module


def split_into_passes(model: Any, chats: Sequence[TokenizedChat]) -> list[list[int]]:
    """Group chats into forward passes that fit in memory and need little padding.

    Returns:
        For each pass, the positions of its chats in `chats`.
    """
    config = model.config
    hidden_values = ACTIVATIONS_PER_LAYER * config.num_hidden_layers * config.hidden_size
    passes: list[list[int]] = []
    longest = values = 0
    for position in sorted(range(len(chats)), key=lambda position: -len(chats[position].ids)):
        chat = chats[position]
        logit_values = 3 * chat.answer_tokens * config.vocab_size  # With softmax and gradient.
        values += longest * hidden_values + logit_values
        fits = 4 * values <= MAX_ACTIVATION_BYTES
        if not (passes and fits and len(chat.ids) * MAX_LENGTH_RATIO >= longest):
            passes.append([])
            longest = len(chat.ids)
            values = longest * hidden_values + logit_values
        passes[-1].append(position)
    return passes


def answer_losses(model: Any, chats: Sequence[TokenizedChat]) -> Tensor:
    """Return the cross-entropy of each token in the chats' answers, one chat after another.

    Only the assistant's answers count towards the loss, and not the prompts.
    """
    embeddings = model.get_input_embeddings().weight
    device = embeddings.device
    # The padding follows the text, which cannot attend to it, and so needs no attention mask.
    ids = _pad([torch.from_numpy(chat.ids).long() for chat in chats]).to(device)
    is_label = _pad([torch.from_numpy(chat.is_answer) for chat in chats])[:, 1:].to(device)

    def keep_labeled(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        """Drop the token positions without a label, whose logits would take most of the memory."""
        return inputs[0][is_label][None]

    with (
        model.get_output_embeddings().register_forward_pre_hook(keep_labeled),
        computing_with(embeddings.dtype, device),
        quiet_transformers(),
    ):
        logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0]
    return functional.cross_entropy(logits.float(), ids[:, 1:][is_label], reduction="none")


def _pad(rows: list[Tensor]) -> Tensor:
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def _load_base(tuning: FineTuningSpec) -> Any:
    """Build the pretrained model: frozen in its own precision for LoRA, or else in float32."""
    transformers = import_library("transformers")
    base = tuning.base
    assert base.chat
    config = transformers.AutoConfig.for_model(**allowed_transformers_config(base.config))
    dtype = getattr(torch, base.chat.dtype) if tuning.tune == "lora" else torch.float32
    options = {"trust_remote_code": False, "dtype": dtype}
    if not (isinstance(base.source, Path) and base.source.is_dir()):
        return transformers.AutoModelForCausalLM.from_config(config, **options)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        base.source,
        config=config,
        generation_config=transformers.GenerationConfig(),
        use_safetensors=True,
        local_files_only=True,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The pretrained model has no weights for {format_list(missing, 3)}.")
    return model


def _add_lora(model: Any, tuning: FineTuningSpec) -> Any:
    """Add LoRA adapters to peft's default layers for this kind of model, or else to all layers."""
    peft = import_library("peft")
    known_targets = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.lora_rank,
        lora_alpha=LORA_SCALE * tuning.lora_rank,
        target_modules=known_targets.get(model.config.model_type, "all-linear"),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft itself sets it for GPT-2.
        model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if tuning.lora_freeze_a and ".lora_A." in name:
            parameter.requires_grad_(False)
    return model


def _store_tied_weights_once(model: nn.Module) -> None:
    """Leave the second name of a tied weight out of the model's state_dict.

    The output layer often shares the embeddings, which are a fifth of a small model.
    """
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    aliases = {
        name: first_names[id(parameter)]
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if name != first_names[id(parameter)]
    }

    def remove_aliases(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for alias in aliases:
            del state[prefix + alias]

    def add_aliases(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for alias, name in aliases.items():
            if prefix + name in state:
                state[prefix + alias] = state[prefix + name]

    model.register_state_dict_post_hook(remove_aliases)  # type: ignore[no-untyped-call]
    model.register_load_state_dict_pre_hook(add_aliases)  # type: ignore[no-untyped-call]
