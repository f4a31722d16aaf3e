"""--model torchvision/NAME."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from fedloom.common.combination_checks import check_settings
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.messages import decode_settings, encode_settings
from fedloom.common.models import build_model
from fedloom.common.settings import Experiment
from fedloom.common.settings.model import WITH_CONSTANT_BUFFERS, default_norm, is_torchvision
from support import free_port, hashes
from support.pictures import fill

SMALL = "torchvision/shufflenet_v2_x0_5"
DP = {"dp": "central", "dp_epsilon": 8}
FAMILIES = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5 "
    "mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_0 "
    "swin_t swin_v2_t vgg11 vgg11_bn vit_b_16"
)


def build(name, shape=(8, 8, 1), **settings):
    return build_model(Experiment.from_values({"model": name, **settings}).model, shape, 7)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES.split())
def test_each_family_takes_small_grey_images_and_is_what_the_settings_assume(family):
    name = f"torchvision/{family}"
    with torch.device("cpu" if family.startswith(("regnet", "maxvit")) else "meta"):
        model = build(name)  # Shapes alone need no memory, and no time to draw weights.
        for training, size in (True, 1), (True, 2), (False, 1):
            assert model.train(training)(torch.zeros(size, 1, 8, 8)).shape == (size, 7)
    has_batch_norm = any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    assert has_batch_norm == (default_norm(name) == "batch")
    constants = [n for n, _ in model.named_buffers() if "running_" not in n and "tracked" not in n]
    assert bool(constants) == is_torchvision(name, WITH_CONSTANT_BUFFERS)


def test_plain_torchvision_loads_the_weights_and_answers_the_same():
    from torchvision.models import shufflenet_v2_x0_5

    ours, theirs = build(SMALL, (40, 40, 3)), shufflenet_v2_x0_5(num_classes=7)
    theirs.load_state_dict(ours.state_dict())
    images = torch.randn(3, 3, 40, 40)
    assert torch.equal(ours(images), theirs(images))


def test_group_norm_leaves_no_buffer_and_so_allows_dp():
    check_settings({"model": SMALL, "norm_layer": "group", **DP})
    model = build(SMALL, norm_layer="group")
    assert not list(model.buffers()) and model(torch.zeros(1, 1, 8, 8)).shape == (1, 7)


@pytest.mark.parametrize(
    ("name", "hint"), [("Resnet_50", "Did you mean resnet50"), ("ssd300_vgg16", "no classifier")]
)
def test_only_classifiers_are_built_and_the_nearest_is_suggested(name, hint):
    with pytest.raises(InputError, match=hint):
        build(f"torchvision/{name}")


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("resnet18", {"activation": "gelu"}, "only the built-in models"),
        ("resnet18", DP, "--norm-layer group"),
        ("resnet18", {"norm_layer": "group", "recalibration_samples": 9}, "norm_layer to batch"),
        ("vgg11", {"norm_layer": "group"}, "has no BatchNorm"),
        ("vgg11", {"recalibration_samples": 9}, "has no BatchNorm"),
        ("swin_t", DP, "position tables"),
    ],
)
def test_settings_that_would_do_nothing_or_harm_are_refused(name, settings, reason):
    with pytest.raises(InputError, match=reason):
        check_settings({"model": f"torchvision/{name}", **settings})


def test_the_name_travels_but_code_behind_the_prefix_does_not():
    sent = encode_settings(Experiment.from_values({"model": SMALL, "norm_layer": "none"}))
    received = decode_settings(sent).model
    assert (received.model, received.norm_layer) == (SMALL, "none")
    code = "torchvision/net.py:build"
    with pytest.raises(FedloomError, match="does not accept"):
        decode_settings(sent.replace(SMALL, code))
    assert json.loads(encode_settings(Experiment.from_values({"model": code})))["model"] == "own"


@pytest.mark.slow
def test_other_models_do_not_import_torchvision():
    program = "import sys, fedloom.server.setup; sys.exit('torchvision' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_every_command_takes_it_and_all_give_the_same_bits(fedloom, tmp_path):
    fill(tmp_path / "images", range(4), slice(10))
    settings = f"--dataset digits --clients 2 --rounds 1 --local-epochs 1 --model {SMALL}"
    fedloom.start(f"simulate {settings}").wait()
    (folder,) = (tmp_path / "runs").iterdir()
    fedloom.start(f"run {settings} --out run").wait()
    server = fedloom.start(f"server {settings} --out hand --linger 0 --port", port := free_port())
    for process in [*(fedloom.start(f"client 127.0.0.1:{port}") for _ in range(2)), server]:
        process.wait()
    assert len(set(hashes(folder))) == 2
    assert hashes(folder) == hashes(tmp_path / "run") == hashes(tmp_path / "hand")
    assert "accuracy" in fedloom.start("evaluate run").wait().lower()
    assert len(json.loads(fedloom.start("predict run images --json").wait())) == 40
