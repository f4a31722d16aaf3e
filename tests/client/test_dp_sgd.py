"""Record dp at one site: what a step can learn of one record, and what is refused."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fedloom
from fedloom.client.privacy.dp_sgd import DPSGDTrainer
from fedloom.client.privacy.gradient_clipping import GhostClipping, PerSampleClipping
from fedloom.client.privacy.ledger import Ledger
from fedloom.client.setup import build_trainer
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.image_batches import image_shard
from fedloom.common.errors import ClientBudgetExhausted
from fedloom.common.messages import TrainRequest
from fedloom.common.privacy.accountant import DPSGDSteps
from fedloom.common.settings import MODEL_NAMES, Experiment, MachineSettings, PrivacyTerms
from fedloom.common.strategies.fedavg import FedAvg, LocalRound
from fedloom.common.tables.sites import partition_table
from fedloom.common.tasks.registry import create_task, rebuild_task
from fedloom.common.updates.round_inputs import ClientRoundInputs
from support import own, tables
from support.federation import CPU, Table
from support.pretrained import questions, tiny_bert, tiny_timm
from support.tasks import ModelTask

CLIP = 0.05
RECORD = {"dp": "record", "dp_noise_multiplier": 1, "dp_clip": CLIP}


def trainer_of(small_images=None, **settings):
    settings = {"dataset": "cifar10"} | settings
    plain = create_task(Experiment.from_values(settings))  # Under dp, a schema needs public data.
    task = rebuild_task(Experiment.from_values(RECORD | settings), plain.spec, plain.code)
    if small_images:
        task.dataset = small_images
    trainer = build_trainer(task, MachineSettings(device="cpu"))
    for parameter in trainer.model.parameters.values():  # Some begin at zero, which hides others.
        parameter.data += 0.05 * torch.randn(parameter.shape)
    return trainer


def images(trainer, changed=False):
    rng, dataset = np.random.RandomState(0), trainer.task.dataset
    pixels, labels = (
        rng.randint(256, size=(6, *dataset.shape), dtype="uint8"),
        rng.randint(9, size=6),
    )
    if changed:
        pixels[2], labels[2] = 255, labels[2] + 1
    return image_shard(dataset, pixels, labels, trainer.experiment.training)


def summed(trainer, data, kind=None, rows=None, part=None):
    gradients = (kind or (GhostClipping if trainer._can_use_ghost_clipping else PerSampleClipping))(
        trainer, data
    )
    torch.manual_seed(0)  # for dropout
    with gradients.hooks():
        gradients.microbatch_size = part or gradients.microbatch_size
        rows = np.arange(len(data)) if rows is None else np.array(rows)
        return gradients.clipped_sum(rows, np.random.RandomState(0))


def assert_bounded(trainer, data, other):
    """Only record 2 differs."""
    whole, moved = summed(trainer, data), summed(trainer, other)
    assert CLIP / 10 < (whole - moved).norm() <= 2 * CLIP * 1.0001
    alone = summed(trainer, data, rows=[2])
    assert alone.norm().item() == pytest.approx(CLIP, rel=1e-3)
    torch.testing.assert_close(
        whole, summed(trainer, data, PerSampleClipping), atol=CLIP / 1e4, rtol=1e-2
    )


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_one_image_moves_a_step_by_at_most_twice_the_clip(model):
    torch.manual_seed(0)
    norm = {} if model in ("mlp", "linear") else {"norm_layer": "group"}
    dataset = replace(DATASETS["cifar10"], shape=(8, 8, 3))
    trainer = trainer_of(dataset, model=model, **norm)
    assert trainer._can_use_ghost_clipping
    assert_bounded(trainer, images(trainer), images(trainer, changed=True))


@pytest.mark.parametrize(("model", "target"), [("linear", "ill"), ("mlp", "ill"), ("mlp", "cost")])
def test_one_row_moves_a_step_by_at_most_twice_the_clip(tmp_path, model, target):
    torch.manual_seed(0)
    settings = {"dataset": str(tables.clinics(tmp_path / "sites")), "target": target, "clients": 3}
    source = partition_table(Experiment.from_values(settings)).source
    trainer = trainer_of(model=model, **settings)
    shard = source.shard(np.arange(6), trainer.experiment)
    other = source.shard(np.array([0, 1, 9, 3, 4, 5]), trainer.experiment)
    assert_bounded(trainer, shard, other)


@pytest.mark.slow
@pytest.mark.parametrize("tune", ["head", "lora", "all"])
@pytest.mark.parametrize("kind", ["texts", "images"])
def test_one_record_moves_a_pretrained_models_step_by_at_most_twice_the_clip(tmp_path, kind, tune):
    if kind == "images":
        tiny_timm(tmp_path / "base")
        dataset = replace(DATASETS["cifar10"], shape=(8, 8, 3))
        trainer = trainer_of(dataset, pretrained=str(tmp_path / "base"), tune=tune)
        data, other = images(trainer), images(trainer, changed=True)
    else:
        tiny_bert(tmp_path / "base"), questions(tmp_path / "all.csv")
        settings = {"dataset": str(tmp_path / "all.csv"), "text": "question", "target": "topic"}
        settings |= {"pretrained": str(tmp_path / "base"), "tune": tune, "clients": 2}
        source = partition_table(Experiment.from_values(settings)).source
        trainer = trainer_of(**settings)
        unlike = int(np.flatnonzero(source.targets != source.targets[2])[-1])
        rows = [0, 1, 2, 3], [0, 1, unlike, 3]
        data, other = (source.shard(np.array(each), trainer.experiment) for each in rows)
        for (
            module
        ) in trainer.model.module.modules():  # A longer text would shift the others' draws.
            module.__dict__.update({"p": 0.0} if isinstance(module, nn.Dropout) else {})
    assert_bounded(trainer, data, other)


def dice(outputs, targets):
    chances = outputs.sigmoid()
    return 1 - 2 * (chances * targets).sum() / (chances.sum() + targets.sum() + 1e-3)


def centred(model, batch):
    return functional.mse_loss(model(batch[0] - batch[0].mean(0) / 2), batch[1])


def own_trainer(task, **settings):
    experiment = Experiment.from_values(RECORD | {"model": "own"} | settings)
    return DPSGDTrainer(task, experiment, FedAvg(experiment.strategy), CPU)


@pytest.mark.parametrize("code", [{"loss": dice}, {"training_step": centred}])
def test_a_loss_that_couples_records_sees_one_at_a_time(code):
    trainer = own_trainer(ModelTask(lambda: nn.Linear(6, 4), **code), dp_clip=1e-3)
    masks, changed = (own.X[:30, :4] > 0).float(), own.X[:30].clone()
    changed[2] = 1e4
    one, other = (summed(trainer, Table(inputs, masks)) for inputs in (own.X[:30], changed))
    assert 1e-4 < (one - other).norm() <= 2e-3 * 1.0001


def test_a_batch_in_parts_has_the_same_sum_and_a_broken_record_adds_nothing():
    trainer = own_trainer(ModelTask(own.net), model="mlp")
    whole = summed(trainer, data := Table(own.X[:20], own.Y[:20]))
    torch.testing.assert_close(summed(trainer, data, part=3), whole)
    (broken := own.X[:21].clone())[20, 0] = math.nan
    for kind in GhostClipping, PerSampleClipping:
        torch.testing.assert_close(summed(trainer, Table(broken, own.Y[:21]), kind), whole)


def turn_of(trainer, data, multiplier):
    """The change that one round makes."""
    start = trainer.model.layout.flatten(trainer.model.weights())
    local = LocalRound(start, {}, {}, trainer.experiment.training, 0, round=1)
    request = TrainRequest(round=1, noise_multiplier=multiplier, records=len(data))
    trainer.train_global_model(local, data, ClientRoundInputs(request, 0, len(data)))
    return trainer.model.layout.flatten(trainer.model.weights()) - start


def test_a_step_is_the_clipped_sum_over_the_expected_batch():
    """Gradients of (3, 4) and (0.3, 0.4) are clipped to 1, and add up to (0.9, 1.2)."""
    task = ModelTask(lambda: nn.Linear(2, 1, bias=False), lambda outputs, _: outputs.mean())
    data = Table(torch.tensor([[3.0, 4.0], [0.3, 0.4]]), torch.zeros(2))
    change = turn_of(own_trainer(task, dp_clip=1, lr=0.1, momentum=0), data, 1e-6)
    assert change.tolist() == pytest.approx([-0.045, -0.06], abs=1e-5)


def test_every_step_gets_noise_by_the_clip_even_if_its_batch_is_empty():
    task = ModelTask(lambda: nn.Linear(1, 20_000), lambda outputs, _: 0 * outputs.sum())
    trainer = own_trainer(task, dp_clip=0.5, lr=1, momentum=0, batch_size=1)
    change = turn_of(trainer, Table(torch.zeros(16, 1), torch.zeros(16)), 3)
    assert change.std().item() == pytest.approx(3 * 0.5 * math.sqrt(16), rel=0.02)


def test_batches_are_poisson_samples_and_not_from_the_runs_seed():
    def batches(**settings):
        seen = [[]]
        task = ModelTask(lambda: nn.Linear(1, 1), lambda o, t: seen[-1].append(t.item()) or o.sum())
        trainer = own_trainer(task, batch_size=5, local_epochs=40, **settings)
        trainer.gradient_corrector = lambda correction: lambda: seen.append([])
        turn_of(trainer, Table(torch.zeros(25, 1), torch.arange(25)), 1)
        return seen[:-1]

    sizes = np.array([len(batch) for batch in batches(dp_seeded=True)])
    assert len(sizes) == 200
    assert (sizes.mean(), sizes.var()) == pytest.approx((5, 25 * 0.2 * 0.8), rel=0.2)
    assert batches(dp_seeded=True) == batches(dp_seeded=True)
    assert batches() != batches()


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)
        self.register_buffer("centre", torch.zeros(6), persistent=False)

    def forward(self, x):
        self.centre = (self.centre + x.mean(0)) / 2
        return self.layer(x - self.centre)


class Renormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(2, 3, max_norm=0.1)

    def forward(self, x):
        return self.words((x[:, 0] > 0).long())


def weighted(site):
    return DataLoader(site, 8, sampler=WeightedRandomSampler(1 / (1 + site.tensors[1]), len(site)))


def spread(outputs, targets):
    return outputs.std(0).sum()


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"fit": lambda model, data, local: None}, "Give training_step"),
        ({"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}, "class frequencies"),
        ({"loss": lambda o, y: functional.nll_loss(o, y, torch.ones(3))}, "class frequencies"),
        ({"train": [weighted(site) for site in own.sites()]}, "class frequencies"),
        ({"model": lambda: nn.Sequential(own.net(), nn.BatchNorm1d(3))}, r"1\.running.*GroupNorm"),
        (
            {
                "model": lambda: nn.Sequential(
                    own.net(), nn.BatchNorm1d(3, track_running_stats=False)
                )
            },
            "layer 1: .*GroupNorm",
        ),
        ({"model": Running}, "cannot cover centre"),
        ({"model": Renormed}, "cannot cover words.weight"),
        ({"loss": spread}, "one record at a time"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_before_round_1(given, words):
    rows = []
    with pytest.raises(fedloom.InputError, match=words):
        own.simulate(**RECORD | given, on_round=rows.append)
    assert not rows


def test_a_penalty_sees_one_record_and_may_store_nothing():
    sizes = set()

    class Watching(fedloom.FedAvg):
        def penalty(self, model, batch, local):
            sizes.add(len(batch[0]))
            local.store.update({"sum": batch[0].sum()} if local.round == 2 else {})

    with pytest.raises(fedloom.InputError, match=r"cannot cover local\.store"):
        own.simulate(**RECORD, strategy=Watching())
    assert sizes == {1}


def test_tensors_that_were_trained_without_noise_never_shape_an_update():
    class Second(fedloom.FedAvg):
        def personal(self, local):
            return None

    with pytest.raises(fedloom.InputError, match="leave out personal"):
        own.simulate(**RECORD, strategy=Second(), personal="2")


def test_no_seed_derives_from_the_data():
    """The last weight's input is always 0, so only the noise moves it."""

    def last_weights(x):
        sites = [TensorDataset(functional.pad(a, (0, 1)), own.Y[:40]) for a in x.split(40)]
        result = own.simulate(lambda: nn.Linear(7, 3), sites, sites[0], **RECORD, dp_seeded=True)
        return result.model.weight[:, -1]

    torch.testing.assert_close(last_weights(own.X), last_weights(-own.X))


