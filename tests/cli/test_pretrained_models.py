"""Test predict, evaluate and export on pretrained models.

Each export is loaded by the lines of Python that it prints, while fedloom cannot be imported.
"""

import csv
import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

import fedloom as api
from fedloom.common.errors import InputError
from fedloom.common.pretrained.library_models import build_library_model
from fedloom.common.pretrained.lookup import find_pretrained
from support.commands import printed
from support.pretrained import pictures, questions, tiny_bert, tiny_timm

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

# The lengths differ. The tokenizer knows "card" and not "Card", and the model takes 16 tokens.
TEXTS = ["my card", "what is the euro rate", "Card lost, rate", "the rate is lost " * 9 + "card"]
IMAGES = [f"new/{number}.png" for number in range(3)]
KINDS = ("bert", "timm", "vit", "torchvision")


def loaded_by(lines, inputs):
    """Run the lines that an export printed, and return the probabilities for each input."""
    exec("\n".join(lines), scope := {})
    key = "text" if inputs is TEXTS else "image"
    inputs = [Image.open(each).copy() if key == "image" else each for each in inputs]
    if session := scope.get("session"):
        if key == "image":
            feed = {"image": np.stack(inputs)}
        else:
            rows = scope["tokenizer"].encode_batch(inputs)
            feed = {"input_ids": [row.ids for row in rows]}
            feed["attention_mask"] = [row.attention_mask for row in rows]
        classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
        rows = np.transpose(session.run([f"probability_{name}" for name in classes], feed))
    else:
        scores = lines[-1].partition(": ")[2]
        rows = [eval(scores, scope | {key: each}).softmax(1)[0] for each in inputs]
        classes = [scope["classes"][number] for number in range(len(rows[0]))]
    return [dict(zip(classes, row.tolist(), strict=True)) for row in rows]


def saved_timm(folder):
    """Save a tiny timm model whose config repeats the number of classes, as timm's own do."""
    config = json.loads((file := tiny_timm(folder) / "config.json").read_text())
    file.write_text(json.dumps(config | {"model_args": {"num_classes": 1000}}))


def cased_bert(folder):
    words = transformers.AutoTokenizer.from_pretrained(tiny_bert(folder)).get_vocab()
    transformers.BertTokenizer(words, do_lower_case=False).save_pretrained(folder)


