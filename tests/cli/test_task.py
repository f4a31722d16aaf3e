"""`--task` in every command, and what a site keeps."""

import json
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch.utils.data import TensorDataset

import fedloom as api
from support import events, free_port, hashes, metrics, wait_until
from support.own import DATA, X, Y, net, sites

HEAD = """
import os, random, time
import numpy as np, torch
from pathlib import Path
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

def model():
    return nn.Sequential(nn.LazyLinear(8), nn.Dropout(0.1), nn.Linear(8, 3))

def data(path):
    if path.is_dir():
        return {file.stem: data(file) for file in sorted(path.iterdir())}
    return DataLoader(TensorDataset(*torch.load(path)), 8, shuffle=True)

def loss_of(model, batch):
    jitter = (np.random.rand() + random.random()) / 10
    return nn.functional.cross_entropy(model(batch[0] + jitter), batch[1])

def hold(number):
    while number == 3 and Path("hold").exists():
        Path("held").touch()
        time.sleep(0.02)
"""
STEP = """
training_step = loss_of

def on_round(row):
    hold(row["round"] + 1)
"""
FIT = """
def fit(model, data, local):
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    if local.store:
        optimizer.load_state_dict(local.store["adam"])
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    local.store["adam"] = optimizer.state_dict()
    hold(local.round)

def evaluate(model, data):
    right = sum((model(x).argmax(1) == y).sum() for x, y in data)
    return {"right": right / len(data.dataset)}
"""
RUN = "--task task.py --test-data test.pt --rounds 4 --fraction 1 --holdout 0.2"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "sites").mkdir()
    for name, site in zip("abc", sites(), strict=True):
        torch.save([each.clone() for each in site.tensors], tmp_path / "sites" / f"{name}.pt")
    torch.save([X, Y], tmp_path / "test.pt")
    (tmp_path / "task.py").write_text(HEAD + STEP)
    return tmp_path


@pytest.mark.parametrize(
    "code", [pytest.param(STEP, marks=pytest.mark.slow), FIT], ids=["step", "fit"]
)
@pytest.mark.slow
def test_simulated_and_over_grpc_through_kills_the_bits_are_the_same(fedloom, files, code):
    (files / "task.py").write_text(HEAD + code)
    fedloom.start(f"simulate {RUN} --dataset sites --out simulated --start-method fork").wait()

    (files / "hold").touch()
    port = free_port()
    serve = f"server {RUN} --clients 3 --port {port} --out served --linger 0 --wait-for-all"

    def client(name):
        own = f"--local-data sites/{name}.pt --test-data test.pt --out kept-{name}"
        return fedloom.start(f"client 127.0.0.1:{port} --task task.py {own}")

    server, clients = fedloom.start(serve), list(map(client, "cba"))
    wait_until((files / "held").exists)
    server.kill()
    clients.pop().kill()
    (files / "hold").unlink()
    for process in fedloom.start(serve), client("a"), *clients:
        process.wait()
    assert hashes(files / "served") == hashes(files / "simulated")

    last, name = metrics(files / "served")[-1], "right" if code is FIT else "loss"
    assert last[f"holdout_{name}"] == metrics(files / "simulated")[-1][f"holdout_{name}"] != ""
    final = (files / "served/model.safetensors").read_bytes()
    kept = [metrics(files / f"kept-{site}")[-1] for site in "abc"]
    assert all((files / f"kept-{site}/model.safetensors").read_bytes() == final for site in "abc")
    assert {row["round"] for row in kept} == {"4"}
    sizes = [int(row["holdout_samples"]) for row in kept]
    mean = statistics.fmean([float(row[f"holdout_{name}"]) for row in kept], sizes)
    assert mean == pytest.approx(float(last[f"holdout_{name}"]))
    scores = json.loads(fedloom.start("evaluate served --json").wait())
    assert scores[name] == float(last[f"test_{name}"])


@pytest.mark.slow
def test_run_simulate_and_sweep_split_one_data_set_alike(fedloom, files):
    (files / "task.py").write_text(HEAD + FIT)
    (files / "sweep.toml").write_text("seeds = [42]")
    given = f"{RUN} --dataset test.pt --clients 2"
    fedloom.start(f"simulate {given} --out simulated").wait()
    fedloom.start(f"run {given} --out ran --rounds 2").wait()
    fedloom.start("simulate --config ran/config.toml --out ran --rounds 4").wait()
    fedloom.start(f"sweep sweep.toml {given} --out swept").wait()
    [cell] = (files / "swept").glob("*/metrics.csv")
    assert hashes(files / "simulated") == hashes(files / "ran") == hashes(cell.parent)


def test_a_failed_trial_names_the_row_only_at_its_site(fedloom, files):
    bad = X.clone()
    bad[77] = torch.nan
    torch.save([bad, Y], files / "bad.pt")
    port = free_port()
    waiting = "--join-timeout 1 --no-wait-for-all"
    server = fedloom.start(f"server {RUN} --clients 3 --port {port} --out served {waiting}")
    join = f"client 127.0.0.1:{port} --task task.py --local-data"
    assert "row 77" in fedloom.start(f"{join} bad.pt --name Leeds").wait(2)
    assert "--task task.py" in fedloom.start(f"client 127.0.0.1:{port}").wait(2)
    for process in [fedloom.start(f"{join} sites/{name}.pt") for name in "ab"]:
        process.wait()
    assert (
        "Never counted: Leeds: it has failed its preflight check: its data has a NaN"
        in server.wait()
    )
    assert "row" not in (files / "served/events.jsonl").read_text()


