"""The dashboard, in real Chromium."""

import asyncio
import contextlib
import csv
import http.client
import json
import math
import signal
import socket

import pytest

from fedloom.common.events import Event
from fedloom.common.settings import DashboardSettings
from fedloom.server.monitoring import dashboard
from fedloom.server.monitoring.dashboard.state import page_state
from fedloom.server.monitoring.dashboard.timeline import Timeline
from fedloom.server.monitoring.status import view_of
from support import free_port, metrics
from support.browser import open_page
from support.federation import REGRESSION, Federation, until
from support.tasks import ModelTask

HOSTILE = "<img src=x onerror=alert(1)>[red]"
DIGITS = "--dataset digits --model mlp --out run"


@pytest.fixture
def browser():
    with open_page() as page_and_expect:
        yield page_and_expect


def headline(page):
    names, values = (page.locator(f"#metrics {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def serve(fedloom, page, settings):
    """A server with the page open on it, and the command for a client."""
    port = free_port()
    server = fedloom.start(f"server {DIGITS} --port {port} --linger 0 {settings}")
    page.goto(server.expect(r"Dashboard: (\S+)")[1])
    return server, f"client 127.0.0.1:{port}"


def test_the_page_shows_a_kill_and_a_rejoin_and_follows_a_restart(fedloom, tmp_path, browser):
    page, expect = browser
    port, board = free_port(), free_port()
    command = f"server {DIGITS} --clients 3 --fraction 1 --port {port}"
    command += f" --dashboard-port {board} --linger 0 --rounds"
    server = fedloom.start(command, 100_000)
    page.goto(server.expect(r"Dashboard: (\S+)")[1])
    expect(page.locator("#status")).to_contain_text("0 of 3 connected")

    clients = [fedloom.start(f"client 127.0.0.1:{port} --name", n) for n in (HOSTILE, "b", "c")]
    expect(page.locator("#timeline .counted").first).to_be_attached()
    expect(page.locator("#clients")).to_contain_text(HOSTILE)
    _, *partition = csv.reader((tmp_path / "run/partition.csv").read_text().splitlines())
    held_classes = sum(count != "0" for row in partition for count in row[1:])
    assert page.locator("img").count() == 0
    assert page.locator("#clients .bar i").count() == held_classes > 20

    # The server is killed too, since only the last sixty rounds are shown and these are quick.
    clients[2].kill()
    shard = int(server.expect(r"c \(pid \d+, shard (\d)\) left")[1])
    server.expect(r"left(?s:.*)Round \d+/.* 2 clients")
    server.kill()
    expect(page.locator("#status")).to_contain_text("not answering")
    rounds = len(metrics(tmp_path / "run")) + 2
    server = fedloom.start(command, rounds, "--wait-for-all", "--join-timeout", 2)
    expect(page.locator("#status")).to_contain_text("2 of 3 connected")
    fedloom.start(f"client 127.0.0.1:{port} --name d")
    server.wait()

    expect(page.locator("#status")).to_contain_text(f"Finished {rounds} rounds")
    killed, successor = (page.locator(f"#timeline [data-key='{shard} {name}']") for name in "cd")
    assert "✕" in killed.text_content() and "▲" in successor.text_content()
    assert successor.locator(".restart").count() == 1
    assert killed.locator(".restart.counted, .restart ~ .counted").count() == 0
    accuracy = float(metrics(tmp_path / "run")[-1]["test_accuracy"])
    expect(page.locator("#metrics")).to_contain_text(f"{accuracy:.1%}")
    curve = page.locator("[data-column=test_accuracy]").get_attribute("points")
    assert float(curve.rpartition(",")[2]) == pytest.approx(150 - 140 * accuracy)
    expect(page.locator("#results")).to_contain_text(str((tmp_path / "run").resolve()))
    for width in 1400, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.slow
def test_a_silent_server_is_not_shown_as_training(fedloom, browser):
    page, expect = browser
    server, client = serve(fedloom, page, "--clients 2 --rounds 100000")
    expect(page.locator("#charts")).to_contain_text("Accuracy")
    assert not {"undefined", "NaN"} & set(page.locator("body").inner_text().split())
    fedloom.start(client), fedloom.start(client)
    states = page.locator("#clients td:nth-child(3)")
    for silence in signal.SIGSTOP, signal.SIGKILL:
        expect(page.locator("#metrics")).to_contain_text("Time left")
        server.send(silence)
        expect(page.locator("#status")).to_contain_text("not answering")
        assert states.all_text_contents() == ["unknown", "unknown"]
        assert list(headline(page)) == ["Rounds", "Accuracy", "Loss", "Received", "Sent"]
        if silence == signal.SIGSTOP:
            server.send(signal.SIGCONT)


def test_a_server_that_stops_itself_leaves_the_cause(fedloom, tmp_path, browser):
    page, expect = browser
    server, _ = serve(fedloom, page, "--clients 2")
    expect(page.locator("#charts")).to_contain_text("Accuracy")
    (tmp_path / "run").rename(tmp_path / "moved")
    server.wait(1)
    # Wait for a reconnect, after which the page knows that the server has gone.
    page.wait_for_event("requestfailed")
    expect(page.locator("#status")).to_contain_text("The server has stopped. The run folder")


@pytest.mark.slow
def test_epsilon_is_current_between_evaluations_and_a_seeded_one_is_flagged(
    fedloom, tmp_path, browser
):
    page, expect = browser
    private = "--dp local --dp-noise-multiplier 2 --dp-seeded --eval-every 100000"
    server, client = serve(fedloom, page, f"--clients 2 --rounds 100000 {private}")
    leaver, _ = fedloom.start(client), fedloom.start(client)
    server.expect("Round 3/")
    leaver.kill()
    expect(page.locator("#announcement")).to_have_text("Waiting for clients.")
    expect(page.locator("#metrics")).to_contain_text("Accuracy in round 0")
    spent = float(metrics(tmp_path / "run")[3]["epsilon"])
    assert float(headline(page)["Epsilon (no guarantee)"].replace(",", "")) > 0.99 * spent > 0
    assert len(page.locator("[data-column=epsilon]").get_attribute("points").split()) > 3


@pytest.mark.slow
def test_a_live_page_can_be_read_selected_and_pointed_at(fedloom, tmp_path, browser):
    page, expect = browser
    server, client = serve(fedloom, page, "--clients 2 --rounds 100000")
    clients = [fedloom.start(client), fedloom.start(client)]
    expect(page.locator("#announcement")).to_have_text("Training.")
    page.evaluate("""() => {
      window.heard = 0;
      new MutationObserver(() => heard++).observe(document.querySelector("[role=status]"),
        { childList: true, characterData: true, subtree: true });
    }""")
    for selector in "#introduction", "#log li:last-child", "#clients td:nth-child(2) >> nth=0":
        page.locator(selector).select_text()
        selected = page.evaluate("getSelection().toString()")
        for _ in range(2):
            expect(page).not_to_have_title(page.title())
        assert page.evaluate("getSelection().toString()") == selected != ""
    assert page.evaluate("heard") == 0

    server.expect("Round 61/")
    clients[0].kill()
    expect(page.locator("#announcement")).to_have_text("Waiting for clients.")
    fedloom.start(client)
    server.expect(r"left(?s:.*)joined(?s:.*)Round \d+/")
    clients[1].kill()
    joined = page.locator("#timeline .join.counted").last
    expect(joined).to_be_attached()
    expect(page.locator("#announcement")).to_have_text("Waiting for clients.")
    fill = "node => getComputedStyle(node).backgroundColor"
    assert joined.evaluate(fill) == page.locator(".legend .counted").first.evaluate(fill)

    rows = metrics(tmp_path / "run")
    assert float(headline(page)["Loss"]) == pytest.approx(float(rows[-1]["test_loss"]), rel=0.01)
    picture = page.locator("#charts svg").first
    picture.hover(position={"x": 5, "y": 50})
    first = f"{float(rows[0]['test_accuracy']):.1%}"
    assert page.locator(".tooltip div").all_text_contents() == ["round 0", f"test set: {first}"]
    dashes = "node => getComputedStyle(node).strokeDasharray"
    assert page.locator("[data-column=bytes_down]").evaluate(dashes) != "none"

    page.set_viewport_size({"width": 360, "height": 800})
    assert page.locator("#timeline").evaluate("node => node.parentNode.scrollLeft += 9999") > 0
    assert 0 < page.locator("#timeline tbody th").first.bounding_box()["x"] < 50


def test_a_busy_port_moves_the_page_and_it_only_reads(fedloom):
    with socket.create_server(("127.0.0.1", taken := free_port())):
        server = fedloom.start(f"server {DIGITS} --port 0 --dashboard-port {taken}")
        port = int(server.expect(r"Dashboard: http://127.0.0.1:(\d+)")[1])
    assert taken < port < taken + 20

    def status(method, path, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request(method, path, headers=headers)
        return connection.getresponse().status

    assert status("GET", "/") == status("GET", "/page.js", Host="localhost:1") == 200
    assert (status("POST", "/state"), status("GET", "/../state.py")) == (501, 404)
    assert status("GET", "/state", Host="elsewhere.example") == 403


@pytest.mark.parametrize("broken", ["DashboardServer.start", "Timeline"])
async def test_training_outlives_a_broken_dashboard(tmp_path, monkeypatch, broken):
    monkeypatch.setattr(f"{dashboard.__name__}.{broken}", lambda *_: 1 / 0)
    async with Federation(tmp_path) as federation:
        await federation.clients(3)
        await dashboard.with_dashboard(
            federation.run, DashboardSettings(dashboard_port=0), federation.finish()
        )
        await until(lambda: federation.texts("finish"))
    assert "There is no dashboard" in federation.texts("warning")[0]


async def test_only_a_resumed_run_stays_for_a_page_that_is_still_to_reconnect(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(dashboard, "RECONNECT_SECONDS", 1e6)
    board = DashboardSettings(dashboard_port=free_port())

    async def train(federation):
        await federation.clients(3)
        await federation.finish()

    def first_state():
        connection = http.client.HTTPConnection("127.0.0.1", board.dashboard_port, timeout=60)
        with contextlib.closing(connection):
            connection.request("GET", "/state")
            with connection.getresponse() as lines:
                return next(json.loads(line[5:]) for line in lines if line.startswith(b"data: "))

    async with Federation(tmp_path) as federation:
        await asyncio.wait_for(
            dashboard.with_dashboard(federation.run, board, train(federation)), 60
        )
    async with Federation(tmp_path, rounds=2) as federation:
        staying = asyncio.create_task(
            dashboard.with_dashboard(federation.run, board, train(federation))
        )
        await federation.finish()
        assert (await asyncio.wait([staying], timeout=0.5))[1] == {staying}
        state = await asyncio.to_thread(first_state)
        staying.cancel()
        await asyncio.wait([staying])
    assert state["result"].startswith("Finished 2 rounds")


async def test_scores_without_a_value_are_not_sent_to_the_page(tmp_path):
    scores = {"accuracy": math.nan, "loss": math.inf} | {f"f{n}": n for n in range(10)}
    task = ModelTask(REGRESSION.build_model, REGRESSION.code.loss, evaluate=lambda *_: scores)
    federation = Federation(tmp_path, task=task)
    federation.test.as_user_dataset = list
    async with federation:
        await until(lambda: federation.run.checkpoint.metrics)
        state = page_state(view_of(federation.run), Timeline([]))
    assert (state["metrics"], state["omitted_metrics"]) == ([f"f{n}" for n in range(8)], 2)
    assert "test_accuracy" not in json.dumps(state, allow_nan=False)


OWN_TASK = """
import math, torch
from torch.utils.data import TensorDataset

def model():
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(layer.bias)
    return layer

def data(path):
    rows = torch.ones(20, 2 if str(path) == "wide" else 1)
    return TensorDataset(rows, rows)

def optimizer(parameters):
    return torch.optim.SGD(parameters, lr=1)

def training_step(model, batch):
    model(batch[0])
    return {"loss": -model.bias.sum(), "Rounds": -2}  # A round's one step adds 1 to the bias.

def evaluate(model, data):
    bias = model.bias.item()
    return {"fid": 10 - bias, "auc": math.nan if bias > 1 else 0.5, "accuracy": math.nan}

def on_round(row):
    return row["round"] == 2
"""


@pytest.mark.slow
def test_custom_metrics_a_failed_preflight_check_and_an_early_stop_are_shown(
    fedloom, tmp_path, browser
):
    page, expect = browser
    (tmp_path / "task.py").write_text(OWN_TASK)
    for name in "wide", "many":
        (tmp_path / name).touch()
    port, settings = free_port(), "--clients 2 --min-clients 1 --fraction 1 --join-timeout 1"
    settings += " --no-wait-for-all"
    server = fedloom.start(
        f"server --task task.py --test-data many --rounds 9 --port {port} --linger 0 {settings}"
    )
    client = f"client 127.0.0.1:{port} --task task.py --local-data"
    fedloom.start(client, "wide", "--name", HOSTILE)
    page.goto(server.expect(r"Dashboard: (\S+)")[1])
    expect(page.locator("#never-counted-section")).to_contain_text("Not counted so far")
    fedloom.start(client, "many", "--name", "north")

    expect(page.locator("#status")).to_contain_text("Stopped early after 2 of 9 rounds, as on_")
    expect(page.locator("#never-counted-title")).to_have_text("Never counted")
    absent = page.locator("#never-counted").inner_text()
    assert absent.startswith(f"{HOSTILE}: it has failed its preflight check")
    assert page.locator("img").count() == 0
    assert list(headline(page).items())[:5] == [
        ("Rounds", "2 of 9"),
        ("Loss (training)", "-1.000"),
        ("AUC in round 1", "0.500"),
        ("fid", "8.000"),
        ("Rounds (training)", "-2.000"),
    ]
    titles = page.locator("#charts h2").all_text_contents()
    assert titles == ["Loss", "AUC", "fid", "Rounds", "Traffic in a round"]
    assert len(page.locator("[data-column=test_fid]").get_attribute("points").split()) == 3
    assert "NaN" not in page.locator("#charts").inner_html()
    expect(page.locator("#warnings")).to_contain_text("test AUC has no value in round 2")
    labels = page.locator("#timeline tbody th").all_text_contents()
    assert len(labels) >= 2 and sum(label.endswith(": north") for label in labels) == 1


@pytest.mark.slow
def test_a_table_run_is_shown_from_before_its_schema_to_its_comparison(fedloom, tmp_path, browser):
    page, expect = browser
    for name, extra in ("a", "<i>only here"), ("b", "other"):
        rows = "".join(
            f"{n % 7 + n / 128},{n % 3},{'<b>yes' if n % 7 > 2 else 'no'}\n" for n in range(100)
        )
        (tmp_path / f"{name}.csv").write_text(f"<u>dose,{extra},ill\n{rows}")
    port, settings = free_port(), "--clients 2 --rounds 2 --compare-alone --linger 0 --no-report"
    server = fedloom.start(f"server --target ill --solver sgd {settings} --port {port} --out run")
    page.goto(server.expect(r"Dashboard: (\S+)")[1])
    expect(page.locator("#columns")).to_have_text("The sites have not agreed on them yet.")
    expect(page.locator("#comparison")).to_contain_text("no answer yet")
    for file, name in ("a.csv", HOSTILE), ("b.csv", "north"):
        fedloom.start(f"client 127.0.0.1:{port} --local-data {file} --name", name)

    expect(page.locator("#status")).to_contain_text("Finished 2 rounds")
    expect(page.locator("#columns")).to_contain_text("ill, one of 2 classes: <b>yes, no")
    expect(page.locator("#columns")).to_contain_text("<i>only here")
    assert page.locator("img, u, #columns :is(b, i)").count() == 0
    last = metrics(tmp_path / "run")[-1]
    assert headline(page)["Balanced accuracy"] == f"{float(last['holdout_balanced_accuracy']):.1%}"
    assert float(headline(page)["AUC"]) == pytest.approx(float(last["holdout_auc"]), abs=1e-3)
    sites = list(csv.DictReader((tmp_path / "run/sites.csv").read_text().splitlines()))
    assert {site["site"] for site in sites} == {HOSTILE, "north"}
    for row, site in zip(page.locator("#sites tbody tr").all(), sites, strict=True):
        assert row.locator("th div").all_text_contents() == [
            site["site"],
            f"{site['holdout_samples']} of 100 held out",
        ]
        shown = row.locator("[data-label=Accuracy] div").all_text_contents()
        expected = [f"{float(site[f'accuracy_{way}']):.1%}" for way in ("together", "alone")]
        assert [text.split()[0] for text in shown] == expected
    for width in 1400, 360:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


async def test_the_page_is_told_of_schema_warnings_and_of_why_it_has_no_rows(tmp_path):
    settings = {"target": "ill", "solver": "sgd", "dataset": "private", "compare_alone": True}
    settings["defaults_version"] = 1  # The test's model has no columns whose importance to find.
    async with Federation(tmp_path, secure_aggregation=True, **settings) as federation:
        warning = Event("warning", "Warning: dose differs.", {"about": "schema"})
        joined = Event("join", "", {"client": "north", "shard": 1})
        for event in warning, joined, warning:
            federation.run.events.publish(event)
        state = page_state(view_of(federation.run), Timeline([]))
    assert state["columns"] == {"entries": [], "warnings": ["Warning: dose differs."]}
    assert view_of(federation.run).site_names == ["", "north", ""]
    assert state["comparison"]["rows"] == []
    assert state["comparison"]["text"].startswith("Under secure aggregation only a site sees")
