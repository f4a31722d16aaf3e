"""`run`, `server`, `client` and `status` as real processes, left alone and killed."""

import json
import os
import re
import signal
import sys
import time
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from support import events, free_port, hashes, metrics, wait_until
from support.processes import is_running

SMALL = "--dataset digits --clients 4 --batch-size 16"
ENDLESS = f"{SMALL} --rounds 100000 --out run"
FEDLOOM = Path(sys.executable).with_name("fedloom")


def client_pids(run):
    return list(map(int, run.expect(r"process ids.*: ([\d ]+)\n")[1].split()))


def status(fedloom, address):
    return json.loads(fedloom.start(f"status {address} --json").wait())


def test_a_run_ends_with_its_result_and_its_files_and_is_not_run_twice(fedloom, tmp_path):
    output = fedloom.start(f"run {SMALL} --rounds 12 --fraction 1").wait()
    folder = tmp_path / re.search("are in (runs/digits_a0.5_f1_lr0.01_s42_.{6})\n", output)[1]
    rows = metrics(folder)
    result = f"Finished 12 rounds: test accuracy {float(rows[-1]['test_accuracy']):.1%}"
    assert result in output and float(rows[-1]["test_accuracy"]) > 0.9
    assert "\x1b" not in output and "\r" not in output and " left\n" in output
    assert ",".join(rows[0]).startswith(
        "round,test_accuracy,test_loss,train_loss,participants,dropped,samples,seconds,bytes_up,"
        "bytes_down,model_sha256,lr,local_epochs,fraction,alpha,seed,partition_hash,"
    )
    size = (folder / "model.safetensors").stat().st_size
    assert all(0 < int(rows[1][name]) - 4 * size < 500 for name in ("bytes_up", "bytes_down"))
    assert (folder / "partition.csv").read_text().startswith("shard,0,1,2,3,4,5,6,7,8,9\n0,")

    again = fedloom.start("run --config", folder / "config.toml").wait()
    assert "already finished" in again and "afresh" in again and result in again
    assert metrics(folder) == rows


@pytest.mark.slow
def test_the_bits_are_the_same_under_fork_spawn_and_by_hand_in_any_order(fedloom, tmp_path):
    settings = "--dataset digits --clients 3 --fraction 0.7 --rounds 3"
    fedloom.start(f"run {settings} --out fork").wait()
    spawn = f"run {settings} --start-method spawn --wait-for-all --out spawn"
    fedloom.execute(FEDLOOM, *spawn.split()).wait()

    port = free_port()
    early = fedloom.start(f"client 127.0.0.1:{port}")
    early.expect("Nothing is listening")
    server = fedloom.start(f"server {settings} --port {port} --linger 0 --out hand")
    early.expect("shard 0")
    second = fedloom.start(f"client 127.0.0.1:{port}")
    second.expect("shard 1")
    early.kill()  # So shard 1 is ready first, and shard 0 comes from a replacement.
    server.expect("shard 0. left")
    late = [fedloom.start("client", env={"FEDLOOM_INVITE": f"localhost:{port}"}) for _ in "ab"]
    for process in server, second, *late:
        assert "Finished 3 rounds" in process.wait()

    assert len(set(hashes(tmp_path / "fork"))) == 4
    assert hashes(tmp_path / "fork") == hashes(tmp_path / "spawn") == hashes(tmp_path / "hand")


def test_only_the_default_data_set_falls_back_to_digits(fedloom, tmp_path):
    output = fedloom.start("run --out run").wait()
    assert float(metrics(tmp_path / "run")[-1]["test_accuracy"]) > 0.8
    assert "cifar10 is not in" in output and "Training on digits instead" in output
    for explicit in "run --dataset cifar10", "server --port 0":
        [line] = fedloom.start(explicit).wait(1).splitlines()
        assert "--data-dir" in line and "HF_ENDPOINT" in line


def test_three_of_ten_killed_mid_round_are_noticed_within_a_second(fedloom, tmp_path):
    settings = "--dataset digits --batch-size 64 --fraction 1 --local-epochs 25 --rounds 2"
    run = fedloom.start(f"run {settings} --out run")
    victims = client_pids(run)[:3]
    address = run.expect(r"fedloom client (\S+)")[1]
    wait_until(lambda: {c["state"] for c in status(fedloom, address)["clients"]} == {"training"})
    killed = time.time()
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    run.wait()
    leaves = events(tmp_path / "run", "leave")
    assert sorted(leave["pid"] for leave in leaves) == sorted(victims)
    assert all(datetime.fromisoformat(e["time"]).timestamp() - killed < 1 for e in leaves)
    rows = metrics(tmp_path / "run")
    assert rows[-1]["participants"] == "7" and sum(int(row["dropped"]) for row in rows) > 0


