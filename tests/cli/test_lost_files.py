"""No command destroys a file that it did not write, or shows private results to other users."""

import os
import runpy
import shutil
import sys

import openpyxl
import pytest

from fedloom.common.errors import InputError
from support import ROOT, commands
from support.federation import federate
from support.tables import clinics, patients, save, simulate

pytestmark = pytest.mark.filterwarnings("ignore:.*sites withheld")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs permissions")


def run(line):
    commands.command(*line.split())


def open_to_others(folder):
    return [path.name for path in folder.rglob("*") if path.stat().st_mode & 0o077]


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, lr in ("one", 0.1), ("two", 0.01):
        simulate(clinics(folder / "data"), folder / name, lr=lr, workers=1)
    return folder


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, two_runs):
    shutil.copytree(two_runs, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    "name", ["sites.csv", "schema.toml", "history.jsonl", "models/best.safetensors"]
)
def test_a_new_run_refuses_a_folder_with_a_file_that_it_would_write(tmp_path, name):
    (mine := tmp_path / "out" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    for _ in range(2):  # The first refusal must not make the folder look like a run's.
        with pytest.raises(InputError, match=f"has a {name}"):
            simulate("data", "out", compare_alone=True, workers=1)
    assert mine.read_text() == "mine"


@posix_only
def test_a_run_on_private_data_is_closed_to_others_and_keeps_the_users_files(tmp_path):
    (out := tmp_path / "out").mkdir()
    for name in "events.jsonl", "sites.csv":
        (out / name).write_text("mine")
    simulate("data", out, workers=1, keep_every=1, strategy="scaffold")
    (out / "schema.toml").write_text("edited")
    (out / "model.safetensors").chmod(0o640)
    simulate("data", out, workers=1, keep_every=1, strategy="scaffold", rounds=3)
    assert (out / "earlier-1/events.jsonl").read_text() == (out / "sites.csv").read_text() == "mine"
    assert [path.read_text() for path in (out / "earlier-2").iterdir()] == ["edited"]
    assert sorted(open_to_others(out)) == ["events.jsonl", "model.safetensors", "sites.csv"]


@posix_only
def test_a_folder_from_before_the_record_resumes_in_place_and_becomes_private(tmp_path, two_runs):
    (tmp_path / "one/.written").unlink()
    (tmp_path / "one/model.safetensors").chmod(0o644)
    simulate(two_runs / "data", "one", lr=0.1, workers=1, rounds=3)
    assert not list(tmp_path.glob("one/earlier-*")) and not open_to_others(tmp_path / "one")


@pytest.mark.slow
def test_a_report_replaces_only_a_report_on_the_same_runs(tmp_path):
    with pytest.raises(InputError, match="two holds a run, with its own report"):
        run("report one --out two")
    run("report one --out shown")
    run("report one --out shown")
    assert not (tmp_path / "shown/earlier-1").exists()
    first = {path.name: path.read_bytes() for path in tmp_path.glob("shown/[!.]*")}
    run("report two --out shown")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("shown/earlier-1/*")} == first
    assert sys.platform == "win32" or not open_to_others(tmp_path / "shown")


@pytest.mark.slow
def test_partition_moves_the_users_file_aside_and_replaces_its_own(tmp_path):
    (tmp_path / "partition.csv").write_text("mine")
    for _ in range(2):
        run("partition --dataset digits --clients 2 --out .")
    assert [path.read_text() for path in tmp_path.glob("earlier-*/*")] == ["mine"]


async def test_an_invite_file_replaces_only_an_invite(tmp_path):
    (mine := tmp_path / "notes.txt").write_text("my notes")
    with pytest.raises(InputError, match="something else than an invite"):
        await federate(tmp_path / "run", invite_file=mine)
    assert mine.read_text() == "my notes"


@pytest.mark.parametrize(
    "command", ["predict {} data/a.csv --out out.csv", "export {} --out out.safetensors"]
)
def test_an_output_file_replaces_only_that_of_the_same_run(tmp_path, capsys, command):
    (out := tmp_path / command.split()[-1]).write_text("mine")
    out.chmod(0o600)
    run(command.format("one"))
    assert "earlier-1" in capsys.readouterr().err
    run(command.format("one"))
    first = out.read_bytes()
    run(command.format("two"))
    earlier = [path.read_bytes() for path in sorted(tmp_path.glob("earlier-*/*"))]
    assert earlier == [b"mine", first] and out.read_bytes() != first
    assert sys.platform == "win32" or out.stat().st_mode & 0o777 == 0o600


def test_a_workbook_keeps_codes_apart_and_amounts_as_numbers(tmp_path):
    table = patients(2, 0) | {"age": ["61.0", "55.50"], "weight": ["70.1", "70.10"]}
    save(tmp_path / "new.csv", table | {"icd": ["250.10", "1e5"], "room": ["250.1", "7"]})
    run("predict one new.csv --out out.xlsx")
    header, *rows = openpyxl.load_workbook("out.xlsx").active.values
    cells = dict(zip(header, zip(*rows, strict=True), strict=True))
    assert cells["icd"] == ("250.10", "1e5") and cells["weight"] == (70.1, "70.10")
    assert cells["age"] == (61, 55.5) and cells["room"] == (250.1, 7)


@posix_only
def test_compose_closes_runs_to_others_even_if_the_checkout_is_roots(tmp_path, monkeypatch):
    (runs := tmp_path / "runs").mkdir()
    runs.chmod(0o777)
    main = runpy.run_path(str(ROOT / "docker/entrypoint.py"))["main"]
    monkeypatch.setattr(os, "getuid", lambda: 0)
    for name in "setgroups", "setgid", "setuid", "execvp":
        monkeypatch.setattr(os, name, lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["entrypoint.py", "fedloom", "server"])
    main()
    assert runs.stat().st_mode & 0o777 == 0o775 and os.umask(0o022) == 0o022