def test_the_ledger_adds_up_the_steps_of_all_runs_and_keeps_its_uploads(tmp_path):
    released = {"format": 1, "uploads": 2, "cost": 0.5, "epsilon": 2.94, "delta": 1e-5}
    (path := tmp_path / "ledger").write_text(json.dumps(released))
    terms = PrivacyTerms(dp_budget=4, dp_ledger=path)
    for run, steps, multiplier in ("a", 10, 2), ("a", 10, 2), ("b", 30, 3):
        Ledger(terms, run).spend_steps(DPSGDSteps(0.1, steps), multiplier)

    stored, independent = json.loads(path.read_text()), PRVAccountant()
    independent.history = [(2, 0.1, 20), (3, 0.1, 30)]
    # Opacus adds its allowance of error to its estimate.
    estimate = independent.get_epsilon(1e-5, eps_error=0.002) - 0.002
    assert estimate - 0.002 <= stored["record_epsilon"] <= estimate + 0.02
    assert (stored["format"], stored["uploads"], stored["cost"]) == (2, 2, 0.5)

    with pytest.raises(ClientBudgetExhausted, match="for each record"):
        Ledger(terms, "c").spend_steps(DPSGDSteps(0.1, 200), 2)
    assert json.loads(path.read_text()) == stored
    Ledger(terms, "c").spend_upload(1000)
    assert json.loads(path.read_text())["records"] == stored["records"]