def test_killing_every_client_is_said_and_ends_the_run_resumably(fedloom, tmp_path):
    run = fedloom.start(f"run {ENDLESS} --wait-timeout 2")
    run.expect("Round 2/")
    for pid in client_pids(run):
        os.kill(pid, signal.SIGKILL)
    output = run.wait(1)
    assert "0 of 4 connected" in output and "run the same command to resume" in output
    done = len(metrics(tmp_path / "run")) - 1
    assert (
        f"after round {done} of"
        in fedloom.start(f"run {SMALL} --out run --rounds {done + 1}").wait()
    )


@pytest.mark.slow
def test_a_frozen_client_is_dropped_and_rejoins_by_itself(fedloom, tmp_path):
    run = fedloom.start(f"run {ENDLESS} --fraction 1")
    run.expect("Round 1/")
    pid = client_pids(run)[0]
    os.kill(pid, signal.SIGSTOP)
    shard = run.expect(rf"pid {pid}, shard (\d)\) left: its connection", timeout=15)[1]
    run.expect("3 clients, 1 dropped|Training on 3 of 4")
    os.kill(pid, signal.SIGCONT)
    run.expect(rf"(?s)\) left.*pid {pid}, shard {shard}\) joined.* 4 clients")


@pytest.mark.parametrize(
    ("number", "whole_group", "moment", "method"),
    [
        (signal.SIGINT, True, "Round 1/", "fork"),
        (signal.SIGINT, True, "process ids", "spawn"),
        (signal.SIGTERM, False, "Round 1/", "fork"),
        (signal.SIGKILL, False, "Round 1/", "fork"),
    ],
)
def test_a_signal_leaves_no_traceback_and_no_orphan(fedloom, number, whole_group, moment, method):
    run = fedloom.start(f"run {ENDLESS} --start-method {method}")
    run.expect(moment)
    children = [child.pid for child in psutil.Process(run.pid).children()]
    assert len(children) >= 4
    (os.killpg if whole_group else os.kill)(run.pid, number)
    wait_until(lambda: not any(map(is_running, [run.pid, *children])), timeout=5)
    output = run.wait(-9 if number == signal.SIGKILL else 130)
    assert ("same command to resume" in output) == (number != signal.SIGKILL)


def test_status_a_second_server_and_ctrl_c_by_hand(fedloom, tmp_path):
    port = free_port()
    server = fedloom.start(f"server {ENDLESS} --port {port} --host 0.0.0.0 --advertise 127.0.0.1")
    invite = server.expect(r"fedloom client (\S+)")[1]
    client = fedloom.start("client --invite-file run/invite --name", "[red]\x1b[2Jé")
    client.expect("1 of 4 connected, 1 ready")

    report = status(fedloom, invite.lower())
    assert (report["round"], report["shards"], report["finished"]) == (0, 4, False)
    assert "1 of 4 connected" in report["waiting_for"]
    [entry] = report["clients"]
    assert (entry["pid"], entry["shard"], entry["state"]) == (client.pid, 0, "idle")
    text = fedloom.start(f"status {invite}").wait()
    assert "[red]?[2Jé" in text and text.count("no client") == 3 and "Waiting for clients" in text
    refusal = fedloom.start(f"status 127.0.0.1:{port}").wait(2)
    assert "only clients with an invite" in refusal and "add --own-server" in refusal

    assert "Another server is using run" in fedloom.start(f"server {ENDLESS} --port 0").wait(2)
    for process in client, server:
        process.send(signal.SIGINT)
        process.wait(130, timeout=5)
    assert "Nothing is listening" in fedloom.start(f"status {invite}").wait(1)


def test_the_server_of_a_finished_run_sends_its_clients_home(fedloom):
    port = free_port()
    fedloom.start(f"run {SMALL} --rounds 1").wait()
    client = fedloom.start(f"client 127.0.0.1:{port}")
    client.expect("Nothing is listening")
    assert "already finished" in fedloom.start(f"server {SMALL} --rounds 1 --port {port}").wait()
    assert "Finished 1 round" in client.wait()


def test_a_terminal_gets_the_live_view_and_its_cursor_back(fedloom):
    environment = {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm", "NO_COLOR": "1"}
    run = fedloom.start(f"run {ENDLESS}", env=environment)
    run.expect(r"of 100000 rounds done, about .* left")
    run.expect(rf"client-1 +{client_pids(run)[0]} .*training")
    run.expect(r"Test accuracy \d")
    run.expect(r"client-1 \(pid \d+, shard \d\) joined")
    run.send(signal.SIGINT)
    output = run.wait(130)
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")
