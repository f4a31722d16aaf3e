"""`training_step`, `fit`, `evaluate` and `on_round`, and models that are hard to copy."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedloom
from fedloom.common.models.deep_copy import copy_model
from support import events, hashes
from support.own import DATA, X, Y, bits, net, simulate, sites, step

NOISE = {"dp_noise_multiplier": 0.01, "dp_seeded": True}
MODES = [
    *({"strategy": f"fed{n}"} for n in ("avg", "prox", "avgm", "adam", "yogi", "nova")),
    *({"compress": name} for name in ("fp16", "int8", "topk")),
    *({"strategy": "scaffold"}, {"secure_aggregation": True}, {"grad_clip": 0.1}),
    *({"dp": kind, **NOISE} for kind in ("central", "local")),
]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_training_step_gives_the_bits_of_the_usual_step_in_every_mode(mode):
    def own(model, batch):
        return {"loss": step(model, batch), "one": 1, "images": batch[0]}

    ours, usual = simulate(training_step=own, **mode), simulate(**mode)
    assert bits(ours) == bits(usual)
    for column in "test_accuracy", "test_loss":
        assert ours.history[-1][column] == pytest.approx(usual.history[-1][column])
    is_secret = "dp" in mode or "secure_aggregation" in mode
    assert ours.history[-1].get("train_one") == (None if is_secret else pytest.approx(1))


def counting(model, data, local):
    """Each round adds the number of rounds so far to the bias."""
    local.store["rounds"] = local.store.get("rounds", np.zeros(1)) + 1
    model.bias.data += local.store["rounds"].item()
    local.progress(1)
    return {"round": local.round, "client/number": local.client, "note": "text"}


def zero():
    return nn.Linear(6, 3).apply(lambda layer: nn.init.zeros_(layer.bias))


def test_the_store_outlives_rounds_and_a_resume_and_fit_needs_no_loss():
    first = simulate(zero, fit=counting)
    last = (longer := simulate(zero, fit=counting, rounds=4, out=first.folder)).history[-1]
    assert longer.model.bias.tolist() == [1 + 2 + 3 + 4] * 3
    assert (last["train_round"], last["train_client_number"]) == (4, 1)
    assert "train_loss" not in last


@pytest.mark.parametrize(
    "mode", [{"secure_aggregation": True}, {"compress": "fp16"}, {"strategy": "fedavgm"}], ids=str
)
def test_fit_combines_with_what_happens_after_training(mode):
    result = simulate(zero, fit=counting, **mode)
    assert result.model.bias.tolist() == pytest.approx([3.9 if "strategy" in mode else 3] * 3, 1e-3)
    assert "train_loss" not in result.history[-1]


class Pulling(fedloom.FedAvg):
    def correction(self, local):
        return None


def keeping(model, data, local):
    local.store.update(fine=1, optimizer=torch.optim.SGD(model.parameters()))


def thawing(model, data, local):
    model.weight.data += 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strategy": "fedprox"}, "strategy fedprox .* not possible with fit"),
        ({"strategy": "scaffold"}, "strategy scaffold .* not possible with fit"),
        ({"strategy": "fednova"}, "^fit .* not possible with strategy fednova"),
        ({"strategy": Pulling()}, "strategy Pulling .* not possible with fit"),
        ({"dp": "central", **NOISE}, "local.store would record who took part"),
        ({"fit": keeping}, r"local.store\['optimizer'\] cannot be stored"),
        ({"fit": lambda *_: 0.3}, "fit returns a float"),
        ({"evaluate": lambda *_: [1]}, "evaluate returns a list"),
        ({"centralised": True}, "not by fit"),
    ],
)
def test_what_fit_cannot_do_is_refused_by_name(given, message):
    with pytest.raises(fedloom.InputError, match=message):
        simulate(zero, **{"fit": counting} | given)


def test_fit_may_not_train_what_is_frozen_and_is_told_if_it_trains_nothing():
    (model := zero()).weight.requires_grad_(False)
    with pytest.raises(fedloom.InputError, match="new model has frozen"):
        simulate(model, fit=thawing)
    with pytest.warns(UserWarning, match="round 1 has not changed the model"):
        simulate(fit=lambda model, data, local: None)


class Own(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, row):
        return DATA[row]


@pytest.mark.parametrize(
    ("data", "size"),
    [
        (DATA, lambda data: len(data.tensors[0])),
        (DataLoader(DATA, 7, shuffle=True), lambda data: len(data.dataset)),
        ((X.numpy(), Y.numpy()), lambda data: data[1].size),
        (list(DATA), len),
    ],
)
def test_fit_and_evaluate_get_the_users_own_kind_of_data(data, size):
    def evaluate(model, given):
        assert type(given) is type(data) and not model.training
        return {"size": size(given)}

    def fit(model, given, local):
        assert type(given) is type(data) and model.training
        return counting(model, given, local) | {"size": size(given)}

    result = simulate(zero, {"a": data, "b": data}, data, fit=fit, evaluate=evaluate, holdout=0.25)
    last = result.history[-1]
    held = round(last["holdout_size"])
    assert (last["train_size"], last["test_size"]) == (120 - held, 120) and 15 < held < 45
    assert events(result.folder, "finish")[0]["message"].endswith(
        f"test size 120.0, holdout size {held:.2f}."
    )


def test_a_whole_site_is_handed_over_as_it_is_and_fedlooms_images_as_a_dataset():
    own, seen = Own(), []
    with pytest.warns(UserWarning):
        simulate(train=[own], fit=lambda model, data, local: seen.append(data), rounds=1)
        given = {"dataset": "digits", "clients": 1, "rounds": 1, "report": False, "workers": 1}
        fedloom.simulate("mlp", fit=lambda m, data, _: seen.append(data), verbose=False, **given)
    assert seen[0] is own and seen[1].tensors[0].shape == (1437, 1, 8, 8)


def test_on_round_hears_each_row_on_the_callers_thread_and_only_true_stops():
    heard = []

    def on_round(row):
        heard.append((row.pop("round"), threading.current_thread()))
        return np.True_ if len(heard) == 3 else "a logger's handle"

    result = simulate(on_round=on_round, rounds=9, eval_every=5)
    assert heard == [(number, threading.current_thread()) for number in range(3)]
    assert result.history[-1]["round"] == 2 and "test_loss" in result.history[-1]
    assert "2 rounds, as on_round asked" in events(result.folder, "finish")[0]["message"]
    with pytest.raises(KeyError):
        simulate(on_round=lambda row: row["no such"], rounds=9, eval_every=5, out=result.folder)
    assert len(hashes(result.folder)) == 4


class Noisy(TensorDataset):
    def __getitem__(self, row):
        x, y = super().__getitem__(row)
        return x + np.random.rand() + random.random() + torch.rand(()), y


def test_numpy_and_random_follow_the_seed_and_are_left_as_they_were():
    train = [Noisy(*each.tensors) for each in sites()]
    first = simulate(train=train)
    np.random.seed(1), random.seed(1)
    assert bits(simulate(train=train)) == bits(first) != bits(simulate(train=train, seed=1))
    assert (np.random.rand(), random.random()) == (
        np.random.RandomState(1).rand(),
        random.Random(1).random(),
    )


def test_overlapping_calls_have_their_own_folders_and_the_same_draws():
    def call(_=None):
        return simulate(lambda: nn.Sequential(nn.Dropout(), *net()))

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(call, range(3)))
    assert {bits(each) for each in results} == {bits(call())}
    assert len({each.folder for each in results}) == 3


def test_the_optimizers_factory_sees_only_the_real_parameters():
    def groups(parameters):
        first, *rest = parameters
        assert [list(each.shape) for each in rest] == [[8], [3, 8], [3]]
        return torch.optim.Adam([{"params": rest}, {"params": [first], "lr": 0}], lr=0.03)

    model = net()
    result = simulate(model, optimizer=groups)
    assert result.history[-1]["lr"] == 0.03 and torch.equal(result.model[0].weight, model[0].weight)


@pytest.mark.parametrize(
    "mode",
    [{"strategy": "fedprox"}, {"strategy": "scaffold"}, {"weight_decay": 0.1}, {"grad_clip": 0.1}],
    ids=str,
)
def test_sparse_gradients_give_what_dense_ones_do(mode):
    def model(sparse):
        return lambda: nn.Sequential(nn.EmbeddingBag(6, 4, sparse=sparse), nn.Linear(4, 3))

    data = TensorDataset(X.argsort(1)[:, :2], Y)
    sparse, dense = (simulate(model(s), sites(*data.tensors), data, **mode) for s in (True, False))
    torch.testing.assert_close(sparse.model.state_dict(), dense.model.state_dict())


@pytest.mark.parametrize("strategy", ["fedavg", "scaffold"])
def test_a_last_batch_of_one_is_dropped_for_batchnorm(strategy):
    def model():
        return nn.Sequential(nn.BatchNorm1d(6), *net())

    given = {"batch_size": 13, "shuffle": False, "strategy": strategy}  # A site has 40 rows.
    dropping = [DataLoader(each, 13, drop_last=True) for each in sites()]
    assert bits(simulate(model, **given)) == bits(simulate(model, dropping, **given))


def test_a_strategys_state_must_be_tensors():
    class Counting(fedloom.FedAvg):
        def step(self, state, average):
            return average.delta, {"t": 1}

    class Finishing(fedloom.FedAvg):
        def finish(self, local, delta):
            return {}, {"t": 1}

    for strategy in Counting(), Finishing():
        with pytest.raises(fedloom.InputError, match=r"'t' as int.*torch.tensor"):
            simulate(strategy=strategy)


def test_a_copy_keeps_what_the_model_shares_and_captures():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up, self.lock = nn.Linear(2, 2), nn.Linear(2, 2), threading.Lock()
            self.up.weight = nn.Parameter(self.down.weight.t())
            self.cache = [self.down.bias * 2]
            self.both = lambda x: self.up(self.down(x))
            self.down.register_forward_hook(lambda *call: setattr(self, "seen", call[2]))

    twin = copy_model(model := Awkward())
    twin.both(torch.ones(2)).sum().backward()
    twin.down.weight.data[0, 1] = 5
    assert twin.up.weight[1, 0] == 5 != model.up.weight[1, 0]
    assert twin.up.bias.grad is not None and model.up.bias.grad is None
    assert hasattr(twin, "seen") and not hasattr(model, "seen")


def test_the_accuracy_of_a_step_is_that_of_the_inputs_and_labels_that_it_uses(tmp_path):
    labels = torch.arange(64) % 2
    inputs = 100 + 15 * (torch.eye(2)[labels] + 0.1 * torch.randn(64, 2))
    data = list(zip(inputs, labels + 1, strict=True))

    def step(model, batch):
        return torch.nn.functional.cross_entropy(model((batch[0] - 100) / 15), batch[1] - 1)

    def hits(outputs, targets):
        return (outputs.argmax(1) == targets).sum()

    settings = {"rounds": 2, "batch_size": 4, "lr": 0.1, "workers": 1, "report": False}
    own = {"training_step": step, "metrics": {"hits": hits}, "out": tmp_path}
    last = fedloom.simulate(torch.nn.Linear(2, 2), [data], data, **own, **settings).history[-1]
    assert (last["test_accuracy"], last["test_hits"]) == (1, 64)


def test_fit_without_evaluate_is_told_how_it_is_scored_and_several_labels_are_refused(tmp_path):
    def run(targets, out):
        data, settings = [(torch.ones(2), targets)] * 4, {"rounds": 1, "report": False}

        def fit(model, data, local):
            model.bias.data += 1

        model = torch.nn.Linear(2, 2)
        fedloom.simulate(model, [data], data, fit=fit, verbose=False, out=out, **settings)

    with pytest.warns(UserWarning, match="give evaluate"):
        run(1, tmp_path / "one")
    with pytest.raises(fedloom.InputError, match="BCEWithLogitsLoss"):
        run(torch.ones(2), tmp_path / "several")
