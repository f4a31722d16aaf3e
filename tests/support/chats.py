"""A tiny language model with random weights, and made-up chats for it."""

import json

import numpy as np
import pytest
import torch

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WORDS = ["card", "lost", "rate", "euro", "my", "the", "is", "what", "user", "assistant"]


def tiny_tokenizer(template=CHATML):
    """Return a byte-level tokenizer that has a token for each of `WORDS`."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import ByteLevelBPETokenizer

    bpe = ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
    text = [" ".join(WORDS), *WORDS]
    bpe.train_from_iterator(text, min_frequency=1, special_tokens=special, show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer, eos_token="<|im_end|>", chat_template=template
    )


def tiny_language_model(folder, kind="llama", dtype=torch.bfloat16, template=CHATML, **sizes):
    """Save a model that has tied embeddings and 16-bit weights, as most small ones do."""
    transformers = pytest.importorskip("transformers")
    tokenizer = tiny_tokenizer(template)
    torch.manual_seed(0)
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        "tie_word_embeddings": True,
        "pad_token_id": None,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    config = transformers.AutoConfig.for_model(kind, **settings | sizes)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def conversation(*turns):
    """Return the messages of a user and an assistant who take turns."""
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]


def made_up_chats(number, seed=0, answer_words=2):
    """Return conversations of different lengths, whose answers repeat one word."""
    rng = np.random.RandomState(seed)
    chats = []
    for _ in range(number):
        words = rng.choice(WORDS, rng.randint(3, 25)).tolist()
        answer = " ".join([WORDS[seed]] * rng.randint(1, answer_words + 1))
        chats.append(conversation(" ".join(words), answer))
    return chats


def write_lines(path, records):
    """Write objects as JSON Lines. A list is taken as a conversation."""
    path.parent.mkdir(exist_ok=True)
    records = ({"messages": each} if isinstance(each, list) else each for each in records)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path
