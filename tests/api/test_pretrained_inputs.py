"""Each family of pretrained model gets the inputs that its own library's processor makes.

The models are small, and have random weights. All runs are in this process.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image

import fedloom
from fedloom.common.pretrained import classifier
from fedloom.common.pretrained.lookup import find_pretrained
from support import own
from support.commands import printed
from support.tables import save

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")
tokenizers = pytest.importorskip("tokenizers")
hub = pytest.importorskip("huggingface_hub")

LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PATCHES = LAYERS | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
SQUARE = {"size": {"height": 32, "width": 32}}
SHORT_EDGE = {"size": {"shortest_edge": 32}}
CROP = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
MOBILEVIT = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2}
SWIN = {"image_size": 32, "embed_dim": 8, "depths": [1], "num_heads": [2], "window_size": 4}
EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128}
TEXT_TOWER = LAYERS | {"vocab_size": 9, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}
# The model's configuration, its processor's class, and that processor's settings.
IMAGE_FAMILIES = {
    "vit": (PATCHES, "ViT", SQUARE),
    "deit": (
        PATCHES | {"architectures": ["DeiTForImageClassification"]},
        "DeiT",
        CROP | {"size": {"height": 40, "width": 40}},
    ),
    "beit": (PATCHES, "Beit", SQUARE),  # It has a crop size, and does not crop.
    "dinov2": (PATCHES, "Bit", CROP),
    "clip": ({"vision_config": PATCHES, "text_config": TEXT_TOWER}, "CLIP", CROP),
    "swin": (SWIN, "ViT", SQUARE | {"do_rescale": False}),
    "resnet": (STAGES | {"embedding_size": 8}, "ConvNext", SHORT_EDGE),
    "convnext": (STAGES, "ConvNext", SHORT_EDGE | {"crop_pct": 0.7}),
    "poolformer": (STAGES, "PoolFormer", CROP),
    "mobilenet_v2": ({"depth_multiplier": 0.1}, "MobileNetV2", CROP),
    "mobilevit": (MOBILEVIT, "MobileViT", CROP),
    "efficientnet": (EFFICIENTNET, "EfficientNet", SQUARE | {"rescale_offset": True}),
    "pp_lcnet": ({"scale": 0.25}, "PPLCNet", {"resize_short": 40, "crop_size": 32}),
}
SMALL_BGR_MODEL = (PATCHES, "MobileViT", CROP)  # A ViT with the processor of MobileViT.
TIMM_FAMILIES = {
    "test_resnet": {"crop_pct": 0.8, "interpolation": "bilinear"},
    "tf_mobilenetv3_small_minimal_100": {"crop_mode": "squash"},
    "test_vit": {"crop_mode": "border"},
}
ROBERTA = LAYERS | {"max_position_embeddings": 24}
# The model's configuration, and the most tokens that it takes.
TEXT_FAMILIES = {
    "bert": (ROBERTA, 24),
    "distilbert": ({"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2}, 512),
    "electra": (ROBERTA | {"embedding_size": 8}, 24),
    "roberta": (ROBERTA, 20),  # Its positions start after the padding index, here 3.
    "xlm-roberta": (ROBERTA, 20),
    "mpnet": (ROBERTA, 22),  # Its padding index is always 1.
    "modernbert": (ROBERTA | {"cls_token_id": 1, "sep_token_id": 2}, 24),
    "llama": (ROBERTA, 24),
}
WORDS = ["<unk>", "<s>", "</s>", "<pad>", "card", "lost", "rate", "euro", "the"]
TEXTS = ["the card lost", "the euro rate", "euro", "lost " + "the card " * 300 + "rate"]
TEXT = {"text": "question", "target": "topic"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return a folder with photos of several shapes and formats, and a table of texts."""
    folder, rng = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    shapes = [(32, 32), (45, 71), (90, 50), (20, 24), (300, 420), (33, 32)]
    for label in "ab":
        (folder / "photos" / label).mkdir(parents=True)
        for number, shape in enumerate(shapes):
            pixels = rng.integers(200 if label == "a" else 256, size=(*shape, 3), dtype="u1")
            suffix = "jpg" if shape[0] > 80 else "png"
            Image.fromarray(pixels).save(folder / "photos" / label / f"{number}.{suffix}")
    save(folder / "texts.csv", {"question": TEXTS * 3, "topic": ["Cards", "Rates"] * 6})
    return folder


