"""The preflight check before round 1."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from support import events, free_port
from support.own import DATA, X, Y, bits, net, simulate, sites


def spoilt(tensor, value):
    tensor = tensor.clone()
    tensor[37] = value
    return tensor


class Unreadable(TensorDataset):
    def __getitem__(self, row):
        if row == 37:
            raise OSError("a damaged file")
        return super().__getitem__(row)


BAD_SITES = {
    "NaN": (TensorDataset(spoilt(X, torch.nan), Y), "NaN or an infinity.*row 37 of b"),
    "infinity": (TensorDataset(spoilt(X, torch.inf), Y), "NaN or an infinity.*row 37 of b"),
    "high label": (TensorDataset(X, spoilt(Y, 3)), "out of range.*0 to 2.*row 37 of b"),
    "low label": (TensorDataset(X, spoilt(Y, -1)), "out of range.*row 37 of b"),
    "text": ([(x, "cat") for x in X], "text.*class numbers"),
    "narrow": (TensorDataset(X[:, :5], Y), "raised RuntimeError.*cannot be multiplied"),
    "unreadable": (Unreadable(X, Y), "OSError: a damaged file.*row 37 of b"),
    "ragged": ([*DATA, (X[0, :5], Y[0])], "give collate"),
}


@pytest.mark.parametrize("fault", BAD_SITES)
def test_a_bad_site_alone_is_left_out_by_name_and_cause(fault):
    (bad, cause), (a, c, _) = BAD_SITES[fault], sites()
    with pytest.warns(
        UserWarning, match=f"Never counted: b: it has failed its preflight check: .*{cause}"
    ):
        result = simulate(train={"a": a, "b": bad, "c": c}, strategy="scaffold")
    assert bits(result) == bits(simulate(train=[a, c], strategy="scaffold"))
    assert list(result.never_counted) == ["b"]
    assert "Never counted: b" in events(result.folder, "finish")[0]["message"]
    with pytest.raises(fedloom.InputError, match=f"b has failed its preflight check: .*{cause}"):
        simulate(train={"a": a, "b": bad})


def test_a_bad_row_of_one_data_set_or_of_the_test_set_is_refused_and_leaves_no_folder():
    bad = BAD_SITES["NaN"][0]
    with pytest.raises(fedloom.InputError, match="row 37 of train"):
        simulate(train=bad, clients=4)
    with pytest.raises(fedloom.InputError, match="Row 37 of test has a NaN"):
        simulate(test=bad)
    with pytest.raises(fedloom.InputError, match="test set: a label is out of range"):
        simulate(test=BAD_SITES["high label"][0])
    assert not list(Path("runs").iterdir())


def test_a_model_may_expect_nan_and_a_loss_a_label_of_minus_one():
    class Filling(nn.Linear):
        def forward(self, x):
            return super().forward(x.nan_to_num())

    data = TensorDataset(spoilt(X, torch.nan), spoilt(Y, -1))
    result = simulate(Filling(6, 3), [data] * 2, data, loss=nn.CrossEntropyLoss(ignore_index=-1))
    assert result.history[-1]["participants"] == 2 and not result.never_counted


OTHER = net()
VALUES = TensorDataset(X, X[:, 0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": lambda p: torch.optim.SGD(OTHER.parameters())}, "of another model"),
        (
            {"optimizer": lambda p: torch.optim.SGD([*p[:2], *OTHER[2].parameters()])},
            "never moves 2.weight",
        ),
        ({"optimizer": lambda p: torch.optim.SGD(p, lr=0)}, "moves no parameter"),
        ({"training_step": lambda model, batch: OTHER(batch[0]).sum()}, "of another model"),
        ({"training_step": lambda model, batch: model(batch[0]).sum().item()}, "as a tensor"),
        ({"training_step": lambda model, batch: model(batch[0]).sum().detach()}, "not depend"),
        ({"training_step": lambda model, batch: None}, "returns None"),
        ({"model": nn.Linear(6, 1), "train": [VALUES] * 2}, "give another loss"),
        ({"model": nn.Linear(6, 1), "train": [VALUES] * 2, "loss": nn.MSELoss()}, "one shape"),
        ({"train": [[{"image": x, "label": y} for x, y in DATA]] * 2}, "does not take image"),
        ({"test": None, "metrics": {"odd": lambda outputs: 1}}, "scoring raised TypeError"),
    ],
)
def test_code_that_would_learn_nothing_is_refused_before_round_1(given, message):
    with pytest.raises(fedloom.InputError, match=message):
        simulate(**given)


def test_the_trial_leaves_no_trace_even_in_a_model_that_is_never_copied():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.5), *net())

    shared = model()
    result = simulate(lambda: shared, rounds=1)
    assert result.history[0]["model_sha256"] == simulate(model).history[0]["model_sha256"]
    assert result.model[0].num_batches_tracked == 3 and bits(result) == bits(
        simulate(model, rounds=1)
    )


def test_lazy_layers_start_alike_whatever_data_has_shaped_them():
    def lazy():
        return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Dropout(), nn.LazyLinear(3))

    one, other = simulate(lazy), simulate(lazy, sites()[::-1])
    assert [row["model_sha256"] for row in one.history] == [
        r["model_sha256"] for r in other.history
    ]
    with pytest.raises(fedloom.InputError, match="the server has none"):
        fedloom.serve(lazy, port=free_port())


def test_a_site_whose_every_update_is_refused_is_named_also_after_a_resume():
    def fit(model, data, local):
        model[0].bias.data += 1 / local.client

    for rounds in 1, 2:
        with pytest.warns(UserWarning, match=r"train\[0\] \(shard 0\): .*ZeroDivisionError"):
            result = simulate(fit=fit, rounds=rounds, out="run")
        assert len(result.never_counted) == 1
