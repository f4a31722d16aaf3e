"""A strategy's own settings: how they are given and checked, and that they take effect."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
import torch
from pydantic import BaseModel, Field

import fedloom as api
from fedloom.cli.main import parse
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment, StrategySettings
from fedloom.common.strategies import build_strategy, complete_options
from fedloom.common.tasks.inferred_settings import resolve_settings
from fedloom.lab.reports.labels import experiment_labels
from support import EXAMPLES, free_port, hashes, own

OURS = f"{EXAMPLES / 'paper/method.py'}:ClientMomentum"


class Scaled(api.FedAvg):
    class Options:
        scale: Annotated[float, Field(gt=0)] = 1.0
        mode: Literal["mean", "sum"] = "mean"
        betas: tuple[float, float] = (0.9, 0.99)
        steps: int | None = None
        warm: bool = False
        note: str = ""
        layers: tuple[str, ...] = ()

    def revise(self, local, delta):
        return self.options.scale * delta


def options_of(option, strategy=None, **settings):
    strategy = strategy or Scaled()
    text = complete_options(StrategySettings(option=option, **settings), strategy)
    return vars(build_strategy(StrategySettings(option=text), strategy).options)


def test_options_get_their_declared_types_however_they_are_written():
    expected = {"scale": 2.0, "mode": "sum", "betas": (0.5, 0.6), "steps": 3, "warm": True}
    expected |= {"note": "007, b=1", "layers": ("fc1", "fc2")}
    assert options_of(expected) == expected
    typed = ["scale=2,mode = sum", "betas=[0.5, 0.6]", "steps=3", "warm=yes", '"note=007, b=1"']
    assert options_of([*typed, 'layers=["fc1","fc2"]']) == expected
    assert options_of("steps=null") == options_of(None) == vars(Scaled().options)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("scael=2", "Scaled has no option scael.*Did you mean scale"),
        ("scale=0", "option scale is 0: should be greater than 0"),
        ("scale=big", "option scale is big: should be a valid number"),
        ("scale=nan", "option scale is nan"),
        ("scale=true", "option scale is true"),
        ("steps=1.5", "option steps is 1.5: should be a valid integer"),
        ("mode=max", "should be 'mean' or 'sum'"),
    ],
)
def test_a_wrong_option_is_refused(option, message):
    with pytest.raises(InputError, match=message):
        options_of(option)


def test_options_may_be_a_dataclass_or_a_pydantic_model_and_need_types():
    @dataclass
    class Plain:
        beta: float

    class Checked(BaseModel):
        beta: float = Field(0.5, lt=1)

    class Untyped:
        beta = 0.5

    def strategy(options):
        return type("Mine", (api.FedAvg,), {"Options": options})()

    assert options_of("beta=2", strategy(Plain)) == {"beta": 2}
    assert options_of(None, strategy(Checked)) == {"beta": 0.5}
    with pytest.raises(InputError, match="needs a value, as in --option beta=VALUE"):
        options_of(None, strategy(Plain))
    with pytest.raises(InputError, match=r"needs a type, as in beta: float = 0\.5"):
        options_of(None, strategy(Untyped))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--option beta", "should be NAME=VALUE"),
        ("--option beta=1", "option has no effect with strategy fedavg"),
        (f"--strategy {OURS} --mu 1", r"mu has no effect .* settings_read = \('mu',\)"),
        (f"--strategy {EXAMPLES}/method.py:CentredClipping --option a=1", "no class Options"),
    ],
)
def test_a_setting_that_the_strategy_does_not_read_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(parse(["simulate", *flags.split()])[1], has_all_data=True)


def test_a_flag_overrides_one_option_of_a_file(tmp_path):
    (file := tmp_path / "run.toml").write_text("[option]\nscale = 2\nwarm = true\n")
    flags = ["--config", str(file), "--strategy", "a.py:A", "--option", "scale=3"]
    assert parse(["simulate", *flags, "--option", "mode=sum"])[1]["option"] == (
        "mode=sum,scale=3,warm=true"
    )


def test_options_count_in_the_identity_and_in_labels_by_their_value():
    def experiment(**values):
        return Experiment.from_values(resolve_settings(values, has_all_data=True))

    same = [experiment(strategy=OURS, option=text) for text in (None, "beta=0.50", "beta=5e-1")]
    other = experiment(strategy=OURS, option="beta=0.9")
    assert len(set(same)) == 1 and same[0].folder_name() != other.folder_name()
    labels = experiment_labels([experiment(strategy="fedprox", mu=1), same[0], other])
    assert list(labels.values()) == ["fedprox, mu 1", f"{OURS}, beta 0.5", f"{OURS}, beta 0.9"]


def test_an_option_from_python_scales_the_update_and_cannot_change_on_resume(tmp_path):
    strategy = Scaled()

    def weights(scale, out):
        settings = {"option": {"scale": scale}, "rounds": 1, "out": tmp_path / out}
        model = own.simulate(strategy=strategy, **settings).model
        return torch.nn.utils.parameters_to_vector(model.parameters())

    one, two, three = (weights(scale, str(scale)) for scale in (1, 2, 3))
    assert (two - one).norm() > 0.001 and torch.allclose(three - two, two - one, atol=1e-6)
    assert strategy.options.scale == 1
    with pytest.raises(InputError, match=r"option was .*scale=1\.0.* and is now .*scale=2\.0"):
        weights(2, "1")


@pytest.mark.slow
def test_a_real_client_gets_the_servers_options(fedloom, tmp_path):
    port = free_port()
    run = f"--dataset digits --model linear --clients 1 --rounds 2 --strategy {OURS}"
    server = fedloom.start(f"server {run} --option beta=0.9 --port {port} --out real")
    fedloom.start(f"client 127.0.0.1:{port} --strategy {OURS}").wait()
    server.wait()
    api.simulate(
        dataset="digits", model="linear", clients=1, rounds=2, strategy=OURS,
        out=tmp_path / "default", **own.QUIET,
    )  # fmt: skip
    fedloom.start("simulate --config real/config.toml --workers 1 --out simulated").wait()
    assert hashes(tmp_path / "real") == hashes(tmp_path / "simulated")
    assert hashes(tmp_path / "real") != hashes(tmp_path / "default")
