"""Generate answers with a tuned language model, and export it for transformers and peft."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..chat.precision import compute_dtype
from ..chat.records import CHAT_SUFFIXES, Chat, read_chats
from ..device import choose_device, move_model
from ..errors import InputError
from ..pretrained.library_models import quiet_transformers
from ..pretrained.specs import FineTuningSpec, import_library, one_line_errors
from ..settings import CUSTOM
from ..text import pluralize
from .predictions import InferenceRequest, Predictions
from .texts import clean_arguments, find_files, read_lines


def answer_prompts(
    model: Any, tokenizer: Any, tuning: FineTuningSpec, request: InferenceRequest
) -> Predictions:
    """Answer the prompts given to `fedloom predict`, by choosing the likeliest token each time."""
    request.refuse_columns()
    chats = _read_prompts(request.inputs)
    device = choose_device(request.machine)
    # Converting the weights again for each new token would take longer than the arithmetic.
    if compute_dtype(model.get_input_embeddings().weight.dtype, device) == torch.float32:
        model.float()
    model = move_model(model, device)
    assert tuning.base.chat and tuning.max_tokens
    positions = tuning.base.chat.positions
    generation = _generation_config(tuning)

    answers = []
    unfinished = 0
    for number, chat in enumerate(chats, 1):
        with one_line_errors(f"Cannot answer prompt {number}"), quiet_transformers():
            prompt = _tokenize_prompt(tokenizer, chat).to(device)
            length = prompt["input_ids"].shape[1]
            limit = request.max_tokens or tuning.max_tokens
            if positions and length >= positions:
                raise InputError(
                    f"Prompt {number} has {length:,} tokens, and the model takes {positions:,} "
                    "with its answer. Shorten it."
                )
            generation.max_new_tokens = min(limit, positions - length) if positions else limit
            tokens = model.generate(**prompt, generation_config=generation)[0, length:].tolist()
        unfinished += tokens[-1] not in generation.eos_token_id
        answers.append(tokenizer.decode(tokens, skip_special_tokens=True))

    notes = []
    if unfinished:
        notes.append(
            f"Warning: {pluralize(unfinished, 'answer')} did not end within --max-tokens, or "
            "within the length that the model takes."
        )
    prompts = [chat.text or chat.messages[-1]["content"] for chat in chats]
    return Predictions.for_answers(prompts, answers, notes)


def write_chat_adapter(model: Any, tokenizer: Any, tuning: FineTuningSpec, folder: Path) -> None:
    """Write LoRA's adapter as a folder that peft loads, with the tokenizer and its template."""
    name = None if tuning.name == CUSTOM else tuning.name
    model.peft_config["default"].base_model_name_or_path = name
    with quiet_transformers():
        # By default, peft asks the Hub whether the vocabulary has grown.
        model.save_pretrained(folder, save_embedding_layers=False)
        tokenizer.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)  # peft's model card is an empty template.


def write_chat_model(model: Any, tokenizer: Any, tuning: FineTuningSpec, folder: Path) -> None:
    """Write the whole model as a folder that transformers loads. LoRA is merged in place.

    The weights are float32, since 16 bits would round much of LoRA's small change away.
    """
    model = model.float()
    if tuning.tune == "lora":
        model = model.merge_and_unload()
    model.generation_config = _generation_config(tuning)
    with quiet_transformers():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def _generation_config(tuning: FineTuningSpec) -> Any:
    """Return transformers' settings for greedy decoding, with the model's own stop tokens."""
    chat = tuning.base.chat
    assert chat
    return import_library("transformers").GenerationConfig(
        do_sample=False,
        eos_token_id=list(chat.stop_tokens),
        pad_token_id=chat.stop_tokens[0],
        repetition_penalty=chat.repetition_penalty,
    )


def _read_prompts(arguments: Sequence[str]) -> list[Chat]:
    """Return the prompts that are given as texts, as lines of .txt files, or as files of chats."""
    files = find_files(arguments)
    chats = [] if files else list(map(_question, clean_arguments(arguments)))
    for file in files:
        if file.suffix.lower() == ".txt":
            chats += map(_question, read_lines(file))
        elif file.suffix.lower() in CHAT_SUFFIXES:
            chats += (_without_last_answer(c) for _, c in read_chats(file, needs_answers=False))
        else:
            raise InputError(
                f"This model answers prompts, and cannot read {file}. Give texts in quotes, a .txt "
                "file or a .jsonl file."
            )
    if not chats:
        raise InputError(f"{files[0]} has no chats. Write one on each line.")
    return chats


def _question(text: str) -> Chat:
    return Chat([{"role": "user", "content": text}])


def _without_last_answer(chat: Chat) -> Chat:
    """Return a chat without its last message, if that is the answer which the model is to give."""
    if chat.messages and chat.messages[-1]["role"] == "assistant":
        return replace(chat, messages=chat.messages[:-1])
    return chat


def _tokenize_prompt(tokenizer: Any, chat: Chat) -> Any:
    """Return the model's inputs for a plain text to continue, or for a conversation to answer."""
    if chat.text:
        return tokenizer(chat.text, return_tensors="pt")
    return tokenizer.apply_chat_template(
        chat.messages, tools=chat.tools, add_generation_prompt=True, return_tensors="pt"
    )
