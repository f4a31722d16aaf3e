"""Test tuning a tiny language model on chats, from the run to predict and export."""

import csv
import json
import math
import re
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedloom as api
from fedloom.common.data.holdout import draws
from fedloom.common.device import has_bfloat16
from fedloom.common.errors import InputError
from fedloom.common.settings import OutputSettings, ServerLimits
from fedloom.lab.run_setup import prepare_run, resolve_command_settings
from fedloom.proto import federation_pb2 as pb
from support import free_port, hashes, metrics
from support.chats import conversation, made_up_chats, tiny_language_model, write_lines
from support.commands import printed
from support.proxy import Proxy, filled

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:nobody scores")]
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

# The sites have as many chats each, and answers of very different lengths.
SITES = {name: made_up_chats(60, seed, 1 + 9 * seed) for seed, name in enumerate("abc")}
TEST = [chat for seed in range(3) for chat in made_up_chats(65, seed)[60:]]
TRAINING = {"batch_size": 8, "lr": 0.01, "rounds": 2}
# The shared run computes as this machine would, and the others always in float32.
BFLOAT16_ERROR = 0.02 if has_bfloat16(torch.device("cpu")) else 0


def simulate(out, **settings):
    usual = {"pretrained": "base", "dataset": "sites", "workers": 1, **TRAINING}
    return api.simulate(chat=True, out=out, verbose=False, **usual | settings)


def run_command(capsys, *argv):
    return printed(capsys, *argv).out


