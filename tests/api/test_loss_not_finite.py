"""A model whose weights are finite and whose loss is not must not pass for a result."""

import math

import pytest
import torch
from torch import nn

import fedloom
from fedloom.common.errors import FedloomError
from fedloom.lab.reports.runs import read_run
from fedloom.lab.reports.summary import summarize
from support import own


class HugeLastStep(fedloom.FedAvg):
    """Sets every weight to about 1e30 in round 2. Two layers then overflow in float32."""

    def step(self, state, average):
        return average.delta + (1e30 if average.round == 2 else 0), state


def two_layers():
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("test", "data"), [(own.DATA, "the test set"), (None, "the clients' holdouts")]
)
def test_a_last_round_that_ruins_the_loss_fails_the_run(tmp_path, test, data):
    with pytest.raises(FedloomError, match=f"After round 2 the loss on {data} is infinite or NaN"):
        own.simulate(two_layers, test=test, strategy=HugeLastStep(), out=tmp_path)
    run = read_run(tmp_path)
    assert (run.outcome.kind, run.outcome.round) == ("failed", 1)
    assert summarize([run]).rows[0]["failed"] == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("settings", [{}, {"secure_aggregation": True}, {"buffer": 2}])
def test_a_training_loss_of_nan_fails_the_run(settings):
    def fit(model, data, local):
        model[0].bias.data += 1
        return {"loss": math.nan}

    with pytest.raises(FedloomError, match=r"loss is not finite|0 of the 3 valid updates"):
        own.simulate(fit=fit, **settings)


@pytest.mark.filterwarnings("ignore")
def test_an_undefined_metric_is_no_failure():
    result = own.simulate(metrics={"odd": lambda outputs, targets: math.nan}, holdout=0.25)
    assert result.history[-1]["round"] == 2 and math.isnan(result.history[-1]["test_odd"])


@pytest.mark.filterwarnings("ignore")
def test_one_sites_holdout_cannot_end_the_run():
    def evaluate(model, data):
        return {"loss": math.nan if data[0][0][0] > 50 else 1.0}

    inputs = own.X + 100 * (torch.arange(120) < 40)[:, None]
    result = own.simulate(train=own.sites(inputs), test=None, evaluate=evaluate, holdout=0.4)
    assert result.history[-1]["holdout_loss"] == 1
