"""The defaults, what a flag implies beside a config file, and stored runs with older defaults."""

import json
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import tomli_w
import torch

import fedloom
from fedloom.cli.main import parse
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.common.settings.defaults import batch_size_for
from fedloom.common.tasks.inferred_settings import resolve_settings
from fedloom.common.updates.weights import checksum
from support import commands, hashes, metrics, own
from support.pictures import fill

DIGITS = "--dataset digits --model linear --clients 3 --workers 1 --no-report"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(line):
    commands.command(*line.split())


def config_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


@pytest.mark.slow
def test_digits_learns_with_the_defaults():
    assert fedloom.simulate(dataset="digits", **own.QUIET).history[-1]["test_accuracy"] > 0.8


@pytest.mark.parametrize(
    ("images", "size"), [(40, 8), (2559, 8), (2560, 16), (5120, 32), (10_240, 64), (10**6, 64)]
)
def test_a_pass_over_the_images_takes_160_steps_if_batches_of_8_allow(images, size):
    assert batch_size_for(images) == size


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"dataset": "photos"}, 8),
        ({"dataset": "photos", "batch_size": 64}, 64),
        ({"dataset": "photos", "defaults_version": 1}, 64),
        ({"dataset": "photos", "dp": "central", "dp_epsilon": 5}, 16),
        ({"classes": "cat,dog"}, 16),
        ({"dataset": "mnist"}, 64),
    ],
)
def test_a_small_folder_of_images_gets_small_batches(tmp_path, given, size):
    fill(tmp_path / "photos", [0, 1], slice(5))
    settings = resolve_settings(given, has_all_data=True)
    assert Experiment.from_values(settings).training.batch_size == size


@pytest.mark.parametrize(
    ("train", "given", "participants"),
    [
        (own.sites(), {}, 3),
        (dict(zip("abc", own.sites(), strict=True)), {}, 3),
        (own.sites(), {"fraction": 0.7}, 2),
        (own.DATA, {"clients": 4, "partition": "iid"}, 2),
    ],
)
def test_sites_all_take_part_and_shards_are_sampled(train, given, participants):
    result = fedloom.simulate(own.net, train, own.DATA, rounds=1, **given, **own.QUIET)
    assert result.history[-1]["participants"] == participants


def test_a_server_samples_all_sites_that_bring_their_own_data():
    assert resolve_settings({"classes": "cat,dog"}, has_all_data=False)["fraction"] == 1


def with_config(stored, flags):
    """Return the settings of a command that is given the config.toml of a run with `stored`."""
    values = Experiment.from_values(stored).to_dict()
    del values["defaults_version"]
    Path("config.toml").write_text(tomli_w.dumps(values))
    _, values, _ = parse(f"simulate --config config.toml {flags}".split())
    return Experiment.from_values(values)


@pytest.mark.parametrize(
    ("stored", "flags", "same_as"),
    [
        ({}, "--recipe fast", {"recipe": "fast"}),
        ({"lr": 0.3}, "--recipe fast", {"recipe": "fast"}),
        ({"recipe": "fast"}, "--recipe best", {"recipe": "best"}),
        ({}, "--strategy moon", {"strategy": "moon"}),
        ({}, "--dataset mnist", {"dataset": "mnist"}),
        ({}, "--dp record --dp-epsilon 3", {"dp": "record", "dp_epsilon": 3}),
        ({"pretrained": "a/b"}, "--tune lora", {"tune": "lora"}),
        ({"recipe": "fast"}, "--rounds 10", {"rounds": 10, "lr_horizon": 20}),
    ],
)
def test_a_flag_beside_a_runs_config_acts_as_it_would_beside_that_runs_flags(
    stored, flags, same_as
):
    assert with_config(stored, flags) == Experiment.from_values(stored | same_as)


def test_every_value_in_a_users_own_file_overrides_the_recipe():
    Path("mine.toml").write_text("lr = 0.01")
    _, values, _ = parse(["simulate", "--config", "mine.toml", "--recipe", "fast"])
    experiment = Experiment.from_values(values)
    assert (experiment.training.lr, experiment.model.model) == (0.01, "all-cnn")


def test_a_recipe_that_is_written_into_a_runs_config_is_refused():
    Path("edited.toml").write_text(
        tomli_w.dumps(Experiment.from_values({}).to_dict() | {"recipe": "fast"})
    )
    with pytest.raises(InputError, match="recipe fast has no effect"):
        parse(["simulate", "--config", "edited.toml"])


def store_as_released(line):
    """Run a command with the first defaults, and omit their version as a release did."""
    command(f"{line} --defaults-version 1")
    for file in Path().rglob("checkpoint*.safetensors"):
        tensors = {name: each.clone() for name, each in safetensors.torch.load_file(file).items()}
        fields = json.loads(tensors["run"].numpy().tobytes())
        del fields["settings"]["defaults_version"]
        with safetensors.safe_open(file, "np") as opened:
            metadata = opened.metadata()
        tensors["run"] = torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)
        file.write_bytes(safetensors.torch.save(tensors, metadata | {"sha256": checksum(tensors)}))
    [config] = Path().rglob("config.toml")
    return config.parent


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (f"simulate {DIGITS}", f"simulate {DIGITS}"),
        (f"simulate {DIGITS} --out run", f"simulate {DIGITS} --out run"),
        (f"simulate {DIGITS}", "simulate --config {}/config.toml --workers 1 --no-report"),
        (f"sweep sweep.toml {DIGITS}", f"sweep sweep.toml {DIGITS}"),
        (f"simulate {DIGITS} --out run", "python"),
    ],
    ids=["derived name", "out", "config", "sweep", "python"],
)
def test_a_stored_run_resumes_with_the_defaults_that_it_began_with(first, again):
    Path("sweep.toml").write_text("seeds = [42]")
    folder = store_as_released(f"{first} --rounds 1")
    if again == "python":
        settings = {"dataset": "digits", "clients": 3, "rounds": 2}
        fedloom.simulate("linear", **settings, out=folder, **own.QUIET)
    else:
        command(f"{again.format(folder)} --rounds 2")
    assert len(list(Path().rglob("config.toml"))) == 1

    command(f"simulate {DIGITS} --batch-size 64 --rounds 2 --out unbroken")
    assert hashes(folder) == hashes(Path("unbroken"))
    assert "defaults_version" not in config_of(folder)


def test_a_stored_run_is_found_without_a_flag_that_has_become_the_default():
    folder = store_as_released(f"simulate {DIGITS} --batch-size 8 --rounds 1")
    command(f"simulate {DIGITS} --rounds 2")
    assert len(metrics(folder)) == 3


def test_a_new_run_is_not_taken_for_one_whose_older_defaults_it_spells_out():
    command(f"simulate {DIGITS} --batch-size 64 --rounds 1")
    command(f"simulate {DIGITS} --rounds 1")
    assert {config_of(folder)["batch_size"] for folder in Path("runs").iterdir()} == {8, 64}
