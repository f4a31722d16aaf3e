"""Schedules, augmentation, models, recalibration and diagnosis."""

import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fedloom.common.combination_checks import check_settings
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.image_batches import image_shard
from fedloom.common.data.image_cache import load_images
from fedloom.common.data.partition import WITHHELD, partition
from fedloom.common.errors import InputError
from fedloom.common.models import build_model
from fedloom.common.settings import ALL_GROUPS, Experiment, TrainingSettings
from fedloom.common.settings.config import gather
from fedloom.common.updates.weights import checksum
from fedloom.server.coordination.sampling import apply_dropout, sample
from support import events, hashes, metrics
from support.federation import CPU

PIXELS = np.random.RandomState(0).randint(0, 256, (600, 32, 32, 3), np.uint8)


def one_batch(rng, **settings):
    shard = image_shard(DATASETS["cifar10"], PIXELS, np.arange(600), TrainingSettings(**settings))
    [batch] = shard.batches(600, CPU, rng)
    return batch.content


def test_shuffling_and_normalisation_can_be_turned_off():
    inputs, rows = one_batch(np.random.RandomState(1), shuffle=False, normalize=False)
    assert rows.tolist() == list(range(600))
    torch.testing.assert_close(inputs, torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255)
    inputs, rows = one_batch(np.random.RandomState(1))
    assert rows.tolist() != sorted(rows.tolist()) == list(range(600))
    assert inputs[0, 2, 5, 7].item() == pytest.approx(
        (PIXELS[rows[0], 5, 7, 2] / 255 - 0.4465) / 0.2616, abs=1e-5
    )


def test_augmentation_is_a_crop_of_the_reflected_image_flipped_half_the_time():
    seen = []
    for image, row in zip(
        *one_batch(np.random.RandomState(1), augment=True, normalize=False), strict=True
    ):
        image = (image * 255).round().permute(1, 2, 0).numpy().astype(np.uint8)
        padded = np.pad(PIXELS[row], ((4, 4), (4, 4), (0, 0)), mode="reflect")
        [match] = [
            (y, x, flip)
            for y, x, flip in itertools.product(range(9), range(9), (1, -1))
            if np.array_equal(padded[y : y + 32, x : x + 32][:, ::flip], image)
        ]
        seen.append(match)
    ys, xs, flips = zip(*seen, strict=True)
    assert set(ys) == set(xs) == set(range(9)) and 250 < flips.count(1) < 350
    assert torch.equal(one_batch(None, augment=True)[0], one_batch(None)[0])  # never in evaluation


def test_schedules_change_after_the_round_that_they_name():
    experiment = Experiment.from_values(
        {"lr_decay": 0.8, "fraction": 0.3, "fraction_after": "70:1, 50:.6"}
    )
    assert [experiment.lr_in_round(n) for n in (1, 20, 21, 41)] == pytest.approx(
        [0.01, 0.01, 0.008, 0.0064]
    )
    assert [len(sample(range(10), n, experiment)) for n in (50, 51, 70, 71)] == [3, 6, 6, 10]
    assert len(sample(range(13), 1, Experiment.from_values({"clients_per_round": 5}))) == 5


def test_dropout_loses_its_share_and_always_leaves_min_clients():
    experiment = Experiment.from_values({"client_dropout": 0.3})
    assert 6800 < len(apply_dropout(list(range(10_000)), 1, experiment)) < 7200
    assert {len(apply_dropout([1, 2, 3], number, experiment)) for number in range(100)} == {2, 3}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mu": 0.1}, "mu has no effect with strategy fedavg. Use fedprox"),
        ({"model": "mlp", "norm_layer": "batch"}, "mlp has no convolutions"),
        ({"recalibration_samples": 100}, "Set norm_layer to batch"),
        ({"clients_per_round": 11}, "must lie between"),
        ({"clients_per_round": 5, "fraction_after": "5:1"}, "would override"),
        ({"fraction_after": "50:60"}, "should be ROUND:FRACTION"),
        ({"target_accuracy": 60}, "less than or equal to 1"),
        ({"ray_address": "local"}, "never starts one"),
    ],
)
def test_a_meaningless_combination_is_refused_with_its_reason(flags, message):
    with pytest.raises(InputError, match=message):
        check_settings(gather(ALL_GROUPS, flags, None))


