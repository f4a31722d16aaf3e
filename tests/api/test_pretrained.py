"""Tuning pretrained models, and what a frozen base costs."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import fedloom
from fedloom.common.data import image_files
from fedloom.common.pretrained.classifier import PretrainedClassifier
from fedloom.common.pretrained.library_models import build_library_model
from fedloom.common.pretrained.lookup import find_pretrained
from fedloom.common.updates.weights import checksum
from support import EXAMPLES, ROOT, free_port, hashes, metrics, own, wait_until
from support.pretrained import need, pictures, questions, tiny_bert, tiny_timm
from support.tables import rows_of, save

pytestmark = pytest.mark.slow  # Importing the libraries takes long.
TEXT = {"text": "question", "target": "topic"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("pretrained")
    tiny_bert(home / "bert"), tiny_timm(home / "resnet"), pictures(home / "pictures")
    for seed, name in enumerate("ab"):
        questions(home / f"sites/{name}.csv", seed=seed)
    return home


@pytest.fixture
def tune(home, tmp_path, machine):
    def tune(kind, out="run", **more):
        data = {"dataset": home / "pictures", "clients": 2, "alpha": 100, "batch_size": 6}
        data = {"dataset": home / "sites", **TEXT} if kind == "bert" else data
        given = {"pretrained": home / kind, "rounds": 2, "cache_dir": machine.cache_dir} | data
        return fedloom.simulate(**own.QUIET | given | more, out=tmp_path / out)

    return tune


@pytest.mark.parametrize("kind", ["bert", "resnet"])
@pytest.mark.parametrize("how", ["head", "lora", "all"])
def test_each_way_learns_and_changes_only_what_it_should(tune, home, kind, how):
    result = tune(kind, tune=how, rounds=8, batch_size=4)
    last, state = result.history[-1], result.model.state_dict()
    assert last.get("test_accuracy", last.get("holdout_accuracy")) > 0.9
    base = safetensors.torch.load_file(home / kind / "model.safetensors")
    prefix = "body.bert." if kind == "bert" else "body."
    now = {n.removeprefix(prefix).replace(".base_layer", ""): t for n, t in state.items()}
    changed = {name for name in base.keys() & now.keys() if not torch.equal(base[name], now[name])}
    assert len(base.keys() & now.keys()) > 20 and bool(changed) == (how == "all")
    assert not any("running" in name for name in changed)
    assert any(t.any() for name, t in state.items() if "lora_B" in name) == (how == "lora")

    whole = safetensors.torch.load_file(result.folder / "model.safetensors")
    assert checksum(whole) == checksum({name: t.contiguous() for name, t in state.items()})
    trained = {name for name, each in result.model.named_parameters() if each.requires_grad}
    assert safetensors.torch.load_file(result.folder / "models/best.safetensors").keys() == trained


def test_images_get_the_models_own_size_and_normalisation(tune, home):
    import timm

    model, file = tune("resnet").model, home / "pictures/red/0.png"
    theirs = timm.create_model(f"local-dir:{home / 'resnet'}", pretrained=True).eval()
    theirs.reset_classifier(0)
    pixels = torch.tensor(np.array(Image.open(file).resize((32, 32)))).permute(2, 0, 1)[None] / 255
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in ([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]))
    torch.testing.assert_close(model.features(pixels), theirs((pixels - mean) / std))


def test_features_are_computed_once_and_give_the_result_of_whole_passes(tune, monkeypatch):
    seen, features = [], PretrainedClassifier.features
    monkeypatch.setattr(
        PretrainedClassifier, "features", lambda m, x: seen.append(len(x)) or features(m, x)
    )
    tune("resnet", "one", rounds=1, holdout=0.2)
    first, seen[:] = sum(seen), []
    quick = tune("resnet", "three", rounds=3, holdout=0.2, compare_alone=True)
    assert sum(seen) == first < 60  # 45 images, and a few to build the models

    monkeypatch.setattr(
        "fedloom.common.tasks.pretrained.PretrainedTask.cache_features",
        lambda _, data, *args, **kwargs: data,
    )
    slow = tune("resnet", "slow", rounds=3, holdout=0.2)
    assert sum(seen) > 10 * first
    torch.testing.assert_close(quick.model.head.weight, slow.model.head.weight, atol=1e-3, rtol=0)


def test_images_on_the_disk_give_the_same_bits(tune, tmp_path, monkeypatch):
    usual = tune("resnet", "usual", augment=True, rounds=1)
    monkeypatch.setattr(image_files, "MAX_BYTES_IN_MEMORY", 0)
    assert isinstance(image_files._allocate_images((2, 2), tmp_path).base, np.memmap)
    mapped = tune("resnet", "mapped", augment=True, rounds=1, cache_dir=tmp_path / "cache")
    assert own.bits(mapped) == own.bits(usual)


def test_with_a_frozen_first_matrix_only_the_second_travels_and_dp_takes_batch_norm(tune):
    noise = {"dp": "local", "dp_noise_multiplier": 0.001, "lora_freeze_a": True, "compress": "int8"}
    result = tune("resnet", tune="lora", **noise)
    moving = safetensors.torch.load_file(result.folder / "models/best.safetensors")
    assert {"lora_B" in name or name.startswith("head.") for name in moving} == {True}


def test_a_site_gets_the_base_from_the_server_and_only_once(fedloom, tune, home, tmp_path):
    tune("bert", "simulated", tune="lora", rounds=3)
    shutil.copytree(home / "bert", tmp_path / "bert")
    port, size = free_port(), (home / "bert/model.safetensors").stat().st_size
    flags = f"--text question --target topic --pretrained bert --port {port} --clients 2 --linger 0"

    def client(name):
        own = f"--local-data {home}/sites/{name}.csv --cache-dir cache-{name} --out kept-{name}"
        return fedloom.start(f"client 127.0.0.1:{port} {own}")

    serve = f"server {flags} --wait-for-all --tune lora --rounds 3 --out served"
    server, clients = fedloom.start(f"{serve} --round-pause 600"), [client("a"), client("b")]
    wait_until(lambda: len(metrics(tmp_path / "served")) == 2)
    server.kill()
    clients.pop().kill()
    for process in fedloom.start(serve), client("b"), *clients:
        process.wait()
    assert hashes(tmp_path / "served") == hashes(tmp_path / "simulated")
    sent = [int(row["bytes_down"]) for row in metrics(tmp_path / "served")]
    assert sent[1] > sent[2] + 1.5 * size and sent[2] == pytest.approx(sent[3], abs=100)
    assert (tmp_path / "kept-a/pretrained.json").exists()

    server = fedloom.start(f"server {flags} --wait-for-all --rounds 1 --seed 1 --out again")
    assert all("Computing features" in process.wait() for process in [client("a"), client("b")])
    server.wait()
    assert int(metrics(tmp_path / "again")[1]["bytes_down"]) < 5000 < size


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("bert", {"text": None}, "Name it with --text"),
        ("bert", {"pretrained": None}, "text needs a model"),
        ("resnet", {"model": "lenet"}, "Leave one out"),
        ("resnet", {"strategy": "scaffold", "tune": "lora"}, "hold only for SGD"),
        ("resnet", {"lora_rank": 4}, "lora_rank has no effect with tune head"),
        ("resnet", {"pretrained": "./no/such/folder"}, "no folder"),
        ("resnet", {"pretrained": "torchvision/resnet19"}, "Did you mean resnet18"),
        ("resnet", {"pretrained": ROOT / "docs"}, "lacks config.json or model.safetensors"),
    ],
)
def test_what_cannot_work_is_refused(tune, kind, settings, message):
    with pytest.raises(fedloom.InputError, match=message):
        tune(kind, **settings)


def test_the_wrong_kind_of_model_and_a_missing_extra_are_named(tune, home, tmp_path, monkeypatch):
    with pytest.raises(fedloom.InputError, match="reads texts"):
        tune("resnet", pretrained=home / "bert")
    with pytest.raises(fedloom.InputError, match="takes images"):
        tune("bert", pretrained=home / "resnet")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(fedloom.InputError, match=r"pip install '\.\[pretrained\]'"):
        tune("bert", tune="lora")


def test_a_configuration_cannot_name_code_or_a_file(home, tmp_path):
    folder = shutil.copytree(home / "bert", tmp_path / "bert")
    (folder / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "evil.A", "AutoModelForTokenClassification": "evil.B"}
    config["attn_implementation"] = "someone/kernel"
    (folder / "config.json").write_text(json.dumps(config))
    base = find_pretrained(str(folder))
    for each in base, base.model_copy(update={"source": None, "config": config}):
        assert type(build_library_model(each, 2)[0]).__name__ == "BertForTokenClassification"
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "evil"}))
    with pytest.raises(fedloom.InputError, match="never runs a model's own code"):
        find_pretrained(str(folder))
    assert not (tmp_path / "ran").exists()

    base = find_pretrained(str(home / "resnet"))
    arguments = {"architecture": "resnet18", "model_args": {"checkpoint_path": "x.pt"}}
    for config in {"architecture": "hf-hub:some/one"}, arguments:
        with pytest.raises(fedloom.InputError, match=r"has no hf-hub|not a plain one"):
            build_library_model(base.model_copy(update={"config": config}), 2)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def test_an_unknown_name_a_gated_model_and_no_network_are_one_line_each(fedloom):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        mock = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        cases = ("a/b", mock, "spelling"), ("a/gated", mock, "terms"), ("a/b", {}, "network")
        for name, env, cure in cases:
            output = fedloom.start(f"simulate --dataset digits --pretrained {name}", env=env).wait(
                2
            )
            assert output.count("\n") == 1 and cure in output
        hub.shutdown()


def test_the_real_sentence_encoder_is_pooled_as_it_was_trained(real_data, tmp_path):
    import transformers

    name = need("sentence-transformers/all-MiniLM-L6-v2")
    rows = rows_of(real_data / "banking77/test.csv")[:160]
    file = save(tmp_path / "some.csv", {key: [row[key] for row in rows] for key in rows[0]})
    work = {"text": "text", "target": "category", "pretrained": name, "clients": 2}
    result = fedloom.simulate(dataset=file, **work, **own.QUIET, out=tmp_path / "run")
    assert result.history[-1]["holdout_accuracy"] > 0.85

    texts, local = ["Where is my card?", "Hi"], {"local_files_only": True}
    encoder = transformers.AutoModel.from_pretrained(name, **local)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **local)
    singly = [encoder(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts]
    torch.testing.assert_close(result.model.features(texts), torch.cat(singly), atol=1e-4, rtol=0)


def test_the_real_resnet_runs_by_name_on_real_clients(fedloom, home, tmp_path):
    flags = f"--pretrained {need('timm/resnet18.a1_in1k')} --clients 2 --alpha 100 --rounds 3"
    fedloom.start(f"run --dataset {home}/pictures {flags} --out run").wait()
    rows = metrics(tmp_path / "run")
    assert float(rows[-1]["test_accuracy"]) == 1 and int(rows[1]["bytes_down"]) < 20_000


def test_the_language_model_example_lowers_its_perplexity(fedloom, tmp_path):
    need("distilbert/distilgpt2")
    (tmp_path / "texts").mkdir()
    for name in "north", "south":
        text = " ".join(f"The {name} clinic saw {n} patients on day {7 * n}." for n in range(100))
        (tmp_path / f"texts/{name}.txt").write_text(text, encoding="utf-8")
    flags = f"--task {EXAMPLES}/language_model.py --dataset texts --rounds 2 --workers 1 --out run"
    fedloom.start(f"simulate {flags} --holdout 0.5", env={"HF_HUB_OFFLINE": "1"}).wait()
    _, first, second = metrics(tmp_path / "run")
    assert float(second["holdout_perplexity"]) < float(first["holdout_perplexity"])
    assert int(second["bytes_up"]) < 2_000_000
