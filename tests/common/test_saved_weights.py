"""Checkpoints as people save them, for --init."""

import argparse
import enum
import os
import sys
from collections import OrderedDict, defaultdict, deque
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fedloom.common.errors import InputError
from fedloom.common.models.initial_weights import load_initial_weights


def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def wrap(**modules):
    return nn.Sequential(OrderedDict(modules))


def named(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def holds(model, weights):
    pairs = zip(model.state_dict().values(), weights.values(), strict=True)
    return all(torch.equal(got, wanted.to(got.dtype)) for got, wanted in pairs)


@pytest.fixture
def weights():
    return net().state_dict()


@pytest.fixture
def load(tmp_path):
    def save_and_load(checkpoint, model=None, **options):
        torch.save(checkpoint, tmp_path / "saved.pt", **options)
        load_initial_weights(model := net() if model is None else model, tmp_path / "saved.pt")
        return model

    return save_and_load


WRAPPED = [
    net,
    lambda: wrap(module=wrap(_orig_mod=net())),
    lambda: wrap(_orig_mod=wrap(module=net())),
    lambda: nn.Sequential(*(wrap(_orig_mod=layer) for layer in net())),
    lambda: wrap(model=net()),
    lambda: wrap(module=wrap(net=wrap(_orig_mod=net()))),
]


@pytest.mark.parametrize("saver", WRAPPED)
@pytest.mark.parametrize("loader", WRAPPED)
def test_wrappers_on_either_side_do_not_matter(load, saver, loader):
    assert holds(load(saved := saver().state_dict(), loader()), saved)


@pytest.mark.parametrize("prefix", ["model.", "module.", "net._orig_mod."])
@pytest.mark.parametrize("loader", [net, lambda: wrap(backbone=net())])
def test_tensors_outside_the_prefix_are_left_out(load, weights, prefix, loader):
    others = {"loss.weight": torch.ones(2), "accuracy.total": torch.tensor(7)}
    assert holds(load({"state_dict": others | named(prefix, weights)}, loader()), weights)


def test_a_layer_that_is_called_module_keeps_its_own_weights(load):
    def model():
        return wrap(module=wrap(fc=nn.Linear(2, 2)), fc=nn.Linear(2, 2))

    saved = model().state_dict()
    assert holds(load(named("_orig_mod.module.", saved), model()), saved)


def test_weights_are_found_under_any_key_beside_the_optimiser(load):
    optimiser = torch.optim.Adam((model := net()).parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimiser.step()
    checkpoint = {"optimiser": optimiser.state_dict(), "run": [{"best": model.state_dict()}]}
    checkpoint["itself"] = checkpoint
    assert holds(load(checkpoint), model.state_dict())


class AttributeDict(dict):
    pass


class Stage(enum.Enum):
    FIT = 1


def test_other_objects_in_a_checkpoint_are_skipped(load, weights):
    allowed = set(torch.serialization.get_safe_globals())
    (settings := AttributeDict(lr=0.1)).note = "state of its own"
    checkpoint = {
        "numpy": [np.float64(0.5), np.arange(3), np.random.RandomState(0).get_state()],
        "args": argparse.Namespace(data=Path("data"), began=datetime.now(UTC)),
        "history": defaultdict(list, {Stage.FIT: deque([1, 2]), Path("a"): {Stage.FIT}}),
        "hyper_parameters": settings,
        "run": AttributeDict(net=weights),
    }
    assert holds(load(checkpoint), weights)
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_class_need_not_be_importable(tmp_path, weights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "elsewhere", module := ModuleType("elsewhere"))
        module.Config = type("Config", (), {"__module__": "elsewhere"})
        torch.save({"config": module.Config(), "net": weights}, tmp_path / "saved.pt")
    load_initial_weights(model := net(), tmp_path / "saved.pt")
    assert holds(model, weights)


def test_the_legacy_format_loads(load, weights):
    assert holds(load({"net": weights}, _use_new_zipfile_serialization=False), weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loads_into_the_models_own(load, dtype):
    model = load(saved := net().to(dtype).state_dict())
    assert holds(model, saved)
    assert model[0].weight.dtype == torch.float32


def test_batch_norms_counter_may_be_missing(load, weights):
    assert holds(load({n: t for n, t in weights.items() if "num_batches" not in n}), weights)


@pytest.mark.parametrize(("file", "given"), [("weights.bin",) * 2, ("model.safetensors", "")])
def test_safetensors_load_without_tied_names_by_any_name_or_folder(tmp_path, file, given):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    safetensors.torch.save_model(saved := tied(), tmp_path / file)
    load_initial_weights(model := tied(), tmp_path / given)
    assert holds(model, saved.state_dict())
    with pytest.raises(InputError, match="weight is missing"):
        load_initial_weights(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)), tmp_path / given)


def test_a_folder_without_weights_names_the_file_it_lacks(tmp_path):
    with pytest.raises(InputError, match=r"model\.safetensors: No such file"):
        load_initial_weights(net(), tmp_path)


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
def test_the_usual_keys_win_in_their_order(load, prefix):
    keys = "ema", "model", "model_state_dict", "state_dict"
    checkpoint = {}
    for key in keys:
        checkpoint[key] = named(prefix, net().state_dict())
        assert holds(load(checkpoint), checkpoint[key])


def test_different_sets_that_fit_are_named_and_equal_ones_load(load, weights):
    ema = net().state_dict()
    with pytest.raises(InputError, match=r"each fit the model: \['net'\], \['ema'\]"):
        load({"net": weights, "ema": ema})
    with pytest.raises(InputError, match=r"\['model\.\*'\], \['state_dict'\]\['ema\.\*'\]"):
        load({"state_dict": named("model.", weights) | named("ema.", ema)})
    assert holds(
        load({"last": weights, "best": {n: t.clone() for n, t in weights.items()}}), weights
    )


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "model."])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"2.bias": None}, r"2\.bias is missing"),
        ({"2.bias": torch.ones(9)}, r"2\.bias is \[9\], where the model has \[2\]"),
        ({"3.bias": torch.ones(9)}, r"3\.bias is \[9\], where the model has none"),
        (named("ema.", net().state_dict()), r"ema\.0\.bias is \[4\], where the model has none"),
    ],
)
def test_a_misfit_is_named_and_nothing_is_loaded(load, weights, prefix, change, message):
    model = net()
    before = {name: t.clone() for name, t in model.state_dict().items()}
    with pytest.raises(InputError, match=message):
        load({"net": named(prefix, weights | change)}, model)
    assert holds(model, before)


