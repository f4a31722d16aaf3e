"""A site tells the server why it leaves, and under DP nothing that depends on its records."""

import asyncio
import html
import json
import signal
from pathlib import Path

import pytest
import torch

from fedloom.client.leaving import reason_for
from fedloom.client.privacy.ledger import Ledger
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.leave_reasons import LeaveReason
from fedloom.common.settings import Experiment, PrivacyTerms
from fedloom.common.statement.sent_items import RunFacts, sent_items
from fedloom.proto import federation_pb2 as pb
from fedloom.server.monitoring import status
from support import events, free_port
from support.federation import Federation, until
from support.proxy import Proxy, filled
from support.tables import clinics, patients, save

SERVER = "server --target ill --solver sgd --no-dashboard --out run --linger 0"
LOCAL = {"dp": "local", "dp_noise_multiplier": 4.2}


def reasons(federation):
    return [event.fields["reason"] for event in federation.events if event.kind == "leave"]


def raised_by(work):
    """Return the InputError in which fedloom would wrap the exception of `work`."""
    try:
        try:
            work()
        except Exception as error:
            raise InputError("It fails.", leave_reason=LeaveReason.CODE_FAILED) from error
    except InputError as wrapped:
        return wrapped


def test_each_reason_is_on_the_wire_and_has_a_text():
    assert pb.Leave.Reason.keys() == [reason.name for reason in LeaveReason]
    assert len({reason.text for reason in LeaveReason}) == len(LeaveReason)
    assert [field.name for field in pb.Leave.DESCRIPTOR.fields] == ["reason"]
    assert "leave" in [item.fields for item in sent_items(Experiment.from_values({}), RunFacts())]


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda: 1 / 0, "code_failed"),
        (lambda: __import__("no_such_decoder"), "missing_package"),
        (Path("no-such-image.png").read_bytes, "missing_file"),
        (lambda: torch.empty(1 << 60, dtype=torch.uint8), "out_of_memory"),
    ],
)
def test_what_one_record_could_cause_is_withheld_under_dp(work, reason):
    assert reason_for(raised_by(work), has_dp=False) == reason
    assert reason_for(raised_by(work), has_dp=True) == "withheld"


async def test_an_unknown_reason_is_harmless_and_a_lost_connection_has_none(tmp_path):
    async with Federation(tmp_path / "run") as federation:
        async with federation.scripted(name="newer") as newer:
            await newer.send(leave=pb.Leave(reason=999))
            await newer.next("goodbye")
        async with federation.scripted(name="killed"):
            await until(lambda: federation.run.client_manager.coordinator.ready)
        await until(lambda: len(reasons(federation)) == 2)
        assert reasons(federation) == ["other", ""]
        assert [each.describe() for each in status.snapshot(federation.run).departures] == [
            f"newer left before round 1 was complete: {LeaveReason.OTHER.text}.",
            "killed left before round 1 was complete: its connection closed or went silent.",
        ]
        assert not status.snapshot_for_site(federation.run, None).departures
        await federation.clients(3)
        await federation.finish()


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "reason"), [({}, "other"), (LOCAL, "withheld")])
async def test_an_error_in_training_is_in_the_error_of_the_run(tmp_path, settings, reason):
    def refuse():
        raise InputError("Row 7 is wrong.")

    settings = settings | {"min_clients": 2, "wait_timeout": 1}
    async with Federation(tmp_path / "run", (20, 30), **settings) as federation:
        federation.shards[0].before_batch = refuse
        await federation.clients(1, name="north"), await federation.clients(1)
        with pytest.raises(FedloomError, match=r"north left before round 1 .*: it had an error"):
            await federation.finish()
    assert reasons(federation) == [reason]
    assert "Row 7" not in (tmp_path / "run/events.jsonl").read_text()


async def test_central_dp_names_no_site_that_has_left(tmp_path):
    settings = {"dp": "central", "dp_noise_multiplier": 1}
    async with Federation(tmp_path / "run", **settings) as federation:
        with pytest.raises(FedloomError, match="requires secure-aggregation"):
            await federation.client(name="north", require="secure-aggregation")
        assert not status.snapshot(federation.run).departures
    assert "north" not in (tmp_path / "run/events.jsonl").read_text()


async def test_a_site_learns_on_joining_how_far_its_budget_goes(tmp_path):
    # Two uploads cost epsilon 2.75, and three cost 3.44.
    terms = PrivacyTerms(dp_budget=3, dp_ledger=tmp_path / "ledger")
    async with Federation(tmp_path / "first", rounds=5, **LOCAL) as federation:
        federation.ledgers[0] = Ledger(terms)
        await federation.clients(1, name="north")
        await until(lambda: "covers 2 rounds of training" in " ".join(federation.said))
        assert not federation.sent and "has 5 rounds left" in " ".join(federation.said)
        await federation.clients(2)
        await federation.finish()
    departure = federation.run.participation_record.departures["north"]
    assert (departure.round, departure.reason) == (2, "budget_spent")

    async with Federation(tmp_path / "second", dp="local", dp_epsilon=3) as federation:
        federation.ledgers[0] = Ledger(terms)
        await asyncio.wait_for(federation.client(), 60)
    assert reasons(federation) == ["budget_spent"] and not federation.sent