@pytest.mark.parametrize(
    ("code", "flags", "message"),
    [
        ("x = 1", "", "defines none of model, data"),
        ("\n1 / 0", "", "Cannot import task.py: ZeroDivisionError: division by zero (line 2)"),
        (HEAD, "", "data(None) fails in task.py"),
        (HEAD + "fit = 3", "", "fit should be a function"),
        (HEAD, "--model lenet", "task.py defines one"),
        (HEAD, "--dataset sites --clients 4", "train has 3"),
        (HEAD + "data = lambda path: (TensorDataset(torch.ones(9)),) * 2", "", '{"train": '),
    ],
    ids=range(7),
)
def test_a_wrong_task_is_explained(fedloom, files, code, flags, message):
    (files / "task.py").write_text(code)
    assert message in fedloom.start(f"simulate --task task.py {flags}").wait(2)


def federation(tmp_path, server, *clients):
    """Each one's Result, from threads of this process."""
    port, quiet = free_port(), {"verbose": False, "device": "cpu"}
    run = {"clients": len(clients), "port": port, "rounds": 2, "fraction": 1, "linger": 0}
    run |= {"report": False, "dashboard": False, "out": tmp_path / "run", "wait_for_all": True}
    with ThreadPoolExecutor(1 + len(clients)) as threads:
        calls = [threads.submit(api.serve, net, **quiet | run | server)]
        for place, client in enumerate(clients):
            given = (
                quiet | {"state_dir": tmp_path / f"state-{place}", "reconnect_timeout": 30} | client
            )
            calls.append(threads.submit(api.join, f"127.0.0.1:{port}", net, **given))
        return [call.result() for call in calls]


@pytest.mark.parametrize(
    "secret",
    [
        {"secure_aggregation": True},
        {"dp": "local", "dp_noise_multiplier": 0.01},
        {"dp": "central", "dp_noise_multiplier": 0.01},
    ],
    ids=str,
)
def test_under_privacy_a_site_scores_for_itself_and_sends_nothing(tmp_path, secret):
    clients = ({"data": each, "test": DATA} for each in sites())
    with pytest.warns(UserWarning, match="nobody scores the model"):
        served, *joined = federation(tmp_path, secret | {"holdout": 0.25}, *clients)
    assert not [name for row in served.history for name in row if "holdout" in name]
    assert "Nobody has scored" in events(served.folder, "finish")[0]["message"]
    for site in joined:
        torch.testing.assert_close(
            site.model.state_dict(), served.model.state_dict(), rtol=0, atol=0
        )
        [row] = site.history
        assert (row["round"], site.folder) == (2, None) and 2 <= row["holdout_samples"] <= 18
        assert row["test_accuracy"] == (served.model(X).argmax(1) == Y).double().mean()


def test_a_silent_fit_is_no_stall_and_a_metric_of_the_servers_alone_is_named(tmp_path):
    def fit(model, data, local):
        threading.Event().wait(1.5)
        model[0].bias.data += 1

    server = {"stall_timeout": 0.5, "rounds": 1, "metrics": {"auc": min}}
    with pytest.warns(UserWarning, match="nobody computes the server's metric auc"):
        served, _ = federation(tmp_path, server, {"data": DATA, "fit": fit})
    assert served.history[-1]["participants"] == 1 and not events(served.folder, "leave")


def test_a_late_site_gets_the_model_too_and_earlier_results_are_kept(tmp_path):
    out = tmp_path / "kept"
    out.mkdir()
    (out / "model.safetensors").write_text("of another run")
    served, _ = federation(tmp_path, {"test": DATA}, {"data": DATA})
    _, late = federation(tmp_path, {"test": DATA, "linger": 2}, {"data": DATA, "out": out})
    kept = safetensors.torch.load_file(late.folder / "model.safetensors")
    torch.testing.assert_close(kept, dict(served.model.state_dict()), rtol=0, atol=0)
    assert (out / "earlier-1/model.safetensors").read_text() == "of another run"
    with pytest.raises(api.InputError, match="is a server's run folder"):
        api.join("127.0.0.1:1", net, DATA, out=served.folder)


def test_a_site_that_numbers_its_classes_otherwise_than_the_server_is_left_out(tmp_path):
    test, good, bad = (TensorDataset(X, Y) for _ in range(3))
    test.class_to_idx, bad.class_to_idx = {"cat": 0, "dog": 1}, {"dog": 0}
    port, quiet = free_port(), {"verbose": False, "state_dir": tmp_path}
    run = {
        "clients": 1,
        "port": port,
        "rounds": 1,
        "linger": 0,
        "report": False,
        "dashboard": False,
    }
    with ThreadPoolExecutor(1) as threads:
        server = threads.submit(api.serve, net, test, out=tmp_path / "run", **quiet | run)
        try:
            with pytest.raises(api.InputError, match="class dog has the label 0, and elsewhere 1"):
                api.join(f"127.0.0.1:{port}", net, bad, **quiet)
        finally:
            api.join(f"127.0.0.1:{port}", net, good, **quiet)
    assert not server.result().never_counted