@pytest.mark.parametrize("name", ["0", "fc"])
def test_one_layer_is_not_picked_from_another_model(load, weights, name):
    with pytest.raises(InputError, match="do not fit"):
        load(weights, wrap(**{name: nn.Linear(3, 4)}))


@pytest.mark.parametrize("checkpoint", [net(), {"model": net(), "rng": torch.ones(3)}])
def test_a_whole_pickled_model_is_refused_with_advice(load, checkpoint):
    with pytest.raises(InputError, match=r"Save model\.state_dict\(\)"):
        load(checkpoint)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_code_in_a_checkpoint_is_never_run(load, weights, tmp_path):
    marker = tmp_path / "marker"
    for call in Call(exec, f"open({str(marker)!r}, 'w').close()"), Call(marker.touch):
        assert holds(load({"net": weights, "hook": call}), weights)
        with pytest.raises(InputError, match="holds more than weights"):
            load({"net": weights, "hook": call}, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match="holds more than weights"):
        load({"net": weights, "hook": Call(os.mkdir, str(marker))})
    assert not marker.exists()


@pytest.mark.parametrize("size", [0, 5, 300])
def test_a_file_that_is_cut_short_is_refused(tmp_path, weights, size):
    torch.save(weights, file := tmp_path / "saved.pt")
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match="is damaged"):
        load_initial_weights(net(), file)
