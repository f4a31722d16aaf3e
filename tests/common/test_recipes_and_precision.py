"""Recipes, each of their ingredients, and bf16."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fedloom
from fedloom.client.setup import build_trainer
from fedloom.common import device
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.image_batches import image_shard
from fedloom.common.models.builtin import all_cnn, all_cnn_wide, cosine_filters
from fedloom.common.settings import Experiment, MachineSettings, ModelSettings, TrainingSettings
from fedloom.common.strategies.fedavg import LocalRound
from fedloom.common.tasks.registry import create_task
from support import metrics, own

CPU, DIGITS = torch.device("cpu"), {"dataset": "digits", "clients": 3, "fraction": 1} | own.QUIET


def shard(labels, **settings):
    pixels = np.tile(np.arange(64, dtype="uint8").reshape(1, 8, 8, 1), (len(labels), 1, 1, 1))
    settings = TrainingSettings(normalize=False, **settings)
    return image_shard(DATASETS["digits"], pixels, np.array(labels), settings)


def test_a_recipe_lies_beneath_every_setting_and_leaves_split_and_sampling_alone():
    plain, fast = Experiment.from_values({}), Experiment.from_values({"recipe": "fast"})
    assert (fast.model.model, fast.training.lr, fast.schedule.lr_horizon) == ("all-cnn", 0.1, 20)
    for recipe in "fast", "best":
        made = Experiment.from_values({"recipe": recipe})
        assert made.data == plain.data and made.schedule.fraction == plain.schedule.fraction
        assert Experiment.from_values(made.to_dict()) == made
    given = {"recipe": "fast", "lr": 0.01, "flip": False, "strategy": "fedprox", "rounds": 7}
    mixed = Experiment.from_values(given)
    assert given.items() <= mixed.to_dict().items() and mixed.schedule.lr_horizon == 7
    assert not Experiment.from_values({"recipe": "fast", "dataset": "mnist"}).training.flip


def test_a_cosine_run_resumes_within_its_horizon_and_not_past_it(tmp_path, capsys):
    settings = DIGITS | {"model": "linear", "lr": 0.2, "lr_schedule": "cosine"}
    whole = fedloom.simulate(**settings, rounds=4)
    rates = [0.2, 0.1 + 0.1 / math.sqrt(2), 0.1, 0.1 - 0.1 / math.sqrt(2)]
    assert [row["lr"] for row in whole.history[1:]] == pytest.approx(rates)
    settings["out"] = tmp_path / "run"
    fedloom.simulate(**settings, rounds=2, lr_horizon=4)
    assert own.bits(fedloom.simulate(**settings, rounds=4)) == own.bits(whole)
    fedloom.simulate(**settings | {"verbose": True}, rounds=4)
    assert "already finished. To run afresh" in capsys.readouterr().out
    for more in {}, {"lr_horizon": 4}:
        with pytest.raises(fedloom.InputError, match="ends with round 4"):
            fedloom.simulate(**settings, rounds=5, **more)


def test_the_recipes_net_begins_with_an_orthonormal_transform_and_passes_it_on():
    filters = cosine_filters(3).flatten(1)
    torch.testing.assert_close(filters @ filters.T, torch.eye(48), atol=1e-6, rtol=0)
    torch.testing.assert_close(filters[0], torch.full([48], 48**-0.5))
    model, maps = all_cnn((32, 32, 3), 10, ModelSettings()), torch.randn(2, 24, 16, 16)
    assert torch.equal(model.conv1.weight[12:], -model.conv1.weight[:12])
    torch.testing.assert_close(model.conv2(maps)[:, :24], maps)


@pytest.mark.parametrize("shape", [(8, 8, 1), (28, 28, 1), (9, 50, 3), (75, 41, 3)])
def test_the_recipes_net_takes_images_of_any_size(shape):
    model = all_cnn_wide(shape, 7, ModelSettings())
    assert model(torch.randn(2, shape[2], *shape[:2])).shape == (2, 7)


def test_flips_and_shifts_each_do_only_their_own():
    def corners(**settings):
        [((images, _), _)] = shard([0] * 200, **settings).batches(
            200, CPU, np.random.RandomState(0)
        )
        return set((images[:, 0, 3, 3] * 255).round().long().tolist())

    assert corners(flip=True) == {27, 28}
    assert corners(shift=1) == {18, 19, 20, 26, 27, 28, 34, 35, 36}


def test_even_batches_hold_every_image_once():
    batches = list(shard(range(10), even_batches=True).batches(4, CPU, np.random.RandomState(0)))
    assert [batch.size for batch in batches] == [4, 3, 3]
    assert sorted(torch.cat([batch.content[1] for batch in batches]).tolist()) == [*range(10)]


def test_with_adjusted_logits_a_blank_model_has_the_loss_of_the_clients_frequencies():
    """Six, two, and one for each of the eight classes that it lacks, make 16."""
    experiment = Experiment.from_values({"dataset": "digits", "model": "linear"})
    trainer = build_trainer(create_task(experiment), MachineSettings(device="cpu"))
    for parameter in trainer.model.parameters.values():
        nn.init.zeros_(parameter)
    local = LocalRound(torch.zeros(0), {}, {}, experiment.training, 1)
    data = shard([0] * 6 + [1] * 2, adjust_logits=True)
    figures, _ = trainer.train_locally(local, data, 0, lambda local: None)
    assert figures["loss"] == pytest.approx((6 * math.log(16 / 6) + 2 * math.log(16 / 2)) / 8)


def test_bf16_trains_under_autocast_and_scores_and_keeps_weights_in_fp32():
    seen = set()

    def step(model, batch):
        outputs = model(batch[0])
        seen.add((model.training, outputs.dtype))
        return nn.functional.cross_entropy(outputs, batch[1])

    exact = own.simulate(lr=0.1)
    rough = own.simulate(lr=0.1, precision="bf16", training_step=step)
    assert (True, torch.bfloat16) in seen and (False, torch.bfloat16) not in seen
    assert own.bits(rough) != own.bits(exact)
    torch.testing.assert_close(
        rough.model.state_dict(), exact.model.state_dict(), atol=0.02, rtol=0
    )


def test_bf16_says_where_it_would_be_slower(monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert not device.precision_warnings("bf16", CPU)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": False, "avx2": True})
    own.simulate(precision="bf16", rounds=1, verbose=True)
    assert "bf16 is slower here" in capsys.readouterr().out.partition("Starting")[0]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"recipe": "fast", "train": own.sites(), "model": own.net}, "own images"),
        ({"recipe": "fast", "loss": nn.CrossEntropyLoss()}, "no-adjust-logits"),
        ({"recipe": "fast", "target": "ill"}, "not for a table"),
        ({"adjust_logits": True, "dp": "record", "dp_epsilon": 1}, "class frequencies"),
        ({"lr_schedule": "cosine", "lr_decay": 0.5}, "no effect"),
        ({"precision": "bf16", "fit": print}, "autocast"),
    ],
)
def test_an_ingredient_that_would_do_nothing_or_harm_is_refused(given, words):
    with pytest.raises(fedloom.InputError, match=words):
        fedloom.simulate(**given)


@pytest.mark.slow
def test_a_recipe_has_the_same_bits_over_grpc_and_from_its_own_config(fedloom, tmp_path):
    flags = "--dataset digits --clients 3 --fraction 1 --batch-size 16 --rounds 4 --compare-alone"
    fedloom.start(f"run --recipe best {flags} --out real").wait()
    fedloom.start("simulate --config real/config.toml --out simulated").wait()
    real, simulated = (metrics(tmp_path / name)[-1] for name in ("real", "simulated"))
    assert real["model_sha256"] == simulated["model_sha256"]
    assert float(real["test_accuracy"]) > 0.3
