"""`sweep`, `report` and `partition`."""

import base64
import csv
import re
import signal
import statistics

import pytest
import safetensors.torch
from PIL import Image

from fedloom.common.errors import InputError
from fedloom.common.settings import Experiment
from fedloom.lab.reports import comparison_plots
from fedloom.lab.reports.labels import experiment_labels, group_by_label
from fedloom.lab.reports.runs import read_run
from fedloom.lab.studies.sweep_file import SweepFile
from support import EXAMPLES, events, hashes, metrics

DRAW = {"FEDLOOM_REPORT": "1"}
SWEEP = """\ufeffseeds = [1, 2]\r
[settings]\r
dataset = "digits"\r
rounds = 8\r
batch_size = 16\r
[grid]\r
lr = [0.01, 1e4]\r
[[cell]]\r
centralised = true\r
"""


def pictures_in(folder):
    """The page holds each PNG of the folder, and refers to nothing outside itself."""
    page = (folder / "report.html").read_text()
    embedded = re.findall(r'<img alt="(.+?)" src="data:image/png;base64,(.+?)">', page)
    assert page.count("src=") == len(embedded) and "href=" not in page and "<script" not in page
    files = {path.read_bytes(): path for path in folder.glob("*.png")}
    assert files.keys() == {base64.b64decode(content) for _, content in embedded}
    assert all(len(alt.split()) > 5 for alt, _ in embedded)
    for path in files.values():
        with Image.open(path) as image:
            assert len(image.convert("RGB").getcolors(1 << 24)) > 20
    return {path.stem for path in files.values()}