@pytest.mark.slow
def test_the_reasons_of_real_sites_reach_the_terminal_the_status_and_the_report(fedloom, tmp_path):
    clinics(tmp_path / "sites")
    columns = patients(60, 5)
    save(
        tmp_path / "renamed.csv", {name.replace("ill", "zoster"): v for name, v in columns.items()}
    )
    save(tmp_path / "tiny.csv", patients(3, 1))
    port = free_port()
    flags = "--clients 3 --min-clients 3 --rounds 999 --round-pause 0.2 --wait-timeout 4 --report"
    server = fedloom.start(f"{SERVER} --port {port} {flags}")

    def site(name, flags):
        return fedloom.start(f"client 127.0.0.1:{port} --name {name} {flags}")

    expected = {
        "renamed": ("--local-data renamed.csv", 2, "missing_column"),
        "typo": ("--local-data nowhere.csv", 2, "missing_file"),
        "bare": ("", 2, "wrong_files"),
        "tiny": ("--local-data tiny.csv", 2, "too_few_rows"),
        "strict": ("--local-data sites/a.csv --require dp --dp-budget 1", 1, "unmet_terms"),
    }
    for name, (flags, exit_status, _) in expected.items():
        site(name, flags).wait(exit_status)
    shown = fedloom.start(f"status 127.0.0.1:{port}").wait()
    assert "renamed left before round 1 was complete: its table lacks a column" in shown
    listed = json.loads(fedloom.start(f"status 127.0.0.1:{port} --json").wait())["departures"]
    assert [each["client"] for each in listed] == list(expected)

    a, b, _ = (site(name, f"--local-data sites/{name}.csv") for name in "abc")
    server.expect("Round 2/")
    a.send(signal.SIGTERM), a.wait(130), b.kill()
    error = server.wait(1).splitlines()[-1]
    assert ": its user stopped it. b left after round" in error and error.endswith("went silent.")
    given = {event["client"]: event["reason"] for event in events(tmp_path / "run", "leave")}
    assert given == {name: each[2] for name, each in expected.items()} | {"a": "stopped", "b": ""}
    report = html.unescape((tmp_path / "run/report.html").read_text(encoding="utf-8"))
    assert "Failed after" in report and "its user stopped it" in report
    assert "zoster" not in server.output + report


@pytest.mark.slow
def test_under_dp_all_faults_in_the_data_look_the_same_on_the_wire(fedloom, tmp_path):
    columns = patients(60, 5)
    save(tmp_path / "public.csv", columns)
    save(tmp_path / "column.csv", {name: v for name, v in columns.items() if name != "age"})
    save(tmp_path / "class.csv", columns | {"ill": ["Dead", *columns["ill"][1:]]})
    save(tmp_path / "tiny.csv", patients(3, 1))
    port = free_port()
    flags = "--clients 1 --test-data public.csv --dp local --dp-noise-multiplier 1"
    fedloom.start(f"{SERVER} --port {port} {flags}").expect("Waiting for clients")
    proxy = Proxy(port)
    sent = {}
    try:
        for name in "column", "class", "tiny", "nowhere":
            proxy.up.clear()
            fedloom.start(f"client 127.0.0.1:{proxy.port} --local-data {name}.csv").wait(2)
            messages = map(pb.ClientMessage.FromString, proxy.up[1:])  # The first is the Hello.
            sent[name] = [field for message in messages for field in filled(message)]
    finally:
        proxy.server.stop(0)
    assert sent.pop("nowhere") == [("leave.reason", pb.Leave.MISSING_FILE)]
    assert list(sent.values()) == 3 * [[("leave.reason", pb.Leave.WITHHELD)]]


FAILING_MODEL = """
from torch import nn

class Net(nn.Linear):
    calls = 0

    def forward(self, images):
        Net.calls += self.training
        if Net.calls > 20:  # After the preflight check.
            raise ZeroDivisionError
        return super().forward(images.flatten(1))

def build():
    return Net(64, 10)
"""


@pytest.mark.slow
def test_under_dp_the_server_does_not_learn_what_training_raised(fedloom, tmp_path):
    (tmp_path / "net.py").write_text(FAILING_MODEL)
    port = free_port()
    flags = "--dataset digits --clients 1 --model net.py:build --dp local --dp-noise-multiplier 1"
    server = fedloom.start(f"server --port {port} --no-dashboard --out run {flags}")
    server.expect("Waiting for clients")
    client = fedloom.start(f"client 127.0.0.1:{port} --model net.py:build")
    client.expect("failed: ZeroDivisionError")
    server.expect("under DP only its own terminal shows")
    assert "ZeroDivisionError" not in server.output + (tmp_path / "run/events.jsonl").read_text()
