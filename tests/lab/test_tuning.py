"""A sweep's [tune] table: which values each cell tries, and how it chooses among them."""

import csv
import json
import signal

import numpy as np
import pytest

from fedloom.common.errors import InputError
from fedloom.lab.reports.runs import completed, read_runs
from fedloom.lab.reports.tuning_table import tuning_table
from fedloom.lab.studies.sweep_file import SweepFile
from fedloom.lab.studies.tuning import best_trial, describe_trial
from fedloom.server.monitoring.view import TunedSetting
from support import EXAMPLES, ROOT, events
from support.views import make_view

OURS = f"{EXAMPLES / 'paper/method.py'}:ClientMomentum"


def read(tmp_path, text, **flags):
    (file := tmp_path / "sweep.toml").write_text(text)
    return SweepFile.read(file, flags)


def test_each_cell_tunes_only_what_it_reads_and_does_not_fix(tmp_path):
    text = f"""
        [grid]
        method = [
            {{}},
            {{ strategy = "fedprox", lr = 0.5 }},
            {{ strategy = "scaffold", tune.lr = [1, 2] }},
            {{ strategy = '{OURS}' }},
        ]
        [tune]
        lr = [0.1, 0.2]
        mu = [0.1, 1]
        option.beta = [0.1, 0.9]
    """
    assert [cell.ranges for cell in read(tmp_path, text).cells] == [
        {"lr": [0.1, 0.2]},
        {"mu": [0.1, 1]},
        {"lr": [1, 2]},
        {"lr": [0.1, 0.2], "option.beta": [0.1, 0.9]},
    ]
    narrowed = read(tmp_path, text, lr=0.3)
    assert [[*cell.ranges] for cell in narrowed.cells] == [[], ["mu"], [], ["option.beta"]]
    assert {each.data.validation for each in narrowed.first_experiments()} == {0.1}


def test_a_grid_varies_options_and_joins_labels(tmp_path):
    file = read(
        tmp_path,
        f"""
        [settings]
        strategy = '{OURS}'
        option.beta = 0.3
        [grid]
        method = [{{ label = "Ours" }}]
        skew = [{{ label = "IID", partition = "iid" }}]
        option.beta = [0.1, 0.9]
        [[cell]]
        """,
    )
    assert [cell.label for cell in file.cells] == ["Ours, IID", "Ours, IID", ""]
    options = [each.strategy.option for each in file.first_experiments()]
    assert options == ["beta=0.1", "beta=0.9", "beta=0.3"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tune = 'lora'", r"Put it under \[settings\]"),
        ("[tune]\nlr = 0.1", "should be a list"),
        ("[tune]\nlr = [0.1, -1]", "lr in .* is -1"),
        ("[tune]\nlrr = [0.1]", "Did you mean lr"),
        ("[tune]\nmu = [1, 2]", r"mu under \[tune\] .* has no effect"),
        ("[[cell]]\ntune.mu = [1, 2]", "mu has no effect"),
        ("[tune]\nalpha = [1, 2]", "changes what is measured"),
        ("[settings]\nvalidation = 0\n[tune]\nlr = [1, 2]", "validation is 0"),
        ("[settings]\ndp = 'local'\ndp_epsilon = 1\n[tune]\nlr = [1, 2]", "a run with dp has none"),
        ("[settings]\ntarget = 'y'\n[tune]\nridge = [1, 2]", "exact regression"),
        (f"[tune]\nlr = {[*range(1, 201)]}\nbatch_size = {[*range(1, 201)]}", "40,000 runs"),
        ("[[cell]]\nlabel = 3", "label in .* should be"),
        ("report_target = 70", "a share of 1"),
    ],
)
def test_wrong_tuning_is_refused_before_anything_runs(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text).first_experiments()


def test_the_best_trial_has_the_best_validation_score_of_the_deciding_metric():
    def trial(*losses, **settings):
        rows = [
            {"round": n, "validation_loss": loss, "validation_accuracy": loss, "test_accuracy": -n}
            for n, loss in enumerate(losses, 1)
        ]
        return make_view({"rounds": 2} | settings, rows)

    losses = [(0.5, 0.4), (0.8, 0.3), (0.2, 0.6), (0.99,), (0.2, 0.7)]  # One is interrupted.
    assert best_trial([trial(*each) for each in losses]) == 1
    assert best_trial([trial(*each, metric="loss") for each in losses]) == 2
    assert best_trial([trial(0.99)]) is None