@pytest.mark.slow
def test_a_sweep_resumes_outlives_a_failing_cell_and_summarises(fedloom, tmp_path):
    (tmp_path / "study.toml").write_bytes(SWEEP.encode())
    first = fedloom.start("sweep study.toml")
    first.expect(r"6 runs: about .* on \d+ workers?,(?s:.*)\[1/6\]")
    first.send(signal.SIGINT)
    first.wait(130)
    output = fedloom.start("sweep study.toml", env=DRAW).wait(1)
    assert "2 of 6 runs failed" in output and "lr 10000, seed 1: Failed: Round 1" in output

    out = tmp_path / "runs/study"
    good = sorted(out.glob("digits_a0.5_f0.5_lr0.01_*"))
    assert [len(events(folder, "start")) for folder in good] == [1, 1]
    fedloom.start("simulate --out alone --config", good[1] / "config.toml").wait()
    assert hashes(tmp_path / "alone") == hashes(good[1])

    rows = {
        r["settings"]: r for r in csv.DictReader((out / "summary.csv").read_text().splitlines())
    }
    assert {name: (r["runs"], r["failed"]) for name, r in rows.items()} == {
        "lr 0.01": ("2", "0"),
        "lr 10000": ("0", "2"),
        "centralised": ("2", "0"),
    }
    curves = [[float(row["test_accuracy"]) for row in metrics(folder)] for folder in good]
    finals, row = [curve[-1] for curve in curves], rows["lr 0.01"]
    assert float(row["accuracy_mean"]) == pytest.approx(statistics.mean(finals))
    assert float(row["accuracy_std"]) == pytest.approx(abs(finals[0] - finals[1]) / 2**0.5)
    assert pictures_in(out) == {"accuracy", "loss", "drift", "layers"}
    assert "0, 2 failed" in (out / "report.html").read_text()

    table = fedloom.start("report --target 0.3 --out both", *good).wait()
    firsts = [next(n for n, score in enumerate(curve) if score >= 0.3) for curve in curves]
    assert f"{statistics.mean(firsts):.1f} ± {statistics.stdev(firsts):.1f}\n" in table

    groups = group_by_label([read_run(folder) for folder in good])
    [line] = comparison_plots.plot_mean_scores(groups, "accuracy").axes[0].lines
    assert list(line.get_ydata()) == pytest.approx([sum(p) / 2 for p in zip(*curves, strict=True)])
    models = [safetensors.torch.load_file(folder / "model.safetensors") for folder in good]
    variance = statistics.mean(model["conv1.weight"].var().item() for model in models)
    axes = comparison_plots.plot_layer_statistics(groups).axes[1]
    assert [label.get_text() for label in axes.get_xticklabels()] == [
        "conv1",
        "conv2",
        "fc1",
        "fc2",
    ]
    assert axes.lines[0].get_ydata()[0] == pytest.approx(variance)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("alpha = [1, 2]", r"Put it under \[settings\]"),
        ("[grids]", "Did you mean grid"),
        ("seeds = 3", r"write seeds = \[1, 2\]"),
        ("cell = [{lr = 1}, 2]", r"\[\[cell\]\]"),
        ("[grid]\nalpha = 0.1", "should be a list"),
        ("[grid]\nalpha = []", "should be a list"),
        ("[grid]\nalfa = [1]", "Did you mean alpha"),
        ("[grid]\nalpha = [1, -1]", "alpha in .* is -1"),
        ("[settings]\nworkers = 2", "Use --workers"),
        ("[grid]\nmu = [0.1]", "mu has no effect"),
        (f"seeds = {list(range(200))}\n[grid]\nrounds = {list(range(200))}", "40,000 runs"),
    ],
)
def test_a_wrong_sweep_file_is_refused_before_anything_runs(tmp_path, content, message):
    (file := tmp_path / "sweep.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        SweepFile.read(file, {}).first_experiments()


def test_a_flag_narrows_a_grid():
    assert len(SweepFile.read(EXAMPLES / "cifar10-long.toml", {}).first_experiments()) == 6
    [cell] = SweepFile.read(
        EXAMPLES / "cifar10-long.toml", {"fraction": 0.5, "rounds": 50}
    ).first_experiments()
    assert cell == Experiment.from_values({"local_epochs": 5, "rounds": 50})


def test_runs_are_labelled_by_the_settings_that_differ():
    def names(*runs):
        return list(experiment_labels([Experiment.from_values(values) for values in runs]).values())

    central = {"centralised": True}
    assert names({"alpha": 0.1}, {"seed": 1}, central) == ["alpha 0.1", "alpha 0.5", "centralised"]
    assert names({"augment": True}, {"grad_clip": 5}) == ["augment", "no augment, grad_clip 5"]
    assert names({"strategy": "fednova"}, central | {"lr": 1}) == [
        "lr 0.01, fednova",
        "centralised, lr 1",
    ]
    # A setting is not named for a run on which it has no effect.
    assert names({}, {"strategy": "fedprox", "mu": 0.1}) == ["fedavg", "fedprox, mu 0.1"]
    assert names({}, {"compress": "topk", "topk_ratio": 0.5})[0] == "compress none"
    assert names({}, {"dp": "local", "dp_epsilon": 3, "dp_clip": 2})[0] == "dp none"
    iid = {"partition": "iid"}
    assert names({"alpha": 0.1}, iid) == ["dirichlet, alpha 0.1", "iid"]
    # But copies of one run are not pooled as if they were seeds.
    assert names(iid | {"alpha": 0.1}, iid) == ["alpha 0.1", "alpha 0.5"]


def test_every_run_ends_in_a_report_in_which_names_stay_text(fedloom, tmp_path):
    fedloom.start("run --dataset digits --clients 3 --rounds 2 --out", "<b>&", env=DRAW).wait()
    folder = tmp_path / "<b>&"
    assert pictures_in(folder) == {
        "curves",
        "partition",
        "class-accuracy",
        "drift",
        "participation",
        "shards-by-round",
    }
    assert "<h1>&lt;b&gt;&amp;</h1>" in (folder / "report.html").read_text()
    (folder / "partition.csv").write_text("shard;0\n0;5\n")  # as a spreadsheet might save it
    before = (folder / "partition.png").read_bytes()
    fedloom.start("report", folder).wait()
    assert (folder / "partition.png").read_bytes() == before
    assert "holds no run" in fedloom.start("report nowhere").wait(2)


def test_partition_shows_the_split_that_a_run_would_use(fedloom, tmp_path):
    settings = "--dataset digits --partition sorted --clients 7 --seed 3"
    output = fedloom.start(f"partition {settings} --out shown", env={"COLUMNS": "30"}).wait()
    fedloom.start(f"simulate {settings} --rounds 1 --out run").wait()
    table = (tmp_path / "run/partition.csv").read_text()
    assert (tmp_path / "shown/partition.csv").read_text() == table
    assert metrics(tmp_path / "run")[0]["partition_hash"] in output
    printed = [line.split()[:-1] for line in output.splitlines()[2:10]]
    assert printed == [line.split(",") for line in table.splitlines()]
    assert (tmp_path / "shown/partition.png").stat().st_size > 5000
    assert "holds a run" in fedloom.start(f"partition {settings} --out run").wait(2)
