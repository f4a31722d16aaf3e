"""Turn a chat into token ids with the model's chat template, and mark the tokens of its answers.

The template may come from an untrusted server. transformers renders it in Jinja's sandbox.
"""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..pretrained.allow_list import allowed_special_tokens, load_tokenizer
from ..pretrained.specs import PretrainedSpec, import_library
from .records import Chat, Message

# Some templates write today's date into the prompt, so training would differ from day to day.
TRAINING_DATE = date(2025, 1, 1)
PLACEHOLDER = "\U0010fffd"  # A private-use character, which stands in for an answer.
MAX_CHARACTERS_PER_TOKEN = 100  # More text than this would be cut anyway, and is not tokenized.


class TokenizedChat(NamedTuple):
    """A chat's token ids, and for each whether the loss is taken on it."""

    ids: NDArray[np.int32]
    is_answer: NDArray[np.bool_]
    is_cut: bool = False  # Whether some of its answers lay beyond the limit on tokens.

    @property
    def answer_tokens(self) -> int:
        """The number of tokens on which the loss is taken."""
        return int(self.is_answer.sum())


def build_tokenizer(base: PretrainedSpec) -> Any:
    """Build a language model's transformers tokenizer, with its chat template."""
    assert base.chat
    backend = load_tokenizer(base)
    backend.no_padding()
    backend.no_truncation()
    return import_library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=base.chat.template,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **allowed_special_tokens(base),
    )


def tokenize_chat(tokenizer: Any, chat: Chat, max_tokens: int) -> TokenizedChat:
    """Tokenize a chat up to the end of its last answer, and cut it after `max_tokens` tokens."""
    if chat.text:
        text = chat.text.removesuffix(tokenizer.eos_token) + tokenizer.eos_token
        spans = [(0, len(text))]
    else:
        text = render(tokenizer, chat, chat.messages)
        spans = list(_answer_spans(tokenizer, chat, text))
    # A template writes the special tokens itself.
    encoding = tokenizer.backend_tokenizer.encode(
        text[: MAX_CHARACTERS_PER_TOKEN * max_tokens], add_special_tokens=bool(chat.text)
    )
    token_ends = np.array([end for _, end in encoding.offsets], np.int64)
    is_answer = np.zeros(len(token_ends), bool)
    for start, end in spans:
        is_answer |= (start < token_ends) & (token_ends <= end)
    is_answer[:1] = False  # Nothing precedes the first token, from which it could be predicted.

    is_cut = len(is_answer) > max_tokens and spans[-1][1] > token_ends[max_tokens - 1]
    length = np.flatnonzero(is_answer[:max_tokens]).max(initial=-1) + 1
    return TokenizedChat(np.array(encoding.ids[:length], np.int32), is_answer[:length], is_cut)


def render(tokenizer: Any, chat: Chat, messages: Sequence[Message], **options: Any) -> str:
    """Return the text that the chat template makes of some of a chat's messages, for training."""
    if (
        any("tool_calls" in each for each in messages)
        and "tool_calls" not in tokenizer.chat_template
    ):
        raise ValueError("it cannot write tool calls")
    text: str = tokenizer.apply_chat_template(
        messages, tools=chat.tools, tokenize=False, strftime_now=TRAINING_DATE.strftime, **options
    )
    return text


def _answer_spans(tokenizer: Any, chat: Chat, text: str) -> Iterator[tuple[int, int]]:
    """Yield where each of the assistant's answers begins and ends in a chat's `text`.

    An answer includes the special tokens that close it.
    """
    for position in chat.answers:
        before, answer = chat.messages[:position], chat.messages[position]
        prompt = render(tokenizer, chat, before, add_generation_prompt=True)
        answered = render(tokenizer, chat, [*before, answer])
        if text.startswith(prompt) and text.startswith(answered):
            yield len(prompt), len(answered)
            continue
        # Some templates write a turn differently if it is the last, as Qwen3's does. The answer is
        # then found by what changes when a placeholder takes its place.
        marked = [*before, {"role": "assistant", "content": PLACEHOLDER}]
        closing = render(tokenizer, chat, marked).partition(PLACEHOLDER)[2]
        whole = render(tokenizer, chat, [*marked, *chat.messages[position + 1 :]])
        head, found, tail = whole.partition(PLACEHOLDER)
        if not (found and text.endswith(tail)):
            raise ValueError("it does not show where an answer begins and ends")
        end = len(text) - len(tail) + _common_length(closing, tail)
        yield _common_length(head, text), end


def _common_length(a: str, b: str) -> int:
    """Return the length of the longest common prefix of two texts."""
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))
