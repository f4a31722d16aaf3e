"""What the dashboard is told about a run, checked without a browser."""

import contextlib
import dataclasses
import math
import os
import socket
from urllib.parse import urlsplit

import pytest

from fedloom.common.events import Event
from fedloom.common.settings import CUSTOM, DashboardSettings, StrategySettings
from fedloom.common.strategies import FedAvg
from fedloom.proto import federation_pb2 as pb
from fedloom.server.coordination.participation_record import ParticipationRecord
from fedloom.server.monitoring import dashboard, status
from fedloom.server.monitoring.dashboard.state import page_state
from fedloom.server.monitoring.dashboard.timeline import Timeline
from fedloom.server.storage.event_log import read_events
from support import free_port
from support.federation import REGRESSION, Federation, line, until
from support.tasks import ModelTask


def state_of(federation):
    run = federation.run
    timeline = Timeline(federation.events)
    return page_state(status.view_of(run), timeline)


def counted_rounds(state):
    rounds = [each["round"] for each in state["timeline"]["rounds"]]
    return {
        (row["shard"], row["name"]): [
            number for number, cell in zip(rounds, row["cells"], strict=True) if "counted" in cell
        ]
        for row in state["timeline"]["rows"]
    }


def samples(state):
    return {client["name"]: client["samples"] for client in state["clients"] + state["absent"]}


async def train(*scripts):
    for script in scripts:
        await script.upload(await script.request())


async def test_rounds_and_samples_stay_with_their_site_through_a_takeover_and_a_restart(tmp_path):
    settings = {"sizes": (20, 30), "dataset": "private", "holdout": 0, "rounds": 9}
    async with Federation(tmp_path, **settings) as federation, contextlib.AsyncExitStack() as stack:
        coordinator = federation.run.client_manager.coordinator
        north = await stack.enter_async_context(federation.scripted(name="north"))
        async with federation.scripted(name="south") as south:
            await train(north, south, south)
            await until(lambda: coordinator.ready[1].state == "idle")
        await until(lambda: federation.texts("leave"))
        assert samples(state_of(federation)) == {"north": 20, "south": 30}

        async with federation.scripted(name="lost", ready=False) as lost:
            await lost.next("welcome")
            assert samples(state_of(federation)) == {"north": 20, "lost": 0}
        await until(lambda: len(federation.texts("leave")) == 2)

        # South has sent its update for round 2, which ends only after east has taken its shard.
        federation.shards[1] = line(45, 1)
        east = await stack.enter_async_context(federation.scripted(name="east"))
        await until(lambda: len(coordinator.ready) == 2)
        await train(north, north, east)
        await until(lambda: len(federation.texts("round")) == 4)
        before = state_of(federation)
    expected = {(0, "north"): [1, 2, 3], (1, "south"): [1, 2], (1, "lost"): [], (1, "east"): [3]}
    assert counted_rounds(before) == expected

    async with Federation(tmp_path, **settings) as federation:
        await until(lambda: federation.texts("resume"))
        after = page_state(status.view_of(federation.run), Timeline(read_events(tmp_path)))
        for_a_site = status.snapshot_for_site(federation.run, None)
    assert counted_rounds(after) == expected
    assert samples(after) == samples(before) == {"north": 20, "east": 45}
    assert after["run_key"] == before["run_key"] and not for_a_site.absent


async def test_a_site_that_has_trained_keeps_its_name_if_it_fails_to_load_again(tmp_path):
    settings = {"sizes": (20, 30), "dataset": "private", "holdout": 0, "rounds": 9}
    async with (
        Federation(tmp_path, **settings) as federation,
        federation.scripted(name="north") as north,
    ):
        async with federation.scripted(name="south") as south:
            await train(north, south)
            await until(lambda: len(federation.texts("round")) == 2)
        await until(lambda: federation.texts("leave"))
        async with federation.scripted(name="south", ready=False) as south:
            await south.next("welcome")
            await south.send(leave=pb.Leave(reason=pb.Leave.MISSING_FILE))
            await south.next("goodbye")
    assert ParticipationRecord.replay(2, read_events(tmp_path)).client_name(1) == "south"


