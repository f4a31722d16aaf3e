"""What the report says of a run, and how it reads in a browser."""

import csv
import json
import math
import re
import shutil
import subprocess
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from matplotlib import font_manager
from torch import nn
from torch.utils.data import TensorDataset

from fedloom import simulate
from fedloom.cli.report import print_summary
from fedloom.common.events import Event
from fedloom.common.settings import Experiment
from fedloom.lab.reports import charts, client_plots, comparison_plots, run_plots
from fedloom.lab.reports.effective_settings import effective_settings
from fedloom.lab.reports.labels import group_by_label
from fedloom.lab.reports.participants import participant_table
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.runs import read_run
from fedloom.lab.reports.summary import summarize
from fedloom.server.coordination.participation_record import ParticipationRecord
from fedloom.server.storage.event_log import read_events
from support import ROOT, events, lacking, metrics, wait_until
from support.browser import open_page
from support.views import make_view, table_of, write_report

DIGITS = "--dataset digits --model mlp --workers 1"


def run_of(accuracies, *log, row=None, **settings):
    """A stored run with these accuracies from round 0 on, and these kinds of event."""
    rows = tuple(
        {"round": n, "test_accuracy": accuracy, "test_loss": 1 - accuracy} | (row or {})
        for n, accuracy in enumerate(accuracies)
    )
    return make_view({"rounds": 2} | settings, rows, [Event(kind, "Disk full.") for kind in log])


def page_of(runs, out):
    return write_page(runs, summarize(runs), out).read_text(encoding="utf-8")


def summary_in(folder):
    lines = (folder / "summary.csv").read_text().splitlines()
    return {row["settings"]: row for row in csv.DictReader(lines)}


@pytest.mark.parametrize(
    ("log", "settings", "outcome"),
    [
        ("", {"rounds": 1}, "Finished 1 round."),
        ("start error resume", {"rounds": 1}, "Finished 1 round."),
        (
            "",
            {"target_accuracy": 0.5},
            "Stopped early after 1 of 2 rounds, at the target accuracy.",
        ),
        ("start budget resume", {}, "Stopped early after 1 of 2 rounds, at the privacy budget."),
        ("start error", {"target_accuracy": 0.6}, "Failed after 1 of 2 rounds: Disk full."),
        (
            "start error resume",
            {},
            "Interrupted after 1 of 2 rounds. Its process was probably killed.",
        ),
        (
            "start finish resume",
            {},
            "Interrupted after 1 of 2 rounds. Its process was probably killed.",
        ),
        ("", {}, "Interrupted after 1 of 2 rounds. Its process was probably killed."),
    ],
)
def test_a_stored_run_tells_how_it_ended(log, settings, outcome):
    assert run_of([0.1, 0.5], *log.split(), **settings).describe_outcome() == outcome


def test_only_runs_that_ended_as_planned_are_results():
    aim = {"target_accuracy": 0.8}
    runs = [
        run_of([0.1, 0.5, 0.7], seed=1, **aim),
        run_of([0.1, 0.9], seed=2, **aim),
        run_of([0.1, 0.2], seed=3, **aim),
        run_of([0.1], "error", seed=4, **aim),
    ]
    [row] = (summary := summarize(runs)).rows
    assert [row[name] for name in ("runs", "stopped_early", "interrupted", "failed")] == [
        2,
        1,
        1,
        1,
    ]
    assert (row["accuracy_mean"], row["rounds_mean"]) == pytest.approx((0.8, 1.5))
    cells = dict(zip(*table_of(summary), strict=True))
    assert cells["runs"] == "2, 1 failed, 1 interrupted"
    assert cells["rounds to 80%"] == "1.0 (1 of 2)"
    assert "rounds to 40%" in table_of(summarize(runs, 0.4))[0]


def test_no_page_shows_a_target_that_nobody_set(tmp_path):
    runs = [run_of([0.1, 0.2, 0.5]), run_of([0.1, 0.5, 0.5], lr=1)]
    write_page(runs, summarize(runs, 0.3), tmp_path)
    assert (tmp_path / "rounds-to-target.png").exists()
    (tmp_path / "partition.png").write_bytes(b"the user's own")
    assert "rounds to" not in page_of(runs, tmp_path).lower()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"accuracy", "loss", "partition"}
    row = summarize(runs).rows[0]
    assert (row["target"], row["target_source"]) == (0.45, "nine tenths of the median result")


