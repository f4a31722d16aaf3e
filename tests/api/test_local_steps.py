"""Test that `local_steps` bounds the work of a round."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fedloom
from fedloom.common.errors import InputError
from fedloom.common.privacy.accountant import DPSGDSteps
from fedloom.common.settings import TrainingSettings

ROWS = [(torch.tensor([float(row)]), torch.tensor([0.0])) for row in range(10)]


def batches_by_round(tmp_path, data, **settings):
    """Return for each round the first row of each batch that the only site trains on."""
    rounds, current = [], []

    def training_step(model, batch):
        current.append(int(batch[0][0]))
        return model(batch[0]).square().mean() / 100

    def on_round(row):
        rounds.append(current.copy())
        current.clear()

    options = {"rounds": 3, "holdout": 0, "workers": 1, "verbose": False, "out": tmp_path}
    with pytest.warns(UserWarning, match="nobody scores"):
        fedloom.simulate(
            nn.Linear(1, 1),
            [data],
            training_step=training_step,
            on_round=on_round,
            **options | settings,
        )
    return rounds[1:]


@pytest.mark.parametrize("data", [ROWS, DataLoader(ROWS, 2)], ids=["data set", "loader"])
def test_an_unshuffled_round_goes_on_where_the_last_one_ended(tmp_path, data):
    rounds = batches_by_round(tmp_path, data, local_steps=2, batch_size=2, shuffle=False)
    assert rounds == [[0, 2], [4, 6], [8, 0]]


@pytest.mark.parametrize(("epochs", "limit", "steps"), [(1, 3, 3), (2, 7, 7), (1, 7, 5)])
def test_a_round_ends_at_the_limit_or_after_its_epochs(tmp_path, epochs, limit, steps):
    settings = {"local_epochs": epochs, "local_steps": limit, "batch_size": 2}
    assert [len(each) for each in batches_by_round(tmp_path, ROWS, **settings)] == [steps] * 3
    assert DPSGDSteps.for_round(10, TrainingSettings(**settings)) == (0.2, steps)


def test_a_users_own_loop_refuses_the_limit():
    with pytest.raises(InputError, match="local_steps has no effect with fit"):
        fedloom.simulate(nn.Linear(1, 1), [ROWS], fit=lambda *_: None, local_steps=2)
