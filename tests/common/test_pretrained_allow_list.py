"""A pretrained configuration from a server or a folder cannot name a file, a download or code."""

import hashlib
import inspect
import json
import re
from pathlib import Path

import pytest

import fedloom as api
from fedloom.client.task_setup import build_client_task
from fedloom.common.errors import InputError
from fedloom.common.messages import Welcome
from fedloom.common.pretrained import allow_list
from fedloom.common.pretrained.library_models import build_library_model
from fedloom.common.pretrained.lookup import find_pretrained
from fedloom.common.pretrained.specs import PretrainedSpec
from fedloom.common.settings import ClientFiles
from fedloom.common.tasks.spec import TaskSpec
from support import own
from support.pretrained import questions, tiny_bert

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

RESNET = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
WRAPPER = {"model_type": "timm_wrapper", "model_args": {"checkpoint_path": "no-such-file"}}
REFUSED = "could name a file, a download or code"
# Every way that transformers is known to have, at any level of a configuration.
NOT_LAYERS = {
    "auto_map": {"AutoConfig": "evil.Config"},
    "attn_implementation": "someone/kernel",
    "_attn_implementation_internal": "someone/kernel",
    "experts_implementation": "someone/kernel",
    "name_or_path": "folder",
    "_name_or_path": "folder",
    "transformers_weights": "file",
    "quantization_config": {"quant_method": "eetq"},
    "per_layer_config": {"0": {"attn_implementation": "kernel"}},
    "fusion_config": {"patch_embeddings": True},
    "backbone_config": WRAPPER,
    "use_pretrained_backbone": True,
    "use_kernels": True,
    "a_key_of_a_later_version": "file",
}


def client_model(base, tmp_path, **settings):
    """Build the model as a client does whose server has sent this description of it."""
    sent = base.encode()
    welcome = Welcome(
        settings=json.dumps({"dataset": "private", "pretrained": "own"} | settings),
        task_spec=TaskSpec(kind="PretrainedImageTask", classes=("cat", "dog")).encode(),
        base_sha256=hashlib.sha256(sent).hexdigest(),
    )
    options = {"test_data": None, "sent_configuration": sent, "cache_dir": tmp_path}
    return build_client_task(welcome, ClientFiles(), None, **options).build_model()


@pytest.mark.parametrize(
    ("library", "config"),
    [
        ("transformers", WRAPPER),
        ("transformers", {"model_type": "shieldgemma2", "vision_config": WRAPPER}),
        ("transformers", {"model_type": "layoutlmv2"}),
        ("transformers", {"model_type": "yoso"}),
        ("transformers", {"model_type": ["resnet"]}),
        ("transformers", RESNET | {"hidden_act": "some/file"}),
        ("transformers", {"model_type": "clip", "vision_config": "config.json"}),
        ("timm", {"architecture": "test_resnet", "model_args": {"checkpoint_path": 3}}),
        ("timm", {"architecture": "test_resnet", "model_args": {"pretrained": True}}),
        ("timm", {"architecture": "test_resnet", "model_args": {"pruned": True}}),
        ("timm", {"architecture": "test_resnet", "model_args": {"pretrained_cfg": {"file": "x"}}}),
        ("timm", {"architecture": "test_resnet", "model_args": {"act_layer": "os.system"}}),
        ("timm", {"architecture": "test_resnet", "hf_hub_id": "some/one"}),
        ("torchvision", {"architecture": "resnet18", "model_args": {"weights": "DEFAULT"}}),
    ],
)
def test_a_client_refuses_a_configuration_that_is_not_known_to_be_plain(library, config, tmp_path):
    with pytest.raises(InputError, match=REFUSED):
        client_model(PretrainedSpec(library=library, config=config, side=32), tmp_path)


def test_keys_that_describe_no_layer_never_reach_transformers(tmp_path):
    base = PretrainedSpec(library="transformers", config=RESNET | NOT_LAYERS, side=32)
    plain = base.model_copy(update={"config": RESNET})
    assert client_model(base, tmp_path).body.config == client_model(plain, tmp_path).body.config

    nested = NOT_LAYERS | {"model_type": "timm_wrapper", "patch_size": 8}
    config = {"model_type": "clip", "vision_config": nested, "vision_config_dict": nested}
    kept = allow_list.allowed_transformers_config(config)
    assert kept["vision_config"] == kept["vision_config_dict"] == {"patch_size": 8}


@pytest.mark.slow
def test_every_listed_kind_of_model_keeps_its_whole_configuration_and_nothing_else():
    for kind in (allow_list.IMAGE_MODEL_TYPES + allow_list.TEXT_MODEL_TYPES).split():
        if kind in transformers.CONFIG_MAPPING:
            saved = json.loads(transformers.CONFIG_MAPPING[kind]().to_json_string(use_diff=False))
            kept = allow_list.allowed_transformers_config(saved | NOT_LAYERS | {"model_type": kind})
            assert not kept.keys() & NOT_LAYERS.keys(), kind
            rebuilt = transformers.AutoConfig.for_model(**kept).to_json_string(use_diff=False)
            assert json.loads(rebuilt) == saved, kind


