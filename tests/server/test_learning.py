"""The federation computes what the paper says."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from fedloom.common import seeds
from fedloom.common.data.catalog import DATASETS
from fedloom.common.data.partition import partition
from fedloom.common.models import build_model
from fedloom.common.settings import Experiment
from fedloom.server.coordination.sampling import sample
from support import metrics
from support.federation import REGRESSION, Federation, federate
from support.plain import digits, first_model


def test_the_result_equals_a_plain_fedavg(fedloom, tmp_path, machine):
    fedloom.start(
        "run --dataset digits --clients 4 --fraction 0.75 --rounds 3 --local-epochs 2 "
        "--batch-size 50 --out run"
    ).wait()

    experiment = Experiment.from_values({"clients": 4, "fraction": 0.75})
    inputs, labels = digits("train", machine)
    split = partition(labels.numpy(), 10, experiment.data, 42)
    model = first_model()
    for number in 1, 2, 3:
        results = []
        for shard in sample(range(4), number, experiment):
            x, y = inputs[split.rows(shard)], labels[split.rows(shard)]
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), lr=0.01, momentum=0.9)
            rng = seeds.generator(42, "batches", number, shard)
            for _ in range(2):
                for batch in torch.tensor(rng.permutation(len(y))).split(50):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(local(x[batch]), y[batch]).backward()
                    optimizer.step()
            results.append((len(y), local.state_dict()))
        total = sum(n for n, _ in results)
        model.load_state_dict(
            {k: sum(n / total * state[k] for n, state in results) for k in model.state_dict()}
        )

    federated = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    torch.testing.assert_close(federated, dict(model.state_dict()), atol=1e-4, rtol=0)
    assert (federated["fc2.weight"] - first_model().fc2.weight).abs().max() > 0.01

    row, (x, y) = metrics(tmp_path / "run")[-1], digits("test", machine)
    model.load_state_dict(federated)
    right = (model(x).argmax(1) == y).double()
    assert (int(row["participants"]), int(row["samples"])) == (3, total)
    assert float(row["test_accuracy"]) == pytest.approx(right.mean().item())
    loss = nn.functional.cross_entropy(model(x), y).item()
    assert float(row["test_loss"]) == pytest.approx(loss, abs=1e-5)
    for digit in range(10):
        assert float(row[f"test_accuracy_{digit}"]) == pytest.approx(
            right[y == digit].mean().item()
        )


def test_one_full_batch_step_a_round_is_centralised_gradient_descent(fedloom, tmp_path, machine):
    fedloom.start(
        "run --dataset digits --clients 4 --alpha 0.2 --fraction 1 --rounds 5 --batch-size 2000 "
        "--lr 0.2 --out run"
    ).wait()
    lines = (tmp_path / "run/partition.csv").read_text().splitlines()[1:]
    sizes = [sum(map(int, line.split(",")[1:])) for line in lines]
    assert max(sizes) > 1.5 * min(sizes)

    model, (inputs, labels) = first_model(), digits("train", machine)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    federated = safetensors.torch.load_file(tmp_path / "run/model.safetensors")
    torch.testing.assert_close(federated, dict(model.state_dict()), atol=1e-5, rtol=0)


async def test_a_regression_trains_through_the_same_trainer_and_round(tmp_path):
    checkpoint = await federate(tmp_path, rounds=15, batch_size=5, lr=0.05, momentum=0)
    assert checkpoint.state.weights["weight"][0].tolist() == pytest.approx([2, -3, 0.5], abs=0.01)
    assert checkpoint.state.weights["bias"].item() == pytest.approx(1, abs=0.01)
    assert metrics(tmp_path)[-1]["test_accuracy"] == ""


async def test_the_weights_sum_to_one_over_those_who_answered(tmp_path):
    async with (
        Federation(tmp_path, sizes=(10, 30, 1000)) as federation,
        federation.scripted() as small,
        federation.scripted() as large,
    ):
        async with federation.scripted() as dies:
            await dies.request()
        for client, value in (small, 1.0), (large, 5.0):
            weights = await client.request()
            await client.upload(
                {k: torch.full_like(v, value) for k, v in weights.items()}, loss=value
            )
        checkpoint = await federation.finish()
    assert checkpoint.state.weights["bias"].item() == pytest.approx((10 * 1 + 30 * 5) / 40)
    row = checkpoint.metrics[-1]
    assert (row["participants"], row["dropped"], row["samples"], row["train_loss"]) == (2, 1, 40, 4)


@pytest.mark.parametrize(
    ("ready", "fraction", "expected"), [(10, 0.5, 5), (7, 0.5, 3), (3, 0.1, 2), (100, 0.29, 29)]
)
def test_sampling_takes_the_fraction_rounded_down_and_at_least_min_clients(
    ready, fraction, expected
):
    assert (
        len(set(sample(range(ready), 1, Experiment.from_values({"fraction": fraction}))))
        == expected
    )


def test_sampling_favours_no_shard_and_ignores_the_order_of_joining():
    experiment = Experiment.from_values({})
    rounds = [sample(range(10), number, experiment) for number in range(1000)]
    assert all(440 < sum(shard in chosen for chosen in rounds) < 560 for shard in range(10))
    assert sample(range(9, -1, -1), 7, experiment) == rounds[7]


def test_the_first_weights_follow_the_seed_and_leave_the_global_generator_alone():
    before = torch.get_rng_state()
    first, again, other = (REGRESSION.initial_model(seed).weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "parameters"),
    [
        ({"dataset": "cifar10"}, 545_098),
        ({"dataset": "mnist"}, 416 + 12_832 + (32 * 49 + 1) * 128 + 1290),
        ({"dataset": "digits", "model": "mlp"}, 65 * 200 + 201 * 200 + 2010),
    ],
)
def test_models_fit_the_data(settings, parameters):
    height, width, channels = shape = DATASETS[settings["dataset"]].shape
    model = build_model(Experiment.from_values(settings).model, shape, 10)
    assert sum(p.numel() for p in model.parameters()) == parameters
    assert model(torch.zeros(2, channels, height, width)).shape == (2, 10)


@pytest.mark.slow
def test_real_cifar10_is_learnt(fedloom, tmp_path, real_data):
    fedloom.start("run --clients 4 --alpha 100 --rounds 1 --out run --data-dir", real_data).wait()
    assert float(metrics(tmp_path / "run")[-1]["test_accuracy"]) > 0.35