def test_the_winner_is_the_best_federation_that_finished():
    def winners(*runs):
        return [row["settings"] for row in summarize(runs).rows if row["winner"]]

    slow, quick = run_of([0.1, 0.8, 0.5], lr=1), run_of([0.1, 0.2, 0.6], lr=2)
    others = run_of([0.1, 0.99], lr=3), run_of([0.1, 0.2, 0.9], centralised=True)
    assert winners(slow, quick, *others) == ["lr 2"]
    assert winners(slow, *others) == []
    assert winners(slow, run_of([0.1, 0.2, 0.6], dataset="mnist")) == []
    assert table_of(summarize([slow, quick]))[2][0] == "lr 2 (highest final mean)"


@pytest.mark.parametrize("seeded", [True, False])
def test_a_seeded_epsilon_comes_with_its_warning(tmp_path, seeded):
    run = run_of([0.1, 0.2, 0.3], row={"epsilon": 3.0}, dp="local", dp_epsilon=3, dp_seeded=seeded)
    for runs in [run], [run, run_of([0.1, 0.2, 0.4])]:
        page = page_of(runs, tmp_path)
        assert ("epsilon guarantees nothing" in page) == ("3.00 (no guarantee)" in page) == seeded
    assert (
        "seeded" in comparison_plots.plot_privacy_spent(group_by_label([run])).get_suptitle()
    ) == seeded


@pytest.mark.parametrize(
    ("name", "unused", "used"),
    [
        ("mu", {}, {"strategy": "fedprox"}),
        ("dp_clip", {}, {"dp": "local"}),
        ("alpha", {"partition": "iid"}, {}),
        ("partition", {"dataset": "private"}, {}),
        ("image_size", {}, {"dataset": "photos"}),
        ("activation", {"model": "net.py:build"}, {}),
        ("fraction", {"clients_per_round": 3}, {}),
        ("lr_decay_every", {}, {"lr_decay": 0.5}),
        ("strategy", {"centralised": True}, {}),
    ],
)
def test_a_setting_is_listed_only_where_it_has_an_effect(name, unused, used):
    assert name in effective_settings(Experiment.from_values(used))
    assert name not in effective_settings(Experiment.from_values(unused))


def test_the_report_shows_a_return_a_restart_and_the_rounds_without_a_client(tmp_path):
    def client(kind, name, shard):
        return Event(kind, "", {"client": name, "shard": shard, "cause": "it was killed"})

    def round_(number, *shards):
        return Event("round", "", {"round": number, "shards": shards})

    ann, bo = client("join", "ann", 0), client("join", "bo", 1)
    log = [ann, bo, round_(1, 0, 1), client("leave", "bo", 1), round_(2, 0), round_(3, 0), bo]
    log += [Event("resume", "", {"round": 3}), ann, bo, round_(4, 0)]
    rows = run_of([0.1] * 5).rows
    counts = {"cat": [50, 10], "dog": [10, 30]}
    run = make_view({"rounds": 4, "clients": 2}, rows, log, counts=counts)
    page = page_of([run], tmp_path)
    assert "bo left after round 1: it was killed. It joined again after round 3." in page
    assert "The server was restarted after round 3." in page
    assert "shard 1 (bo, 40% of the data) had no ready client in 2 of 4 rounds" in page
    assert re.findall(r'"number of rounds">([^<\n]*)', page) == ["4", "1"]
    assert re.findall(r'"samples">([^<\n]*)', page) == ["60", "40"]
    mesh = client_plots.plot_counted_shards(run).axes[0].collections[0]
    assert mesh.get_array().tolist() == [[1, 1, 1, 1], [1, 3, 3, 0]]
    assert "momentum" in page
    assert not any(name in page for name in ("defaults_version", "noniid_ratio", "compare_alone"))


