"""What a researcher reads while comparing methods: progress, conclusions, tables and plots."""

import re
import shlex
from pathlib import Path

import pytest

import fedloom
from fedloom.cli.server_startup import say_how_to_join
from fedloom.common.invite import Address, Invite
from fedloom.common.settings import AccessSettings, Experiment
from fedloom.lab.reports.comparison_plots import plot_mean_scores
from fedloom.lab.reports.labels import group_by_label
from fedloom.lab.reports.paper_table import paper_tables
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.summary import summarize
from fedloom.lab.reports.table_formats import to_latex
from fedloom.lab.studies.sweep import open_sweep
from fedloom.server.transport.listener import Endpoints
from support import ROOT
from support.views import make_view, table_of

ATTACK = {"attack": "sign-flip", "attackers": 2, "attack_scale": 4}
SWEEP = """
seeds = [1, 2]
[settings]
dataset = "digits"
model = "mlp"
rounds = 2
[grid]
alpha = [0.1, 1]
method = [{ label = "Plain" }]
[tune]
lr = [0.1, 10000]
"""


def seeds(label, finals, losses=(1, 1, 1), **settings):
    """A run of one round for each final accuracy and loss."""
    start = {"round": 0, "test_accuracy": 0.1, "test_loss": 2}
    values = {"rounds": 1, "dataset": "digits", "model": "mlp"} | settings
    return [
        make_view(
            values | {"seed": seed},
            [start, {"round": 1, "test_accuracy": final, "test_loss": loss}],
            label=label,
        )
        for seed, (final, loss) in enumerate(zip(finals, losses, strict=True))
    ]


@pytest.fixture
def runs():
    """Two methods. One leads by chance without an attack, and the other clearly under it."""
    return [
        *seeds("Mean", [0.95, 0.90, 0.94]),
        *seeds("Median", [0.90, 0.93, 0.92], aggregator="median"),
        *seeds("Mean", [0.10, 0.11, 0.12], losses=(5, 9000, 20), **ATTACK),
        *seeds("Median", [0.90, 0.92, 0.91], aggregator="median", **ATTACK),
    ]


def test_only_a_significant_lead_is_bold_and_each_condition_has_a_highest_mean(runs, tmp_path):
    summary = summarize(runs)
    assert ["highest final mean" in row[0] for row in table_of(summary)[1:]] == [
        True,
        False,
        False,
        True,
    ]
    _, peaceful, attacked = summary.conclusion
    assert "with no attack" in peaceful and "may be chance" in peaceful
    assert "sign-flip attack (2 attackers, scale 4)" in attacked and "is significant" in attacked
    page = write_page(runs, summary, tmp_path, with_plots=False).read_text("utf-8")
    assert re.findall("<strong>(.*?)</strong>", page) == ["91.0 ± 1.0"]
    assert "winner" not in page


def test_a_latex_table_has_a_label_and_names_its_data_and_model(runs):
    latex = to_latex(paper_tables(summarize(runs)), "my run_1")
    assert r"\caption{Scored on the test set of digits, with the model mlp." in latex
    assert r"\label{tab:my-run-1-results}" in latex


def test_a_method_keeps_its_color_and_a_diverged_loss_gets_a_log_axis(runs):
    def colors(*arguments):
        return [line.get_color() for line in plot_mean_scores(*arguments).axes[0].lines]

    groups = group_by_label(runs)
    assert colors(groups, "accuracy") == ["C0", "C1", "C0", "C1"]
    assert colors(groups, "accuracy", "no attack") == ["C0", "C1"]
    [axes] = plot_mean_scores(groups, "loss").axes
    assert axes.get_yscale() == "log" and axes.get_ylim()[0] == 0.5 and not axes.get_title("left")
    wide_band = group_by_label(seeds("A", [0.5] * 3, losses=(0.1, 0.1, 9)))
    assert plot_mean_scores(wide_band, "loss").axes[0].get_ylim()[0] == 0


def test_a_sweeps_runs_are_named_like_their_rows(tmp_path):
    (tmp_path / "sweep.toml").write_text(SWEEP)
    sweep = open_sweep(tmp_path / "sweep.toml", tmp_path / "out", {}, {})
    names = sweep.given_labels()
    assert [names[run.experiment] for run in sweep.runs] == [
        f"Plain, alpha {alpha}, lr {lr}, seed 1" for alpha in (0.1, 1) for lr in (0.1, 10000)
    ]


@pytest.mark.slow
def test_a_sweep_says_that_a_trial_diverged_and_lists_its_folders(fedloom, tmp_path):
    (tmp_path / "sweep.toml").write_text(SWEEP)
    output = fedloom.start("sweep sweep.toml --workers 1 --report --out out").wait()
    assert "lr 10000, seed 1: Diverged in round 1, so these values will not be chosen" in output
    assert "With the other seeds" in output and "privacy" not in output
    page = (tmp_path / "out/report.html").read_text("utf-8")
    chosen = [folder.name for folder in (tmp_path / "out").glob("digits_a1_*_lr0.1_*")]
    assert len(chosen) == 2 and ", ".join(sorted(chosen)) in page


@pytest.mark.slow
def test_runs_whose_trials_all_diverged_are_not_counted_as_done(fedloom, tmp_path):
    (tmp_path / "sweep.toml").write_text("seeds = [1, 2]\n[tune]\nlr = [1e20, 1e25]")
    command = "sweep sweep.toml --dataset digits --model mlp --clients 2 --rounds 1 --workers 1"
    assert "\n2 runs, 2 failed.\n" in fedloom.start(command).wait(1)


@pytest.mark.parametrize("host", ["127.0.0.1", "192.0.2.1"])
def test_the_join_command_has_full_paths_only_for_this_machine(host, capsys):
    files = {"task": "my code/t.py", "model": "my code/n.py:build", "strategy": "my code/s.py:S"}
    invite = Invite(Address(host, 5000))
    experiment = Experiment.from_values(files)
    say_how_to_join(Endpoints([invite], invite), AccessSettings.from_values({}), experiment)
    words = shlex.split(capsys.readouterr().out.partition("with:")[2])
    for name, value in files.items():
        expected = str(Path(value).absolute()) if host == "127.0.0.1" else Path(value).name
        assert words[words.index(f"--{name}") + 1] == expected


@pytest.mark.slow
def test_the_manuals_strategy_with_client_state_smooths_its_updates(tmp_path):
    manual = (ROOT / "docs/reference/methods.md").read_text("utf-8")
    [code] = (c for c in re.findall(r"```python\n(.*?)```", manual, re.S) if "def finish" in c)
    (tmp_path / "smooth.py").write_text(code)

    def bias(rounds, **settings):
        # With one client and one full batch, a round is a deterministic function of the weights.
        result = fedloom.simulate(
            dataset="digits",
            model="linear",
            clients=1,
            batch_size=2000,
            augment=False,
            workers=1,
            report=False,
            rounds=rounds,
            out=tmp_path / str(len([*tmp_path.iterdir()])),
            **settings,
        )
        return [*result.model.parameters()][-1].detach()

    smooth = {"strategy": f"{tmp_path / 'smooth.py'}:Smoothed", "option": {"gamma": 1}}
    # With gamma 1, each update repeats the first one, which is FedAvg's.
    first, second, third = (bias(rounds, **smooth) for rounds in (1, 2, 3))
    assert first == pytest.approx(bias(1), abs=1e-6) and (second - first).abs().max() > 1e-5
    assert third - second == pytest.approx(second - first, abs=1e-6)
