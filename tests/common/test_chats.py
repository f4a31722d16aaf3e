"""Test reading and tokenizing chats, and a language model's loss on their answers."""

import json
from pathlib import Path

import pytest
import torch

from fedloom.common.chat import model as language_model
from fedloom.common.chat.records import Chat, read_chats
from fedloom.common.chat.source import read_chat_source
from fedloom.common.chat.tokenizer import tokenize_chat
from fedloom.common.errors import InputError
from fedloom.common.pretrained.allow_list import LANGUAGE_MODEL_TYPES
from fedloom.common.pretrained.lookup import find_pretrained
from fedloom.common.settings import Experiment
from fedloom.common.tasks.chat import ChatTask
from fedloom.common.tasks.inferred_settings import resolve_settings
from fedloom.common.tasks.registry import create_task
from fedloom.common.tasks.spec import TaskSpec
from fedloom.common.tasks.user_code import UserCode
from fedloom.common.updates.weights import views_of
from support.chats import (
    CHATML,
    conversation,
    made_up_chats,
    tiny_language_model,
    tiny_tokenizer,
    write_lines,
)
from support.pretrained import tiny_bert

QUESTION = conversation("my card\n\nis lost", "1.50")


def chats_in(path):
    return [chat for _, chat in read_chats(path)]


def learned_text(chat, template=CHATML, max_tokens=200):
    tokenizer = tiny_tokenizer(template)
    tokenized = tokenize_chat(tokenizer, chat, max_tokens)
    return tokenizer.decode(tokenized.ids[tokenized.is_answer].tolist())


def task_for(base, **settings):
    return create_task(Experiment.from_values({"chat": True, "pretrained": str(base), **settings}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_form_of_a_line_gives_the_same_chat(tmp_path, encoding):
    parts = [{"type": "text", "text": "my card\n\n"}, {"type": "text", "text": "is lost"}]
    records = [
        {"id": 7, "messages": QUESTION},
        {"messages": [{"role": "User", "content": parts}, QUESTION[1] | {"tool_calls": None}]},
        {"prompt": "my card\n\nis lost", "completion": "1.50"},
        {"prompt": QUESTION[:1], "completion": QUESTION[1:]},
        {"instruction": "my card", "input": "is lost", "output": "1.50", "text": "all three"},
        {"instruction": "my card\n\nis lost", "input": None, "output": "1.50"},
    ]
    lines = [*map(json.dumps, records), "", r'{"prompt": "my card\n\nis lost", "completion": 1.50}']
    (path := tmp_path / "chats.jsonl").write_text("\r\n".join(lines), encoding, newline="")
    assert chats_in(path) == [Chat(QUESTION, [1])] * 7


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"prompt": "a", "completion": "b"', "it is not valid JSON"),
        ('["a", "b"]', "it is not an object"),
        ("[", "it is not an object, but begins a JSON array"),
        ('{"question": "a", "answer": "b"}', "its keys are question, answer. A chat has messages"),
        ('{"prompt": "a", "completion": " "}', "it has no answer"),
        ('{"prompt": "a", "completion": {"b": 1}}', "completion is not a text"),
        ('{"messages": "a"}', "messages is not a list of messages"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "it has no answer"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', "a message's role is gpt"),
        ('{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "a part of a message"),
    ],
)
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line, problem):
    (path := tmp_path / "chats.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(InputError, match=f"chats.jsonl, line 3: {problem}"):
        chats_in(path)


@pytest.mark.slow
def test_the_loss_is_on_each_answer_and_its_end(tmp_path):
    turns = conversation("my card", "lost", "what rate", "euro", "the end")
    skipped = [turns[0], turns[1] | {"weight": 0}, *turns[2:]]
    records = [turns, skipped, {"prompt": turns[:3], "completion": turns[3:4]}, {"text": "my card"}]
    both, weighted, completion, text = chats_in(write_lines(tmp_path / "chats.jsonl", records))
    assert learned_text(both) == "lost<|im_end|>\neuro<|im_end|>\n"
    assert learned_text(weighted) == learned_text(completion) == "euro<|im_end|>\n"
    assert learned_text(text) == " card<|im_end|>"

    # As in Qwen3's template, only the last turn has a block for reasoning.
    block = "('<think></think>' if loop.last and message['role'] == 'assistant' else '')"
    thinking = CHATML.replace("message['content']", f"{block} + message['content']")
    assert learned_text(Chat(turns[:4], [1, 3]), thinking) == (
        "lost<|im_end|>\n<think></think>euro<|im_end|>\n"
    )


@pytest.mark.slow
def test_long_chats_are_cut_and_counted_and_a_side_ignores_the_answer(tmp_path):
    # The template adds 9 tokens before the answer, and 2 after it.
    chats = [("my", "card"), ("my", "card is lost my card"), ("my card is the lost card", "is")]
    path = write_lines(tmp_path / "a.jsonl", [conversation(*turns) for turns in chats])
    source = read_chat_source(path, tiny_tokenizer(), max_tokens=12)
    assert [len(chat.ids) for chat in source.chats] == [12, 12]
    assert source.notes == [
        f"{path}: 3 chats, with 6 tokens of answers. --max-tokens 12 cuts 2 of them. Left out, "
        "with no answer before the cut: 1."
    ]
    assert len({*source.record_keys}) == 1 and len({*source.content_hashes}) == 2
    with pytest.raises(InputError, match="reaches its answer within 5 tokens"):
        read_chat_source(path, tiny_tokenizer(), max_tokens=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.open('MARKER', 'w') }}",
        "{{ strftime_now.__self__.__class__.__mro__[-1].__subclasses__() }}",
        "{% include 'chats.jsonl' %}",
        "{{ messages.clear() }}",
    ],
)
def test_a_servers_template_opens_no_file_and_runs_no_code(tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)
    honest = task_for(tiny_language_model(Path("base")))
    base = honest.tuning.base
    sent = base.model_copy(update={"chat": base.chat.model_copy(update={"template": template})})
    task = ChatTask(honest.experiment, TaskSpec(pretrained=sent), UserCode())
    with pytest.raises(InputError, match=r"line 1: .* refuses it .*(unsafe|no loader)"):
        task.read(write_lines(Path("chats.jsonl"), [QUESTION]), None)
    assert not Path("MARKER").exists()


