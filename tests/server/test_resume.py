"""The run folder: resuming, extending, and never losing or overwriting a round."""

import asyncio
import contextlib
import shutil
import subprocess
import tomllib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from torch import nn

from fedloom.common import files
from fedloom.common.errors import FedloomError, InputError
from fedloom.common.events import Event
from fedloom.common.settings import Experiment, StrategySettings
from fedloom.common.strategies.fedavg import FedAvg
from fedloom.common.updates.layout import UpdateLayout
from fedloom.common.updates.weights import checksum, weights_of
from fedloom.server.storage.checkpoint import CHECKPOINT, load_checkpoint
from fedloom.server.storage.event_log import read_events
from fedloom.server.storage.migration import upgrade_fields, upgrade_notes
from fedloom.server.storage.run_folder import RunFolder
from support import ROOT, events, hashes, lacking, metrics
from support.federation import Federation, federate, until


class Counting(FedAvg):
    """State on both sides: each client counts its rounds, and the server sums what they say."""

    def extras(self, parameters):
        return {"rounds": 1}

    def finish(self, local, delta):
        state = {"rounds": (local.state or {}).get("rounds", torch.zeros(1)) + 1}
        return state, state

    def step(self, state, average):
        total = state.get("total", 0) + average.extras["rounds"]
        return average.delta / total, {"total": total}


COUNTING = Counting(StrategySettings())


def contents(folder):
    return {p.name: p.read_bytes() for p in folder.iterdir() if p.is_file() and p.name[0] != "."}


async def test_raising_rounds_extends_a_run_to_the_same_bits(tmp_path):
    await federate(tmp_path / "whole", rounds=5, fraction=0.7)
    await federate(tmp_path / "parts", rounds=2, fraction=0.7)
    await federate(tmp_path / "parts", rounds=5, fraction=0.7, stall_timeout=99)
    assert hashes(tmp_path / "parts") == hashes(tmp_path / "whole")
    assert [row["round"] for row in metrics(tmp_path / "parts")] == list("012345")
    assert tomllib.loads((tmp_path / "parts/config.toml").read_text())["rounds"] == 5
    model = safetensors.torch.load_file(tmp_path / "parts/model.safetensors")
    assert checksum(model) == hashes(tmp_path / "parts")[-1]


async def test_a_strategys_state_outlives_its_server_and_its_clients(tmp_path):
    await federate(tmp_path, rounds=3, custom=COUNTING)
    checkpoint = await federate(tmp_path, rounds=4, custom=COUNTING)
    assert checkpoint.state.strategy["total"].item() == 1 + 2 + 3 + 4


async def test_a_clients_state_rolls_back_when_its_try_does_not_count(tmp_path):
    async with Federation(tmp_path, rounds=3, min_clients=3, custom=COUNTING) as federation:
        faults = iter([False, True])  # in round 2, once

        def fail_once():
            if next(faults, False):
                raise MemoryError

        federation.shards[0].before_batch = fail_once
        await federation.clients(3)
        checkpoint = await federation.finish()
    assert len(federation.texts("retry")) == 1
    assert checkpoint.state.strategy["total"].item() == 1 + 2 + 3


async def test_a_changed_experiment_is_refused_by_name_and_nothing_is_touched(tmp_path):
    await federate(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"lr was 0.01 and is now 0.1; seed was 42 and is now 1"):
        await federate(tmp_path, lr=0.1, seed=1)
    with pytest.raises(InputError, match="trained on other data"):
        await federate(tmp_path, partition_hash="another")
    assert contents(tmp_path) == before


async def test_fewer_rounds_than_are_done_loses_none(tmp_path):
    await federate(tmp_path, rounds=3)
    before = contents(tmp_path)
    async with Federation(tmp_path, rounds=1) as federation:
        await federation.finish()
    assert "already finished" in federation.texts("resume")[0]
    for name in "metrics.csv", "model.safetensors", "config.toml":
        assert contents(tmp_path)[name] == before[name]


async def test_results_without_a_checkpoint_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(InputError, match=r"has a metrics.csv and no checkpoint"):
        await federate(tmp_path)
    assert contents(tmp_path) == {"metrics.csv": b"mine"}


async def test_a_run_leaves_an_editors_settings_in_its_folder_alone(tmp_path):
    (tmp_path / ".settings").mkdir()
    (tmp_path / ".settings/editor.prefs").write_text("mine")
    await federate(tmp_path)
    assert (tmp_path / ".settings/editor.prefs").read_text() == "mine"


