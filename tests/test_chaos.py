"""Real processes, killed and frozen at random. `make chaos` runs the long form."""

import os
import random
import signal
import time

import pytest

from support import events, free_port, hashes, metrics, wait_until

pytestmark = pytest.mark.slow

LONG = os.environ.get("FEDLOOM_TESTS_CHAOS") == "long"
SETTINGS = "--dataset digits --clients 4 --batch-size 16"


def test_killing_the_server_at_any_moment_changes_no_bit(fedloom, tmp_path):
    rng, port, out = random.Random(1), free_port(), tmp_path / "run"
    command = f"server {SETTINGS} --port {port} --out run --rounds"
    clients = [fedloom.start(f"client 127.0.0.1:{port}") for _ in range(4)]
    for kill in range(20):
        server, before = fedloom.start(command, 100_000), len(metrics(out))
        if kill % 4 == 0:  # while it starts, and while clients join
            server.expect("Run folder")
            time.sleep(rng.uniform(0, 0.5))
        elif kill % 4 == 1:  # inside the writing of a checkpoint or of a result
            server.expect("Round [1-9]")
            deadline = time.monotonic() + 10
            while not any(out.glob(".*.tmp")) and time.monotonic() < deadline:
                pass
        else:
            wait_until(lambda before=before: len(metrics(out)) > max(before, 1))
            time.sleep(rng.uniform(0, 3 if LONG else 0.3))
        assert server.poll() is None, server.output
        server.kill()
        assert len(metrics(out)) >= before

    rounds = len(metrics(out)) + 2
    for process in fedloom.start(command, rounds), *clients:
        process.wait()
    fedloom.start(f"run {SETTINGS} --out calm --rounds", rounds).wait()
    assert [int(row["round"]) for row in metrics(out)] == list(range(rounds + 1))
    assert hashes(out) == hashes(tmp_path / "calm")
    assert len({(join["pid"], join["shard"]) for join in events(out, "join")[4:]}) == 4


def test_scaffold_keeps_its_bits_while_its_server_and_its_clients_are_killed(fedloom, tmp_path):
    rng, port, out = random.Random(3), free_port(), tmp_path / "run"
    # With a quorum of all four, a death costs a try and changes no round's participants.
    settings = f"{SETTINGS} --strategy scaffold --fraction 1 --min-clients 4 --rounds"
    server = f"server --port {port} --out run --linger 5 {settings}"
    commands = [f"{server} 100000", *[f"client 127.0.0.1:{port}"] * 4]
    processes = list(map(fedloom.start, commands))
    for blow in range(40 if LONG else 6):
        before = len(metrics(out))
        wait_until(lambda before=before: len(metrics(out)) > max(before, 1))
        time.sleep(rng.uniform(0, 0.3))
        victims = rng.sample(range(5), 5 if blow % 6 == 5 else rng.randint(1, 2))
        for victim in victims:
            assert processes[victim].poll() is None, processes[victim].output
            processes[victim].kill()
        for victim in victims:
            processes[victim] = fedloom.start(commands[victim])

    processes[0].kill()
    rounds = len(metrics(out)) + 2
    for process in fedloom.start(server, rounds), *processes[1:]:
        process.wait()
    fedloom.start(f"simulate --out calm {settings}", rounds).wait()
    assert hashes(out) == hashes(tmp_path / "calm") and len(hashes(out)) == rounds + 1
    assert not events(out, "lost_state")


def test_a_run_finishes_through_random_kills_and_freezes(fedloom, tmp_path):
    rng, port, out = random.Random(2), free_port(), tmp_path / "run"
    server = f"server {SETTINGS} --port {port} --out run --join-timeout 2 --linger 5"
    server += " --strategy scaffold --rounds"
    commands = [f"{server} 100000", *[f"client 127.0.0.1:{port}"] * 5]
    processes = list(map(fedloom.start, commands))
    processes[0].expect("Round 1/")
    for _ in range(80 if LONG else 12):
        victim = rng.randrange(len(processes))
        assert processes[victim].poll() is None, processes[victim].output
        if rng.random() < 0.6:
            processes[victim].kill()
            processes[victim] = fedloom.start(commands[victim])
        else:
            processes[victim].send(signal.SIGSTOP)
            time.sleep(rng.choice([0.5, 2, 16] if LONG else [0.5, 1]))  # 16 s outlasts the pings
            processes[victim].send(signal.SIGCONT)
        time.sleep(rng.uniform(0, 1))

    # The run was endless so that no blow could come too late. It now gets an end.
    reached = len(metrics(out))
    wait_until(lambda: len(metrics(out)) > reached + 2, "rounds after the last blow")
    processes[0].kill()
    rounds = len(metrics(out)) + 25
    for process in fedloom.start(server, rounds), *processes[1:]:
        process.wait()
    rows = metrics(out)
    assert [int(row["round"]) for row in rows] == list(range(rounds + 1))
    assert all(int(row["participants"]) >= 2 for row in rows[1:])
    assert max(float(row["test_accuracy"]) for row in rows) > 0.9
    assert not events(out, "lost_state")
    assert not any("Traceback" in process.output for process in fedloom.started)
