"""Data, labels and outputs as people have them. Each must give what the plain form gives."""

import csv
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import fedloom
from fedloom.common.data import dataset_access
from fedloom.common.data.source import make_client_shards
from fedloom.common.data.user_data import UserDataSource
from fedloom.common.settings import Experiment
from support import events
from support.own import DATA, X, Y, bits, net, simulate, sites


class Rows(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


class Answering(nn.Sequential):
    """The layers of `net`, which take their inputs by name and wrap their answer."""

    def __init__(self, wrap):
        super().__init__(*net())
        self.wrap = wrap

    def forward(self, pixels, scale=1, labels=None):
        return self.wrap(super().forward(pixels), labels)


def as_dicts(data, key="labels"):
    return [{"pixels": x, key: y} for x, y in data]


FORMS = {
    "a loader": (net, lambda d: DataLoader(d, 16)),
    "a loader with workers": (net, lambda d: DataLoader(d, 16, num_workers=1)),
    "a loader of a stream": (net, lambda d: DataLoader(Rows(d), 16)),
    "own batches": (net, lambda d: DataLoader(d, batch_sampler=BatchSampler(range(40), 16, False))),
    "a stream": (net, Rows),
    "arrays": (net, lambda d: tuple(each.numpy() for each in d.tensors)),
    "lists": (net, lambda d: [[x, int(y)] for x, y in d]),
    "int32": (net, lambda d: TensorDataset(d.tensors[0], d.tensors[1].int())),
    "uint8 columns": (net, lambda d: TensorDataset(d.tensors[0], d.tensors[1].byte()[:, None])),
    "whole floats": (net, lambda d: TensorDataset(d.tensors[0], d.tensors[1].float())),
    "triples": (lambda: Answering(lambda out, _: (out, 0)), lambda d: [(x, 1, y) for x, y in d]),
    "logits": (lambda: Answering(lambda out, _: {"logits": out}), lambda d: as_dicts(d, "y")),
    "the model's loss": (
        lambda: Answering(lambda out, y: SimpleNamespace(logits=out, loss=cross_entropy(out, y))),
        as_dicts,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_and_answer_gives_the_bits_and_scores_of_pairs(form):
    model, convert = FORMS[form]
    plain = simulate(test=sites()[0], shuffle=False, rounds=1)
    named = {f"site {n}": convert(each) for n, each in enumerate(sites())}
    ours = simulate(model, named, convert(sites()[0]), shuffle=False, rounds=1)
    assert bits(ours) == bits(plain)
    for column in "test_accuracy", "test_loss", "train_loss", "samples":
        assert ours.history[-1][column] == pytest.approx(plain.history[-1][column])
    assert [event["client"] for event in events(ours.folder, "join")] == list(named)


def test_ragged_items_need_collate_and_metrics_get_their_samples():
    data = [(torch.ones(1 + n % 5, 2), torch.zeros(1 + n % 5, dtype=torch.long)) for n in range(20)]

    def collate(items):
        pad = nn.utils.rnn.pad_sequence
        return pad([x for x, _ in items], True), pad([y for _, y in items], True, -100)

    def loss(outputs, targets):
        return cross_entropy(outputs.transpose(1, 2), targets)

    words = {"words": lambda outputs, targets: sum((each >= 0).sum() for each in targets)}
    given = {"train": [data, data], "test": data, "loss": loss, "batch_size": 3}
    with pytest.raises(fedloom.InputError, match="give collate"):
        simulate(nn.Linear(2, 2), **given)
    last = simulate(nn.Linear(2, 2), **given, collate=collate, metrics=words).history[-1]
    assert (last["test_words"], last["samples"]) == (60, 40)


@pytest.mark.parametrize(
    ("loader", "size"),
    [
        (DataLoader(range(100), 8, shuffle=True), 100),
        (DataLoader(range(100), 8, sampler=SubsetRandomSampler(range(30, 70))), 40),
        (DataLoader(range(100), 8, sampler=WeightedRandomSampler([1] * 100, 100)), 100),
        (DataLoader(range(100), batch_sampler=[[n, n + 50] for n in range(20)]), 40),
    ],
)
def test_a_loaders_holdout_is_never_trained_on(loader, size):
    source = UserDataSource(loader, "data")
    train, holdout, _ = make_client_shards(
        source, np.arange(len(source)), Experiment.from_values({"holdout": 0.25})
    )
    batches = [b.content for b in train.batches(64, torch.device("cpu"), np.random.RandomState(0))]
    held = {int(n) for b in holdout.batches(64, torch.device("cpu")) for n in b.content}
    assert len(source) == size == len(train) + len(held) and max(map(len, batches)) <= 8
    assert abs(len(held) - size / 4) < 3 * (size * 3 / 16) ** 0.5  # Three standard deviations.
    assert held == {int(n) for batch in holdout.as_user_dataset() for n in batch}
    for trained in batches, train.as_user_dataset():
        assert held.isdisjoint(torch.cat(list(trained)).tolist())


def test_a_loaders_own_generator_does_not_carry_over_between_calls():
    loaders = [DataLoader(each, 8, True, generator=torch.Generator()) for each in sites()]
    assert bits(simulate(train=loaders)) == bits(simulate(train=loaders))


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(dataset_access, "MAX_STREAMED_ITEMS", 1000)
    with pytest.raises(fedloom.InputError, match="a stream of more than 1,000 items"):
        simulate(train=Rows(iter(lambda: DATA[0], None)))


def shards(result):
    rows = list(csv.reader((result.folder / "partition.csv").read_text().splitlines()))
    return [[int(cell) for cell in row[1:]] for row in rows[1:]]


@pytest.mark.parametrize(
    "labels", [Y.short(), Y[:, None], Y.float(), nn.functional.one_hot(Y).float()]
)
def test_alpha_skews_every_type_of_label_alike(labels):
    given = {"clients": 3, "alpha": 0.1, "rounds": 1}
    ours = simulate(train=TensorDataset(X, labels), **given)
    assert shards(ours) == shards(simulate(train=DATA, **given))


def test_a_run_whose_shards_were_dealt_without_classes_goes_on_with_them():
    data = TensorDataset(X, Y.float())
    first = simulate(train=data, clients=3)
    longer = simulate(train=data, clients=3, alpha=0.5, rounds=3, out=first.folder)
    assert shards(longer) == [[40]] * 3 and len(longer.history) == 4


@pytest.mark.parametrize(
    ("ignored", "loss"), [(-100, None), (1, nn.CrossEntropyLoss(ignore_index=1))]
)
def test_ignored_labels_are_in_no_score_and_a_batch_of_them_does_no_harm(ignored, loss):
    labels = Y.clone()
    labels[:16] = ignored
    result = simulate(
        train=sites(y=labels), test=TensorDataset(X, labels), loss=loss, shuffle=False
    )
    outputs, counts, last = result.model(X), labels != ignored, result.history[-1]
    assert last["test_accuracy"] == (outputs.argmax(1) == labels)[counts].double().mean()
    assert last["test_loss"] == cross_entropy(outputs, labels, ignore_index=ignored).item()
    assert last["participants"] == 3


@pytest.mark.parametrize(
    ("theirs", "message"),
    [({"dog": 0, "fox": 1}, "dog has the label 0"), ({"Cat": 0, "fox": 1}, "1 is the class fox")],
)
def test_sites_that_number_their_classes_differently_are_refused(theirs, message):
    first, second, _ = sites()
    first.class_to_idx, second.class_to_idx = {"cat": 0, "dog": 1}, theirs
    with pytest.raises(fedloom.InputError, match=f"b numbers.*{message}"):
        simulate(train={"a": first, "b": DataLoader(second, 4)})
    second.target_transform = abs
    assert simulate(train={"a": first, "b": second}).history[-1]["participants"] == 2


def test_scoring_lets_go_of_large_outputs_and_still_gives_the_whole_sets_loss():
    alive, most = weakref.WeakSet(), []

    class Wide(nn.Linear):
        def forward(self, x):
            alive.add(outputs := super().forward(x).repeat(1, 4000))
            most.append(len(alive))
            return outputs

    test, weights = TensorDataset(X.repeat(10, 1), Y.repeat(10).sort()[0]), torch.rand(12_000)
    result = simulate(lambda: Wide(6, 3), test=test, loss=nn.CrossEntropyLoss(weights), rounds=1)
    assert max(most) <= 4  # of ten batches
    whole = cross_entropy(result.model(test.tensors[0]), test.tensors[1], weights)
    assert result.history[-1]["test_loss"] == pytest.approx(whole.item(), rel=1e-5)


def test_an_undefined_metric_costs_a_site_only_that_metric():
    def picky(outputs, targets):
        if len(targets.unique()) == 1:
            raise ValueError("one class")
        return 7

    train = [TensorDataset(X[Y == 0], Y[Y == 0]), DATA, DATA]
    with pytest.warns(UserWarning, match="picky has no value on the holdout of 1 of 3 sites"):
        result = simulate(train=train, test=None, metrics={"picky": picky})
    assert (result.history[-1]["holdout_clients"], result.history[-1]["holdout_picky"]) == (3, 7)
    assert not events(result.folder, "hint")


def test_prices_train_and_a_limit_that_they_meet_is_named():
    data = TensorDataset(X, 300_000 + 20_000 * X[:, :1])
    given = {"train": [data, data], "test": data, "loss": nn.MSELoss(), "rounds": 12}
    result = simulate(nn.Linear(6, 1), **given)
    assert result.model.bias.item() == pytest.approx(300_000, rel=0.01)
    assert not events(result.folder, "hint")
    with pytest.raises(fedloom.FedloomError, match=r"beyond max_weight.*raise --max-weight"):
        simulate(nn.Linear(6, 1), **given, max_weight=1e4, out="capped")
    assert [event["symptom"] for event in events("capped", "hint")] == ["oversized"]


class Locked(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.lock = threading.Lock()


class Fragile(TensorDataset):
    def __setstate__(self, state):
        raise OSError("its file is not open here")


@pytest.mark.parametrize("kind", [Locked, pytest.param(Fragile, marks=pytest.mark.slow)])
def test_data_that_cannot_reach_a_worker_stays_in_this_process(kind):
    train = [kind(*each.tensors) for each in sites()]
    assert bits(simulate(train=train, workers=None)) == bits(simulate())


def test_workers_that_are_asked_for_are_not_given_up_in_silence():
    with pytest.raises(fedloom.InputError, match=r"cannot be sent to worker.*lock"):
        simulate(train=[Locked(X, Y)] * 2, workers=2)
