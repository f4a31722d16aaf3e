"""A room of people around one server: starting by hand, watching, and stopping when it is flat."""

import asyncio
import os
import signal
import sys
from functools import partial

import pytest

from fedloom.common.errors import InputError
from fedloom.common.settings import RoundSettings
from fedloom.server.evaluation.scores import early_stop_reason
from support import events, free_port, hashes, metrics
from support.federation import Federation, federate, until
from support.processes import read_from

DIGITS = "--dataset digits --model mlp"


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_enter_starts_with_whoever_is_there_and_their_names_differ(fedloom, tmp_path):
    (keys, terminal), port = os.openpty(), free_port()
    command = f"server {DIGITS} --clients 30 --wait-for-all --rounds 1 --port {port} --out run"
    server = fedloom.start(command, prepare=partial(read_from, os.ttyname(terminal)))
    server.expect("Press Enter")
    os.write(keys, b"\n")
    server.expect("Too few clients have joined: a round needs 2")
    for _ in range(2):
        fedloom.start(f"client 127.0.0.1:{port}")
    server.expect("2 of 30 connected, 2 ready.*press Enter in the server's terminal")
    os.write(keys, b"\n")
    lines = server.wait().splitlines()
    assert metrics(tmp_path / "run")[1]["participants"] == "2"
    assert len({event["client"] for event in events(tmp_path / "run", "join")}) == 2
    assert lines[-1] == "Staying for 3 s, to tell late clients that it is finished."


async def test_a_pause_follows_each_round_but_the_last_and_changes_no_bit(tmp_path, monkeypatch):
    sleep, pauses = asyncio.sleep, []

    async def noting(seconds):
        if seconds == 777:
            pauses.append(len(metrics(tmp_path / "slow")) - 1)
        await sleep(0 if seconds == 777 else seconds)

    monkeypatch.setattr(asyncio, "sleep", noting)
    await federate(tmp_path / "slow", rounds=3, round_pause=777)
    await federate(tmp_path / "quick", rounds=3)
    assert pauses == [1, 2] and hashes(tmp_path / "slow") == hashes(tmp_path / "quick")


@pytest.mark.parametrize(
    "accuracies, last",
    [
        ([1, 3, 2, 3, 9], 3),
        ([1, 3, 2, 4, 4, 1, 9], 5),
        ([5, None, 4, None, 4, 9], 4),
        ([1, 2, 3], None),
    ],
)
def test_patience_counts_evaluations_since_the_first_best(accuracies, last):
    rows = [
        {"round": number} | ({"test_accuracy": a / 10, "test_loss": 1} if a else {})
        for number, a in enumerate(accuracies)
    ]
    ends = (
        n for n in range(len(rows)) if early_stop_reason(RoundSettings(patience=2), rows[: n + 1])
    )
    assert next(ends, None) == last


def test_a_run_that_no_longer_improves_stops_and_stays_stopped(fedloom, tmp_path):
    command = f"simulate {DIGITS} --batch-size 8 --patience 2 --out run --rounds"
    output = fedloom.start(command, 500).wait()
    scores = [float(row["test_accuracy"]) for row in metrics(tmp_path / "run")]
    best = scores.index(max(scores))
    assert len(scores) == best + 3 and f"no gain on round {best} in 2 evaluations" in output
    assert (
        "Stopped early after"
        in fedloom.start("report run").wait() + (tmp_path / "run/report.html").read_text()
    )
    again = fedloom.start(command, 600).wait()
    assert "already finished" in again and "Raise --rounds" not in again


async def test_patience_without_any_scores_is_refused(tmp_path):
    federation = Federation(tmp_path, patience=3)
    federation.test = None
    with pytest.raises(InputError, match="patience needs scores"):
        await federation.__aenter__()


async def test_after_a_kill_no_hint_leads_to_another_run(tmp_path):
    async with Federation(tmp_path, rounds=10**6) as federation:
        first, *_ = await federation.clients(3)
        await until(lambda: federation.run.checkpoint.state.round)
        first.cancel()
        await until(lambda: federation.texts("coverage"))
        await federation.clients(1)
        await until(lambda: federation.texts("covered"))
    [text] = federation.texts("coverage")
    assert "2 of 3 shards" in text and "FEDLOOM_CLIENTS" not in text
    assert any(len(event.get("unready_shards", ())) == 1 for event in events(tmp_path, "round"))


@pytest.mark.skipif(sys.platform == "win32", reason="it freezes a process")
def test_a_client_that_misses_the_end_reads_it_beside_the_invite_file(fedloom, tmp_path):
    flags = f"--invite-file invite {DIGITS} --clients 1 --port {free_port()} --linger 0 --out run"
    server = fedloom.start(f"server {flags} --rounds 100000")
    client = fedloom.start("client --invite-file invite")
    server.expect("Round 2/")
    client.send(signal.SIGSTOP)
    server.kill()
    fedloom.start(f"server {flags} --rounds 1").wait()
    client.send(signal.SIGCONT)
    assert "Finished" in client.wait(timeout=60)
    # One that has not met that run may be early for the next.
    assert "Giving up" in fedloom.start("client --invite-file invite --reconnect-timeout 0.1").wait(
        1
    )