@pytest.fixture
def seen(monkeypatch):
    """Return a list that collects each image or unpadded text that enters a backbone."""
    inputs, build = [], classifier.build_library_model

    def record(_, args, kwargs):
        if args:
            inputs.extend(args[0])
        else:
            rows = zip(kwargs["input_ids"], kwargs["attention_mask"], strict=True)
            inputs.extend(ids[mask.bool()].tolist() for ids, mask in rows)

    def build_and_record(*arguments):
        model, head = build(*arguments)
        model.register_forward_pre_hook(record, with_kwargs=True)
        return model, head

    monkeypatch.setattr(classifier, "build_library_model", build_and_record)
    return inputs


@pytest.fixture
def tune(data, tmp_path, machine):
    def tune(base, is_text=False, **more):
        if is_text:
            given = {"dataset": data / "texts.csv", "test_data": data / "texts.csv", **TEXT}
        else:
            given = {"dataset": data / "photos"}
        given |= {"pretrained": base, "tune": "lora", "clients": 1, "rounds": 1, "batch_size": 4}
        given |= {"partition": "iid", "min_samples": 5, "local_epochs": 1, "out": tmp_path / "run"}
        return fedloom.simulate(**own.QUIET | given | more, cache_dir=machine.cache_dir)

    return tune


@pytest.fixture
def run(capsys):
    def run(*words):
        return printed(capsys, *words).out

    return run


def save_image_model(folder, family, settings=None):
    layers, processor, processing = settings or IMAGE_FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **layers, initializer_range=0.3)
    model = transformers.AutoModelForImageClassification.from_config(config)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 32, 32)], model)
    model.save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**processing).save_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return lambda image: processor(image, return_tensors="pt").pixel_values[0]


def save_timm_model(folder, architecture):
    torch.manual_seed(0)
    overlay = TIMM_FAMILIES[architecture] | {"input_size": (3, 32, 32)}
    model = timm.create_model(architecture, pretrained_cfg_overlay=overlay)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 32, 32)], model)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))


