"""The dashboard, in real Chromium."""

import http.client
import os
import shutil
import socket

import pytest

from fedloom.common.settings import Board
from fedloom.server.monitoring import dashboard
from support import free_port, lacking, metrics
from support.federation import Federation, until

HOSTILE = "<img src=x onerror=alert(1)>[red]"
OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
]


def browse(fedloom, tmp_path, page, expect):
    port, board = free_port(), free_port()
    command = f"server --dataset digits --clients 3 --fraction 1 --out run --port {port}"
    command += f" --dashboard-port {board} --linger 0 --rounds"
    server = fedloom.start(command, 100_000)
    page.goto(server.expect(r"Dashboard: (\S+)")[1])
    expect(page.locator("#status")).to_contain_text("0 of 3 connected")

    clients = [fedloom.start(f"client 127.0.0.1:{port} --name", n) for n in (HOSTILE, "b", "c")]
    expect(page.locator("#timeline .counted").first).to_be_attached()
    expect(page.locator("#clients")).to_contain_text(HOSTILE)
    assert page.locator("img").count() == 0 and page.locator("#clients .bar i").count() == 30

    # The server is killed too, since only the last sixty rounds are shown and these are quick.
    clients[2].kill()
    shard = int(server.expect(r"c \(pid \d+, shard (\d)\) left")[1])
    server.expect(r"left(?s:.*)Round \d+/.* 2 clients")
    server.kill()
    expect(page.locator("#status")).to_contain_text("not answering")
    rounds = len(metrics(tmp_path / "run")) + 2
    fedloom.start(f"client 127.0.0.1:{port} --name d")
    fedloom.start(command, rounds, "--wait-for-all", "--join-timeout", 2).wait()

    expect(page.locator("#status")).to_contain_text(f"Finished {rounds} rounds")
    row = page.locator("#timeline tbody tr").nth(shard)
    assert "▲" in row.text_content().rpartition("✕")[2] and "✕" in row.text_content()
    assert row.locator(".restart").count() == 1
    accuracy = float(metrics(tmp_path / "run")[-1]["test_accuracy"])
    expect(page.locator("#figures")).to_contain_text(f"{accuracy:.1%}")
    curve = page.locator("[data-column=test_accuracy]").get_attribute("points")
    assert float(curve.rpartition(",")[2]) == pytest.approx(150 - 140 * accuracy)
    for width in 1400, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_page_shows_a_kill_and_a_rejoin_and_follows_a_restart(fedloom, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := os.environ.get("FEDLOOM_TESTS_CHROMIUM") or shutil.which("chromium")):
        lacking("chromium is not installed")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
        faults, asked = [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: asked.append(request.url))
        browse(fedloom, tmp_path, page, playwright.expect)
    assert faults == [] and all(url.startswith("http://127.0.0.1:") for url in asked)


def test_a_busy_port_moves_the_page_and_it_only_reads(fedloom):
    with socket.create_server(("127.0.0.1", taken := free_port())):
        server = fedloom.start(f"server --dataset digits --port 0 --dashboard-port {taken}")
        port = int(server.expect(r"Dashboard: http://127.0.0.1:(\d+)")[1])
    assert taken < port < taken + 20

    def status(method, path, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, headers=headers)
        return connection.getresponse().status

    assert status("GET", "/") == status("GET", "/page.js", Host="localhost:1") == 200
    assert (status("POST", "/state"), status("GET", "/../state.py")) == (501, 404)
    assert status("GET", "/state", Host="elsewhere.example") == 403


@pytest.mark.parametrize("broken", ["Site.open", "Timeline"])
async def test_training_outlives_a_broken_dashboard(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(f"{dashboard.__name__}.{broken}", lambda *_: 1 / 0)
    async with Federation(tmp_path) as federation:
        await federation.clients(3)
        await dashboard.shown(federation.run, Board(dashboard_port=0), federation.finish())
        await until(lambda: federation.texts("finish"))
    assert "There is no dashboard" in federation.texts("warning")[0]
