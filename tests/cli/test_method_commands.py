"""The laboratory's methods as commands: real processes, kills, sweeps and what they draw."""

import csv
import json
import re

import pytest
import safetensors.torch
import torch

from support import EXAMPLES, ROOT, events, free_port, hashes, metrics, wait_until
from support.browser import open_page

pytestmark = pytest.mark.slow
DIGITS = "--dataset digits --model mlp --batch-size 16 --clients 5 --fraction 1"
OWN = f"{EXAMPLES / 'method.py'}:CentredClipping"


@pytest.mark.parametrize(
    "method",
    [
        "--attack sign-flip --attack-scale 4 --aggregator trimmed-mean --mixing --strategy fedadam",
        "--attack label-flip --personal fc3 --strategy moon --select loss --compress topk",
        f"--attack noise --strategy {OWN}",
    ],
)
def test_real_clients_give_the_simulations_bits_through_a_killed_server(fedloom, tmp_path, method):
    settings = f"{DIGITS} --rounds 5 --fraction 0.8 {method}"
    first = fedloom.start(f"run {settings} --round-pause 60 --out run")
    first.expect("Round 1/5")
    first.kill()
    fedloom.start(f"run {settings} --out run").wait()
    fedloom.start(f"simulate {settings} --workers 2 --out simulated").wait()
    assert hashes(tmp_path / "run") == hashes(tmp_path / "simulated")
    assert len({*hashes(tmp_path / "run")}) == 6


def test_a_buffered_simulation_repeats_on_any_workers_and_through_a_kill(fedloom, tmp_path):
    command = f"simulate {DIGITS} --clients 12 --fraction 0.5 --buffer 3 --speed-spread 1"
    command += " --rounds 12 --strategy ditto --eval-every 4 --compress topk"
    fedloom.start(f"{command} --workers 1 --out one --report").wait()
    killed = fedloom.start(f"{command} --workers 3 --out three --round-pause 0.3")
    killed.expect("Round 5/")
    killed.kill()
    fedloom.start(f"{command} --workers 2 --out three").wait()
    columns = "model_sha256", "clock", "staleness", "holdout_accuracy"
    one, three = (
        [[r[c] for c in columns] for r in metrics(tmp_path / f)] for f in ("one", "three")
    )
    assert one == three and (tmp_path / "one/clock.png").exists()


def test_each_site_keeps_its_own_model_which_never_travels(fedloom, tmp_path):
    port, settings = free_port(), f"{DIGITS} --clients 2 --rounds 3 --personal fc1"
    server = fedloom.start(f"server {settings} --port {port} --out run --linger 0")
    for name in "ab":
        fedloom.start(f"client 127.0.0.1:{port} --out {name}")
        server.expect(f"shard {'ab'.index(name)}\\) joined")
    for process in fedloom.started:
        process.wait()
    assert int(metrics(tmp_path / "run")[-1]["bytes_up"]) < 2 * 4 * (200 * 200 + 2210 + 1000)

    fedloom.start(f"simulate {settings} --out simulated").wait()
    fedloom.start("export simulated --client 1 --out own.safetensors").wait()
    files = "a/model", "b/model", "own", "run/model"
    a, b, own, shared = (safetensors.torch.load_file(tmp_path / f"{f}.safetensors") for f in files)
    assert all(torch.equal(b[name], own[name]) for name in own)
    assert torch.equal(a["fc2.weight"], shared["fc2.weight"])
    assert not torch.equal(a["fc1.weight"], b["fc1.weight"])
    again = fedloom.start(f"server {settings} --port {port} --out run --linger 60")
    said = fedloom.start(f"client 127.0.0.1:{port} --out late").wait()
    again.kill()
    late = safetensors.torch.load_file(tmp_path / "late/model.safetensors")
    own = a if "had shard 0" in said else b
    assert torch.equal(late["fc1.weight"], own["fc1.weight"]) and "client's holdout" in said
    assert "as in --client 0" in fedloom.start("evaluate simulated").wait(2)
    assert "client --out" in fedloom.start("evaluate run --client 0").wait(2)


def test_a_client_runs_only_the_strategy_that_it_names_itself(fedloom):
    port = free_port()
    server = fedloom.start(f"server {DIGITS} --clients 1 --rounds 1 --port {port} --strategy {OWN}")
    server.expect(re.escape(f"--strategy {OWN}"))
    assert "this machine's copy" in fedloom.start(f"client 127.0.0.1:{port}").wait(2)
    fedloom.start(f"client 127.0.0.1:{port} --strategy {OWN}").wait()
    assert "Did you mean CentredClipping?" in fedloom.start(
        f"simulate {DIGITS} --strategy {OWN[:-1]}"
    ).wait(2)


def test_the_manuals_method_beats_the_mean_in_its_sweep(fedloom, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    fedloom.start("sweep examples/method.toml --seed 1").wait()
    with (tmp_path / "runs/method/summary.csv").open(encoding="utf-8-sig") as file:
        plain, own = (float(row["accuracy_mean"]) for row in csv.DictReader(file))
    assert plain < 0.3 and own > 0.6
    code = (EXAMPLES / "method.py").read_text().partition("import torch")[2]
    assert code in (ROOT / "docs/reference/methods.md").read_text()


def test_a_sweep_draws_rules_against_attacks_and_a_run_shows_who_lay_far(fedloom, tmp_path):
    (tmp_path / "grid.toml").write_text(
        '[grid]\naggregator = ["mean", "median"]\n'
        'threat = [{attack = "none"}, {attack = "sign-flip", attack_scale = 20}]'
    )
    fedloom.start(f"sweep grid.toml {DIGITS} --partition iid --rounds 2 --report").wait()
    assert "median under sign-flip" in (tmp_path / "runs/grid/report.html").read_text()
    [run] = (
        file.parent
        for file in tmp_path.glob("runs/grid/*/config.toml")
        if "sign-flip" in file.read_text() and "median" in file.read_text()
    )
    fedloom.start("report", run).wait()
    assert "The distances expose every attacker" in (run / "report.html").read_text()
    assert json.dumps(events(run, "round")[-1]["distances"]).startswith("[[0, ")


def test_the_dashboard_shows_buffered_rounds_and_far_updates(fedloom, tmp_path):
    method = "--buffer 3 --aggregator median --attack sign-flip --attack-scale 50 --partition iid"
    run = fedloom.start(f"run {DIGITS} {method} --rounds 100000 --round-pause 0.2 --out run")
    with open_page() as (page, expect):
        page.goto(run.expect(r"Dashboard: (\S+)")[1])
        expect(page.locator("#introduction")).to_contain_text("A round ends with 3 updates")
        expect(page.locator("#metrics")).to_contain_text("Staleness")
        expect(page.locator("#timeline tbody tr").first).to_contain_text("◆")
    wait_until(lambda: len(metrics(tmp_path / "run")) > 3)
    assert {row["participants"] for row in metrics(tmp_path / "run")[1:]} == {"3"}