KINDS = "llama gpt2 qwen2 qwen3 gemma2 phi3 mistral mixtral gpt_neox bloom falcon smollm3"
SIZES = {"gptj": {"rotary_dim": 8}, "opt": {"ffn_dim": 48}, "gemma3_text": {"head_dim": 16}}


@pytest.mark.slow
@pytest.mark.parametrize("kind", (KINDS + LANGUAGE_MODEL_TYPES).split())
def test_a_16_bit_base_gives_the_loss_and_gradients_of_float32(tmp_path, monkeypatch, kind):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    monkeypatch.setattr("fedloom.common.chat.precision.has_bfloat16", lambda device: False)
    task = task_for(base := tiny_language_model(tmp_path / "base", kind, **SIZES.get(kind, {})))
    model = task.initial_model(0).eval()
    chats = task.read(write_lines(tmp_path / "a.jsonl", made_up_chats(4)), None).chats
    loss = language_model.answer_losses(model, chats).mean()
    loss.backward()

    plain = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    plain = peft.get_peft_model(plain, model.peft_config["default"]).eval()
    peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(model))
    tokens = sum(chat.answer_tokens for chat in chats)
    expected = 0
    for chat in chats:
        ids = torch.tensor(chat.ids).long()[None]
        labels = ids.where(torch.tensor(chat.is_answer), -100)
        expected += plain(input_ids=ids, labels=labels).loss * chat.answer_tokens / tokens
    expected.backward()

    # Gemma rounds the scale of its embeddings to the weights' type, as it did in pretraining.
    tolerance = 1e-3 if "gemma" in kind else 1e-4
    assert loss.item() == pytest.approx(expected.item(), abs=tolerance)
    gradients = [
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad])
        for each in (model, plain)
    ]
    assert gradients[0].dist(gradients[1]) < tolerance * gradients[1].norm()
    frozen = [t for name, t in views_of(model).items() if "lora_" not in name]
    assert sum(tensor.nbytes for tensor in frozen) < (base / "model.safetensors").stat().st_size


@pytest.mark.slow
def test_a_device_with_bfloat16_computes_in_it(tmp_path, monkeypatch):
    task = task_for(tiny_language_model(tmp_path / "base"))
    model = task.initial_model(0)
    chats = task.read(write_lines(tmp_path / "a.jsonl", made_up_chats(4)), None).chats
    types, losses = [], []
    model.get_output_embeddings().register_forward_hook(lambda _, __, out: types.append(out.dtype))
    for has in False, True:
        monkeypatch.setattr("fedloom.common.chat.precision.has_bfloat16", lambda _, has=has: has)
        losses.append(language_model.answer_losses(model, chats).mean())
        losses[-1].backward()
    assert types == [torch.float32, torch.bfloat16]
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=0.05)


@pytest.mark.slow
def test_a_model_without_a_template_gets_lines_that_end_with_its_last_token(tmp_path):
    base = find_pretrained(str(tiny_language_model(tmp_path, template=None)), chat=True)
    assert learned_text(Chat(conversation("my", "card"), [1]), base.chat.template) == (
        "card<|im_end|>"
    )


@pytest.mark.slow
def test_settings_that_do_not_suit_chats_are_refused(tmp_path):
    chat = {"chat": True, "pretrained": str(tiny_language_model(tmp_path / "base"))}
    write_lines(tmp_path / "sites/a.jsonl", [QUESTION])
    for settings, message in (
        ({"chat": True}, "chat tunes a language model. Name one"),
        ({"max_tokens": 9}, "max_tokens has no effect .* Add --chat"),
        (chat | {"pretrained": str(tiny_bert(tmp_path / "bert"))}, "no causal language model"),
        (chat | {"max_tokens": 129}, "takes at most 128"),
        (chat | {"tune": "head"}, "gets no new head"),
        (chat | {"target": "answer"}, "target has no effect with chat"),
        (chat | {"alpha": 0.1}, "alpha has no effect with chat"),
        (chat | {"dataset": "digits"}, "digits has images"),
        (chat | {"dataset": str(tmp_path / "sites"), "clients": 2}, "has 1 site"),
        (chat | {"dataset": str(tmp_path / "base/..")}, "has no .jsonl file"),
        (chat | {"attack": "label-flip", "attackers": 1}, "chats have no classes"),
        ({"pretrained": chat["pretrained"], "dataset": "a.jsonl"}, "For chats, add --chat"),
    ):
        with pytest.raises(InputError, match=message):
            resolve_settings(settings, has_all_data=True)