def tiny_vit(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def tiny_torchvision(folder):
    model = torchvision.models.get_model("shufflenet_v2_x0_5", num_classes=5)
    torch.optim.swa_utils.update_bn([torch.randn(16, 3, 32, 32)], model)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"library": "torchvision", "architecture": "shufflenet_v2_x0_5"}
    inputs = {"input_size": [3, 32, 32], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (folder / "config.json").write_text(json.dumps(config | inputs))


def tune(out, base, **settings):
    usual = {
        "clients": 2,
        "rounds": 1,
        "workers": 1,
        "partition": "iid",
        "tune": "lora",
        "lr": 3e-3,
    }
    api.simulate(
        pretrained=str(Path("bases", base).resolve()), out=out, verbose=False, **usual | settings
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Train a run and make a site's folder for each kind of base, then move the bases away."""
    with chdir(folder := tmp_path_factory.mktemp("tuned")):
        torch.manual_seed(0)
        Path("bases").mkdir()
        for kind, make in zip(
            KINDS, (cased_bert, saved_timm, tiny_vit, tiny_torchvision), strict=True
        ):
            make(Path("bases", kind))
        questions(Path("train.csv")), questions(Path("test.csv"), 10, seed=1)
        pictures(Path("photos")), pictures(Path("others"), 2, seed=1), Path("new").mkdir()
        for number, name in enumerate(IMAGES):
            pixels = np.random.RandomState(number).randint(80 * number + 90, size=(32, 32, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(name)
        table = {"dataset": "train.csv", "text": "question", "target": "topic"}
        tune("bert", "bert", **table, test_data="test.csv", rounds=2, keep_every=1, batch_size=4)
        for kind in KINDS[1:]:
            tune(kind, kind, dataset="photos", batch_size=8)
        tune("digits", "vit", dataset="digits", tune="head", local_epochs=1)
        for kind in (*KINDS, "digits"):
            Path(f"{kind}-site").mkdir()
            for name in "model.safetensors", "pretrained.json", "schema.toml", "metrics.csv":
                if Path(kind, name).exists():
                    shutil.copy(Path(kind, name), f"{kind}-site")
        Path("bases").rename("away")
    return folder


@pytest.fixture
def run(home, capsys, monkeypatch):
    monkeypatch.chdir(home)

    def call(*words):
        return printed(capsys, *words)

    return call


def chances(run, *words):
    return [row["probabilities"] for row in json.loads(run("predict", *words, "--json").out)]


def rows_in(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("kind", KINDS)
def test_each_export_answers_as_predict_does_without_fedloom(run, tmp_path, kind):
    weights = load_file(f"{kind}/model.safetensors")
    moved = [t for name, t in weights.items() if "lora_B" in name or name == "head.weight"]
    assert len(moved) > 1 and all(tensor.abs().max() > 1e-3 for tensor in moved)
    answers = chances(run, kind, *(inputs := TEXTS if kind == "bert" else IMAGES))
    assert np.ptp([[*map(row.get, sorted(row))] for row in answers], axis=0).max() > 1e-3
    for form in "safetensors", "peft", "onnx":
        folder = f"{kind}-site" if form == "safetensors" else kind
        said = run("export", folder, "--format", form, "--out", tmp_path / form).out.splitlines()
        Path("away").rename("bases")  # for the adapter
        try:
            ours = [name for name in sys.modules if name.partition(".")[0] == "fedloom"]
            with pytest.MonkeyPatch.context() as patch:
                for name in ours:
                    patch.setitem(sys.modules, name, None)
                found = loaded_by([line[2:] for line in said if line.startswith("  ")], inputs)
        finally:
            Path("bases").rename("away")
        assert found == [pytest.approx(row, abs=1e-5) for row in answers], form


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_export_serves_as_a_pretrained_model(run, tmp_path, kind):
    run("export", kind, "--format", "safetensors", "--out", tmp_path)
    base, first = find_pretrained(str(tmp_path)), find_pretrained(f"away/{kind}")
    for name in "library", "side", "takes_any_side", "mean", "std", "most_tokens", "pooling":
        assert getattr(base, name) == getattr(first, name)
    ours, theirs = (build_library_model(each, 7)[0].state_dict() for each in (base, first))
    assert ours.keys() == theirs.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_onnx_is_checked_and_written_without_onnxruntime(run, tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "Wrote" in run("export", kind, "--out", tmp_path / "m.onnx").out


def test_onnx_enlarges_small_grey_images_as_the_run_did(run, tmp_path):
    import onnxruntime

    pixels = np.random.RandomState(0).randint(256, size=(1, 8, 8, 1)).astype(np.uint8)
    Image.fromarray(pixels[0, ..., 0]).save(tmp_path / "digit.png")
    [expected] = chances(run, "digits-site", tmp_path / "digit.png", "--top", 10)
    run("export", "digits-site", "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    found = session.run([f"probability_{name}" for name in expected], {"image": pixels})
    assert np.ravel(found) == pytest.approx([*expected.values()], abs=1e-5)
    said = run("export", "digits", "--format", "safetensors", "--out", tmp_path / "whole").out
    assert "8 by 8 pixels and grey" in said


def test_texts_get_the_same_answers_as_arguments_lines_or_a_table(run, tmp_path):
    expected = [pytest.approx(row, abs=1e-6) for row in chances(run, "bert", *TEXTS)]
    (lines := tmp_path / "new.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-16"))
    (table := tmp_path / "new.csv").write_text("Question\n" + "".join(f'"{t}"\n' for t in TEXTS))
    assert chances(run, "bert-site", lines) == expected
    assert chances(run, "bert-site", table) == expected
    assert chances(run, "bert", *TEXTS, "--round", 1) != expected
    for inputs in TEXTS, [lines], [table]:
        assert [*map(len, chances(run, "bert", *inputs, "--top", 1))] == [1] * len(TEXTS)
        assert run("predict", "bert", *inputs, "--top", 1).out.startswith("my card: Cards ")
        run("predict", "bert", *inputs, "--out", tmp_path / "answers.csv")
        rows = rows_in(tmp_path / "answers.csv")
        assert [next(iter(row.values())) for row in rows] == TEXTS
        assert [
            {n: float(r[f"probability_{n}"]) for n in ("Cards", "Rates")} for r in rows
        ] == expected


def test_a_text_stays_a_text(run, tmp_path):
    texts = ["~nobody", "a//b", "n/a", "x" * 5000, "[red]\x1b[2J", "=1+1", "test.csv ", "\udcff"]
    said = json.loads(run("predict", "bert", *texts, "--json", "--out", tmp_path / "a.csv").out)
    assert [row["text"] for row in said] == [*texts[:6], "test.csv", "?"]
    assert rows_in(tmp_path / "a.csv")[5]["question"] == "'=1+1"
    assert "[red]?[2J: " in run("predict", "bert", *texts).out


def test_an_empty_cell_gets_an_answer_and_a_warning(run, tmp_path):
    (table := tmp_path / "new.csv").write_text("id,question\n1,\n2,my card\n")
    said = run("predict", "bert", table)
    assert len(said.out.splitlines()) == 3 and "empty in 1 row" in said.err


@pytest.mark.parametrize("kind", ["bert", "timm", "digits"])
def test_evaluate_gives_the_runs_own_score(run, kind):
    scores, last = (
        json.loads(run("evaluate", kind, "--json").out),
        rows_in(f"{kind}/metrics.csv")[-1],
    )
    assert scores["loss"] == pytest.approx(float(last["test_loss"]), abs=1e-4)


def test_a_site_scores_other_data_as_its_predictions_say(run):
    labels = [row["topic"] for row in rows_in("test.csv")]
    files = sorted(Path("others").glob("*/*.png"))
    for site, data, inputs, truth in (
        ("bert-site", "test.csv", ["test.csv"], labels),
        ("timm-site", "others", files, [file.parent.name for file in files]),
    ):
        pairs = zip(chances(run, site, *inputs), truth, strict=True)
        loss = -np.mean([np.log(row[label]) for row, label in pairs])
        scores = json.loads(run("evaluate", site, "--test-data", data, "--json").out)
        assert (scores["samples"], scores["loss"]) == (len(truth), pytest.approx(loss, abs=1e-4))


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["predict", "bert", "new.csv"], "There is no file new.csv"),
        (["predict", "bert", "test.cvs"], "There is no file test.cvs"),
        (["predict", "bert", "my new rows.xlsx"], "There is no file"),
        (["predict", "bert", "my card", "test.csv"], "one kind at a time"),
        (["predict", "bert", "my card", " "], "Text 2 is empty"),
        (["predict", "bert", IMAGES[0]], "reads texts"),
        (["predict", "bert", "my card", "--columns", "a,b"], "--columns is for a table"),
        (["predict", "timm", "test.csv"], "is a table"),
        (["predict", "timm", IMAGES[0], "--model", "net.py:build"], "Leave out --model"),
        (["evaluate", "timm-site"], "--test-data"),
        (["evaluate", "bert-site"], "--test-data"),
        (["export", "digits", "--format", "peft", "--out", "x"], "--tune lora"),
        (["export", "bert", "--format", "peft", "--out", "x.safetensors"], "Name a folder"),
        (["export", "bert", "--format", "peft", "--out", "timm"], "is a run's folder"),
        (["export", "bert-site", "--format", "peft", "--out", "bert-site"], "is a run's folder"),
        (["export", "timm", "--format", "safetensors", "--out", "away/timm"], "other things"),
        (["export", "timm", "--format", "safetensors", "--out", "photos/x"], "own data"),
        (["export", "timm", "--format", "safetensors", "--out", "test.csv"], "is a file"),
        (["export", "timm", "--format", "onnx", "--out", "timm/pretrained.json"], "own files"),
    ],
)
def test_a_mistake_is_an_error_with_advice(run, words, error):
    with pytest.raises(InputError, match=error):
        run(*words)


def test_an_export_moves_another_runs_aside_and_refuses_other_files(run, tmp_path):
    run("export", "bert", "--format", "peft", "--out", tmp_path)
    adapter = {path.name for path in tmp_path.glob("[!.]*")}
    for _ in range(2):
        run("export", "timm", "--format", "safetensors", "--out", tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {".written", "earlier-1", "config.json", "model.safetensors"}
    assert {path.name for path in tmp_path.glob("earlier-1/*")} == adapter
    (tmp_path / "notes.md").touch()
    with pytest.raises(InputError, match=r"such as notes\.md"):
        run("export", "timm", "--format", "safetensors", "--out", tmp_path)


def test_a_name_that_ends_in_safetensors_is_one_file_of_weights(run, tmp_path):
    run("export", "timm", "--out", tmp_path / "m.safetensors")
    assert (
        load_file(tmp_path / "m.safetensors").keys() == load_file("timm/model.safetensors").keys()
    )


@pytest.mark.parametrize(
    ("name", "other", "error"),
    [
        ("pretrained.json", None, "Cannot read .*pretrained.json"),
        ("schema.toml", None, "lacks schema.toml"),
        ("pretrained.json", "timm", "do not go together"),
        ("model.safetensors", "timm", "does not fit its pretrained.json"),
    ],
)
def test_a_sites_folder_must_be_whole(run, tmp_path, name, other, error):
    (shutil.copytree("bert-site", site := tmp_path / "site") / name).unlink()
    if other:
        shutil.copy(Path(other, name), site)
    with pytest.raises(InputError, match=error):
        run("predict", site, "my card")