def save_text_model(folder, family, template="<s> $A </s>", **options):
    torch.manual_seed(0)
    tokens = {"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 3}
    config = transformers.AutoConfig.for_model(family, **TEXT_FAMILIES[family][0], **tokens)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>", **options
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def photos(data):
    return sorted(data.glob("photos/*/*"))


def assert_each_photo_entered_as(process, data, seen):
    for file in photos(data):
        expected = process(Image.open(file))
        assert any(torch.allclose(each, expected, rtol=1e-4, atol=1e-4) for each in seen), file


def assert_trained(result):
    moved = {name for name, tensor in result.model.state_dict().items() if tensor.any()}
    assert "head.weight" in moved and any("lora_B" in name for name in moved)
    assert np.isfinite(result.history[-1]["test_loss"])


def printed_code(output):
    """Run the code that an export printed. Return its variables, and its comments' expressions."""
    lines = [line[2:] for line in output.splitlines() if line.startswith("  ")]
    exec("\n".join(lines), scope := {})
    return scope, [line.partition(": ")[2] for line in lines if line.startswith("#")]


def assert_exports_answer_as_predict(run, tmp_path, item, formats):
    [answer] = json.loads(run("predict", tmp_path / "run", item, "--json"))
    expected = [chance for _, chance in sorted(answer["probabilities"].items())]
    assert abs(expected[0] - 0.5) > 1e-3
    given = {"image": Image.open(item)} if isinstance(item, Path) else {"text": item}
    for form in formats:
        output = run("export", tmp_path / "run", "--format", form, "--out", tmp_path / form)
        scope, [expression, *_] = printed_code(output)
        found = eval(expression, scope | given)
        if form == "onnx":
            found = scope["session"].run(["probability_a", "probability_b"], {"image": found})
        else:
            found = found.softmax(1).detach()
        assert np.ravel(found) == pytest.approx(expected, abs=1e-5), form


@pytest.mark.parametrize("family", [*IMAGE_FAMILIES, *TIMM_FAMILIES])
def test_an_image_model_trains_on_its_own_processors_output(tune, data, seen, tmp_path, family):
    save_model = save_image_model if family in IMAGE_FAMILIES else save_timm_model
    process = save_model(tmp_path / "base", family)
    assert_trained(tune(tmp_path / "base"))
    assert_each_photo_entered_as(process, data, seen)


def test_mnasnet_trains_on_torchvisions_transform_and_exports(
    tune, run, data, seen, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    weights, model = torchvision.models.MNASNet0_5_Weights.DEFAULT, torchvision.models.mnasnet0_5()
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], model)
    (tmp_path / "checkpoints").mkdir()
    torch.save(model.state_dict(), tmp_path / "checkpoints" / Path(weights.url).name)
    assert_trained(tune("torchvision/mnasnet0_5"))
    assert_each_photo_entered_as(weights.transforms(), data, seen)
    assert_exports_answer_as_predict(run, tmp_path, photos(data)[1], ["safetensors", "peft"])
    exported = find_pretrained(str(tmp_path / "safetensors"))
    assert exported.processor == {"interpolation": "bilinear", "resize_size": 256}


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_text_model_trains_on_its_own_tokenizers_output(tune, seen, tmp_path, family):
    side = "left" if family == "llama" else "right"
    tokenizer = save_text_model(tmp_path / "base", family, truncation_side=side)
    result = tune(tmp_path / "base", is_text=True, tune="head")
    encoder = transformers.AutoModel.from_pretrained(tmp_path / "base")
    for text in TEXTS:
        limit = TEXT_FAMILIES[family][1]
        inputs = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt")
        assert inputs.input_ids[0].tolist() in seen
        expected = encoder(**inputs).last_hidden_state.mean(1)
        torch.testing.assert_close(result.model.eval().features([text]), expected)
    assert_trained(tune(tmp_path / "base", is_text=True, out=tmp_path / "lora"))


@pytest.mark.parametrize("family", ["vit", "test_resnet", "mobilenet_v2"])
def test_exports_prepare_a_photo_as_predict_does(tune, run, data, tmp_path, family):
    if family in TIMM_FAMILIES:
        save_timm_model(tmp_path / "base", family)
    else:
        save_image_model(tmp_path / "base", family, SMALL_BGR_MODEL if family == "vit" else None)
    tune(tmp_path / "base")
    formats = ["peft"] if family == "mobilenet_v2" else ["safetensors", "peft", "onnx"]
    assert_exports_answer_as_predict(run, tmp_path, photos(data)[1], formats)


@pytest.mark.filterwarnings("error::UserWarning:torch.onnx", "error::DeprecationWarning")
def test_a_bare_modernbert_exports(tune, run, tmp_path):
    save_text_model(tmp_path / "base", "modernbert")
    tune(tmp_path / "base", is_text=True)
    assert_exports_answer_as_predict(run, tmp_path, TEXTS[3], ["safetensors", "peft"])
    assert "Wrote" in run("export", tmp_path / "run", "--out", tmp_path / "m.onnx")