def test_a_late_client_is_named_and_counts_as_missing_until_it_is_ready(tmp_path):
    def round_(number, **fields):
        return Event("round", "", {"round": number, "shards": [0], **fields})

    log = [Event("join", "", {"client": "ann", "shard": 0}), round_(1, unready_shards=[1])]
    log += [Event("join", "", {"client": "dee", "shard": 1}), round_(2, unready_shards=[1])]
    log += [round_(3, unready_shards=[1]), round_(4)]
    page = page_of([make_view({"rounds": 4, "clients": 2}, run_of([0.1] * 5).rows, log)], tmp_path)
    assert re.findall(r"\w+ joined after round \d", page) == ["dee joined after round 1"]
    assert "shard 1 (dee) had no ready client in 3 of 4 rounds" in page


def test_runs_that_differ_only_in_alpha_open_with_their_scores(tmp_path):
    rows = {0.5: run_of([0.1, 0.9]).rows, 0.1: run_of([0.1, 0.8]).rows}
    page = page_of([make_view({"rounds": 1, "alpha": a}, rows[a]) for a in rows], tmp_path)
    assert "With alpha 0.5 the final accuracy is 90.0%, and with alpha 0.1 it is 80.0%." in page
    assert "Alpha sets how evenly" in page


def test_who_took_part_survives_a_crash_and_is_withheld_under_central_dp(tmp_path):
    log = [{"event": "join", "client": "<b>ann", "shard": 0}]
    log += [{"event": "join", "shard": shard} for shard in (1, 2)] + [
        {"event": "round", "round": number, "shards": shards}
        for number, shards in [(1, [0]), (2, [1]), (2, [0]), (4, [0, 1]), (5, [2])]
    ]
    lines = [json.dumps(event | {"message": ""}) for event in log]
    (tmp_path / "events.jsonl").write_text("\n".join(['{"event": "rou', *lines]))
    settings = {"rounds": 4, "clients": 3}
    rows = run_of([0.1] * 5).rows
    run = make_view(settings, rows, read_events(tmp_path))
    page = page_of([run], tmp_path)
    assert re.findall(r'update was used">([^<\n]*)', page) == ["1-2, 4", "4", "none"]
    assert "in these rounds: 3." in page and 'client">&lt;b&gt;ann' in page
    mesh = client_plots.plot_counted_shards(run).axes[0].collections[0]
    assert mesh.get_array().tolist() == [[1, 1, 2, 1], [0, 0, 2, 1], [0, 0, 2, 0]]

    central = settings | {"dp": "central", "dp_epsilon": 3}
    page = page_of([make_view(central, rows, read_events(tmp_path))], tmp_path)
    assert "update was used" not in page and "gt;ann" not in page
    assert not (tmp_path / "shards-by-round.png").exists()


