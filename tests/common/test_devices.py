"""Devices without the hardware: patched queries stand in for CUDA, and `meta` for a GPU."""

import os
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedloom.client.trainer import Trainer
from fedloom.common import host
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.image_batches import image_shard
from fedloom.common.data.shard import Batch, Shard
from fedloom.common.device import CPU, choose_device, move_model
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment, MachineSettings, TrainingSettings, WorkerSettings
from fedloom.common.strategies.fedavg import FedAvg
from fedloom.common.tasks.loss import Objective
from fedloom.lab.simulation import workers
from support.tasks import ModelTask

META, MPS = torch.device("meta"), torch.device("mps")
GTX_1080, RTX_4090, H100, RTX_5090 = (6, 1), (8, 9), (9, 0), (12, 0)


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(gpus=[], build="sm_75 sm_80 sm_86 sm_90", asked=False, current=None)

    def is_available():
        state.asked = True
        return bool(state.gpus)

    for name, query in {
        "is_available": is_available,
        "device_count": lambda: len(state.gpus),
        "get_arch_list": lambda: state.build.split(),
        "get_device_capability": lambda index: state.gpus[index],
        "get_device_name": lambda index: f"GPU {state.gpus[index]}",
        "set_device": partial(setattr, state, "current"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, query)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return state


def chosen(name):
    return str(choose_device(MachineSettings(device=name)))


def test_mps_is_taken_only_by_name(cuda, monkeypatch):
    with pytest.raises(InputError, match="has only cpu"):
        chosen("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (chosen("auto"), chosen("mps")) == ("cpu", "mps")


@pytest.mark.parametrize(
    ("gpu", "build", "runs"),
    [
        (RTX_4090, "sm_75 sm_86 sm_90", True),
        ((8, 0), "sm_75 sm_86 sm_90", False),
        (GTX_1080, "sm_75 sm_90 compute_90", False),
        (RTX_5090, "sm_75 sm_90", False),
        (RTX_5090, "sm_75 sm_90 compute_90", True),
        (RTX_5090, "sm_90a compute_90a", False),
        (H100, "sm_90a", True),
        ((12, 1), "sm_120a", False),
        ((12, 1), "sm_120f", True),
        ((11, 0), "gfx90a gfx1100", True),
    ],
)
def test_auto_takes_a_gpu_only_if_the_build_has_code_for_it(cuda, gpu, build, runs):
    cuda.gpus, cuda.build = [gpu], build
    assert chosen("auto") == ("cuda:0" if runs else "cpu")


def test_an_unsupported_gpu_is_passed_over_and_refused_by_name(cuda):
    cuda.gpus = [GTX_1080, H100]
    assert chosen("auto") == chosen("cuda") == "cuda:1"
    assert cuda.current is None, "a user's own process keeps its current device"
    with pytest.raises(InputError, match=r"does not support .*sm_61.*sm_75.*--device cpu"):
        chosen("cuda:0")


def test_processes_share_out_the_gpus_of_one_kind_unless_one_is_named(cuda, monkeypatch):
    cuda.gpus = [H100, RTX_4090, H100]
    for place, expected in enumerate(["cuda:0", "cuda:2", "cuda:0"]):
        monkeypatch.setattr(host, "local_rank", place)
        assert chosen("auto") == str(cuda.current) == expected
        assert chosen("cuda:1") == "cuda:1"


@dataclass
class WhichDevice:
    setup = SimpleNamespace(load_data=lambda: None)

    def __call__(self, material):
        return chosen("auto")


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="only a fork inherits the patches")


@forks
async def test_workers_are_spread_and_are_forked_before_cuda_starts(cuda, monkeypatch):
    cuda.gpus = [H100, H100]
    monkeypatch.setattr(workers, "cpu_count", lambda: 64)
    with workers.open_pool(WorkerSettings(start_method="fork"), MachineSettings()) as pool:
        assert not cuda.asked
        taken = [await pool.run(WhichDevice()) for _ in range(pool.size)]
    assert taken == ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]


