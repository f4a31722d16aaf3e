"""What the tests share."""

import csv
import json
import os
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def wait_until(condition, what="the condition", timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """A port below the range that the system hands out, so no dialling client takes it."""
    base = 10_000 + os.getpid() % 200 * 100
    while True:
        free_port.count = getattr(free_port, "count", 0) + 1
        port = base + free_port.count % 100
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def free_ports(number):
    """The first of `number` free ports in a row."""
    while True:
        ports = [free_port() for _ in range(number)]
        if ports[-1] - ports[0] == number - 1:
            return ports[0]


def metrics(folder):
    path = Path(folder, "metrics.csv")
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def without_coverage(row):
    """Drop the columns that count the sites behind a partial score. No release wrote them."""
    return {column: value for column, value in row.items() if not column.startswith("sites_")}


def hashes(folder):
    return [row["model_sha256"] for row in metrics(folder)]


def events(folder, kind):
    lines = Path(folder, "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def lacking(reason):
    """Skip for want of a tool, unless this machine is meant to have them all."""
    (pytest.fail if os.environ.get("FEDLOOM_TESTS_REQUIRE_TOOLS") else pytest.skip)(reason)