@pytest.mark.parametrize("has_font", [True, False])
def test_chinese_class_names_are_drawn_or_else_numbered(tmp_path, monkeypatch, has_font):
    if not has_font:
        monkeypatch.setattr(font_manager, "findSystemFonts", list)
    elif not (shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=zh"])):
        lacking("no font for Chinese is installed")
    run = run_of([0.1, 0.2, 0.3], row={"test_accuracy_猫": 0.5, "test_accuracy_dog": 0.1})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        page = page_of([replace(run, counts={"猫": [1, 2], "dog": [3, 4]})], tmp_path)
    assert ('class 0<td data-label="name">猫' in page) != has_font


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_run_of_an_earlier_release_reports(tmp_path, name):
    page = write_report([ROOT / "tests/stored" / name], tmp_path).read_text(encoding="utf-8")
    assert "Finished 2 rounds." in page and "19.01" in page and "in these rounds: 1-2." in page


@pytest.mark.slow
def test_a_killed_run_is_reported_with_the_rounds_that_it_had(fedloom, tmp_path):
    process = fedloom.start(f"simulate {DIGITS} --clients 4 --rounds 100000 --out run")
    wait_until(lambda: len(metrics(tmp_path / "run")) > 3)
    process.kill()
    done = read_run(folder := tmp_path / "run").rows[-1]["round"]
    outcome = f"Interrupted after {done} of 100,000 rounds"
    assert outcome in fedloom.start("report run").wait()
    page = (folder / "report.html").read_text()
    assert outcome in page and ">mu<" not in page and ">momentum<" in page
    [row] = summary_in(folder).values()
    assert (row["runs"], row["interrupted"], row["accuracy_mean"]) == ("0", "1", "")
    counted = read_run(folder).counted_by_round
    assert len(counted[1]) == int(metrics(folder)[1]["participants"]) == 2
    assert counted[2] == set(events(folder, "round")[2]["shards"])


@pytest.mark.slow
def test_a_sweeps_failures_outlast_a_second_report_which_reads_on_a_phone(fedloom, tmp_path):
    # One cell explodes in round 1, and one cannot even be split.
    cells = "cell = [{lr = 0.001}, {lr = 0.1}, {lr = 1e9}, {min_samples = 5000}]"
    (tmp_path / "study.toml").write_text(cells)
    fedloom.start(f"sweep study.toml {DIGITS} --rounds 3 --target-accuracy 0.99").wait(1)
    before = summary_in(out := tmp_path / "runs/study")
    assert [(row["failed"], row["winner"]) for row in before.values()] == [
        ("0", "0"),
        ("0", "1"),
        ("1", "0"),
        ("1", "0"),
    ]
    fedloom.start("report", out).wait()
    assert summary_in(out) == before

    with open_page() as (page, expect):
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto((out / "report.html").as_uri())
        expect(page.get_by_text("lr 0.1 (highest final mean)")).to_be_visible()
        expect(page.get_by_text("Failed after 0 of 3 rounds")).to_have_count(2)
        edges = "nodes => nodes.map(node => node.getBoundingClientRect().right)"
        assert max(page.locator("td, img").evaluate_all(edges)) <= 360
        pixels_per_point = page.locator("img").first.bounding_box()["width"] / charts.WIDTH / 72
        assert charts.STYLE["font.size"] * pixels_per_point >= 11


def own_run(column, values, **settings):
    """A finished run whose only figure is this one."""
    rows = tuple({"round": n, column: value} for n, value in enumerate(values))
    return replace(run_of([0] * len(rows), rounds=len(rows) - 1, **settings), rows=rows)


def words_of(page):
    return re.sub(r"base64,[^\"]+", "", page)


def test_an_own_figure_is_tabulated_and_drawn_and_names_no_winner(tmp_path):
    runs = [
        own_run("test_fid", [90, math.nan, 30], lr=1, seed=1),
        own_run("test_fid", [90, 60, 50], lr=1, seed=2),
        own_run("test_fid", [90, 20, math.nan], lr=2),
    ]
    assert table_of(summary := summarize(runs)) == [
        ["settings", "runs", "rounds", "test fid"],
        ["lr 1", "2", "2", "40.00 ± 14.14"],
        ["lr 2", "1", "2", "-"],
    ]
    assert [(row["test_fid_mean"], row["winner"]) for row in summary.rows] == [(40, 0), (None, 0)]
    page = words_of(page_of(runs, tmp_path))
    assert (
        "The runs are not ranked" in page and "lr 1: 90.00 in round 0 to 40.00 in round 2" in page
    )
    assert [path.name for path in tmp_path.glob("*.png")] == ["figure-1.png"] and "nan" not in page


def test_a_page_has_room_for_eight_own_figures_and_the_csv_for_all():
    summary = summarize([run_of([0.1, 0.2, 0.3], row={f"train_f{n}": n for n in range(11)})])
    assert table_of(summary)[0][-1] == "train f7" and summary.rows[0]["train_f10_mean"] == 10
    assert summary.notes == ["Each run's metrics.csv has 3 more metrics."]


@pytest.mark.parametrize(
    ("column", "value", "header", "cell"),
    [
        ("test_loss", 2e-5, "test loss", "2.00e-05"),
        ("test_accuracy", 0.5, "test accuracy (%)", "50.0"),
        ("test_accuracy_top5", 0.5, "test accuracy_top5", "0.500"),
        ("holdout_r2", -3, "holdout R²", "-3.000"),
        ("holdout_balanced_accuracy", 0.5, "holdout balanced accuracy (%)", "50.0"),
        ("train_loss", 2, "train loss", "2.000"),
    ],
)
def test_any_one_figure_is_enough_for_a_result(column, value, header, cell):
    run = own_run(column, [math.nan, value])
    cells = dict(zip(*table_of(summary := summarize([run])), strict=True))
    assert cells[header] == cell and "-" not in cells.values()
    assert bool(summary.warnings) == (column == "train_loss") and not run_plots.plot_class_accuracy(
        run
    )


def test_a_run_that_nobody_scores_says_so_and_has_no_empty_picture(tmp_path):
    page = page_of([own_run("largest_weight", [1, 2])], tmp_path)
    assert "Nobody has scored the model" in page and "<img" not in page


def test_runs_that_only_their_code_could_tell_apart_are_not_pooled():
    runs = [replace(run_of([0.1, 0.2, 0.3]), folder=Path(name)) for name in ("adam", "fit")]
    assert list(group_by_label(runs)) == ["adam", "fit"]


def test_a_lone_interrupted_run_prints_its_name_and_its_last_score(capsys):
    print_summary(summary := summarize([run_of([0.1, 0.5, math.nan], rounds=9)]))
    assert (
        capsys.readouterr().out == "Last scored in round 1: test accuracy 50.0%, test loss 0.500.\n"
    )
    assert summary.rows[0]["settings"] == "run"


def test_round_0_alone_has_a_heat_map():
    run = run_of([0.1], row={"test_accuracy_cat": 0.5, "test_classes_never_predicted": 0})
    corners = run_plots.plot_class_accuracy(run).axes[0].collections[0].get_coordinates()
    assert (corners[0, 0].tolist(), corners[-1, -1].tolist()) == ([-0.5, -0.5], [0.5, 0.5])


def test_the_report_of_own_code_shows_who_never_counted_and_why_it_stopped(tmp_path):
    def fit(model, data, local):
        if len(data) == 7:
            raise ValueError
        model.bias.data += 1

    def evaluate(model, data):
        return {"fid": 10 - model.bias.item(), "auc": math.nan}

    def site(size):
        return TensorDataset(torch.ones(size, 1), torch.ones(size, 1))

    nn.init.zeros_((model := nn.Linear(1, 1)).bias)
    sites = {"north": site(8), "south": site(8), "<b>east": site(7)}
    code = {"fit": fit, "evaluate": evaluate, "on_round": lambda row: row["round"] == 2}
    settings = {"rounds": 9, "fraction": 1, "workers": 1, "out": tmp_path}
    simulate(model, sites, site(4), **code, **settings)
    text = words_of((tmp_path / "report.html").read_text())
    assert "Stopped early after 2 of 9 rounds, as on_round asked." in text
    assert (
        'test fid<td data-label="value">8.000' in text
        and "test AUC has no value" in text
        and 'client">north' in text
    )
    assert re.search(r'site">&lt;b&gt;east \(shard 2\)<.*training raised ValueError', text)
    assert "<b>" not in text and "nan" not in text
    assert text.index("may have had no effect") < text.index(">momentum<")

    log = list(read_events(tmp_path))
    killed = [event for event in log if event.kind != "finish"]
    assert (
        ParticipationRecord.replay(3, killed).never_counted(2)
        == log[-1].fields["never_counted"]
        != {}
    )


@pytest.mark.parametrize(
    ("counts", "shown"),
    [
        ({"all": [60, 40]}, [f"{n}, without those kept for scoring" for n in (60, 40)]),
        (
            {"ill": [50, 0], "well": [10, 0], "(withheld)": [0, 32]},
            ["60", "32, without those kept for scoring"],
        ),
    ],
)
def test_a_sites_size_says_if_it_leaves_out_the_holdout(counts, shown):
    settings = {"rounds": 1, "clients": 2, "dataset": "private", "target": "y", "holdout": 0.2}
    log = [Event("round", "", {"round": 1, "shards": [0, 1]})]
    run = make_view(settings, run_of([0.1] * 2).rows, log, counts=counts)
    assert [row[-1] for row in participant_table(run)[1:]] == shown