def plain_model(adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model


def plain_loss(model, chats):
    """Return transformers' own loss on the answers of a padded batch, and their tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("base", pad_token="<|im_end|>")
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = batch.input_ids.where(batch.attention_mask == 1, -100)
    for row, chat in zip(labels, chats, strict=True):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)
        row[: len(prompt.input_ids)] = -100
    return model(**batch, labels=labels).loss, int((labels != -100).sum())


def trained_vector(folder):
    return torch.cat([t.flatten() for t in load_file(f"{folder}/model.safetensors").values()])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("chats")):
        tiny_language_model(Path("base"))
        for name, chats in SITES.items():
            write_lines(Path(f"sites/{name}.jsonl"), chats)
        write_lines(Path("test.jsonl"), TEST)
        simulate("run", compare_alone=True)
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr("fedloom.common.chat.precision.has_bfloat16", lambda device: False)


@pytest.mark.parametrize("memory", [1 << 30, 1], ids=["whole batches", "one chat at a time"])
def test_a_round_at_one_site_is_a_plain_peft_loop(capsys, monkeypatch, tmp_path, memory):
    monkeypatch.setattr("fedloom.common.chat.model.MAX_ACTIVATION_BYTES", memory)
    one_site = {"dataset": "sites/c.jsonl", "clients": 1, "rounds": 1, "test_data": "test.jsonl"}
    run = simulate(tmp_path / "run", **one_site, shuffle=False, local_steps=4, keep_every=1)
    run_command(capsys, "export", run.folder, "--round=0", "--format=peft", "--out", tmp_path / "0")

    model = plain_model(tmp_path / "0")
    assert run.history[0]["test_loss"] == pytest.approx(plain_loss(model, TEST)[0].item(), abs=1e-4)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=0.01, weight_decay=0)
    total = count = 0
    for start in range(0, 32, 8):
        loss, tokens = plain_loss(model, SITES["c"][start : start + 8])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        total, count = total + loss.item() * tokens, count + tokens
    last = run.history[1]
    assert last["train_loss"] == pytest.approx(total / count, abs=1e-4)
    assert last["test_loss"] == pytest.approx(plain_loss(model, TEST)[0].item(), abs=1e-4)
    assert last["test_perplexity"] == pytest.approx(math.exp(last["test_loss"]))


def test_updates_are_weighted_by_tokens(tmp_path):
    settings = {"rounds": 1, "holdout": 0}
    together = simulate(tmp_path / "all", **settings)
    total = count = 0
    for name, chats in SITES.items():
        simulate(tmp_path / name, dataset=f"sites/{name}.jsonl", clients=1, **settings)
        tokens = plain_loss(plain_model(), chats)[1]
        total, count = total + tokens * trained_vector(tmp_path / name), count + tokens
    torch.testing.assert_close(trained_vector(tmp_path / "all"), total / count, atol=1e-6, rtol=0)
    assert together.history[1]["samples"] == 180


def test_holdouts_are_scored_from_round_0_and_weighted_by_tokens():
    values = resolve_command_settings(
        {"chat": True, "pretrained": "base", "dataset": "sites"}, has_all_data=True
    )
    prepared = prepare_run(values)
    is_held_out = draws(prepared.data.train.record_keys, seed=42) < 0.2
    chats = [chat for site in SITES.values() for chat in site]
    held_out = [chat for chat, is_out in zip(chats, is_held_out, strict=True) if is_out]
    first, *_, last = metrics("run")
    expected = plain_loss(plain_model(), held_out)[0].item()
    assert float(first["holdout_loss"]) == pytest.approx(expected, abs=1e-4 + BFLOAT16_ERROR)
    assert float(first["holdout_perplexity"]) == pytest.approx(
        math.exp(float(first["holdout_loss"]))
    )
    assert float(last["holdout_loss"]) < expected - 0.5
    for site in csv.DictReader(Path("run/sites.csv").read_text().splitlines()):
        lowest = math.exp(float(site["loss_alone_low"]))
        assert float(site["perplexity_alone_low"]) == pytest.approx(lowest)


def test_the_base_is_stored_once_and_held_once():
    base_bytes = sum(tensor.nbytes for tensor in load_file("base/model.safetensors").values())
    stored = (
        tensor.nbytes
        for file in Path("run").rglob("*.safetensors")
        for name, tensor in load_file(file).items()
        if "lora_" not in name and name != "run"
    )
    assert sum(stored) == base_bytes

    given = {"chat": True, "pretrained": "base", "dataset": "sites", "compare_alone": True}
    values = resolve_command_settings(given | TRAINING, has_all_data=True)
    for out in "run", "new":
        with prepare_run(values).open(OutputSettings(out=out), ServerLimits()) as run:
            weights = run.checkpoint.state.weights
            frozen = [
                (n, p)
                for n, p in run.context.evaluator.model.named_parameters()
                if "lora_" not in n
            ]
            assert all(weights[name].data_ptr() == each.data_ptr() for name, each in frozen)


@pytest.mark.parametrize("format", ["peft", "safetensors"])
def test_an_export_writes_the_text_that_predict_does(capsys, tmp_path, format):
    printed = run_command(capsys, "export", "run", "--format", format, "--out", tmp_path / "out")
    exec("\n".join(line.strip() for line in printed.splitlines() if line.startswith("  ")), {})
    exported = capsys.readouterr().out.removesuffix("\n")
    prompts = write_lines(tmp_path / "prompts.jsonl", [conversation("Hello", "the old answer")])
    for given in "Hello", prompts:
        output = run_command(capsys, "predict", "run", given, "--json", "--max-tokens", 100)
        assert json.loads(output) == [{"prompt": "Hello", "prediction": exported}]
    assert exported


def test_predict_writes_a_table_and_refuses_what_it_cannot_answer(capsys, tmp_path):
    run_command(capsys, "predict", "run", "my card", "the rate", "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text("utf-8-sig").startswith("prompt,prediction")
    with pytest.raises(InputError, match=r"Prompt 1 has \d{3} tokens, and the model takes 128"):
        run_command(capsys, "predict", "run", "my card " * 100)
    with pytest.raises(InputError, match="does not convert a language model to ONNX"):
        run_command(capsys, "export", "run", "--out", tmp_path / "model.onnx")


@pytest.mark.parametrize(
    "settings",
    [
        {"compress": "int8"},
        {"tune": "all", "lr": 1e-3},
        {"lora_freeze_a": True},
        {"strategy": "fedprox", "validation": 0.2},
        {"dp": "record", "dp_noise_multiplier": 0.3, "dp_seeded": True, "local_steps": 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_features_learn_from_chats(capsys, tmp_path, settings):
    first, last = simulate(tmp_path, test_data="test.jsonl", rounds=1, **settings).history
    assert last["test_loss"] < first["test_loss"] - 0.05
    scores = json.loads(run_command(capsys, "evaluate", tmp_path, "--json"))
    assert scores["loss"] == pytest.approx(last["test_loss"])


def test_masks_change_no_bit(tmp_path):
    simulate(tmp_path, secure_aggregation=True, holdout=0, rounds=1)
    simulate(tmp_path / "plain", holdout=0, rounds=1)
    assert hashes(tmp_path) == hashes(tmp_path / "plain")


def test_real_sites_get_the_simulations_bits_through_a_kill(fedloom, home, tmp_path, capsys):
    shutil.copytree("base", tmp_path / "base")
    address = f"127.0.0.1:{(port := free_port())}"
    command = f"server --clients 3 --pretrained base --chat --port {port} --no-dashboard --out run"
    command += " --batch-size 8 --lr 0.01 --rounds 2 --compare-alone"
    server = fedloom.start(command, "--round-pause", 100)
    sites = [
        fedloom.start(f"client {address} --out {name} --local-data", home / f"sites/{name}.jsonl")
        for name in SITES
    ]
    server.expect("Round 1/2")
    server.kill()
    fedloom.start(command).wait()
    assert re.search(r"a.jsonl: 60 chats, with \d+ tokens of answers", sites[0].wait())
    assert hashes(tmp_path / "run") == hashes("run")
    losses = [[row["holdout_loss"] for row in metrics(run)] for run in (tmp_path / "run", "run")]
    assert losses[0] == losses[1]
    assert [row["round"] for row in metrics(tmp_path / "a")] == ["0", "1", "2"]
    assert "number of tokens" in (tmp_path / "a/privacy.txt").read_text()

    shutil.rmtree(tmp_path / "base")
    answers = [run_command(capsys, "predict", run, "my card") for run in (tmp_path / "a", "run")]
    assert answers[0] == answers[1]
    printed = run_command(
        capsys, "export", tmp_path / "a", "--format=peft", "--out", tmp_path / "x"
    )
    assert "For BASE, write the folder" in printed


def test_under_dp_a_site_sends_its_chats_and_no_count_of_tokens(fedloom, home, tmp_path):
    port = free_port()
    command = f"server --clients 1 --chat --port {port} --no-dashboard --out run"
    command += " --rounds 1 --local-steps 1 --max-tokens 40 --dp record --dp-noise-multiplier 1"
    server = fedloom.start(command, "--pretrained", home / "base")
    proxy = Proxy(port)
    data = home / "sites/c.jsonl"
    site = fedloom.start(f"client 127.0.0.1:{proxy.port} --out c --local-data", data)
    assert "--max-tokens 40 cuts" in site.wait() and "cuts" not in server.wait()
    proxy.server.stop(None)

    messages = [pb.ClientMessage.FromString(each) for each in proxy.up]
    sent = {path: value for message in messages for path, value in filled(message)}
    assert not any("tokens" in path for path in sent)
    first, last = metrics(tmp_path / "c")
    assert sent["reply.train.samples"] == sent["ready.samples"] == 60 - int(last["holdout_samples"])
    assert first["round"] == "0" and first["holdout_perplexity"] != last["holdout_perplexity"]
    assert "tokens" not in (tmp_path / "c/privacy.txt").read_text()


PEFT_TASK = """
import peft, torch, transformers

def model():
    base = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, modules_to_save=["input_layernorm"]))
    model.base_model.model.model.norm.requires_grad_({trains_norm})
    return model

def data(path):
    rows = torch.arange(80).view(10, 8)
    return {{"a": [{{"input_ids": row, "labels": row}} for row in rows]}}
"""


@pytest.mark.parametrize("trains_norm", [False, True])
def test_a_task_files_peft_model_exports_its_whole_adapter_or_nothing(
    capsys, tmp_path, trains_norm
):
    (task := tmp_path / "task.py").write_text(PEFT_TASK.format(trains_norm=trains_norm))
    settings = {"rounds": 1, "holdout": 0, "workers": 1, "lr": 0.5, "verbose": False}
    run = api.simulate(task=task, out=tmp_path / "run", **settings)
    export = "export", run.folder, "--format", "peft", "--out", tmp_path / "adapter"
    if trains_norm:
        with pytest.raises(InputError, match=r"also trained .*\.norm\.weight"):
            run_command(capsys, *export)
        return
    run_command(capsys, *export)
    ids = torch.arange(8)[None]
    logits = plain_model(tmp_path / "adapter")(input_ids=ids).logits
    torch.testing.assert_close(logits, run.model(input_ids=ids).logits)
    assert not torch.allclose(logits, plain_model()(input_ids=ids).logits, atol=1e-3)