async def test_no_time_left_is_given_while_a_round_is_stalled_or_clients_are_missing(tmp_path):
    async with Federation(tmp_path, sizes=(20,), rounds=9) as federation:
        run = federation.run
        async with federation.scripted() as script:
            await train(script)
            await script.request()
            assert status.seconds_left(run) == pytest.approx(8 * run.state.metrics[1]["seconds"])
            run.participation_record.round_began -= 600
            assert status.seconds_left(run) is None
            run.participation_record.round_began += 600
        await until(lambda: state_of(federation)["lacks_clients"])
        assert status.seconds_left(run) is None


@pytest.mark.parametrize(
    ("seconds", "eval_every", "mean"),
    [
        ([2, 2, 300, 2], 1, 2),
        ([300, 2], 1, 2),
        ([2, 30, 2, 30], 1, 16),  # A slow client is sampled again and again.
        ([2, 2, 2, 30], 4, 9),  # Scoring is slow, and it will be again.
        ([2, 300, 2, 30], 4, 9),
    ],
)
async def test_a_stall_that_is_over_does_not_count_in_the_time_left(
    tmp_path, seconds, eval_every, mean
):
    async with Federation(tmp_path, sizes=(20,), rounds=9, eval_every=eval_every) as federation:
        run = federation.run
        async with federation.scripted() as script:
            await train(*[script] * len(seconds))
            await script.request()
            for row, duration in zip(run.checkpoint.metrics[1:], seconds, strict=True):
                row["seconds"] = duration
            assert status.seconds_left(run) == pytest.approx((9 - len(seconds)) * mean)
            run.participation_record.round_began -= 100  # The next stall is noticed too.
            assert status.seconds_left(run) is None


@pytest.mark.parametrize("restart", [False, True])
async def test_a_warning_goes_once_its_cause_has_gone(tmp_path, monkeypatch, restart):
    monkeypatch.setattr(ModelTask, "accepts_user_code", True)
    scores = {"loss": 1.0, "fid": math.nan}
    task = ModelTask(REGRESSION.build_model, REGRESSION.code.loss, evaluate=lambda *_: dict(scores))

    def federation_of(rounds):
        federation = Federation(tmp_path, task=task, rounds=rounds)
        federation.test.as_user_dataset = list
        return federation

    def mentions(state):
        texts = *state["warnings"], *(each["text"] for each in state["log"])
        return sum("fid has no value" in text for text in texts)

    async with contextlib.AsyncExitStack() as stack:
        federation = await stack.enter_async_context(federation_of(1))
        await until(lambda: federation.texts("warning"))
        assert mentions(state_of(federation)) == 2
        if restart:
            await stack.aclose()
            federation = await stack.enter_async_context(federation_of(1))
            assert len(state_of(federation)["warnings"]) == 1
        scores["fid"] = 3.0
        await federation.clients(3)
        await federation.finish()
        assert mentions(state_of(federation)) == 0
    assert not ParticipationRecord.replay(3, read_events(tmp_path)).score_warnings


def test_warnings_about_a_site_go_when_it_is_asked_again_or_is_replaced():
    def warning(symptom):
        return Event("warning", symptom, {"about": "scores", "symptom": symptom})

    def client(kind, name, shard, **fields):
        return Event(kind, "", {"client": name, "shard": shard, **fields})

    record = ParticipationRecord.replay(2, [warning("not compared"), warning("twice 0 1")])
    record.on_event(Event("comparing", ""))
    assert list(record.score_warnings) == ["twice 0 1"]
    for event in (
        client("join", "south", 1),
        client("refusal", "south", 1, cause="it is late"),
        client("leave", "south", 1),
        client("join", "east", 1),
    ):
        record.on_event(event)
    assert not record.score_warnings
    assert record.never_counted(1) == {"south": "it is late"}