def test_the_example_has_forty_lines_and_tunes_five_methods_at_two_levels_of_skew(monkeypatch):
    monkeypatch.chdir(ROOT)
    files = [EXAMPLES / "paper" / name for name in ("method.py", "sweep.toml")]
    assert sum(len(file.read_text().splitlines()) for file in files) <= 40
    sweep = SweepFile.read(files[1], {})
    assert [len(cell.choices()) for cell in sweep.cells] == [3, 9, 9, 3, 9] * 2
    assert len(sweep.first_experiments()) == 66


SWEEP = """
seeds = [1, 2]
[settings]
dataset = "train.csv"
target = "y"
model = "mlp"
clients = 3
rounds = 6
patience = 2
target_accuracy = 0.9
validation = 0.3
[grid]
method = [{ label = "Plain" }, { label = "Prox", strategy = "fedprox" }]
[tune]
lr = [0.00001, 0.0001, 0.05]
mu = [0.01, 1e30]
"""


@pytest.mark.slow
def test_shuffled_test_labels_change_no_chosen_setting_or_round(fedloom, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 3)).round(3)
    y = np.array([*"abc"])[(x + 0.7 * rng.normal(size=x.shape)).argmax(1)]
    tables = {"train": (x[:600], y[:600]), "true": (x[600:], y[600:])}
    order = y[600:].argsort()  # This shuffle gives nearly every row another class's label.
    tables["shuffled"] = x[600:][order], np.roll(y[600:][order], 100)
    for name, (inputs, labels) in tables.items():
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([[*"uvwy"], *zip(*inputs.T, labels, strict=True)])
    (tmp_path / "sweep.toml").write_text(SWEEP)

    def command(name):
        return f"sweep sweep.toml --workers 1 --test-data {name}.csv --out {name}"

    killed = fedloom.start(command("true"))
    killed.expect(r"\[2/9\]")
    killed.send(signal.SIGKILL)
    killed.wait(-signal.SIGKILL)
    assert "0.05 (highest)" in fedloom.start(command("true")).wait()
    output = fedloom.start(command("shuffled")).wait()

    def choices(name):
        runs = read_runs([tmp_path / name])
        return [(run.label, run.tuned, run.best_round["round"], run.outcome) for run in runs]

    def best_on_the_test_set(name):
        trials = read_runs([*(tmp_path / name).glob("*_s1_*")])
        best = max(completed(trials), key=lambda run: run.final_score("accuracy"))
        return best.experiment.training.lr

    assert choices("true") == choices("shuffled") and len(choices("true")) == 4
    # The test labels would have chosen otherwise, so the check above can fail.
    assert best_on_the_test_set("true") != best_on_the_test_set("shuffled")

    out = tmp_path / "true"
    entries = json.loads((out / "sweep.json").read_text())["runs"]
    assert [len(events(out / entry["folder"], "start")) for entry in entries] == [1] * 4
    table = (out / "summary.md").read_text()
    assert "| Prox | 0.05 (highest) | 0.01 (lowest) |" in table
    best = next(run for run in read_runs([out]) if "_s1_" in run.folder.name).best_round
    score = f"{best['validation_balanced_accuracy']:.1%}, in round {best['round']}."
    assert f"Best validation balanced accuracy {score}" in output
    (out / "summary.md").unlink()
    fedloom.start("report true").wait()
    assert (out / "summary.md").read_text() == table
    assert "0.05 (highest)" in (out / "report.html").read_text()


def test_the_table_of_tuned_values_has_the_fixed_ones_of_the_strategy():
    tuned = (TunedSetting("lr", 0.1, (0.01, 0.1, 1)),)
    run = make_view({"strategy": "fedprox", "mu": 0.3}, [], tuned=tuned)
    assert tuning_table({"Prox": [run]}) == [
        ["settings", "lr", "mu"],
        ["Prox", "0.1", "0.3 (fixed)"],
    ]


@pytest.mark.parametrize(
    ("metric", "line"), [("loss", "Best validation loss 0.500"), ("fid", "No score on validation")]
)
def test_a_trial_is_described_even_if_none_of_its_scores_can_rank_it(metric, line):
    rows = [{"round": n, "validation_samples": 9, f"validation_{metric}": 0.5} for n in range(2)]
    assert describe_trial(make_view({"rounds": 1, "validation": 0.2}, rows)).startswith(line)