def test_timm_converts_the_names_of_earlier_weights(tune, tmp_path):
    save_timm_model(tmp_path / "base", "test_vit")
    weights = safetensors.torch.load_file(file := tmp_path / "base/model.safetensors")
    name = "patch_embed.proj.weight"  # The first ViTs had a linear layer here.
    safetensors.torch.save_file(weights | {name: weights[name].flatten(1)}, file)
    assert torch.equal(
        tune(tmp_path / "base", tune="head").model.body.state_dict()[name], weights[name]
    )


def test_what_fedloom_cannot_repeat_is_refused_in_one_line(tune, tmp_path):
    def assert_refused(name, message, **settings):
        with pytest.raises(fedloom.InputError, match=message) as caught:
            tune(tmp_path / name, **settings)
        assert "\n" not in str(caught.value) and not (tmp_path / "run").exists()

    resnet = IMAGE_FAMILIES["resnet"][0]
    save_image_model(tmp_path / "any-size", "resnet", (resnet, "TextNet", SHORT_EDGE))
    assert_refused("any-size", "does not turn every image into a square")
    save_image_model(tmp_path / "patches", "resnet", (resnet, "Siglip2", {}))
    assert_refused("patches", "does not turn every image into a square")
    bit = STAGES | {"embedding_size": 8, "num_groups": 2}
    save_image_model(tmp_path / "bit", "bit", (bit, "Bit", CROP))
    assert_refused("bit", "no plain convolution")
    (tmp_path / "bit/preprocessor_config.json").unlink()
    assert_refused("bit", "no readable preprocessor_config.json", tune="head")

    names = ["input_ids", "token_type_ids", "attention_mask"]
    save_text_model(tmp_path / "types", "bert", "<s>:1 $A </s>", model_input_names=names)
    assert_refused("types", "also takes token_type_ids", is_text=True)
    save_text_model(tmp_path / "pooling", "bert")
    (tmp_path / "pooling/modules.json").write_text('[{"path": "1_Pooling"}]')
    assert_refused("pooling", "lacks 1_Pooling", is_text=True)


def test_wrong_inputs_of_the_first_defaults_serve_only_a_stored_run(
    tune, seen, tmp_path, monkeypatch
):
    save_image_model(base := tmp_path / "base", "vit", SMALL_BGR_MODEL)
    with pytest.raises(fedloom.InputError, match=r"would give .* wrong inputs"):
        tune(base, defaults_version=1)
    with monkeypatch.context() as patch:  # An earlier release had no such check.
        patch.setattr("fedloom.server.setup.refuse_wrong_inputs", lambda *_: None)
        whole = tune(base, defaults_version=1, rounds=2, out=tmp_path / "whole")
        tune(base, defaults_version=1)
    seen.clear()
    assert own.bits(tune(base, rounds=2)) == own.bits(whole)
    assert torch.stack(seen).min() < -0.9  # MobileViT's own processor gives 0 to 1.


@pytest.mark.parametrize(
    ("kind", "lacking"), [("image", "preprocessor_config.json"), ("text", "1_Pooling/config.json")]
)
def test_a_partly_cached_model_is_refused_without_the_hub(tmp_path, monkeypatch, kind, lacking):
    published, cache, commit = tmp_path / "published", tmp_path / "cache", "a" * 40
    if kind == "image":
        save_image_model(published, "vit", SMALL_BGR_MODEL)
    else:
        save_text_model(published, "bert")
        (published / "1_Pooling").mkdir()
        (published / lacking).write_text('{"pooling_mode_cls_token": true}')
        (published / "sentence_bert_config.json").write_text("{}")
    snapshot = shutil.copytree(published, cache / "models--org--net/snapshots" / commit)
    (snapshot / lacking).unlink()
    (cache / "models--org--net/refs").mkdir()
    (cache / "models--org--net/refs/main").write_text(commit)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)

    with pytest.raises(fedloom.InputError, match=f"Check the network.* lacks {lacking}"):
        find_pretrained("org/net")
    shutil.copy(published / lacking, snapshot / lacking)
    base = find_pretrained("org/net")
    assert base.bgr if kind == "image" else base.pooling == "first"