def test_no_listed_kind_of_model_asks_for_a_kernel_or_another_model():
    """Some do so as they are imported, and a new version of transformers may add one."""
    calls = r"get_kernel\(|lazy_load_kernel\(|kernels_fallback_ok=True|load_backbone\(|import timm"
    for kind in (allow_list.IMAGE_MODEL_TYPES + allow_list.TEXT_MODEL_TYPES).split():
        if kind in transformers.CONFIG_MAPPING:
            folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[kind])).parent
            for file in folder.glob("modeling_*.py"):
                assert not re.search(calls, file.read_text(encoding="utf-8")), file.name


def test_no_architecture_of_timm_takes_an_argument_that_loads_weights():
    one_of_each_module = {timm.models.model_entrypoint(n).__module__: n for n in timm.list_models()}
    for name in one_of_each_module.values():
        for key in "pretrained", "pretrained_cfg", "checkpoint_path", "cache_dir", "file", "url":
            with pytest.raises(InputError, match=REFUSED):
                allow_list.allowed_timm_arguments(name, {key: True})


def test_timm_still_takes_the_dimensions_of_its_layers():
    arguments = {"layers": [1, 1, 1, 1], "channels": [4, 4, 4, 4], "global_pool": "max"}
    config = {"architecture": "resnet18", "model_args": arguments}
    model, head = build_library_model(PretrainedSpec(library="timm", config=config), 2)
    assert model.get_submodule(head).in_features == 4


def test_a_tokenizer_must_hold_its_own_vocabulary_and_have_only_known_parts(tmp_path):
    base = find_pretrained(str(tiny_bert(tmp_path / "bert")))
    content = json.loads(base.tokenizer)
    for change in (
        {"model": content["model"] | {"vocab": "vocab.txt"}},
        {"normalizer": {"type": "Sequence", "normalizers": [{"type": "FromFile"}]}},
    ):
        changed = base.model_copy(update={"tokenizer": json.dumps(content | change)})
        with pytest.raises(InputError, match=REFUSED):
            allow_list.load_tokenizer(changed)


def test_a_server_cannot_send_the_word_pretrained_as_a_model_to_import(tmp_path):
    welcome = Welcome(
        settings=json.dumps({"dataset": "digits", "model": "pretrained"}),
        task_spec=TaskSpec(kind="ImageTask").encode(),
    )
    options = {"test_data": None, "sent_configuration": None, "cache_dir": tmp_path}
    with pytest.raises(InputError, match="Name this machine's copy"):
        build_client_task(welcome, ClientFiles(), None, **options).build_model()


@pytest.mark.slow
def test_the_pretrained_json_of_a_folder_is_not_trusted_either(fedloom, tmp_path):
    text = {"dataset": questions(tmp_path / "texts.csv"), "text": "question", "target": "topic"}
    settings = {"pretrained": tiny_bert(tmp_path / "bert"), "clients": 2, "rounds": 1}
    api.simulate(**text, **settings, **own.QUIET, out=(run := tmp_path / "run"))
    stored = json.loads((file := run / "pretrained.json").read_text())

    stored["base"]["special_tokens"] |= {"chat_template": "x", "tokenizer_file": "no-such-file"}
    file.write_text(json.dumps(stored))
    fedloom.start("export run --format safetensors --out whole").wait()
    assert not list(tmp_path.glob("whole/chat_template*"))
    assert json.loads((tmp_path / "whole/tokenizer_config.json").read_text())["cls_token"]

    stored["base"]["config"] = WRAPPER
    file.write_text(json.dumps(stored))
    assert REFUSED in fedloom.start("predict run card").wait(2)


@pytest.mark.parametrize(
    ("library", "processor"),
    [
        ("transformers", {"image_processor_type": "OneFormerImageProcessor"}),
        ("transformers", {"image_processor_type": "AutoImageProcessor"}),
        ("transformers", {"image_processor_type": "ViTImageProcessor", "size": "some/file"}),
        ("transformers", {}),
        ("timm", {"interpolation": "os.system"}),
    ],
)
def test_a_client_refuses_an_image_processor_that_is_not_plain(library, processor, tmp_path):
    config = RESNET if library == "transformers" else {"architecture": "test_resnet"}
    base = PretrainedSpec(library=library, config=config, processor=processor, resizing="processor")
    with pytest.raises(InputError, match=REFUSED):
        client_model(base, tmp_path)


def test_a_folders_image_processor_is_checked_before_it_is_built(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RESNET))
    (tmp_path / "model.safetensors").touch()
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps({"feature_extractor_type": "OneFormerFeatureExtractor"}))
    with pytest.raises(InputError, match=REFUSED):
        find_pretrained(str(tmp_path))

    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    names = {"auto_map": {"AutoImageProcessor": "own.Processor"}, "repo_path": "some/one"}
    early = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32}
    file.write_text(json.dumps(early | names))
    base = find_pretrained(str(tmp_path))
    assert base.side == 32 and not base.processor.keys() & names.keys()
    assert not (tmp_path / "ran").exists()


def test_no_listed_image_processor_reads_a_file():
    for name in allow_list.IMAGE_PROCESSORS.split():
        source = inspect.getsource(
            inspect.getmodule(getattr(transformers, f"{name}ImageProcessor"))
        )
        assert not re.search(r"\bopen\(|hub_download|cached_file|from_pretrained\(", source), name