@pytest.mark.parametrize("method", [pytest.param("fork", marks=forks), "spawn"])
@pytest.mark.parametrize(
    ("gpus", "device", "asked", "size"),
    [
        ([H100] * 3, "auto", None, 6),
        ([H100] * 3, "cuda:1", None, 2),
        ([H100] * 3, "auto", 9, 9),
        ([H100] * 3, "cpu", None, 64),
        ([GTX_1080], "auto", None, 64),
    ],
)
def test_the_default_is_two_workers_for_each_gpu_in_use(
    cuda, monkeypatch, method, gpus, device, asked, size
):
    cuda.gpus = gpus
    monkeypatch.setattr(workers, "cpu_count", lambda: 64)
    monkeypatch.setattr(workers, "ProcessPool", lambda n, _: SimpleNamespace(size=n, close=int))
    settings = WorkerSettings(workers=asked, start_method=method)
    with workers.open_pool(settings, MachineSettings(device=device)) as pool:
        assert pool.size == size


def test_mps_gets_neither_weights_nor_images_with_channels_last(monkeypatch):
    to = torch.Tensor.to

    def stay(tensor, *where, **options):
        return to(tensor, *(CPU if each == MPS else each for each in where), **options)

    monkeypatch.setattr(torch.Tensor, "to", stay)
    pixels = np.zeros((2, 32, 32, 3), np.uint8)
    shard = image_shard(DATASETS["cifar10"], pixels, np.arange(2), TrainingSettings())
    for device in CPU, MPS:
        model = move_model(nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), device)
        images, _ = next(shard.batches(2, device)).content
        assert model.weight.is_contiguous() == images.is_contiguous() == (device == MPS)


def test_mps_refuses_float64_by_name():
    with pytest.raises(InputError, match=r"weight is torch.float64.*--device cpu"):
        move_model(nn.Linear(1, 1).double(), MPS)
    loss = nn.CrossEntropyLoss(torch.ones(3, dtype=torch.float64))
    with pytest.raises(InputError, match=r"the loss is torch\.float64"):
        Objective(loss).on(MPS)


class Weighted(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight  # not a buffer, as people often write it

    def forward(self, outputs, targets):
        return (outputs * self.weight).mean()


@pytest.mark.parametrize(
    ("make", "weight_of"),
    [
        (nn.CrossEntropyLoss, lambda loss: loss.weight),
        (Weighted, lambda loss: loss.weight),
        (lambda w: Weighted(nn.Parameter(w)), lambda loss: loss.weight),
        (lambda w: partial(nn.functional.cross_entropy, weight=w), lambda f: f.keywords["weight"]),
    ],
)
def test_a_loss_follows_the_model_and_the_users_own_stays_where_it_is(make, weight_of):
    objective = Objective(loss := make(torch.ones(3)))
    assert weight_of(objective.on(META).loss).device == META
    assert weight_of(loss).device == CPU
    assert objective.on(CPU).loss is loss


def test_training_and_scoring_both_use_the_moved_loss(monkeypatch):
    class Seen(Exception):
        pass

    class Telling(Weighted):
        def forward(self, outputs, targets):
            raise Seen(self.weight.device)  # A meta tensor has no value to go on with.

    def local_model(module, device, personal):  # The real one reads the weights back.
        return SimpleNamespace(module=module.to(device), parameters={}, for_training=lambda: module)

    monkeypatch.setattr("fedloom.client.trainer.LocalModel", local_model)
    task, experiment = (
        ModelTask(lambda: nn.Linear(2, 3), Telling(torch.ones(3))),
        Experiment.from_values({}),
    )
    trainer = Trainer(task, experiment, FedAvg(experiment.strategy), META)
    batch = Batch((torch.ones(4, 2, device=META), torch.ones(4, 3, device=META)), 4)

    with pytest.raises(Seen, match="meta"):
        trainer.train_batches([batch], trainer.new_optimizer(0.1))
    with pytest.raises(Seen, match="meta"):
        task.score(trainer.model.module, Shard(np.arange(4), lambda *_: iter([batch])), META)