@pytest.mark.parametrize("saved", ["nothing", "no weights", "dummy weights"])
async def test_a_run_without_a_schema_gets_its_first_model_under_the_same_id(tmp_path, saved):
    def start(model=None, schema=None, **settings):
        experiment = Experiment.from_values({"target": "ill", "dataset": "private"} | settings)
        parts = {"layout": UpdateLayout.of(model), "weights": weights_of(model)} if model else {}
        return folder.start(experiment, schema=schema, **parts)

    schema = (ROOT / "tests/stored/format-2-table/schema.toml").read_text(encoding="utf-8")
    with contextlib.closing(folder := RunFolder(tmp_path)):
        first = start(nn.Linear(1, 1) if saved == "dummy weights" else None)
        if saved != "nothing":
            await folder.commit(first)
            assert load_checkpoint(tmp_path).state.weights.keys() == first.state.weights.keys()

    with contextlib.closing(folder := RunFolder(tmp_path)):
        assert start(target="cost").run != first.run  # Nothing is lost by correcting a setting.
        assert (start().run, folder.checkpoint.state.weights) == (first.run, {})
        start(model := nn.Linear(5, 2), schema)
        await folder.journal.write()

    with contextlib.closing(folder := RunFolder(tmp_path)):
        for resumed in start(), start(nn.Linear(5, 2), schema):
            assert (resumed.run, resumed.notes["schema"]) == (first.run, schema)
            assert resumed.notes.keys() == {"schema", "ticket"}
            assert checksum(resumed.state.weights) == checksum(model.state_dict())
        with pytest.raises(InputError, match="holds another model"):
            start(nn.Linear(6, 2), schema.replace("age", "years"))


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-10],
    "flipped": lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
    "renamed": lambda data: data.replace(b"weights/bias", b"weights/bies"),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_checkpoint_is_a_clear_error_whose_advice_loses_no_round(tmp_path, damage):
    await federate(tmp_path, rounds=2)
    path, done = tmp_path / CHECKPOINT, hashes(tmp_path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"is damaged.*Delete it.*intact, at round 2"):
        await federate(tmp_path, rounds=3)
    assert contents(tmp_path) == before
    path.unlink()
    await federate(tmp_path, rounds=3)
    assert hashes(tmp_path)[:3] == done and events(tmp_path, "resume")[0]["round"] == 2


async def test_a_checkpoint_from_a_later_release_is_not_called_damaged(tmp_path):
    await federate(tmp_path)
    path = tmp_path / CHECKPOINT
    path.write_bytes(path.read_bytes().replace(b'"format":"2"', b'"format":"9"'))
    with pytest.raises(InputError, match=r"has format 9.*Upgrade"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
async def test_a_stored_run_opens_whole_and_goes_on(tmp_path, name):
    stored = ROOT / "tests/stored" / name
    shutil.copytree(stored, tmp_path / "run")
    before = contents(tmp_path / "run")
    rows = load_checkpoint(tmp_path / "run").metrics
    assert [row["model_sha256"] for row in rows] == hashes(stored)
    assert contents(tmp_path / "run") == before
    assert (await federate(tmp_path / "run", rounds=3, defaults_version=1)).metrics[:3] == rows
    for old, new in zip(metrics(stored), metrics(tmp_path / "run")[:3], strict=True):
        assert old.items() <= new.items()
    assert len(load_checkpoint(tmp_path / "run").metrics) == 4


@pytest.mark.parametrize("participants", [0, 3])
def test_a_sum_unmasked_in_format_1_is_remembered_until_the_model_has_changed(participants):
    fields = {
        "state": {"round": 1, "counted": {}},
        "settings": {"strategy": "fedavg"},
        "metrics": [{"participants": 0}, {"participants": participants}],
        "notes": {"unmasked": [1, 0, 2]},
    }
    weights = weights_of(model := nn.Linear(3, 1))
    notes = upgrade_notes(upgrade_fields(fields, 1)["notes"], UpdateLayout.of(model), weights)
    remembered = {"unmasked": {"round": 1, "sums": [[[0], [2]]], "model": checksum(weights)}}
    assert notes == ({} if participants else remembered)


def test_lines_of_the_event_log_that_are_no_events_are_skipped(tmp_path):
    assert not list(read_events(tmp_path))
    lines = ['{"event": "start", "message": "Go.", "rounds": 2}', "[1]", "3", "{}", '{"event": "ro']
    (tmp_path / "events.jsonl").write_text("\n".join(lines))
    assert list(read_events(tmp_path)) == [Event("start", "Go.", {"rounds": 2})]


async def test_a_round_appends_its_row_and_rewrites_none(tmp_path):
    def marks():
        grown = ("history.jsonl", "history.spare.jsonl", "metrics.csv")
        return [(tmp_path / name).stat().st_ino for name in grown], len(
            contents(tmp_path)[CHECKPOINT]
        )

    async with Federation(tmp_path, (20,), rounds=40) as federation:
        seen = {}
        federation.run.events.listeners.append(
            lambda event: event.kind == "round" and seen.update({event.fields["round"]: marks()})
        )
        await federation.clients(1)
        await federation.finish()
    assert all(seen[number][0] == seen[2][0] for number in range(3, 40))
    assert seen[39][1] < seen[2][1] + 100


async def test_history_beyond_the_checkpoint_is_ignored_and_damage_within_it_is_not(tmp_path):
    await federate(tmp_path, rounds=3)
    with (path := tmp_path / "history.jsonl").open("ab") as file:
        file.write(b'{"round": 3, "model_sha256": "from a crash"}\n{"rou')
    rows = (await federate(tmp_path, rounds=5)).metrics
    assert load_checkpoint(tmp_path).metrics == rows and len(rows) == 6

    path.write_bytes(path.read_bytes().replace(b'"participants": 3', b'"participants": 2', 1))
    with pytest.raises(
        InputError, match=r"history.jsonl is damaged.*history.spare.jsonl is intact"
    ):
        load_checkpoint(tmp_path)
    path.unlink()
    assert (await federate(tmp_path, rounds=6)).metrics[:6] == rows


@pytest.mark.parametrize("clients", [0, 3], ids=["waiting", "training"])
async def test_a_server_whose_folder_is_deleted_stops_and_spares_the_next_run_there(
    tmp_path, clients
):
    out = tmp_path / "run"
    async with Federation(out, rounds=10**6) as first:
        await first.clients(clients)
        await until(lambda: first.run.checkpoint.metrics[bool(clients) :])
        out.rename(tmp_path / "bin")
        await federate(out, rounds=2, lr=0.1)
        finished = contents(out)
        with pytest.raises(FedloomError, match="has been deleted or moved") as error:
            await first.finish()
    assert "No completed round is lost" not in str(error.value)
    assert contents(out) == finished and len(metrics(out)) == 3


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        lacking("mounting a small disk needs root on Linux")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


async def test_a_full_disk_is_a_clear_error_that_loses_no_round(small_disk):
    out = small_disk / "run"
    async with Federation(out, rounds=10_000) as federation:
        await federation.clients(3)
        await until(lambda: federation.run.checkpoint.state.round >= 2)
        with (small_disk / "filler").open("wb", buffering=0) as filler:
            while not federation.server.done():
                with contextlib.suppress(OSError):
                    filler.write(bytes(1 << 20))
                await asyncio.sleep(0.01)
        with pytest.raises(FedloomError, match=r"No space left.*Free some space"):
            await federation.finish()
    done = federation.run.checkpoint.state.round
    assert load_checkpoint(out).state.round == done
    (small_disk / "filler").unlink()
    await federate(out, rounds=done + 1, join_timeout=1)
    assert [int(row["round"]) for row in metrics(out)] == list(range(done + 2))


@pytest.fixture
def pauses(monkeypatch):
    """As on Windows. The waits for a locked file are noted, and take no time."""
    monkeypatch.setattr(files, "WINDOWS", True)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=(noted := []).append))
    return noted


