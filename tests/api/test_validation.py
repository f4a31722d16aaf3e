"""With --validation, the clients' validation sets choose the round, and the test set does not."""

import pytest
import torch
from torch.utils.data import TensorDataset

import fedloom
from fedloom.common.data.holdout import split_rows
from fedloom.common.data.user_data import UserDataSource
from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.lab.inference.load import load
from fedloom.lab.reports.runs import read_run
from fedloom.lab.reports.summary import summarize
from support import events, own
from support.pretrained import pictures, questions, tiny_bert, tiny_timm
from support.views import table_of

# A third of the labels are random, so that the scores rise and fall from round to round.
NOISY = torch.where(torch.arange(120) % 3 == 0, own.Y.flip(0), own.Y)
SHUFFLED = TensorDataset(own.X, own.Y.roll(1))
TRAINING = {"train": own.sites(y=NOISY), "lr": 0.3, "rounds": 30, "patience": 3}


def chosen_rounds(out, test, **settings):
    result = own.simulate(test=test, out=out, **TRAINING, **settings)
    return load(out).select(round="best").round, result.history[-1]["round"]


def test_shuffled_test_labels_change_no_chosen_round(tmp_path):
    best, last = chosen_rounds(tmp_path / "true", own.DATA, validation=0.3)
    assert chosen_rounds(tmp_path / "shuffled", SHUFFLED, validation=0.3) == (best, last)
    assert 0 < best == last - 3
    # Without validation the test labels do decide, so the check above can fail.
    assert chosen_rounds(tmp_path / "a", own.DATA) != chosen_rounds(tmp_path / "b", SHUFFLED)

    run = read_run(tmp_path / "shuffled")
    validated = run.series("validation_accuracy")
    assert best == max(validated, key=validated.get)
    assert summarize([run]).rows[0]["best_accuracy_mean"] == run.rows[best]["test_accuracy"]

    unvalidated = read_run(tmp_path / "b")
    summary = summarize([unvalidated])
    assert "best-round accuracy (%)" not in table_of(summary)[0]
    assert summary.rows[0]["best_accuracy_mean"] == unvalidated.rows[-1]["test_accuracy"]
    assert events(tmp_path / "b", "finish")[0]["message"].count("%") == 1


@pytest.mark.parametrize("more", [{}, {"secure_aggregation": True}])
def test_the_validation_scores_are_those_of_the_pooled_rows_that_nobody_trained_on(tmp_path, more):
    def largest_output(outputs, targets):
        return outputs.max(1).values.mean()

    settings = {"validation": 0.3, "metrics": {"top": largest_output}, "metric": "top:max"}
    result = own.simulate(test=None, out=tmp_path, **settings, **more)
    _, rows, _ = split_rows(
        UserDataSource(own.DATA, "data"),
        torch.arange(120).numpy(),
        Experiment.from_values(load(tmp_path).checkpoint.settings),
    )
    outputs, labels = result.model(own.X[rows]).detach(), own.Y[rows]
    last = result.history[-1]
    assert last["validation_samples"] == len(rows) <= 120 - last["samples"]
    assert last["validation_accuracy"] == pytest.approx(
        (outputs.argmax(1) == labels).numpy().mean()
    )
    assert last["validation_loss"] == pytest.approx(float(own.step(lambda x: x, (outputs, labels))))
    assert last["validation_top"] == pytest.approx(float(largest_output(outputs, labels)))


def test_a_centralised_baseline_does_not_train_on_the_validation_rows(tmp_path):
    settings = {"validation": 0.3, "train": own.DATA, "clients": 2, "partition": "iid"}
    seen = set()

    def step(model, batch):
        if model.training:
            seen.update(batch[0][:, 0].tolist())
        return own.step(model, batch)

    def forget_preflight(row):
        if not row["round"]:
            seen.clear()

    code = {"training_step": step, "on_round": forget_preflight}
    result = own.simulate(out=tmp_path, centralised=True, **code, **settings)
    assert len(seen) == 120 - result.history[-1]["validation_samples"] < 100


@pytest.mark.parametrize("dp", ["central", "local", "record"])
def test_validation_is_refused_under_dp(tmp_path, dp):
    with pytest.raises(InputError, match="validation sends sums of scores without noise"):
        own.simulate(out=tmp_path, validation=0.1, dp=dp, dp_noise_multiplier=1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "images"])
def test_a_pretrained_model_is_judged_on_its_validation_sets(tmp_path, machine, kind):
    if kind == "text":
        tiny_bert(tmp_path / "base")
        for seed, name in enumerate("ab"):
            questions(tmp_path / f"data/{name}.csv", rows=80, seed=seed)
        data = {"text": "question", "target": "topic"}
    else:
        tiny_timm(tmp_path / "base"), pictures(tmp_path / "data", each=30)
        data = {"clients": 2, "partition": "iid", "holdout": 0.2}
    paths = {"dataset": tmp_path / "data", "pretrained": tmp_path / "base", "out": tmp_path / "run"}
    fedloom.simulate(
        **own.QUIET, **data, **paths, cache_dir=machine.cache_dir, rounds=3, validation=0.3
    )
    run = read_run(tmp_path / "run")
    validated = run.series(f"validation_{run.main_metric}")
    assert len(validated) == 3
    assert load(run.folder).select(round="best").round == max(validated, key=validated.get)