@pytest.mark.parametrize(("name", "parameters"), [("lenet", 62_006), ("resnet18", 11_173_962)])
def test_the_published_models_have_their_published_sizes(name, parameters):
    model = build_model(Experiment.from_values({"model": name}).model, (32, 32, 3), 10)
    assert sum(p.numel() for p in model.parameters()) == parameters


@pytest.mark.parametrize("name", ["small-cnn", "simple-cnn", "lenet", "resnet18"])
@pytest.mark.parametrize(
    ("norm", "layer"), [("none", None), ("batch", nn.BatchNorm2d), ("group", nn.GroupNorm)]
)
def test_every_convolutional_model_takes_each_norm_and_gelu_on_a_batch_of_one(name, norm, layer):
    settings = Experiment.from_values(
        {"model": name, "norm_layer": norm, "activation": "gelu"}
    ).model
    for side, channels in (8, 1), (28, 1), (32, 3):
        model = build_model(settings, (side, side, channels), 7)
        assert model(torch.rand(1, channels, side, side)).shape == (1, 7)
    kinds = [type(module) for module in model.modules()]
    assert nn.GELU in kinds and nn.ReLU not in kinds
    assert nn.MaxPool2d not in kinds[: kinds.index(nn.GELU)]
    for kind in nn.BatchNorm2d, nn.GroupNorm:
        assert kinds.count(kind) == (kinds.count(nn.Conv2d) if kind is layer else 0)


@pytest.mark.slow
def test_recalibration_measures_batchnorm_on_the_withheld_images(fedloom, tmp_path, machine):
    fedloom.start(
        "simulate --dataset digits --rounds 2 --norm-layer batch --recalibration-samples 100 "
        "--out run"
    ).wait()
    data = Experiment.from_values({"recalibration_samples": 100}).data
    train = load_images(DATASETS["digits"], "train", machine)
    pixels = train.pixels[partition(train.labels, 10, data, 42).rows(WITHHELD)]
    inputs = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.305) / 0.376
    weights = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    maps = nn.functional.conv2d(inputs, weights["conv1.weight"], weights["conv1.bias"], padding=1)
    torch.testing.assert_close(weights["norm1.running_mean"], maps.mean((0, 2, 3)))
    torch.testing.assert_close(weights["norm1.running_var"], maps.var((0, 2, 3)))


def test_a_run_stops_at_its_target_and_keeps_its_models(fedloom, tmp_path):
    command = "simulate --dataset digits --batch-size 8 --local-epochs 2 --target-accuracy 0.9"
    command += " --keep-every 2 --out run"
    assert "at the target accuracy" in fedloom.start(command, "--rounds", 99).wait()
    scores = [float(row["test_accuracy"]) for row in metrics(tmp_path / "run")]
    assert max(scores[:-1]) < 0.9 <= scores[-1]
    kept = {p.stem: checksum(safetensors.torch.load_file(p)) for p in tmp_path.glob("run/models/*")}
    by_round = hashes(tmp_path / "run")
    every_other = {f"round-{n:04}": by_round[n] for n in range(0, len(scores), 2)}
    assert kept == every_other | {"best": by_round[-1]}
    last = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    largest = max(tensor.abs().max().item() for tensor in last.values())
    assert float(metrics(tmp_path / "run")[-1]["largest_weight"]) == largest
    assert events(tmp_path / "run", "hint") == []
    assert "already finished" in fedloom.start(command, "--rounds", 200).wait()


SKEWED = "--partition sorted --clients-per-round 2 --batch-size 8"


@pytest.mark.parametrize(
    ("settings", "status", "hint"),
    [
        ("--lr 1e-7", 0, "stalled near chance. The weights barely move. Try --lr 1e-06"),
        ("--lr 1 --grad-clip 1 --batch-size 8", 0, "steps look too large. Try --lr 0.1"),
        ("--lr 1000", 1, "updates are exploding. Try --lr 100."),
        (f"{SKEWED} --rounds 25", 0, "never predicted"),
    ],
)
def test_trouble_gets_one_hint_that_names_a_setting(fedloom, settings, status, hint):
    output = fedloom.start(f"simulate --dataset digits --rounds 7 {settings}").wait(status)
    assert output.count(hint) == 1