async def test_a_virus_scanner_that_locks_each_file_for_a_while_costs_nothing(
    tmp_path, monkeypatch, pauses
):
    await federate(tmp_path / "calm", rounds=3)
    tries, replace, open_ = Counter(), Path.replace, Path.open

    def scan(path):
        tries[path.name] += 1
        if tries[path.name] % 3:
            raise PermissionError(13, "The file is being used by another process")

    def scanned_open(path, mode="r", *more, **options):
        if mode.startswith("a"):
            scan(path)
        return open_(path, mode, *more, **options)

    monkeypatch.setattr(Path, "replace", lambda draft, path: scan(path) or replace(draft, path))
    monkeypatch.setattr(Path, "open", scanned_open)
    await federate(tmp_path / "scanned", rounds=3)
    assert tries[CHECKPOINT] >= 12 and tries["history.jsonl"] >= 12
    assert hashes(tmp_path / "scanned") == hashes(tmp_path / "calm")
    assert len(load_checkpoint(tmp_path / "scanned").metrics) == 4
    for name in "model.safetensors", "config.toml":
        assert (tmp_path / "scanned" / name).read_bytes() == (tmp_path / "calm" / name).read_bytes()


async def test_a_locked_results_file_does_not_slow_training_and_catches_up(
    tmp_path, monkeypatch, pauses
):
    locked, replace = True, Path.replace

    def as_on_windows(draft, target):
        if locked and target.name == "metrics.csv":
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    async with Federation(tmp_path, (20,), rounds=2) as federation, federation.scripted() as client:
        await client.upload(await client.request())
        weights = await client.request()
        assert not metrics(tmp_path)
        locked = False
        await client.upload(weights)
        await federation.finish()
    assert len(metrics(tmp_path)) == 3 and not pauses
    assert sum("Cannot write metrics.csv" in text for text in federation.texts("warning")) == 1


async def test_evaluation_every_k_rounds_includes_the_first_and_the_last(tmp_path):
    await federate(tmp_path, rounds=7, eval_every=3)
    assert [row["round"] for row in metrics(tmp_path) if row["test_loss"]] == list("0367")