async def test_the_log_drops_a_missing_site_once_the_round_has_its_answer(tmp_path):
    timeline = Timeline([Event("retry", "Shard 1 has not answered."), Event("coverage", "2 of 3")])
    async with Federation(tmp_path) as federation:
        view = status.view_of(federation.run)
    assert len(timeline.log(view)) == 2
    timeline.on_event(Event("round", "", {"round": 1}))
    timeline.on_event(Event("covered", "Every shard now has a client."))
    assert [each["kind"] for each in timeline.log(view)] == ["covered"]


async def test_a_file_is_named_only_while_it_exists_and_is_current(tmp_path):
    async with Federation(tmp_path) as federation:
        await until(lambda: federation.texts("round"))
        assert not state_of(federation)["files"]
        await federation.clients(3)
        await federation.finish()
        assert state_of(federation)["files"] == ["model.safetensors", "metrics.csv"]
        report = tmp_path / "report.html"
        report.touch()
        (tmp_path / "metrics.csv").unlink()
        assert state_of(federation)["files"] == ["report.html", "model.safetensors"]
        os.utime(report, (0, 0))
        assert state_of(federation)["files"] == ["model.safetensors"]


async def test_a_restarted_run_returns_to_its_port_or_says_that_it_has_moved(tmp_path):
    async def start(port):
        async with Federation(tmp_path) as federation:
            announced = until(lambda: federation.texts("dashboard"))
            settings = DashboardSettings(dashboard_port=port)
            await dashboard.with_dashboard(federation.run, settings, announced)
        [text] = federation.texts("dashboard")
        return urlsplit(text.split()[1]).port, text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dashboard, "RECONNECT_SECONDS", 0)
        with socket.create_server(("127.0.0.1", requested := free_port())):
            first, _ = await start(requested)
        assert first != requested
        assert await start(requested) == (first, f"Dashboard: http://127.0.0.1:{first}")
        with socket.create_server(("127.0.0.1", first)):
            moved, text = await start(requested)
        assert moved == requested and f"port {first} is now in use" in text
        assert (await start(chosen := free_port()))[0] == chosen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["central", "local", "record"])
async def test_a_private_run_gives_its_budget(tmp_path, kind):
    privacy = {"dp": kind, "dp_epsilon": 8, "dp_delta": 1e-6}
    async with Federation(tmp_path, rounds=2, round_pause=600, **privacy) as federation:
        await federation.clients(3)
        await until(lambda: len(federation.texts("round")) == 2)
        budget = state_of(federation)["budget"]
        spent = federation.run.checkpoint.metrics[1]["epsilon"]
    assert 0 < spent < 8
    assert budget == {
        "label": "Epsilon spent",
        "spent": f"{spent:.3f}",
        "limit": "8",
        "delta": "1e-06",
    }


async def test_the_introduction_names_the_strategy_and_its_options(tmp_path):
    async with Federation(tmp_path, strategy="fedprox", mu=0.5) as federation:
        assert "The strategy is fedprox, with mu=0.5." in state_of(federation)["introduction"]


async def test_the_introduction_leaves_out_settings_that_a_strategy_does_not_have(tmp_path):
    class Mine(FedAvg):
        settings_read = ("mu", "lr")

    class Bare(Mine):
        def __init__(self):
            pass

    for strategy, details in (Mine(StrategySettings(mu=0.5)), ", with mu=0.5"), (Bare(), ""):
        name = type(strategy).__name__
        async with Federation(tmp_path / name, custom=strategy, strategy=CUSTOM) as federation:
            assert f"The strategy is {name}{details}." in status.introduction(federation.run)


async def test_the_classes_beyond_the_first_hundred_still_fill_their_shards_bar(tmp_path):
    counts = {str(label): [1, 0] if label < 100 else [0, 2] for label in range(150)}
    async with Federation(tmp_path, (100, 100)) as federation:
        view = dataclasses.replace(status.view_of(federation.run), counts=counts)
        classes = page_state(view, Timeline([]))["classes"]
    assert len(classes) == 100
    assert classes[-1] == {"name": "51 other classes", "counts": [1, 100]}
