"""A server and clients on separate hosts, over links that fail."""

import subprocess
import sys

import pytest
from torch import nn

from fedloom.common.models import MODELS
from support import events, hashes, metrics

SERVER = "10.77.0.1"
ROUND_TRIP = f"""
import socket, time
for _ in range(2):  # The first also asks for the hardware address.
    began = time.monotonic()
    socket.socket().connect_ex(("{SERVER}", 9))
print(time.monotonic() - began)
"""


def enlarge_the_model():
    MODELS["mlp"] = lambda *_: nn.Sequential(
        nn.Flatten(), nn.Linear(64, 13_000), nn.Linear(13_000, 10)
    )


@pytest.mark.slow
def test_three_invited_clients_finish_through_loss_delay_and_a_cut(lan, tmp_path):
    for number, host in enumerate(["server", "a", "b", "c"], 1):
        lan.add(host, f"10.77.0.{number}")
    lan.run("server", "ip addr add 10.88.0.1/24 dev eth0")
    lan.delay("server", 50)
    assert float(subprocess.check_output([*lan.on("a"), sys.executable, "-c", ROUND_TRIP])) > 0.095
    for host in "server", "a", "b", "c":
        lan.lose(host, 5)

    server = lan.start(
        "server",
        "server --host 0.0.0.0 --dataset digits --model mlp --clients 3 --min-clients 3 "
        "--rounds 3 --linger 10 --out run",
    )
    invites = server.expect(r"one of:\n  fedloom client (\S+)\n  fedloom client (\S+)\n").groups()
    assert [invite.split(":")[0] for invite in invites] == [SERVER, "10.88.0.1"]
    clients = [lan.start(host, f"client {invites[0]} --name {host}") for host in "abc"]
    server.expect("Round 1/")
    lan.run("switch", "ip link set to-c nomaster")  # No reset, and no sign on either host.
    shard = server.expect(r"c \(pid \d+, shard (\d)\) left", timeout=15)[1]
    clients[2].expect("Lost the connection")
    lan.run("switch", "ip link set to-c master lan")
    for process in server, *clients:
        process.wait()

    assert {e["shard"] for e in events(tmp_path / "run", "join") if e["client"] == "c"} == {
        int(shard)
    }
    calm = "run --config run/config.toml --out calm"
    lan.start("server", calm).wait()
    assert hashes(tmp_path / "run") == hashes(tmp_path / "calm")


@pytest.mark.slow
def test_a_slow_link_is_not_a_dead_one(lan, tmp_path):
    lan.add("server", SERVER), lan.add("a", "10.77.0.2")
    lan.throttle("a", "2mbit")
    command = (
        f"server --host {SERVER} --dataset digits --model mlp --clients 1 --rounds 1 --out run"
    )
    server = lan.start("server", command, prepare=enlarge_the_model)
    invite = server.expect(r"fedloom client (\S+)")[1]
    lan.start("a", f"client {invite}", prepare=enlarge_the_model).wait()
    server.wait()
    row = metrics(tmp_path / "run")[-1]
    # Each way takes longer than the 13 s in which a dead link is noticed.
    assert int(row["bytes_up"]) * 8 / 2e6 > 15 and float(row["seconds"]) > 30
    assert events(tmp_path / "run", "leave") == []


def test_a_firewall_and_a_missing_insecure_each_get_their_message(lan):
    lan.add("server", SERVER), lan.add("a", "10.77.0.2")
    command = "server --host 0.0.0.0 --insecure --dataset digits --clients 1 --rounds 1"
    line = lan.start("server", command).expect(r"fedloom (client .*)")[1]
    assert line == f"client {SERVER}:50051 --insecure"
    assert "add --insecure here too" in lan.start("a", f"client {SERVER}").wait(2)
    lan.lose("server", 100)
    client = lan.start("a", line)
    client.expect("No answer from .* firewall")
    lan.lose("server", 0)
    assert "Finished 1 round" in client.wait()
